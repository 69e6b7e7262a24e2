"""One direction of one call, in three steps: start the dispatch, run the experts, wait for combine.

The autograd stages make those steps, and so does the compiled operator. On a lone rank there is no
exchange, and only the second step has work to do.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.counts import Call, GradNeeds
from ..comm.exchange import Arrival, Exchange, ExchangePlan, Outgoing, Sums, Total
from ..comm.header import exchange_status, owing_transfers, sharing_faults
from ..comm.schedules import SCHEDULES
from ..comm.transport import Handle
from ..kernels import Kernels, Rows, TokenSums, Weights, sum_dtype
from ..kernels.custom_activation import for_activation
from ..kernels.flops import counted
from ..torch_support import span
from . import cost
from .arithmetic import (
    Batch,
    ComputeConfig,
    ExpertsBackward,
    ExpertsForward,
    rows_in,
    without_autocast,
)
from .lending import start_lending, start_returning, to_lend
from .pack_cache import is_keeping
from .plan import CallPlan, plan_call
from .weights import ExpertShard, ExpertWeights, GradientBuffers
from .wgrad import Returned, WeightGradients


class Combined(NamedTuple):
    """Finished `Sums`, with their rows in the tokens' dtype."""

    rows: Tensor | None
    probs: Tensor | None


class Transfer:
    """The transfers of one direction, and the sums that they end in.

    `dispatch_v2` and `combine_v2` use it as it is, with their caller's experts in between.
    """

    def __init__(
        self,
        call: Call,
        plan: ExchangePlan | None,
        direction: str,
        outgoing: Outgoing | None,
        sums: Sums,
        dtype: torch.dtype,
    ) -> None:
        self.call, self.sums, self._dtype = call, sums, dtype
        self._step = f"call {call.number}'s {direction}"
        self.exchange: Exchange | None = None
        if plan is not None:
            with owing_transfers(call.transport):
                self.exchange = plan.open(direction, outgoing, sums)

    def start_dispatch(self) -> None:
        if self.exchange is not None:
            with owing_transfers(self.call.transport):
                self.exchange.start_dispatch(0)

    def wait_combine(self) -> Combined:
        if self.exchange is not None:
            self.exchange.wait_combine()
        rows, probs = self.sums
        if isinstance(rows, TokenSums):
            rows = rows.result()
        return Combined(None if rows is None else rows.to(self._dtype), probs)


@contextmanager
def opening_backward(call: Call, leg: str) -> Iterator[None]:
    """For the code before a backward pass's first transfer, which is its `leg`. At the block's end,
    all ranks are known to be in this call's backward, and to have got that far."""
    step, phase = f"call {call.number}'s backward {leg}", f"backward {leg}"
    with sharing_faults(call.transport, step, phase):
        yield
        if call.transport.size > 1:
            exchange_status(call.transport, step, phase).wait()


def gradient_sums(
    kernels: Kernels, like: Tensor, tokens: int, top_k: int, needs: GradNeeds, wide: torch.dtype
) -> Sums:
    """For dx and dprobs, as far as any rank needs them. `like` is as wide as a token."""
    dx = None
    if GradNeeds.ROWS in needs:
        (dx := kernels.token_sums(like, tokens, like.shape[1])).reserve()
    dprobs = like.new_zeros(tokens, top_k, dtype=wide) if GradNeeds.PROBS in needs else None
    return Sums(dx, dprobs)


