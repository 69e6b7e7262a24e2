"""Every MoE architecture of the installed transformers, tiny and random: our experts run and
match eager, or a warning says that they do not."""

import dataclasses
import importlib
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from support.oracle import FP32_LIMIT, assert_within
from support.tiny_models import tokens

from moe_layer.integrations.transformers import experts

pytestmark = pytest.mark.slow

SOURCES = {
    path.stem.removeprefix("modeling_"): (path.parent.name, source)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if re.search(
        r"^@use_experts_impl|^class \w*(Experts|Mo[eE])\(", source := path.read_text(), re.M
    )
}
# Each value goes to those of its names that a config has.
SIZES = {
    "vocab_size vocab_size_per_layer_input": 64,
    "hidden_size d_model": 32,
    "intermediate_size ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim": 40,
    "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size": 24,
    "shared_intermediate_size moe_shared_expert_intermediate_size intermediate_size_mlp": 24,
    "num_hidden_layers num_layers n_layers encoder_layers decoder_layers num_decoder_layers": 4,
    "num_attention_heads num_key_value_heads num_heads n_heads": 4,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "kv_lora_rank q_lora_rank": 16,
    "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim": 8,
    "pad_token_id bos_token_id eos_token_id": 0,
    "initializer_range": 0.15,
    "use_cache": False,
}


def three_axes(*sections):
    return {"rope_parameters": {"rope_theta": 1e4, "mrope_section": list(sections)}}


# What an architecture needs beyond that, to be valid and to have experts.
SETTINGS = {
    "dbrx": {
        "attn_config": {"rope_theta": 1e4},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 40},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "diffusion_gemma": {"initializer_range": 0.02, "num_hidden_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"layer_types": ["full_attention"] * 4},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], **three_axes(1, 1, 2)},
    "gemma4": {"enable_moe_block": True, "initializer_range": 0.02, "num_hidden_layers": 2},
    "glm4v_moe": three_axes(1, 1, 0),
    "glm5_next": {"qk_rope_head_dim": 0, "linear_num_heads": 4, "linear_head_dim": 8},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "hy_v4_vl": three_axes(1, 1, 2),
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "muse_spark": {"moe_hidden_size": 16, "qk_scale_factor": 1.0, "num_hidden_layers": 2},
    "qwen4_exp": {"layer_types": ["linear_attention"] * 4},
    "step3p7": {"sliding_window": 8},
    "vitpose_backbone": {"part_features": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def model_class(name):
    """The first with a text's ids for its only input."""
    module = importlib.import_module(f"transformers.models.{SOURCES[name][0]}.modeling_{name}")
    names = re.findall(r"^class (\w+)\(", SOURCES[name][1], re.M)
    for ending in ("TextModel", "ForCausalLM", "Model", "Backbone"):
        for each in names:
            if each.endswith(ending) and "PreTrained" not in each:
                return getattr(module, each)
    raise LookupError(f"{name} has no model")


def build(name, implementation):
    cls = model_class(name)
    fields = {field.name for field in dataclasses.fields(cls.config_class)}
    sizes = {key: size for keys, size in SIZES.items() for key in keys.split() if key in fields}
    config = cls.config_class(**sizes | SETTINGS.get(name, {}))
    with torch.device("meta"):
        size = cls._from_config(config, experts_implementation="eager").num_parameters()
    assert size < 2e7, f"{name} has {size:,} parameters; shrink it in SETTINGS"
    torch.manual_seed(0)
    model = cls._from_config(config, experts_implementation=implementation).eval()
    for key, table in model.named_buffers():
        if key.endswith("tid2eid"):  # DeepSeek-V4's routes by token, which start as zeros
            table.copy_(torch.rand(len(table), 4).topk(2).indices)
    return model


def results(model):
    """Gradients outside the experts are joined, since a few are small enough to be all rounding."""
    inputs = {"input_ids": tokens(2)}
    if "moe_mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["moe_mm_token_type_ids"] = tokens(2) % 2  # ERNIE has other experts for images
    output = model(**inputs)[0]
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    rest = [found.pop(name).flatten() for name in list(found) if ".experts." not in name]
    return found | {"output": output, "other gradients": torch.cat(rest)}


def test_the_architectures_are_found():
    assert len(SOURCES) >= 79
    assert {"mixtral", "llama4", "dbrx", "doge", "jetmoe", "nllb_moe"} < SOURCES.keys()


@pytest.mark.parametrize("name", SOURCES)
def test_our_experts_run_and_match_eager_or_a_warning_comes(name, monkeypatch):
    if "@use_experts_implementation" not in SOURCES[name][1] and name != "llama4":
        with pytest.warns(UserWarning, match="no experts that moe_layer can run"):
            model = build(name, "moe_layer")
        with pytest.warns(UserWarning, match="no experts that moe_layer can run"):
            model.set_experts_implementation("moe_layer_float")
        return

    ran, run = set(), experts.run
    monkeypatch.setattr(experts, "run", lambda h, *a: (ran.add(h.module), run(h, *a))[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "experts_implementation=")
        model = build(name, "moe_layer_float")
    got = results(model)
    assert ran
    assert ran == {module for module in model.modules() if hasattr(module, "is_concatenated")}
    ran.clear()
    model.set_experts_implementation("eager")
    wanted = results(model)
    assert not ran
    assert any(wanted[key].any() for key in wanted if key.endswith("experts.down_proj"))
    assert_within(got, wanted, FP32_LIMIT)
