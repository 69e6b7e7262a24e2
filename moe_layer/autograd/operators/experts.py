"""`moe` on one rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import checks
from ...comm.transport import GroupTransport
from ...engine.arithmetic import Batch, ExpertsBackward, Part
from ...engine.compute_config import ComputeConfig, z_dtype
from ...engine.plan import CallPlan, plan_call
from ...engine.weight_gradients import WeightGradients
from ...engine.weights import ExpertWeights
from ...kernels import Activation, Int8Rows, PackedWeights, select
from ...kernels.flops import report_product
from ...torch_support import is_counting_flops
from ..first_order import Saved, first_order
from ..moe import forward_alone
from ..split import without_autocast
from .results import gradients_like, only_wanted, padded


class Settings(NamedTuple):
    """The scalar arguments of `experts`."""

    backend: Any
    strategy: Any
    workspace_bytes: int
    curve: str
    gated: bool
    clamp: float | None
    offset: float
    precision: Any
    rotate: bool
    recompute: bool
    batch_invariant: bool
    local_experts: int
    expert_size: int
    layout: str  # of the packs, if there are any
    packed_dtype: Any  # of the weights that they were made from
    keeps: bool  # what backward needs

    @property
    def int8(self) -> bool:
        return self.precision != "float"


_WEIGHTS = len(ExpertWeights._fields)
_PACKS = 6  # the values, scales and freshness of both projections
_EXPERTS = (
    "Tensor x, Tensor expert_ids, Tensor probs, "
    + "".join(f"Tensor? {name}, " for name in ExpertWeights._fields)
    + "Tensor? gate_up_values, Tensor? gate_up_scales, Tensor? gate_up_fresh, "
    "Tensor? down_values, Tensor? down_scales, Tensor? down_fresh, "
    "str backend, str strategy, SymInt workspace_bytes, str curve, bool gated, float? clamp, "
    "float offset, str precision, bool rotate, bool recompute, bool batch_invariant, "
    "SymInt local_experts, SymInt expert_size, str layout, ScalarType packed_dtype, bool keeps"
)


def run_experts(
    x: Tensor, expert_ids: Tensor, probs: Tensor, weights: ExpertWeights, *compute: Any
) -> Tensor:
    """`compute` is the `Settings` up to `batch_invariant`."""
    floats: list[Any] = list(weights)
    packs: list[Tensor | None] = [None] * _PACKS
    layout, dtype = "", x.dtype
    for index, pack in enumerate(weights[:2]):
        if isinstance(pack, PackedWeights):
            floats[index], layout, dtype = pack.source, pack.layout, pack.dtype
            packs[3 * index : 3 * index + 3] = pack.values, pack.scales, pack.fresh
    experts_count, _, expert_size = weights.down.shape
    needed = x.requires_grad or probs.requires_grad or len(weights.trained) > 0
    keeps = needed and torch.is_grad_enabled()
    settings = *compute, experts_count, expert_size, layout, dtype, keeps
    if is_counting_flops():  # as if no slot were unused
        for weight in weights:
            if weight is not None and len(weight.shape) == 3:
                report_product(expert_ids.numel(), weight.shape)
    return experts(x, expert_ids, probs, *floats, *packs, *settings)[0]


def _prepare(
    x: Tensor, expert_ids: Tensor, probs: Tensor, rest: Sequence[Any]
) -> tuple[CallPlan, ExpertWeights]:
    floats, packs = list(rest[:_WEIGHTS]), rest[_WEIGHTS:][:_PACKS]
    s = Settings(*rest[_WEIGHTS + _PACKS :])
    activation = Activation(s.curve, s.gated, s.clamp, s.offset)
    kernels = select(s.backend, x.device, x.dtype)
    kernels = kernels.invariant_form() if s.batch_invariant else kernels
    checks.ids_in_range("expert_ids", expert_ids, s.local_experts, kernels.supports_padded_rows)
    if s.layout:
        z_size, hidden_size = activation.projections * s.expert_size, x.shape[1]
        for index, size in enumerate([(z_size, hidden_size), (hidden_size, s.expert_size)]):
            values, scales, fresh = packs[3 * index : 3 * index + 3]
            if fresh is not None and not (fresh and s.layout == kernels.description):
                continue
            shape, gated = torch.Size([s.local_experts, *size]), s.gated and index == 0
            floats[index] = PackedWeights(
                values, scales, shape, s.packed_dtype, s.layout, s.rotate, gated, floats[index]
            )
    weights = ExpertWeights(*floats)
    compute = ComputeConfig(
        kernels, x.dtype, activation, s.precision, s.rotate, s.recompute, s.batch_invariant
    )
    alone = GroupTransport(None, "moe")
    call = plan_call(
        alone, compute, s.strategy, s.workspace_bytes, x, expert_ids, probs, weights, {}
    )
    return call, weights


def _kept_like(x: Tensor, expert_ids: Tensor, s: Settings) -> list[Tensor]:
    """x's int8 values, their scales, and z, with a row for every slot."""
    tokens = x.shape[0] if s.keeps and s.int8 else 0
    rows = expert_ids.numel() if s.keeps and not s.recompute else 0
    return [
        x.new_empty(tokens, x.shape[1], dtype=torch.int8),
        x.new_empty(tokens, dtype=torch.float32),
        x.new_empty(rows, s.expert_size * (1 + s.gated), dtype=z_dtype(x.dtype, s.int8)),
    ]


