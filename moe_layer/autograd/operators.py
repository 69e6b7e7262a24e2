"""One rank's experts and grouped matmul as `torch.library` operators, for tracers to see.

No shape here depends on the routing, and an unwanted gradient is a tensor without elements. Eager
code calls the kernels directly, which costs less.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import checks
from ..comm.counts import GradNeeds
from ..comm.transport import GroupTransport
from ..engine.arithmetic import Batch, ComputeConfig, rows_in, without_autocast, z_dtype
from ..engine.options import Options
from ..engine.passes import BackwardPass, ForwardPass, SavedBatches
from ..engine.plan import plan_call
from ..engine.weights import ExpertShard, ExpertWeights
from ..kernels import Activation, Int8Rows, Kernels, PackedWeights, select
from ..kernels.flops import report_product
from ..torch_support import is_counting_flops
from .first_order import Saved, first_order
from .grouped_matmul import Product


def _padded(rows: Tensor, height: int) -> Tensor:
    return (F.pad(rows, (0, 0, 0, height - len(rows))) if len(rows) < height else rows).contiguous()


def _gradients_like(inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor]:
    pairs = zip(inputs, wanted, strict=True)
    return [t.new_empty(t.shape) if wants else inputs[0].new_empty(0) for t, wants in pairs]


def _only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradient if wants else None for gradient, wants in zip(gradients, wanted, strict=True)]


# The experts


class _Scalars(NamedTuple):
    """The scalar arguments of `experts` that follow the options."""

    curve: str
    gated: bool
    clamp: float | None
    offset: float
    local_experts: int
    expert_size: int
    layout: str  # of the packs, if there are any
    packed_dtype: Any  # of the weights that they were made from
    saves: bool  # what backward needs


_WEIGHTS = len(ExpertWeights._fields)
_PACKS = 6  # the values, scales and freshness of both projections
# The other options are strings.
_SCHEMA_TYPES = {bool: "bool", int: "SymInt", int | None: "SymInt?", float | None: "float?"}
_EXPERTS = (
    "Tensor x, Tensor expert_ids, Tensor probs, "
    + "".join(f"Tensor? {name}, " for name in ExpertWeights._fields)
    + "Tensor? gate_up_values, Tensor? gate_up_scales, Tensor? gate_up_fresh, "
    "Tensor? down_values, Tensor? down_scales, Tensor? down_fresh, "
    + "".join(f"{_SCHEMA_TYPES.get(t, 'str')} {n}, " for n, t in Options.__annotations__.items())
    + "str curve, bool gated, float? clamp, float offset, "
    "SymInt local_experts, SymInt expert_size, str layout, ScalarType packed_dtype, bool saves"
)


def run_experts(shard: ExpertShard, x: Tensor, expert_ids: Tensor, probs: Tensor) -> Tensor:
    """Spells the shard out as the operator's arguments."""
    weights, act = shard.weights, shard.activation
    floats: list[Any] = list(weights)
    packs: list[Tensor | None] = [None] * _PACKS
    layout, dtype = "", x.dtype
    for index, pack in enumerate(weights[:2]):
        if isinstance(pack, PackedWeights):
            floats[index], layout, dtype = pack.source, pack.layout, pack.dtype
            packs[3 * index : 3 * index + 3] = pack.values, pack.scales, pack.fresh
    local_experts, _, expert_size = weights.down.shape
    needed = x.requires_grad or probs.requires_grad or len(weights.trained) > 0
    activation = act.curve, act.gated, act.clamp, act.offset
    rest = local_experts, expert_size, layout, dtype, needed and torch.is_grad_enabled()
    if is_counting_flops():  # as if no slot were unused
        for weight in weights:
            if weight is not None and len(weight.shape) == 3:
                report_product(expert_ids.numel(), weight.shape)
    return experts(x, expert_ids, probs, *floats, *packs, *shard.options, *activation, *rest)[0]


def _settings(rest: Sequence[Any]) -> tuple[Options, _Scalars]:
    """From the arguments that follow x, the ids and the probs."""
    scalars, count = rest[_WEIGHTS + _PACKS :], len(Options._fields)
    return Options(*scalars[:count]), _Scalars(*scalars[count:])


def _shard(x: Tensor, rest: Sequence[Any]) -> ExpertShard:
    """The reverse of `run_experts`."""
    floats, packs, (options, s) = list(rest[:_WEIGHTS]), rest[_WEIGHTS:][:_PACKS], _settings(rest)
    activation = Activation(s.curve, s.gated, s.clamp, s.offset)
    z_size, hidden_size = activation.projections * s.expert_size, x.shape[1]
    sizes = [(z_size, hidden_size), (hidden_size, s.expert_size)] if s.layout else []
    for index, size in enumerate(sizes):
        values, scales, fresh = packs[3 * index : 3 * index + 3]
        form = torch.Size([s.local_experts, *size]), s.packed_dtype, s.layout, options.rotate
        gated = s.gated and index == 0
        floats[index] = PackedWeights(values, scales, *form, gated, floats[index], fresh=fresh)
    return ExpertShard(ExpertWeights(*floats), activation, options, GroupTransport(None, "moe"))


