"""`moe`, and the path that every layer and integration takes through it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import checks
from ..autograd import invariant, operators, stages
from ..comm.header import sharing_faults
from ..comm.schedules import Strategy
from ..comm.transport import GroupTransport
from ..engine.options import (
    DEFAULT_WORKSPACE_BYTES,
    Options,
    check_int8_depths,
    checked_activation,
    is_unrounded,
)
from ..engine.passes import ForwardPass
from ..engine.weights import ExpertShard, ExpertWeights
from ..kernels import ActivationName, Backend, Precision, WeightList, shape_proxy, sum_dtype
from ..torch_support import eager_only, is_tracing


def moe(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    precision: Precision = "int8",
    strategy: Strategy = "auto",
    backend: Backend = "auto",
    activation: ActivationName = "swiglu",
    clamp: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    rotate: bool = True,
    recompute: bool = False,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    batch_invariant: bool = False,
    borrow_experts: int = 0,
    ranks_per_node: int | None = None,
    link_gbps: float | None = None,
    shared: Callable[[], Tensor] | None = None,
    name: str = "moe",
) -> Tensor:
    """y[t] = sum over k of probs[t, k] * expert(expert_ids[t, k])(x[t]).

    All ranks of `group` call this together, and run backward together. An expert's gradient is the
    sum over all ranks' losses.

    Args:
        x: [T, H]. T may be 0, and may differ between ranks.
        expert_ids: [T, K], int32 or int64. Ids are global; -1 marks an unused slot.
        probs: [T, K], of any floating dtype.
        gate_up: [L, 2I, H] with the gate rows first, or [L, I, H] for an ungated activation.
            Rank r holds experts r * L to (r + 1) * L - 1.
        down: [L, H, I].
        group: the ranks over which the experts are sharded. None is this process alone.
        precision: "int8" runs both forward matmuls in int8, and "int8_full" backward's four too.
        clamp: limits the gate from above, and `up` from both sides.
        gate_up_bias: [L, 2I] or [L, I].
        down_bias: [L, H].
        rotate: spreads outliers before rounding to int8. False gives plain W8A8.
        recompute: repeats the first matmul in backward, instead of keeping its result.
        workspace_bytes: bounds the transient memory of "fused" and "auto".
        batch_invariant: gives a token's output the same bits in any batch, at any group size,
            thread count and strategy. It needs an int8 precision, and returns a row per route.
        borrow_experts: how many of busier ranks' experts a rank may compute for, in one call.
        ranks_per_node: consecutive ranks that share a fast link. A token then crosses to a node
            once, and experts are lent only within a node.
        link_gbps: gigabits per second that a rank can send, to other nodes if there are several.
            "auto" and lending plan for it.
        shared: returns a [T, H] term to add. It is called while the experts' outputs travel back.
        name: begins the messages of errors that involve other ranks. Ranks that meet in calls of
            different names raise, unless those contain the word "rank".
    """
    transport = GroupTransport(group, name).following(down, x)
    with sharing_faults(transport):
        options = Options(
            precision, strategy, backend, rotate, recompute, workspace_bytes, batch_invariant,
            borrow_experts, ranks_per_node, link_gbps,
        )  # fmt: skip
        weights = ExpertWeights(gate_up, down, gate_up_bias, down_bias)
        shard = ExpertShard(
            weights, checked_activation(activation, clamp), options.checked(), transport
        )
    return driver_for(shard)(shard, x, expert_ids, probs, shared)


def driver_for(shard: ExpertShard) -> Callable[..., Tensor]:
    """`run_experts`, or what a tracer needs in its place."""
    return _trace_experts if shard.transport.size == 1 and is_tracing() else run_experts


@eager_only
def run_experts(
    shard: ExpertShard,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    shared: Callable[[], Tensor] | None = None,
) -> Tensor:
    """`moe`, for modules and integrations too, whose weights may be separate, packed or adapted."""
    with sharing_faults(shard.transport.following(x)):
        x, probs = checked_inputs(shard, x, expert_ids, probs, shared)
        if shard.options.int8.forward and is_unrounded(x.dtype):
            shard = shard._replace(options=shard.options.in_float())
        forward = ForwardPass(shard, x, expert_ids, probs)  # the count exchange

    dispatched = stages.dispatch(forward, x, probs)
    computed = stages.experts(dispatched)
    term = None if shared is None else shared_term(shared, x)  # while the last outputs travel
    y = stages.combine(computed)

    return y if term is None else y + term


def _trace_experts(
    shard: ExpertShard,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    shared: Callable[[], Tensor] | None = None,
) -> Tensor:
    x, probs = checked_inputs(shard, x, expert_ids, probs, shared)
    y = operators.run_experts(shard, x, expert_ids, probs)
    return y if shared is None else y + shared_term(shared, x, shard.options.batch_invariant)


def shared_term(shared: Callable[[], Tensor], x: Tensor, opaque: bool = False) -> Tensor:
    """In x's dtype. If `opaque`, a compiler cannot fuse that rounding away."""
    term, check = shared(), checks.Tensors(tokens=x.shape[0], hidden_size=x.shape[1])
    check("the result of shared", term, "tokens hidden_size")
    return invariant.cast(term.to(x.dtype), term) if opaque else term.to(x.dtype)


