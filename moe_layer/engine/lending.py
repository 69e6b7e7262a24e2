"""Lending's transfers: experts go to their borrowers, and their weight gradients come home.

A borrower keeps nothing between the directions, so backward sends the weights again. They travel
in int8 where only int8 products will read them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.counts import Call
from ..comm.header import Settings, exchange_status
from ..comm.transport import Handle
from ..kernels import PackedWeights, Stack, WeightList, Weights, shape_proxy, sum_dtype
from .arithmetic import Batch, ComputeConfig
from .loans import Loans
from .pack_cache import reused
from .weights import ExpertShard, ExpertWeights
from .wgrad import Returned

_blank_packs: dict[tuple[object, ...], PackedWeights] = {}


def lending_settings(shard: ExpertShard, config: ComputeConfig) -> Settings:
    """What decides the form in which experts and gradients travel. All ranks must agree on it."""
    weights = shard.weights
    dtypes = {str(shape_proxy(weight).dtype) for weight in weights if weight is not None}
    return {
        "backend": config.kernels.description,
        "recompute": config.options.recompute,
        "weights": " ".join(sorted(dtypes)),
        "released": _is_released(weights.down),
        "adapter_rank": 0 if weights.down_a is None else weights.down_a.shape[1],
        "trained": " ".join(weights.trained if torch.is_grad_enabled() else ()),
        "main_grad": shard.gradient_buffers is not None,
    }


class LendingPlan(NamedTuple):
    """A call's loans, with all that a rank needs to make their transfers even if its own experts
    have failed. A *blank* has the dtypes and shapes of what travels, but holds no expert."""

    loans: Loans
    local_experts: int
    # How many routes go to a borrowed expert: in each wave, and among those that bypass the waves.
    borrowed_in_waves: Sequence[int]
    borrowed_own: int
    blank_weights: Mapping[str, ExpertWeights]  # for each direction
    blank_gradients: Mapping[str, Tensor]  # of the trained weights

    @staticmethod
    def of(
        loans: Loans, in_waves: Sequence[int], own: int, shard: ExpertShard, config: ComputeConfig
    ) -> "LendingPlan":
        weights, gradients = shard.weights, {}
        with torch.no_grad():
            blanks = {way: to_lend(config, weights, [], way) for way in ("forward", "backward")}
        for name in weights.trained:
            blank = _rows(shape_proxy(getattr(weights, name)), [])
            # A caller that gives buffers for the gradients means to sum them in fp32.
            gradients[name] = blank.to(sum_dtype(blank.dtype)) if shard.gradient_buffers else blank
        return LendingPlan(loans, len(weights.down), in_waves, own, blanks, gradients)

    @property
    def borrowed_routes(self) -> int:
        return self.borrowed_own + sum(self.borrowed_in_waves)

    def split(self, batch: Batch, wave: int | None) -> tuple[Batch, Batch | None]:
        """The routes to this rank's own experts, and any to borrowed ones. Without a `wave`, the
        batch is of this rank's own tokens."""
        borrowed = self.borrowed_own if wave is None else self.borrowed_in_waves[wave]
        rows, experts = len(batch.routes), self.local_experts
        home = batch.of_experts(range(experts), slice(0, rows - borrowed))
        slots = range(experts, experts + sum(self.loans.borrowed_counts))
        return home, batch.of_experts(slots, slice(rows - borrowed, rows)) if borrowed else None

    def gradient_shapes(self) -> dict[str, Tensor]:
        """A `shape_proxy` for the gradient of each of the borrowed experts' trained weights."""
        count = sum(self.loans.borrowed_counts)
        blanks = self.blank_gradients.items()
        return {name: b.new_zeros(()).expand(count, *b.shape[1:]) for name, b in blanks}


def to_lend(
    config: ComputeConfig, weights: ExpertWeights, experts: Sequence[int], direction: str
) -> ExpertWeights:
    """Copies of some experts, in the form that their borrower's kernels read in that direction."""
    int8, recompute = config.options.int8, config.options.recompute

    def projection(weight: Weights, gated: bool) -> Weights:
        if _is_released(weight) or (direction == "forward" and int8.forward):
            return _packed(config, weight, experts, gated)
        source = weight.source if isinstance(weight, PackedWeights) else weight
        assert source is not None
        if int8.dgrad and not recompute:
            return _packed(config, source.mT, experts, gated=False).mT  # dgrad transposes it back
        return _rows(source, experts)

    gate_up, down, *others = weights
    return ExpertWeights(
        projection(gate_up, config.activation.gated),
        projection(down, gated=False),
        *(None if other is None else _rows(other, experts) for other in others),
    )