def _saved_like(x: Tensor, expert_ids: Tensor, options: Options, s: _Scalars) -> list[Tensor]:
    """x's int8 values, their scales, and z, with a row for every slot."""
    tokens = x.shape[0] if s.saves and options.int8.forward else 0
    rows = expert_ids.numel() if s.saves and not options.recompute else 0
    return [
        x.new_empty(tokens, x.shape[1], dtype=torch.int8),
        x.new_empty(tokens, dtype=torch.float32),
        x.new_empty(rows, s.expert_size * (1 + s.gated), dtype=z_dtype(x.dtype, options.int8)),
    ]


@torch.library.custom_op(
    "moe_layer::experts",
    mutates_args=(),
    schema=f"({_EXPERTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def experts(x: Tensor, expert_ids: Tensor, probs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """`moe`'s output, followed by what backward needs."""
    forward, (options, scalars) = (
        ForwardPass(_shard(x, rest), x, expert_ids, probs),
        _settings(rest),
    )
    batches = forward.run_experts(scalars.saves).own
    values, scales, z = _saved_like(x, expert_ids, options, scalars)
    if len(values) and isinstance(rows := forward.outgoing.rows, Int8Rows):
        values, scales = rows.values.contiguous(), rows.scales
    if len(z):
        pieces = [batch.z for _, batch in batches if batch.z is not None]
        z = _padded(pieces[0] if len(pieces) == 1 else torch.cat(pieces), len(z))
    y, _ = forward.wait_combine()
    assert y is not None
    return y, values, scales, z


@experts.register_fake
def _(x: Tensor, expert_ids: Tensor, probs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), *_saved_like(x, expert_ids, *_settings(rest))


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
    weights, activation, options, *_ = shard = _shard(x, rest)
    config = ComputeConfig(options.kernels(x.device, x.dtype), x.dtype, activation, options)
    weights = weights.without_stale_packs(config.kernels.description)
    plan = plan_call(shard, config, expert_ids, GradNeeds.NOTHING)
    needs = GradNeeds(GradNeeds.ROWS * wanted[0] | GradNeeds.PROBS * wanted[1])
    rows, batches = Int8Rows(values, scales, options.rotate) if options.int8.forward else x, []
    for tokens, routes in plan.own_batches(expert_ids):
        own_z, z = None if options.recompute else z[: len(routes)], z[len(routes) :]
        batch = Batch(rows_in(rows, tokens), routes, routes.pick(probs[tokens]), own_z)
        batches.append((tokens, batch))

    backward = BackwardPass(plan._replace(call=plan.call._replace(needs=needs)), dy, probs.shape[1])
    trained = [name for name, wants in zip(weights._fields, wanted[2:], strict=True) if wants]
    backward.run_experts(lambda: (weights, SavedBatches(batches, [])), trained)
    flat = iter(backward.finish_weight_gradients())
    by_weight = (None if isinstance(weight, PackedWeights) else next(flat) for weight in weights)
    gradients = *backward.wait_combine(), *by_weight
    return [x.new_empty(0) if gradient is None else gradient for gradient in gradients]


@experts_backward.register_fake
def _(dy: Tensor, wanted: Sequence[bool], *rest: Any) -> list[Tensor]:
    x, _, probs, *weights = rest[3:][: 3 + _WEIGHTS]
    return _gradients_like([x, probs, *weights], wanted)


def _report_backward(
    routes: int, hidden_size: int, ctx: Any, weights: Sequence[Any], wanted: Sequence[bool]
) -> None:
    """The main products, as if no slot were unused."""
    s, recompute = ctx.scalars, ctx.options.recompute
    z_size = s.expert_size * (1 + s.gated)
    report_product(routes * (wanted[0] + wanted[2] + recompute), (z_size, hidden_size))
    report_product(routes * (1 + wanted[3]), (hidden_size, s.expert_size))
    for factor, wants in zip(weights[4:_WEIGHTS], wanted[6:], strict=True):
        if factor is not None:
            report_product(routes * (1 + wants), factor.shape)


def _save_experts(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, *tensors = inputs[: 3 + _WEIGHTS + _PACKS]
    ctx.options, ctx.scalars = _settings(inputs[3:])
    ctx.mark_non_differentiable(output[1], output[3])  # the scales are `first_order`'s way to x
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], None if ctx.options.int8.forward else x, *tensors)