def checked_inputs(
    shard: ExpertShard,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    shared: Callable[[], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """x and probs in the dtypes to compute in."""
    check, (weights, activation, options) = checks.Tensors(), shard[:3]
    gate_up, down = shape_proxy(weights.gate_up), shape_proxy(weights.down)
    check("down", down, "local_experts hidden_size expert_size")
    z_axis = "2*expert_size" if activation.projections == 2 else "expert_size"
    check.sizes[z_axis] = activation.projections * check.sizes["expert_size"]
    check("gate_up", gate_up, f"local_experts {z_axis} hidden_size")
    optional = {
        "gate_up_bias": z_axis,
        "down_bias": "hidden_size",
        "gate_up_a": "rank hidden_size",
        "gate_up_b": f"{z_axis} rank",
        "down_a": "rank expert_size",
        "down_b": "hidden_size rank",
    }
    for (name, axes), tensor in zip(optional.items(), weights[2:], strict=True):
        if tensor is not None:
            check(name, tensor, f"local_experts {axes}")
    for name, weight in (("gate_up", weights.gate_up), ("down", weights.down)):
        for matrix in weight.tensors[1:] if isinstance(weight, WeightList) else ():
            checks.has_values(name, matrix)
    check("x", x, "tokens hidden_size")
    check("expert_ids", expert_ids, "tokens top_k", checks.INTEGERS)
    check("probs", probs, "tokens top_k")
    depths = {axis: check.sizes[axis] for axis in ("hidden_size", "expert_size")}
    check_int8_depths(options.precision, depths, {z_axis: check.sizes[z_axis]})
    if shared is not None and not callable(shared):
        raise TypeError(f"shared must be a function of no arguments, got {type(shared)}")
    biases = {"gate_up_bias": weights.gate_up_bias, "down_bias": weights.down_bias}
    dtype = checks.compute_dtype("x", x, gate_up=gate_up, down=down, **biases)
    return x.to(dtype), probs.to(sum_dtype(dtype))


class Call(NamedTuple):
    """One call of an experts module, with all that it takes to repeat it."""

    module: nn.Module
    shard: ExpertShard
    x: Tensor
    expert_ids: Tensor
    probs: Tensor
    dtype: torch.dtype  # in which it was computed
    run: Callable[[ExpertShard, Tensor, Tensor, Tensor], Tensor] = run_experts


# While there are any, each call of an experts module is shown to them, with its output.
observers: list[Callable[[Call, Tensor], None]] = []


@eager_only
def observed(call: Call, y: Tensor) -> None:
    for observe in observers:
        observe(call, y)
