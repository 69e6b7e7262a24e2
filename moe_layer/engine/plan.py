"""Planning one call of `moe`: agreeing with the other ranks, and choosing a schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..comm import ascend, schedules
from ..comm.counts import GradNeeds, Traffic, Wave, agree
from ..comm.exchange import RoundTrip
from ..comm.header import Settings, sharing_faults
from ..comm.per_route import token_waves
from ..comm.transport import Transport
from ..kernels import Int8Rows, PackedWeights, Routes, Rows, Weights
from . import cost
from .compute_config import ComputeConfig
from .cost import cost_inputs
from .weights import ExpertWeights

Trip = RoundTrip | ascend.RouteTrip


@dataclass(frozen=True)
class CallPlan:
    """What forward and backward of one call share. It holds no large tensor."""

    transport: Transport
    compute: ComputeConfig
    strategy: str
    waves: Sequence[Wave]
    fingerprints: tuple[int, ...]
    needs: GradNeeds  # of any rank
    trained: tuple[str, ...]  # this rank's weights that need gradients
    max_part_rows: int | None
    max_deferred_bytes: int | None
    # The device's own, in place of `waves`. It delivers a sorted row for each route.
    exchange: ascend.Exchange | None = None

    @property
    def has_own_batch(self) -> bool:
        """Under `alltoall` or `batch_invariant`, a rank's own tokens are part of the waves."""
        in_waves = self.strategy == "alltoall" or self.compute.batch_invariant
        return self.exchange is None and not (self.waves and in_waves)

    def wave_tables(self, top_k: int) -> list[tuple[int, int]]:
        """The shape of each wave's table of routes."""
        if self.exchange is not None:
            return [(height, 1) for height in self.exchange.plan.heights]
        return [(sum(wave.receive_counts), top_k) for wave in self.waves]

    def sort(self, expert_ids: Tensor, local_experts: int) -> Routes:
        """The routes to this rank's experts."""
        first, kernels = self.transport.rank * local_experts, self.compute.kernels
        local_ids = expert_ids - first if first else expert_ids
        # Across ranks most slots are for other ranks' experts, and the host reads counts anyway.
        return kernels.sort_routes(local_ids, local_experts, spare=self.transport.size == 1)

    def parts_alone(self, expert_ids: Tensor, local_experts: int) -> list[Routes]:
        """A lone rank's routes. A sum in k order needs all of a token's routes in one part."""
        (tokens, top_k), most = expert_ids.shape, self.max_part_rows
        if not self.compute.batch_invariant or most is None or tokens * top_k <= most:
            return self.sort(expert_ids, local_experts).split(most)
        parts, step = [], max(1, most // top_k)
        for first in range(0, tokens, step):
            routes = self.sort(expert_ids[first : first + step], local_experts)
            parts.append(Routes(routes.order + first * top_k, routes.offsets, tokens, top_k))
        return [part for part in parts if len(part)]

    def rows_of(self, values: Tensor, scales: Tensor | None = None) -> Rows:
        """From their columns on the wire."""
        return values if scales is None else Int8Rows(values, scales[:, 0], self.compute.rotate)

    def on(self, trip: Trip, first_weights: Weights) -> "CallPlan":
        """With the kernels for the rows that a trip delivers."""
        if isinstance(trip, RoundTrip):
            return self
        return replace(self, compute=replace(self.compute, kernels=trip.kernels(first_weights)))

    def run(self, trip: Trip, work: schedules.Work) -> None:
        if self.exchange is not None:
            schedules.in_turn(trip, work)
        else:
            (schedules.SCHEDULES[self.strategy] if self.waves else schedules.alone)(trip, work)


def _ascend_candidate(
    transport: Transport,
    compute: ComputeConfig,
    strategy: schedules.Strategy,
    expert_ids: Tensor,
    weights: ExpertWeights,
) -> ascend.Candidate | None:
    if compute.batch_invariant:
        return None  # the vendor's exchanges have their own order of summing
    experts, z_size, hidden_size = weights.gate_up.shape
    top_k = expert_ids.shape[1]
    shape = ascend.Shape(
        transport.size, experts, top_k, hidden_size, z_size, compute.dtype, compute.int8
    )
    packed = any(isinstance(weight, PackedWeights) for weight in weights)
    plain = not packed and weights.down_bias is None and weights.down_a is None
    return ascend.Candidate.of(transport, compute.kernels, strategy, shape, expert_ids, plain)


def plan_call(
    transport: Transport,
    compute: ComputeConfig,
    strategy: schedules.Strategy,
    workspace_bytes: int,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    weights: ExpertWeights,
    settings: Settings,
) -> CallPlan:
    """Agrees with the other ranks on who gets what, and on a schedule."""
    trained = weights.trained
    needs = GradNeeds.of(x, probs, weights=bool(trained))
    local_experts, hidden_size, expert_size = weights.down.shape
    candidate = None
    if transport.size > 1:
        with sharing_faults(transport):
            candidate = _ascend_candidate(transport, compute, strategy, expert_ids, weights)
            offer = candidate is not None and candidate.offer()
        settings = {**settings, **candidate.settings} if candidate else settings
        plan = agree(transport, expert_ids, local_experts, needs, settings, offer)
        needs, traffic, fingerprints = plan.needs, plan.traffic, plan.fingerprints
    else:
        routes = expert_ids.numel()
        needs = needs if torch.is_grad_enabled() else GradNeeds.NOTHING
        plan, traffic, fingerprints = None, Traffic(1, routes, routes, 0, 0, routes), ()

    sizes = cost_inputs(
        hidden_size,
        expert_size,
        compute.activation.projections,
        local_experts,
        expert_ids.shape[1],
        compute.dtype,
        compute.precision,
        compute.batch_invariant,
    )
    if plan is not None and compute.batch_invariant:
        traffic = traffic._replace(most_copies=plan.most_tokens * expert_ids.shape[1])
    machine = cost.machine_for(x.device.type)
    if candidate is not None and plan is not None:
        # There, every route travels as a copy of its own.
        unshared = traffic._replace(most_copies=traffic.most_routes)
        fits = cost.unbounded_bytes(sizes, unshared) <= workspace_bytes
        if exchange := candidate.exchange(plan, fits):
            common = transport, compute, strategy, (), fingerprints, needs, trained
            return CallPlan(*common, None, None, exchange)
    never_blocks = candidate is not None and plan is not None and ascend.prefers_overlap(plan)
    choice, _ = cost.choose(strategy, sizes, traffic, machine, workspace_bytes, never_blocks)
    waves: Sequence[Wave] = ()
    share = cost.workspace_share(workspace_bytes) if choice.strategy == "fused" else None
    if plan is not None and compute.batch_invariant:
        wave_rows = None if share is None else share // sizes.transient_per_copy
        waves = token_waves(transport, plan, expert_ids, choice.waves, wave_rows)
    elif plan is not None:
        blocking = choice.strategy == "alltoall"
        waves = [plan.everything] if blocking else plan.remote_waves(choice.waves)
    part_rows = None if share is None else max(1, share // sizes.transient_per_route)
    return CallPlan(
        transport, compute, choice.strategy, waves, fingerprints, needs, trained, part_rows, share
    )