@torch.library.custom_op(
    "moe_layer::experts",
    mutates_args=(),
    schema=f"({_EXPERTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def experts(x: Tensor, expert_ids: Tensor, probs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """`moe`'s output, followed by what backward needs."""
    call, weights = _prepare(x, expert_ids, probs, rest)
    settings = Settings(*rest[_WEIGHTS + _PACKS :])
    y, batch = forward_alone(call, x, expert_ids, probs, weights, settings.keeps)
    values, scales, z = _kept_like(x, expert_ids, settings)
    if len(values) and isinstance(batch.x, Int8Rows):
        values, scales = batch.x.values.contiguous(), batch.x.scales
    if len(z):
        pieces = [part.z for part in batch.parts if part.z is not None] or [z[:0]]
        z = padded(pieces[0] if len(pieces) == 1 else torch.cat(pieces), len(z))
    return y, values, scales, z


@experts.register_fake
def _(x: Tensor, expert_ids: Tensor, probs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), *_kept_like(x, expert_ids, Settings(*rest[_WEIGHTS + _PACKS :]))


@torch.library.custom_op(
    "moe_layer::experts_backward",
    mutates_args=(),
    schema=(
        f"(Tensor dy, bool[] wanted, Tensor values, Tensor scales, Tensor z, {_EXPERTS}) "
        "-> Tensor[]"
    ),
)
def experts_backward(
    dy: Tensor,
    wanted: Sequence[bool],
    values: Tensor,
    scales: Tensor,
    z: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    *rest: Any,
) -> list[Tensor]:
    """The gradients of x, probs and each weight. Under int8, x is not read."""
    call, weights = _prepare(x, expert_ids, probs, rest)
    compute, named = call.compute, zip(weights._asdict().items(), wanted[2:], strict=True)
    trained = {name: weight for (name, weight), wants in named if wants}
    batch = Batch(Int8Rows(values, scales, compute.rotate) if compute.int8 else x)
    for routes in call.parts_alone(expert_ids, len(weights.down)):
        own_z, z = z[: len(routes)], z[len(routes) :]
        batch.parts.append(Part(routes, routes.pick(probs), None if compute.recompute else own_z))

    dx = probs.new_zeros(x.shape) if wanted[0] else None
    dprobs = probs.new_zeros(probs.shape) if wanted[1] else None
    deferred = WeightGradients(compute, trained, {}, call.max_deferred_bytes)
    with without_autocast(x):
        ExpertsBackward(compute, weights, deferred).add(
            batch, compute.gradient_operand(dy), dx, dprobs
        )
        by_name = deferred.finish()
    gradients = [dx if dx is None else dx.to(x.dtype), dprobs, *map(by_name.get, weights._fields)]
    return [x.new_empty(0) if gradient is None else gradient for gradient in gradients]


@experts_backward.register_fake
def _(dy: Tensor, wanted: Sequence[bool], *rest: Any) -> list[Tensor]:
    x, _, probs, *weights = rest[3:][: 3 + _WEIGHTS]
    return gradients_like([x, probs, *weights], wanted)


def _report_backward(
    routes: int, hidden_size: int, s: Settings, weights: Sequence[Any], wanted: Sequence[bool]
) -> None:
    """The main products, as if no slot were unused."""
    z_size = s.expert_size * (1 + s.gated)
    report_product(routes * (wanted[0] + wanted[2] + s.recompute), (z_size, hidden_size))
    report_product(routes * (1 + wanted[3]), (hidden_size, s.expert_size))
    for factor, wants in zip(weights[4:_WEIGHTS], wanted[6:], strict=True):
        if factor is not None:
            report_product(routes * (1 + wants), factor.shape)


def _keep_experts(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, *tensors = inputs[: 3 + _WEIGHTS + _PACKS]
    ctx.settings = Settings(*inputs[3 + _WEIGHTS + _PACKS :])
    ctx.mark_non_differentiable(output[1], output[3])  # the scales are `first_order`'s way to x
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], None if ctx.settings.int8 else x, *tensors)


@first_order
def _differentiate_experts(
    ctx: Any, saved: Saved, dy: Tensor, *_: Tensor | None
) -> tuple[Tensor | None, ...]:
    values, scales, z, x, *tensors = saved
    wanted = [ctx.needs_input_grad[0], *ctx.needs_input_grad[2 : 3 + _WEIGHTS]]
    x = dy if ctx.settings.int8 else x  # which has the same shape and dtype
    if is_counting_flops():
        _report_backward(tensors[0].numel(), x.shape[1], ctx.settings, tensors[2:], wanted)
    gradients = experts_backward(dy, wanted, values, scales, z, x, *tensors, *ctx.settings)
    dx, *others = only_wanted(gradients, wanted)
    return dx, None, *others, *[None] * (_PACKS + len(ctx.settings))


experts.register_autograd(_differentiate_experts, setup_context=_keep_experts)