class _Pass(Transfer):
    """A transfer with our experts inside. A subclass is the `ExpertWork` of its schedule.

    If the experts fail on one rank, say for lack of memory, that rank still makes every transfer
    that the others count on. A last header tells them, and all raise.
    """

    _experts: ExpertsForward | ExpertsBackward
    _borrowing: Handle[ExpertWeights]

    def __init__(self, plan: CallPlan, direction: str, outgoing: Outgoing, sums: Sums) -> None:
        super().__init__(plan.call, plan.exchange, direction, outgoing, sums, plan.config.dtype)
        self.plan, self.outgoing, self._phase = plan, outgoing, f"{direction} combine"
        self._direction = direction
        self._fault: Exception | None = None
        self._status: Handle[None] | None = None
        if isinstance(sums.rows, TokenSums):
            sums.rows.max_held_bytes = plan.max_held_bytes

    def _config_for(self, first_weights: Weights) -> ComputeConfig:
        kernels = self.plan.config.kernels
        kernels.limit_kept_memory(self.plan.config.options.workspace_bytes)
        if self.exchange is not None:
            kernels = self.exchange.kernels(kernels, first_weights)
        self._kernels = for_activation(kernels, self.plan.config.activation)
        return self.plan.config._replace(kernels=counted(self._kernels))

    def _leaving_room(self, config: ComputeConfig) -> ComputeConfig:
        return config._replace(kernels=counted(self._kernels.beside_transfers()))

    @contextmanager
    def _beside_transfers(self, in_flight: bool = True) -> Iterator[None]:
        """For the experts' work while rows may be travelling."""
        usual = self._experts.config
        if in_flight or self.plan.lending is not None:
            self._experts.config = self._leaving_room(usual)
        try:
            yield
        finally:
            self._experts.config = usual

    def _run_schedule(self, weights: ExpertWeights | None) -> None:
        """Lent experts set out behind the first wave, and the routes to a rank's own experts cover
        them. `weights` is None if this rank has failed already."""
        assert self.plan.exchange is not None
        assert self.exchange is not None
        lending, lent = self.plan.lending, None
        with owing_transfers(self.call.transport):
            if lending is not None:
                with self._deferring_faults(), span(f"{self._direction} weights to lend"):
                    if weights is not None:
                        config = self._leaving_room(self.plan.config)
                        lent = to_lend(config, weights, lending.loans.lent, self._direction)
                self._borrowing = start_lending(self.call, lending, self._direction, lent)
                del lent
            SCHEDULES[self.plan.exchange.schedule](self.exchange, self)  # type: ignore[arg-type]
            if lending is not None:
                self._borrowing.wait()  # a lender's copies are held until then
                del self._borrowing

    def _split(self, batch: Batch, wave: int | None = None) -> tuple[Batch, Batch | None]:
        """As `LendingPlan.split`."""
        return (batch, None) if self.plan.lending is None else self.plan.lending.split(batch, wave)

    def _wave_sums(self, like: Tensor, shape: tuple[int, int]) -> TokenSums:
        """Within a bounded workspace, they hold the outputs of only one part."""
        sums = self._kernels.token_sums(like, *shape)
        sums.max_held_bytes = None if self.plan.max_held_bytes is None else 0
        return sums

    @contextmanager
    def _deferring_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            traceback.clear_frames(fault.__traceback__)  # whose tensors may fill the memory
            self._fault = self._fault or fault

    def _outcome(self, wave: int, results: list[Total] | None) -> list[Total]:
        """What a wave's combine sends: its results, or NaN if there are none."""
        assert self.exchange is not None
        if wave == self.exchange.waves - 1:
            step = f"the end of {self._step}"
            self._status = exchange_status(self.call.transport, step, self._phase, self._fault)
        if results is not None:
            return results
        dtype = sum_dtype(self._dtype)
        device = next((each.device for each in self.sums if each is not None), None)
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        return [nan.expand(shape) for shape in self.exchange.result_shapes(wave)]

    def _raise_deferred_fault(self) -> None:
        if (fault := self._fault) is not None:
            self._fault = None
            with suppress(Exception):  # the last header, which tells of this very fault
                self.wait_combine()
            raise fault

    def wait_combine(self) -> Combined:
        if self._status is not None and self.exchange is not None:
            self.exchange.wait_combine()
            self._status.wait()
        return super().wait_combine()


class SavedBatches(NamedTuple):
    """What backward needs of forward's tokens."""

    own: list[tuple[slice, Batch]]  # each with the run of this rank's tokens that it is of
    received: list[Batch]  # one for each wave

    @property
    def batches(self) -> list[Batch]:
        return [*(batch for _, batch in self.own), *self.received]

    def flatten(self) -> tuple[list[Tensor | None], "BatchLayout"]:
        batches = self.batches
        tables = [(batch.routes.num_tokens, batch.routes.top_k) for batch in batches]
        tensors = [tensor for batch in batches for tensor in batch.flatten()]
        return tensors, BatchLayout([tokens for tokens, _ in self.own], tables)


