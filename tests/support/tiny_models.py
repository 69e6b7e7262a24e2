"""Tiny random transformers models."""

import torch
import transformers
from transformers import AutoModelForCausalLM

import moe_layer.integrations.transformers  # noqa: F401

_SHARED = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 24, "head_dim": 8},
    "DeepseekV3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 24,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_hidden_layers": 3,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "GraniteMoe": {"num_local_experts": 4},
    "GptOss": {"num_local_experts": 4, "head_dim": 8},
}
# Those that transformers keeps outside its experts interface.
OUTSIDERS = {
    "Llama4Text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 40},
    "JetMoe": {"num_local_experts": 4, "num_key_value_heads": 2, "kv_channels": 8},
}


def tiny_model(name, implementation="eager", **settings):
    """The same weights for every implementation."""
    config = getattr(transformers, f"{name}Config")(
        **_SHARED | (MODELS | OUTSIDERS)[name] | settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
        for key, parameter in model.named_parameters():
            if key.endswith("_proj_bias"):
                torch.nn.init.normal_(parameter, std=0.3)
    return model


def tokens(sequences=4, seed=0):
    return torch.randint(64, (sequences, 11), generator=torch.Generator().manual_seed(seed))


def whole_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gradients(model):
    named = model.named_parameters()
    return {name: whole_tensor(p.grad).clone() for name, p in named if p.requires_grad}


def model_results(model, batch):
    """The logits, and every gradient of the loss."""
    model.zero_grad()
    out = model(batch, labels=batch)
    out.loss.backward()
    return {"logits": out.logits.detach()} | gradients(model)


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]
