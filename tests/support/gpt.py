"""Small GPT models under the real Megatron, stock or with our layer."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from common import corpus, megatron_cpu
from common.megatron_gpt import Trainer, stock_spec
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig, build_module

from moe_layer.integrations.megatron import use_moe_layer
from moe_layer.integrations.megatron.layer import MegatronMoELayer
from support.oracle import error

CONTEXT = 16
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
OVERLAPS = {"overlap_grad_reduce": True, "bucket_size": 3000}
DISTRIBUTED = OVERLAPS | {"use_distributed_optimizer": True, "overlap_param_gather": True}
SHARED = {"moe_shared_expert_intermediate_size": 40}
GROUPED = {"moe_grouped_gemm": True}  # with Transformer Engine, the experts are in its TEGroupedMLP
FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
_SCHEDULE = (
    "overlap_moe_expert_parallel_comm",
    "delay_wgrad_compute",
    "ep_overlap_early_attn_memory_release",
)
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
    # Megatron's config takes these only in 16 bits, where no two orders of summing agree to 1e-4.
    late = {} if settings.get("bf16") else {n: settings.pop(n) for n in _SCHEDULE if n in settings}
    config = TransformerConfig(**defaults | settings)
    vars(config).update(late)
    return config


def ours(config, **options):
    return use_moe_layer(stock_spec(config), **{"precision": "float"} | options)


def mostly_slow(cases, *quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def recompute(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def make_trainer(make_spec, settings, ddp=None, weights_seed=1, **optimizer):
    """Stock and ours start from the same weights, since they draw them in the same way."""
    seed(weights_seed)
    config = make_config(**settings)
    return Trainer(config, make_spec(config), CONTEXT, ddp, **{"lr": 1e-3} | optimizer)


def build(spec, config):
    """A module, from its spec or, in later releases, from its builder."""
    return spec(config=config) if isinstance(spec, partial) else build_module(spec, config=config)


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
    trained = {name: p for name, p in trainer.gpt.named_parameters() if p.requires_grad}
    return {name: parameter.main_grad.clone() for name, parameter in trained.items()}


def _sharded_state(trainer, loading, with_optimizer=True, **metadata):
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": trainer.gpt.sharded_state_dict(metadata=metadata)}
    if with_optimizer:
        state["optimizer"] = trainer.optimizer.sharded_state_dict(
            state, is_loading=loading, metadata=metadata
        )
    return state


def save(trainer, folder, **options):
    dist_checkpointing.save(_sharded_state(trainer, False, **options), str(folder))


@torch.no_grad()  # in fp32, the distributed optimizer writes to the parameters themselves
def load(trainer, folder, **options):
    state = dist_checkpointing.load(_sharded_state(trainer, True, **options), str(folder))
    trainer.gpt.load_state_dict(state["model"])
    trainer.optimizer.reload_model_params()
    if options.get("with_optimizer", True):
        trainer.optimizer.load_state_dict(state["optimizer"])


def assert_same_curves(got, wanted):
    assert got.flatten().tolist() == pytest.approx(wanted.flatten().tolist(), abs=1e-4)


def assert_trains_like_stock(settings, ddp=None, make_spec=ours, stock_settings=None, **options):
    results = []
    for make, changes in ((make_spec, None), (stock_spec, stock_settings)):
        trainer = make_trainer(make, settings | (changes or {}), ddp, **options)
        assert bool(our_layers(trainer.gpt)) == (make is make_spec)
        results.append((train(trainer, [0]), gradients(trainer), train(trainer, range(1, 4))))
    (first, got, rest), (stock_first, wanted, stock_rest) = results
    assert_same_curves(torch.cat([first, rest]), torch.cat([stock_first, stock_rest]))
    assert list(got) == list(wanted)
    errors = {name: error(got[name], wanted[name]) for name in got if ".mlp." in name}
    assert max(errors.values()) < 1e-4, errors
