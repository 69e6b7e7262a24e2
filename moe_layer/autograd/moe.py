"""The whole expert computation as one split operator: the experts' work under a schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..comm.counts import GradNeeds
from ..comm.exchange import RoundTrip
from ..comm.per_route import PerRouteTrip
from ..comm.wire import Field
from ..engine import cost
from ..engine.arithmetic import Batch, ExpertsBackward, ExpertsForward
from ..engine.plan import CallPlan, Trip
from ..engine.weight_gradients import WeightGradients
from ..engine.weights import ExpertWeights, GradientBuffers, Layout
from ..kernels import Int8Rows, Routes, Rows, WeightList, sum_dtype
from .split import Tensors, without_autocast


def forward_alone(
    call: CallPlan,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    weights: ExpertWeights,
    keeps: bool,
) -> tuple[Tensor, Batch]:
    """One rank's forward pass outside autograd, which at small batches would take as long again."""
    compute, y = call.compute, x.new_zeros(x.shape, dtype=sum_dtype(x.dtype))
    parts = call.parts_alone(expert_ids, len(weights.down))
    with without_autocast(x):
        rows = compute.tokens_operand(x)
        kept = ExpertsForward(compute, weights, keeps).add(rows, probs, parts, y)
    return y.to(x.dtype), Batch(rows, kept)


class _Forward:
    """The `Work` of forward. Batch 0 is this rank's own, and the waves follow."""

    def __init__(
        self,
        call: CallPlan,
        x: Rows,
        expert_ids: Tensor,
        probs: Tensor,
        weights: ExpertWeights,
        y: Tensor,
    ) -> None:
        self._call, self._x, self._probs, self._y = call, x, probs, y
        self._local_experts = len(weights.down)
        self._experts = ExpertsForward(call.compute, weights, keeps=bool(call.needs))
        self._keeps_x = bool(call.needs) and call.compute.reads_x(call.trained)
        self._early: list[Routes] = []
        self._late: list[Routes] = []
        if call.has_own_batch and not call.waves:
            self._late = call.parts_alone(expert_ids, self._local_experts)
        elif call.has_own_batch:
            own = call.sort(expert_ids, self._local_experts)
            cut = int(len(own) * cost.EARLY_SHARE)
            self._early = own.between(0, cut).split(call.max_part_rows) if cut else []
            self._late = (own.between(cut, len(own)) if cut else own).split(call.max_part_rows)
        self.batches = [Batch(x if self._keeps_x and call.has_own_batch else None)]

    def before(self) -> None:
        if self._call.waves or self._call.exchange:
            self._experts.pack()
        self.batches[0].parts += self._experts.add(self._x, self._probs, self._early, self._y)

    def answer(self, wave: int, columns: list[Tensor]) -> list[Tensor]:
        call = self._call
        if call.exchange is None:
            expert_ids, *columns = columns
            routes = call.sort(expert_ids, self._local_experts)
        else:
            routes = call.exchange.plan.routes(wave)
        probs, *payload = columns
        x, parts = call.rows_of(*payload), routes.split(call.max_part_rows)
        if call.compute.batch_invariant:
            answers = self._y.new_empty(len(routes), self._y.shape[1], dtype=call.compute.dtype)
            kept = self._experts.put(x, probs, parts, answers)
        else:
            answers = self._y.new_zeros(payload[0].shape)
            kept = self._experts.add(x, probs, parts, answers)
        self.batches.append(Batch(x if self._keeps_x else None, kept))
        return [answers]

    def after(self) -> None:
        self.batches[0].parts += self._experts.add(self._x, self._probs, self._late, self._y)


class _Backward:
    """The `Work` of backward. Its answers are dx and dprobs, as far as any rank needs them."""

    def __init__(
        self,
        call: CallPlan,
        weights: ExpertWeights,
        buffers: Mapping[str, WeightList],
        batches: list[Batch],
        dy: Rows,
        sums: Tensors,
    ) -> None:
        self._call, self._batches, self._dy, self._sums = call, batches, dy, sums
        wanted = {name: getattr(weights, name) for name in call.trained}
        self._deferred = WeightGradients(call.compute, wanted, buffers, call.max_deferred_bytes)
        self._experts = ExpertsBackward(call.compute, weights, self._deferred)
        self.weight_gradients: dict[str, Tensor] = {}

    def before(self) -> None:
        if self._call.waves or self._call.exchange:
            self._experts.pack(wants_dx=self._sums[0] is not None)
        self._experts.add(self._batches[0], self._dy, *self._sums)

    def answer(self, wave: int, columns: list[Tensor]) -> list[Tensor]:
        dy, height, (dx, dprobs) = self._call.rows_of(*columns), len(columns[0]), self._sums
        if dprobs is not None and self._call.exchange is not None:
            dprobs = dprobs[:, :1]
        sums = [
            None if own is None else own.new_zeros(height, own.shape[1]) for own in (dx, dprobs)
        ]
        self._experts.add(self._batches[wave + 1], dy, *sums)
        return [answer for answer in sums if answer is not None]

    def after(self) -> None:
        self.weight_gradients = self._deferred.finish()