def _is_released(weight: Weights) -> bool:
    return isinstance(weight, PackedWeights) and weight.source is None


def _rows(stack: Stack, experts: Sequence[int]) -> Tensor:
    if not experts:
        return stack[0].new_empty(0, *stack.shape[1:])
    return torch.stack([stack[expert] for expert in experts])


def _with_experts(pack: PackedWeights, values: Tensor, scales: Tensor) -> PackedWeights:
    shape = torch.Size([len(values), *pack.shape[1:]])
    return replace(pack, values=values, scales=scales, shape=shape, source=None, fresh=None)


def _packed(
    config: ComputeConfig, weight: Weights, experts: Sequence[int], gated: bool
) -> PackedWeights:
    kernels, rotate = config.kernels, config.options.rotate
    if experts:
        weight = reused(kernels, weight, rotate, gated)
    if isinstance(weight, PackedWeights):
        return _with_experts(weight, _rows(weight.values, experts), _rows(weight.scales, experts))
    if experts:
        return kernels.pack(WeightList(tuple(weight[expert] for expert in experts)), rotate, gated)
    # Only a back end knows the shapes of its packs, so it is asked once, with one expert.
    first = weight[0]
    key = kernels.description, first.device, first.shape, first.dtype, rotate, gated
    if key not in _blank_packs:
        _blank_packs[key] = _packed(config, kernels.pack(first[None], rotate, gated), [], gated)
    return _blank_packs[key]


def _tensors(weights: ExpertWeights) -> Iterator[Any]:
    for weight in weights:
        if isinstance(weight, PackedWeights):
            yield from (weight.values, weight.scales)
        elif weight is not None:
            yield weight


def _zeros(blank: Tensor, experts: int) -> Tensor:
    return blank.new_zeros(experts, *blank.shape[1:])


def start_lending(
    call: Call, plan: LendingPlan, direction: str, lent: ExpertWeights | None
) -> Handle[ExpertWeights]:
    """Starts sending what `to_lend` gave, or zeros if this rank has failed to make it. Waiting
    gives the borrowed experts."""
    loans, blank = plan.loans, plan.blank_weights[direction]
    stand_ins = (_zeros(each, len(loans.lent)) for each in _tensors(blank))
    counts, phase = (loans.lent_counts, loans.borrowed_counts), f"{direction} lending"
    handles = [
        call.transport.all_to_all(tensor.contiguous(), *counts, phase, call.number)
        for tensor in (stand_ins if lent is None else _tensors(lent))
    ]

    def finish() -> ExpertWeights:
        arrived = (handle.wait() for handle in handles)

        def take(like: Weights | None) -> Any:
            if isinstance(like, PackedWeights):
                return _with_experts(like, next(arrived), next(arrived))
            return None if like is None else next(arrived)

        return ExpertWeights(*map(take, blank))

    return Handle(finish)


def start_returning(
    call: Call,
    plan: LendingPlan,
    gradients: Mapping[str, Tensor],
    wanted: bool,
    fault: Exception | None,
) -> Handle[Returned]:
    """Starts sending the borrowed experts' gradients home, or zeros in place of missing ones.
    Waiting gives those of the lent experts, each with its weight's name and its local expert.

    It raises if any rank had a `fault`, or if they disagree on whether this pass is to give weight
    gradients, since a borrower that has skipped them would leave its owner's incomplete.
    """
    loans, phase = plan.loans, "backward return of gradients"
    step = f"call {call.number}'s backward {'with' if wanted else 'without'} weight gradients"
    status, handles = exchange_status(call.transport, step, phase, fault), {}
    for name, blank in plan.blank_gradients.items():
        rows = gradients[name] if name in gradients else _zeros(blank, sum(loans.borrowed_counts))
        counts = loans.borrowed_counts, loans.lent_counts
        handles[name] = call.transport.all_to_all(rows, *counts, phase, call.number)

    def finish() -> Returned:
        arrived = {name: handle.wait() for name, handle in handles.items()}
        status.wait()
        return [
            (name, expert, gradient)
            for name, rows in arrived.items()
            for expert, gradient in zip(loans.lent, rows, strict=True)
        ]

    return Handle(finish)
