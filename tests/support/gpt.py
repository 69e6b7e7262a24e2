"""Small GPT models under the real Megatron, stock or with our layer."""

import pytest
import torch
import torch.nn.functional as F
from common import corpus, megatron_cpu
from common.megatron_gpt import Trainer, stock_spec
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

from moe_layer.integrations.megatron import use_moe_layer
from moe_layer.integrations.megatron.layer import MegatronMoELayer
from support.oracle import error

CONTEXT = 16
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
_TEXT = corpus.load(None, CONTEXT + 1).training


def start(ep=1, tp=1, etp=None, pp=1, cp=1):
    """Lays the ranks out anew, and returns the settings that say so."""
    megatron_cpu.enable()
    parallel_state.destroy_model_parallel()
    sizes = {
        "expert_model_parallel_size": ep,
        "tensor_model_parallel_size": tp,
        "expert_tensor_parallel_size": etp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
    }
    megatron_cpu.initialize(**sizes)
    return sizes | {"sequence_parallel": tp > 1}


def seed(value=1):
    torch.manual_seed(value)
    tensor_parallel.model_parallel_cuda_manual_seed(value, force_reset_rng=True)


def make_config(**settings):
    defaults = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.15,
        "activation_func": F.silu,
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "num_moe_experts": 8,
        "moe_ffn_hidden_size": 24,
        "moe_router_topk": 2,
        "moe_aux_loss_coeff": 0.01,
        "moe_token_dispatcher_type": "alltoall",
        "pipeline_dtype": torch.float32,
    }
    return TransformerConfig(**defaults | settings)


def ours(config, **options):
    return use_moe_layer(stock_spec(config), **{"precision": "float"} | options)


def make_trainer(make_spec, settings, ddp=None, weights_seed=1, **optimizer):
    """Stock and ours start from the same weights, since they draw them in the same way."""
    seed(weights_seed)
    config = make_config(**settings)
    return Trainer(config, make_spec(config), CONTEXT, ddp, **{"lr": 1e-3} | optimizer)


def our_layers(module):
    return [layer for layer in module.modules() if isinstance(layer, MegatronMoELayer)]


def batches(step, replicas=None):
    """Two micro-batches, which together with the other replicas' hold the same 16 windows."""
    replicas = replicas or parallel_state.get_data_parallel_world_size()
    windows = corpus.random_windows(_TEXT, 16, CONTEXT + 1, torch.Generator().manual_seed(step))
    return windows.chunk(replicas)[parallel_state.get_data_parallel_rank() % replicas].chunk(2)


def train(trainer, steps=range(4), replicas=None):
    """The loss and the gradient's norm at each step."""
    return torch.tensor([trainer.step(batches(step, replicas)) for step in steps])


def gradients(trainer):
    return {name: p.main_grad.clone() for name, p in trainer.gpt.named_parameters()}


def assert_same_curves(got, wanted):
    assert got.flatten().tolist() == pytest.approx(wanted.flatten().tolist(), abs=1e-4)


def assert_trains_like_stock(settings, ddp=None, make_spec=ours, stock_settings=None):
    results = []
    for make, changes in ((make_spec, None), (stock_spec, stock_settings)):
        trainer = make_trainer(make, settings | (changes or {}), ddp)
        assert bool(our_layers(trainer.gpt)) == (make is make_spec)
        results.append((train(trainer, [0]), gradients(trainer), train(trainer, range(1, 4))))
    (first, got, rest), (stock_first, wanted, stock_rest) = results
    assert_same_curves(torch.cat([first, rest]), torch.cat([stock_first, stock_rest]))
    assert list(got) == list(wanted)
    errors = {name: error(got[name], wanted[name]) for name in got if ".mlp." in name}
    assert max(errors.values()) < 1e-4, errors