class BatchLayout(NamedTuple):
    """All of `SavedBatches` but its tensors."""

    own_tokens: list[slice]
    tables: list[tuple[int, int]]

    def unflatten(self, tensors: Iterator[Tensor], rotated: bool) -> SavedBatches:
        batches = [Batch.unflatten(tensors, table, rotated) for table in self.tables]
        own = list(zip(self.own_tokens, batches, strict=False))
        return SavedBatches(own, batches[len(own) :])


class ForwardPass(_Pass):
    """Making one is the count exchange. The tensors have been checked."""

    _experts: ExpertsForward
    _borrowed_experts: ExpertsForward | None = None

    def __init__(self, shard: ExpertShard, x: Tensor, expert_ids: Tensor, probs: Tensor) -> None:
        kernels = shard.options.kernels(x.device, x.dtype)
        config = ComputeConfig(kernels, x.dtype, shard.activation, shard.options)
        self.weights = shard.weights.without_stale_packs(kernels.description)
        self.top_k = expert_ids.shape[1]
        if shard.options.int8.forward and not is_keeping():
            # On average a rank computes as many routes as it has itself.
            kernels.check_packing(self.weights.gate_up, expert_ids.numel())
        self.trained, self.gradient_buffers = self.weights.trained, shard.gradient_buffers
        needs = GradNeeds.of(x, probs, weights=bool(self.trained))
        # The largest buffer comes first: a rank that has no room for it can still tell the others.
        self._like, self._y = x.new_empty(0), kernels.token_sums(x, *x.shape)
        self._y.reserve()
        plan = plan_call(shard._replace(weights=self.weights), config, expert_ids, needs)
        if plan.lending is not None:
            expert_ids = plan.lending.loans.expert_ids
        with without_autocast(x), owing_transfers(shard.transport):
            outgoing = Outgoing(config.forward_operand(x.detach()), expert_ids, probs.detach())
            super().__init__(plan, "forward", outgoing, Sums(self._y))
        self._saved = SavedBatches([], [])

    def run_experts(self, saves: bool) -> SavedBatches:
        """Leaves the last combine in flight. `saves` says whether a backward pass will follow."""
        config = self._config_for(self.weights.gate_up)
        self._experts = experts = ExpertsForward(config, self.weights, saves)
        with without_autocast(self._like):
            if self.plan.exchange is None or self.exchange is None:
                self._sort_own_routes()
                if len(self._saved.own) > 1:
                    experts.convert_weights()
                for tokens, batch in self._saved.own:
                    experts.add(batch, self._y, tokens)
            else:
                self._run_schedule(self.weights)
                self._borrowed_experts = None
                self._raise_deferred_fault()
        (own, received), self._saved = self._saved, SavedBatches([], [])
        del self._experts
        if config.options.recompute or {"gate_up", "gate_up_a", "gate_up_b"} & {*self.trained}:
            return SavedBatches(own, received)
        own = [(tokens, batch._replace(x=None)) for tokens, batch in own]
        return SavedBatches(own, [batch._replace(x=None) for batch in received])

    def _sort_own_routes(self) -> None:
        x, expert_ids, probs = self.outgoing
        assert expert_ids is not None
        assert probs is not None
        for tokens, routes in self.plan.own_batches(expert_ids):
            batch = self._experts.batch(rows_in(x, tokens), probs[tokens], routes)
            self._saved.own.append((tokens, batch))

    def _borrowed(self) -> ExpertsForward:
        """Waits for their weights."""
        if self._borrowed_experts is None:
            self._borrowed_experts = self._experts.with_weights(self._borrowing.wait())
        return self._borrowed_experts

    def _run_own_routes(self, early: bool) -> None:
        for tokens, batch in self._saved.own:
            home, borrowed = self._split(batch)
            cut = min(int(len(batch.routes) * cost.EARLY_SHARE), len(home.routes))
            rows = range(cut) if early else range(cut, len(home.routes))
            self._experts.add(home, self._y, tokens, rows)
            if borrowed is not None and not early:
                self._borrowed().add(borrowed, self._y, tokens)

    def overlap_dispatch(self) -> None:
        with self._deferring_faults(), self._beside_transfers():
            self._experts.convert_weights()
            self._sort_own_routes()
            self._run_own_routes(early=True)

    def compute(self, wave: int, arrival: Arrival) -> Sequence[Total]:
        assert self.exchange is not None
        assert arrival.probs is not None
        assert arrival.routes is not None
        results: list[Total] | None = None
        if self._fault is None:
            with self._deferring_faults(), self._beside_transfers(self.exchange.waves > 1):
                batch = self._experts.batch(arrival.rows, arrival.probs, arrival.routes)
                outputs = self._outputs(batch, wave, *self.exchange.result_shapes(wave))
                if self.call.needs:
                    self._saved.received.append(batch)
                results = [outputs]
        return self._outcome(wave, results)

    def _outputs(self, batch: Batch, wave: int, shape: tuple[int, int]) -> Total:
        home, borrowed = self._split(batch, wave)
        if self.plan.config.options.batch_invariant:  # a row for each route, by token and then by k
            rows, places = self._like.new_empty(shape), batch.routes.order.argsort().argsort()
            self._experts.put(home, rows, places[: len(home.routes)])
            if borrowed is not None:
                self._borrowed().put(borrowed, rows, places[len(home.routes) :])
            return rows
        self._experts.add(home, sums := self._wave_sums(self._like, shape))
        if borrowed is not None:
            self._borrowed().add(borrowed, sums)
        return sums

    def overlap_combine(self) -> None:
        if self._fault is None:
            with self._deferring_faults(), self._beside_transfers():
                self._run_own_routes(early=False)


