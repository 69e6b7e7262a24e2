"""Our layer and its peers, holding the same weights."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common.machine import bf16_slowdown
from torch import Tensor, nn

from moe_layer import MoEConfig, MoELayer

from .workload import Shape, Workload

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass
class Candidate:
    module: nn.Module
    forward: Callable[[Tensor], Tensor]  # of [T, H]
    x: Tensor
    dy: Tensor
    # The router's, gate_up's and down's: each one parameter, or one for each expert.
    weights: Sequence[Sequence[Tensor]]

    def step(self) -> tuple[float, float]:
        """Seconds of forward, and of forward and backward together."""
        started = time.perf_counter()
        y = self.forward(self.x)
        forward = time.perf_counter() - started
        y.backward(self.dy)
        whole = time.perf_counter() - started
        self.module.zero_grad()
        self.x.grad = None
        return forward, whole

    def results(self) -> list[Tensor]:
        """The output, and the gradients of x, the router, gate_up and down."""
        y = self.forward(self.x)
        flat = [self.x, *(weight for group in self.weights for weight in group)]
        gradients = iter(torch.autograd.grad(y, flat, self.dy, materialize_grads=True))
        groups = [[self.x], *self.weights]
        return [
            y.detach(),
            *(torch.cat([next(gradients).flatten(0, -2) for _ in g]) for g in groups),
        ]


def _filled(
    module: nn.Module,
    forward: Callable[[Tensor], Tensor],
    weights: Sequence[Sequence[Tensor]],
    work: Workload,
) -> Candidate:
    with torch.no_grad():
        for group, values in zip(weights, (work.router, work.gate_up, work.down), strict=True):
            for weight, part in zip(group, values.chunk(len(group)), strict=True):
                weight.copy_(part.view_as(weight))
    dtype = weights[1][0].dtype
    x = work.x.to(dtype, copy=True).requires_grad_()
    return Candidate(module, forward, x, work.dy.to(dtype), weights)


def ours(
    work: Workload, dtype: torch.dtype, group: "dist.ProcessGroup | None" = None, **options: Any
) -> Candidate:
    layer = MoELayer(MoEConfig(*work.shape[1:], **options), group, "meta", dtype)
    layer.to_empty(device="cpu")
    weights = [layer.router.weight], [layer.experts.gate_up_proj], [layer.experts.down_proj]
    return _filled(layer, layer, weights, work)


def each_strategy(work: Workload) -> dict[str, Candidate]:
    """Our int8 layer in bf16, sharded over all ranks."""
    return {
        strategy: ours(work, torch.bfloat16, dist.group.WORLD, strategy=strategy)
        for strategy in ("alltoall", "mc2", "fused", "auto")
    }


def transformers_block(work: Workload, dtype: torch.dtype) -> Candidate:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(
        hidden_size=work.shape.hidden_size,
        moe_intermediate_size=work.shape.expert_size,
        num_experts=work.shape.num_experts,
        num_experts_per_tok=work.shape.top_k,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    block = qwen.Qwen3MoeSparseMoeBlock(config).to(dtype)
    weights = [block.gate.weight], [block.experts.gate_up_proj], [block.experts.down_proj]
    return _filled(block, lambda x: block(x[None])[0], weights, work)


def megatron_config(shape: Shape, dtype: torch.dtype, dispatcher: str, **settings: Any) -> Any:
    from megatron.core.transformer import TransformerConfig

    return TransformerConfig(
        num_attention_heads=8,
        hidden_size=shape.hidden_size,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        moe_ffn_hidden_size=shape.expert_size,
        num_moe_experts=shape.num_experts,
        moe_router_topk=shape.top_k,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type=dispatcher,
        expert_model_parallel_size=dist.get_world_size(),
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        **settings,
    )


def megatron_layer(
    work: Workload, dtype: torch.dtype, dispatcher: str, with_ours: bool = False
) -> Candidate:
    """Needs `megatron_cpu.enable` and `initialize` first."""
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import build_module

    from moe_layer.integrations.megatron import use_moe_layer

    config = megatron_config(
        work.shape, dtype, dispatcher, num_layers=1, perform_initialization=False
    )
    spec = get_moe_module_spec(use_te=False, num_experts=work.shape.num_experts)
    layer = build_module(use_moe_layer(spec) if with_ours else spec, config=config)
    layer.set_layer_number(1)
    experts = layer.experts.local_experts
    first, second = [e.linear_fc1.weight for e in experts], [e.linear_fc2.weight for e in experts]
    weights = [layer.router.weight], first, second
    return _filled(layer, lambda x: layer(x[:, None])[0][:, 0], weights, work)


def usable_peer_dtypes() -> dict[str, torch.dtype]:
    """Without bf16 instructions, torch's bf16 matmuls can take minutes for one step. bf16 is left
    out where a linear layer is over three times slower in it."""

    ratio = torch.tensor(bf16_slowdown())
    dist.all_reduce(ratio, dist.ReduceOp.MIN)
    return DTYPES if ratio < 3 else {"fp32": torch.float32}
