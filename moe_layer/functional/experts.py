from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .. import checks
from ..autograd import invariant, operators, split
from ..autograd.moe import MoeOperator, forward_alone
from ..comm.header import sharing_faults
from ..comm.schedules import Strategy
from ..comm.transport import GroupTransport
from ..engine.compute_config import ComputeConfig
from ..engine.options import DEFAULT_WORKSPACE_BYTES, Options, check_int8_depths, checked_activation
from ..engine.plan import plan_call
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
        group: the ranks that share out the experts. None is this process alone.
        precision: "int8" runs both forward matmuls in int8, and "int8_full" backward's four too.
        clamp: limits the gate from above, and `up` from both sides.
        gate_up_bias: [L, 2I] or [L, I].
        down_bias: [L, H].
        rotate: spreads outliers before rounding to int8. False gives plain W8A8.
        recompute: repeats the first matmul in backward, instead of keeping its result.
        workspace_bytes: bounds the transient memory of "fused" and "auto".
        batch_invariant: gives a token's output the same bits in any batch, at any group size,
            thread count and strategy. It needs an int8 precision, and returns a row per route.
        shared: returns a [T, H] term to add. It is called while the answers travel.
        name: begins the messages of errors that involve other ranks.
    """
    transport = GroupTransport(group, name).following(down, x)
    with sharing_faults(transport):
        options = Options(
            precision, strategy, backend, rotate, recompute, workspace_bytes, batch_invariant
        )
        weights = ExpertWeights(gate_up, down, gate_up_bias, down_bias)
        shard = ExpertShard(
            weights, checked_activation(activation, clamp), options.checked(), transport
        )
    return driver_for(shard)(shard, x, expert_ids, probs, shared)


def driver_for(shard: ExpertShard) -> Callable[..., Tensor]:
    """`run_experts`, or what a tracer needs in its place."""
    can_trace = shard.transport.size == 1 and shard.gradient_buffers is None
    return _trace_experts if can_trace and is_tracing() else run_experts


def _trace_experts(
    shard: ExpertShard,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    shared: Callable[[], Tensor] | None = None,
) -> Tensor:
    weights, act, options = shard[:3]
    precision, strategy, backend, rotate, recompute, workspace_bytes, batch_invariant = options
    x, probs, sizes = _checked(shard, x, expert_ids, probs, shared)
    activation = act.curve, act.gated, act.clamp, act.offset
    compute = backend, strategy, workspace_bytes, *activation, precision, rotate, recompute
    y = operators.run_experts(x, expert_ids, probs, weights, *compute, batch_invariant)
    return y if shared is None else y + _shared_term(shared, sizes, y.dtype, batch_invariant)


@eager_only
def run_experts(
    shard: ExpertShard,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    shared: Callable[[], Tensor] | None = None,
) -> Tensor:
    weights, activation, options, transport, routing, buffers = shard
    precision, strategy, _, rotate, recompute, workspace_bytes, _ = options
    with sharing_faults(transport.following(x)):
        x, probs, sizes = _checked(shard, x, expert_ids, probs, shared)
        dtype = x.dtype
        kernels = options.kernels(x.device, dtype)
        weights = weights.without_stale_packs(kernels.description)
        on_device = transport.size == 1 and kernels.supports_padded_rows
        num_experts = sizes["local_experts"] * transport.size
        checks.ids_in_range("expert_ids", expert_ids, num_experts, on_device)
        compute = ComputeConfig(
            kernels, dtype, activation, precision, rotate, recompute, options.batch_invariant
        )

    settings = {
        "operator": "moe",
        **{axis: sizes[axis] for axis in ("hidden_size", "expert_size", "local_experts", "top_k")},
        "dtype": dtype,
        "device": x.device.type,
        "precision": precision,
        "rotate": rotate,
        "strategy": strategy,
        "workspace_bytes": workspace_bytes,
        "activation": activation.name,
        "clamp": activation.clamp and float(activation.clamp),
        "gate_up_bias": weights.gate_up_bias is not None,
        "down_bias": weights.down_bias is not None,
        "batch_invariant": options.batch_invariant,
        **(routing or {}),
    }
    if options.batch_invariant:
        settings["backend"] = kernels.description  # each rounds its activations in its own way
    call = plan_call(
        transport, compute, strategy, workspace_bytes, x, expert_ids, probs, weights, settings
    )
    if transport.size == 1 and not call.needs:
        y, _ = forward_alone(call, x, expert_ids, probs, weights, keeps=False)
        return y if shared is None else y + _shared_term(shared, sizes, dtype)
    anchor = split.anchor(x.device, bool(call.needs))
    operator = MoeOperator(call, weights.layout, buffers)
    handle = split.start(operator, anchor, [x, expert_ids, probs, *weights.flatten()])
    if shared is None:
        return handle.wait()[1]
    term = _shared_term(shared, sizes, dtype)
    return handle.wait()[1] + term


def _shared_term(
    shared: Callable[[], Tensor], sizes: dict[str, int], dtype: torch.dtype, opaque: bool = False
) -> Tensor:
    term = shared()
    checks.Tensors(**sizes)("the result of shared", term, "tokens hidden_size")
    return invariant.cast(term.to(dtype), term) if opaque else term.to(dtype)


def _checked(
    shard: ExpertShard,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    shared: Callable[[], Tensor] | None,
) -> tuple[Tensor, Tensor, dict[str, int]]:
    """x and probs in the dtypes to compute in, and the size of each axis."""
    check, (weights, activation, options) = checks.Tensors(), shard[:3]
    gate_up, down = shape_proxy(weights.gate_up), shape_proxy(weights.down)
    check("down", down, "local_experts hidden_size expert_size")
    z_axis = "2*expert_size" if activation.gated else "expert_size"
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
    return x.to(dtype), probs.to(sum_dtype(dtype)), check.sizes