@first_order
def _differentiate_experts(
    ctx: Any, saved: Saved, dy: Tensor, *_: Tensor | None
) -> tuple[Tensor | None, ...]:
    values, scales, z, x, *tensors = saved
    wanted = [ctx.needs_input_grad[0], *ctx.needs_input_grad[2 : 3 + _WEIGHTS]]
    x = dy if ctx.options.int8.forward else x  # which has the same shape and dtype
    if is_counting_flops():
        _report_backward(tensors[0].numel(), x.shape[1], ctx, tensors[2:], wanted)
    settings = *ctx.options, *ctx.scalars
    gradients = experts_backward(dy, wanted, values, scales, z, x, *tensors, *settings)
    dx, *others = _only_wanted(gradients, wanted)
    return dx, None, *others, *[None] * (_PACKS + len(settings))


experts.register_autograd(_differentiate_experts, setup_context=_save_experts)


# The grouped matmul

_MATMUL = (
    "Tensor rows, Tensor weights, Tensor offsets, str backend, ScalarType dtype, "
    "str precision, bool rotate"
)


def _rows_to_pass(kernels: Kernels, rows: Tensor, offsets: Tensor) -> int:
    """Checks the counts. The host reads them only for kernels that take no spare rows."""
    if kernels.supports_padded_rows:
        checks.row_counts_on_device(offsets, len(rows))
        return len(rows)
    checks.row_counts(offsets.diff().tolist(), len(rows))
    return int(offsets[-1])


def _with_spare_zeros(kernels: Kernels, result: Tensor, offsets: Tensor, height: int) -> Tensor:
    if kernels.supports_padded_rows:
        is_spare = torch.arange(len(result), device=result.device) >= offsets[-1]
        result.masked_fill_(is_spare[:, None], 0)
    return _padded(result, height)


def run_grouped_matmul(rows: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    """The operator, counted as if no row were spare."""
    if is_counting_flops():
        report_product(len(rows), weights.shape)
    return grouped_matmul(rows, weights, *rest)


@torch.library.custom_op(
    "moe_layer::grouped_matmul", mutates_args=(), schema=f"({_MATMUL}) -> Tensor"
)
def grouped_matmul(
    rows: Tensor, weights: Tensor, offsets: Tensor, backend: Any, *how: Any
) -> Tensor:
    """Rows from offsets[-1] on are never read, and give zeros."""
    product = Product(select(backend, rows.device, rows.dtype), *how)
    with without_autocast(rows):
        operand = product.operand(rows[: _rows_to_pass(product.kernels, rows, offsets)])
        result = product.kernels.matmul(operand, weights, offsets, product.dtype)
    return _with_spare_zeros(product.kernels, result, offsets, len(rows))


@grouped_matmul.register_fake
def _(
    rows: Tensor, weights: Tensor, offsets: Tensor, backend: str, dtype: torch.dtype, *_: Any
) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[1], dtype=dtype)


@torch.library.custom_op(
    "moe_layer::grouped_matmul_backward",
    mutates_args=(),
    schema=f"(Tensor dy, bool[] wanted, {_MATMUL}) -> (Tensor, Tensor)",
)
def grouped_matmul_backward(
    dy: Tensor,
    wanted: Sequence[bool],
    rows: Tensor,
    weights: Tensor,
    offsets: Tensor,
    backend: Any,
    *how: Any,
) -> tuple[Tensor, Tensor]:
    product = Product(select(backend, rows.device, rows.dtype), *how)
    live = _rows_to_pass(product.kernels, rows, offsets)
    dy = dy[:live].to(product.backward_dtype(rows.dtype))
    drows, dweights = _gradients_like([rows, weights], [False, False])
    with without_autocast(rows):
        if wanted[0]:
            drows = product.input_gradient(dy, weights, offsets, rows.dtype)
            drows = _with_spare_zeros(product.kernels, drows, offsets, len(rows))
        if wanted[1]:
            dweights = product.weight_gradient(dy, product.operand(rows[:live]), offsets, weights)
    return drows, dweights.contiguous()


@grouped_matmul_backward.register_fake
def _(
    dy: Tensor, wanted: Sequence[bool], rows: Tensor, weights: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(_gradients_like([rows, weights], wanted))


def _save_matmul(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


@first_order
def _differentiate_matmul(ctx: Any, saved: Saved, dy: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:2]
    if is_counting_flops():
        report_product(sum(wanted) * len(dy), saved[1].shape)
    gradients = grouped_matmul_backward(dy, wanted, *saved, *ctx.settings)
    return *_only_wanted(gradients, wanted), None, *[None] * len(ctx.settings)


grouped_matmul.register_autograd(_differentiate_matmul, setup_context=_save_matmul)