class MoeOperator:
    """A `SplitOperator` of (x, expert_ids, probs, *flat weights). Forward does all it can at the
    start and backward at the finish, so the caller's work lies beside forward's last transfer and
    backward's first: the two that the experts themselves can cover least."""

    def __init__(self, call: CallPlan, layout: Layout, buffers: GradientBuffers | None) -> None:
        self._call, self._layout, self._buffers = call, layout, buffers
        self.name, self.fingerprints = call.transport.name, call.fingerprints

    def _set_out(
        self,
        direction: str,
        rows: Rows,
        routing: tuple[Tensor, Tensor] | None,
        row_sums: Tensor | None,
        route_sums: Tensor | None,
    ) -> None:
        """Sends rows, in forward with their ids and probs. Answers go to the sums given."""
        call = self._call
        self._trip: Trip
        if call.exchange is not None:
            probs = None if routing is None else routing[1]
            self._trip = call.exchange.trip(direction, rows, probs, row_sums, route_sums)
        else:
            columns = [] if routing is None else [routing[0].int(), routing[1]]
            columns += [rows.values, rows.scales[:, None]] if isinstance(rows, Int8Rows) else [rows]
            sums = [each for each in (row_sums, route_sums) if each is not None]
            fields = [
                Field(call.compute.dtype if s is row_sums else s.dtype, s.shape[1]) for s in sums
            ]
            per_route = call.compute.batch_invariant and routing is not None
            self._trip = (PerRouteTrip if per_route else RoundTrip)(
                call.transport, call.compute.kernels, call.waves, direction, columns, fields, sums
            )
        self._trip.send(0)

    def start(self, inputs: Sequence[Any]) -> Tensors:
        x, expert_ids, probs, *rest = inputs
        call, compute = self._call, self._call.compute
        weights = ExpertWeights.unflatten(iter(rest), self._layout)
        rows = compute.tokens_operand(x)
        y = x.new_zeros(x.shape, dtype=sum_dtype(x.dtype))
        self._set_out("forward", rows, (expert_ids, probs), y, None)
        work = _Forward(call.on(self._trip, weights.gate_up), rows, expert_ids, probs, weights, y)
        call.run(self._trip, work)

        self._top_k = probs.shape[1]
        self._parts = [len(batch.parts) for batch in work.batches]
        if not call.needs:
            return ()
        return [*rest, *(tensor for batch in work.batches for tensor in batch.flatten())]

    def finish(self) -> Sequence[Tensor]:
        self._trip.collect()
        (y,) = self._trip.sums
        del self._trip
        return [y.to(self._call.compute.dtype)]

    def start_backward(self, gradients: Sequence[Tensor]) -> None:
        (dy,) = gradients
        wide, needs = sum_dtype(dy.dtype), self._call.needs
        dx = dy.new_zeros(dy.shape, dtype=wide) if GradNeeds.ROWS in needs else None
        dprobs = (
            dy.new_zeros(len(dy), self._top_k, dtype=wide) if GradNeeds.PROBS in needs else None
        )
        rows = self._call.compute.gradient_operand(dy)
        self._set_out("backward", rows, None, dx, dprobs)
        self._started = len(dy), rows, dx, dprobs

    def finish_backward(self, kept: Sequence[Any]) -> Tensors:
        call, trip, (tokens, dy, dx, dprobs) = self._call, self._trip, self._started
        del self._trip, self._started
        tensors = iter(kept)
        weights = ExpertWeights.unflatten(tensors, self._layout)
        buffers = self._buffers() if self._buffers else {}
        tables = [(tokens, self._top_k), *call.wave_tables(self._top_k)]
        batches = [
            Batch.unflatten(tensors, parts, table, call.compute.rotate)
            for parts, table in zip(self._parts, tables, strict=True)
        ]
        work = _Backward(
            call.on(trip, weights.down.mT), weights, buffers, batches, dy, (dx, dprobs)
        )
        call.run(trip, work)
        trip.collect()
        dx = None if dx is None else dx.to(call.compute.dtype)
        return [dx, None, dprobs, *weights.flat_gradients(work.weight_gradients, buffers)]