class BackwardPass(_Pass):
    """The dgrad of a call. Its wgrad waits in `weight_gradients`, to cover the last combine."""

    _experts: ExpertsBackward
    _borrowed_experts: ExpertsBackward | None = None
    _borrowed_gradients: WeightGradients | None = None
    _returning: Handle[Returned] | None = None  # the lent experts' gradients

    def __init__(self, plan: CallPlan, dy: Tensor, top_k: int) -> None:
        with without_autocast(dy):
            with opening_backward(plan.call, "dispatch"):
                kernels, wide = plan.config.kernels, sum_dtype(dy.dtype)
                sums = gradient_sums(kernels, dy, len(dy), top_k, plan.call.needs, wide)
                rows = plan.config.dgrad_operand(dy)
            super().__init__(plan, "backward", Outgoing(rows), sums)
        self._like = dy.new_empty(0)
        self.has_run = False
        self.weight_gradients: WeightGradients | None = None

    def run_experts(
        self,
        load: Callable[[], tuple[ExpertWeights, SavedBatches]],
        trained: Sequence[str],
        buffers: GradientBuffers | None = None,
        may_flush: bool = True,
    ) -> None:
        """`load` gives what forward saved, and `trained` names the weights whose wgrad is wanted.
        Unless `may_flush`, none of that is computed here, however much memory its operands take."""
        self.has_run, self._wants_wgrad, weights = True, bool(trained), None
        with self._deferring_faults():
            saved_weights, self._saved = load()
            config = self._config_for(saved_weights.down.mT)
            self._plan_wgrad(config, saved_weights, trained, buffers, may_flush)
            assert self.weight_gradients is not None
            self._experts = ExpertsBackward(config, saved_weights, self.weight_gradients)
            weights = saved_weights
        with without_autocast(self._like):
            if self.exchange is not None:
                self._run_schedule(weights)
                self._borrowed_experts = self._borrowed_gradients = None
            elif self._fault is None:
                self._run_own_routes()
        self._raise_deferred_fault()
        del self._saved, self._experts

    def _plan_wgrad(
        self,
        config: ComputeConfig,
        weights: ExpertWeights,
        trained: Sequence[str],
        buffers: GradientBuffers | None,
        may_flush: bool,
    ) -> None:
        plan, lending, options = self.plan, self.plan.lending, config.options
        overlaps = plan.exchange is not None and plan.exchange.schedule != "alltoall"
        kernels = (self._leaving_room(config) if overlaps or lending else config).kernels
        max_bytes = plan.max_deferred_bytes
        routes = sum(len(batch.routes) for batch in self._saved.batches)
        if lending is not None and (borrowed := lending.borrowed_routes):
            shapes = weights._replace(**lending.gradient_shapes())
            share = max_bytes and max_bytes * borrowed // routes
            self._borrowed_gradients = WeightGradients(
                kernels, options, shapes, trained, None, share, borrowed
            )
            max_bytes, routes = max_bytes and max_bytes - (share or 0), routes - borrowed
        self.weight_gradients = WeightGradients(
            kernels, options, weights, trained, buffers, max_bytes if may_flush else None, routes
        )

    def _borrowed(self) -> ExpertsBackward:
        """Waits for their weights."""
        if self._borrowed_experts is None:
            assert self._borrowed_gradients is not None
            config, weights = self._experts.config, self._borrowing.wait()
            self._borrowed_experts = ExpertsBackward(config, weights, self._borrowed_gradients)
            self._borrowed_experts.convert_weights(wants_dx=self.sums.rows is not None)
        return self._borrowed_experts

    def _run_own_routes(self, to_borrowed: bool = False) -> None:
        dy: Rows = self.outgoing.rows
        dx, dprobs = self.sums
        assert not isinstance(dx, Tensor)
        for tokens, batch in self._saved.own:
            home, borrowed = self._split(batch)
            if not to_borrowed:
                self._experts.add(home, rows_in(dy, tokens), dx, dprobs, tokens)
            elif borrowed is not None:
                self._borrowed().add(borrowed, rows_in(dy, tokens), dx, dprobs, tokens)

    def overlap_dispatch(self) -> None:
        if self._fault is None:
            with self._deferring_faults(), self._beside_transfers():
                self._experts.convert_weights(wants_dx=self.sums.rows is not None)
                self._run_own_routes()

    def compute(self, wave: int, arrival: Arrival) -> Sequence[Total]:
        assert self.exchange is not None
        results: list[Total] | None = None
        if self._fault is None:
            with self._deferring_faults(), self._beside_transfers(self.exchange.waves > 1):
                shapes, (rows, probs) = self.exchange.result_shapes(wave), self.sums
                dx = None if rows is None else self._wave_sums(self._like, shapes[0])
                dprobs = None if probs is None else probs.new_zeros(shapes[-1])
                home, borrowed = self._split(self._saved.received[wave], wave)
                self._experts.add(home, arrival.rows, dx, dprobs)
                if borrowed is not None:
                    self._borrowed().add(borrowed, arrival.rows, dx, dprobs)
                results = [each for each in (dx, dprobs) if each is not None]
        return self._outcome(wave, results)

    def overlap_combine(self) -> None:
        """Finishes with the borrowed experts. Their gradients go home under the wgrad of this
        rank's own experts, which follows as a stage of its own."""
        if (lending := self.plan.lending) is None:
            return
        gradients = {}
        if self._fault is None and self._borrowed_gradients is not None:
            with self._deferring_faults(), self._beside_transfers():
                self._run_own_routes(to_borrowed=True)
                gradients = self._borrowed_gradients.sums()
        if lending.blank_gradients:
            wanted, fault = self._wants_wgrad, self._fault
            self._returning = start_returning(self.call, lending, gradients, wanted, fault)

    def wait_combine(self) -> Combined:
        combined = super().wait_combine()
        if self._returning is not None and not self._wants_wgrad:
            self._returning.wait()  # which raises if another rank wants them
        return combined

    def finish_weight_gradients(self) -> list[Tensor | None]:
        gradients, self.weight_gradients = self.weight_gradients, None
        if gradients is None:
            raise RuntimeError(
                f"{self.call.transport.name}: this backward pass has given its weight gradients "
                "already; start again from the layer's output"
            )
        returning, self._returning = self._returning, None
        with without_autocast(self._like):
            return gradients.finish() if returning is None else gradients.finish(returning.wait)
