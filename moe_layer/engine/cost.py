"""The cost model: a simulation of the real schedules, with one link and a few rates.

It reads nothing but its arguments and the table below, so all ranks choose alike.
"""

import logging
import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ..comm.counts import Traffic
from ..comm.schedules import SCHEDULES, Strategy
from ..kernels import Precision, sum_dtype
from ..kernels.wire import Field, row_bytes, row_fields
from .options import PRECISIONS

# The share of a rank's own routes that forward computes while tokens arrive. The rest covers the
# combine, which takes twice the bytes.
EARLY_SHARE = 1 / 3
# `auto` pays at most this share of a step for overlap, in case the link turns out to be fast.
MAX_OVERHEAD = 0.04
# `auto` cannot know the link, so it plans for one whose transfers take this share of the compute.
PLANNED_WIRE_SHARE = 1 / 3
_WAVES = (2, 3, 4, 6, 8)

_log = logging.getLogger("moe_layer")


class Machine(NamedTuple):
    """What one rank achieves."""

    int8_ops: float  # per second
    float_ops: float
    weights_per_second: float  # read once more, and laid out for a matmul
    wave_seconds: float  # launching one more wave's kernels and transfers, per direction
    is_gpu: bool = False  # whose kernels keep other values between them than a CPU's or an NPU's
    library_share: float = 0.0  # of the device, left to the collective library beside a transfer


MACHINES = {
    "cpu": Machine(145e9, 82e9, 3.5e9, 1e-3),  # one Zen 3 core at the benchmarks' shapes
    # An H100's class, assumed. 16 of its 132 multiprocessors are left to NCCL.
    "accelerator": Machine(800e12, 450e12, 1e12, 0.1e-3, True, 16 / 132),
}
_OTHER_ACCELERATOR = MACHINES["accelerator"]._replace(is_gpu=False, library_share=0.0)


class CostInputs(NamedTuple):
    """What a layer's shape and dtype make of one copy or one route. Memory is in bytes."""

    legs: tuple[int, int, int, int]  # per copy: out and back in forward, then in backward
    int8: bool
    int8_backward: bool
    weights_per_expert: int
    local_experts: int
    transient_per_copy: int
    transient_per_route: int
    kept_per_route: int
    # Whether forward's combine has a row for each route. A rank's own routes then go in the waves.
    per_route: bool = False


class Choice(NamedTuple):
    strategy: str
    waves: int = 1

    def __str__(self) -> str:
        return f"fused in {self.waves} waves" if self.strategy == "fused" else self.strategy


class Estimate(NamedTuple):
    """Seconds of one step."""

    compute: float
    exposed: float  # spent waiting for the link

    @property
    def total(self) -> float:
        return self.compute + self.exposed


class _Simulation:
    """The `Transfers` and the `ExpertWork` of a direction. The link carries one at a time."""

    def __init__(self, waves: int, work: tuple[float, float, float], legs: Sequence[float]) -> None:
        self.waves = waves
        self._before, self._per_wave, self._after = work
        self._out, self._back = (seconds / waves for seconds in legs)
        self.now = self.waited = self._link_free = 0.0
        self._arrivals: deque[float] = deque()
        self._returns: deque[float] = deque()

    def _transfer(self, seconds: float) -> float:
        self._link_free = max(self.now, self._link_free) + seconds
        return self._link_free

    def _wait(self, moment: float) -> None:
        self.waited += max(0.0, moment - self.now)
        self.now = max(self.now, moment)

    def start_dispatch(self, wave: int) -> None:
        if wave < self.waves:
            self._arrivals.append(self._transfer(self._out))

    def wait_dispatch(self, wave: int) -> None:
        self._wait(self._arrivals.popleft())

    def start_combine(self, wave: int, results: Sequence[None]) -> None:
        self._returns.append(self._transfer(self._back))

    def wait_combine(self, leave: int = 0) -> None:
        while len(self._returns) > leave:
            self._wait(self._returns.popleft())

    def overlap_dispatch(self) -> None:
        self.now += self._before

    def compute(self, wave: int, arrival: None) -> list[None]:
        self.now += self._per_wave
        return []

    def overlap_combine(self) -> None:
        self.now += self._after


def machine_for(device_type: str) -> Machine:
    return MACHINES.get("accelerator" if device_type == "cuda" else device_type, _OTHER_ACCELERATOR)


def even_traffic(tokens: int, num_experts: int, top_k: int, ranks: int) -> Traffic:
    """The load to expect when every token draws its experts at random."""
    elsewhere = num_experts - num_experts // ranks
    visits = 1 - math.comb(elsewhere, top_k) / math.comb(num_experts, top_k)  # one given rank
    routes, copies = tokens * top_k, tokens * visits
    return Traffic(
        ranks, routes, routes / ranks, copies * (ranks - 1), round(copies * ranks), routes
    )


def _leg_bytes(sizes: CostInputs, traffic: Traffic) -> list[float]:
    copies = traffic.remote_copies
    returning = traffic.routes - traffic.own_routes if sizes.per_route else copies
    rows = copies, returning, copies, copies
    return [size * count for size, count in zip(sizes.legs, rows, strict=True)]


def _most_rows(sizes: CostInputs, traffic: Traffic) -> int:
    """That a rank has on one leg."""
    return max(traffic.most_copies, traffic.most_routes if sizes.per_route else 0)


def wire_bytes(sizes: CostInputs, traffic: Traffic) -> float:
    """Sent by one rank in one step."""
    return sum(_leg_bytes(sizes, traffic))


def estimate(
    choice: Choice, sizes: CostInputs, traffic: Traffic, machine: Machine, link: float
) -> Estimate:
    """`link` is in bytes per second, each way."""
    operations = 2 * sizes.weights_per_expert * traffic.routes
    forward = operations / (machine.int8_ops if sizes.int8 else machine.float_ops)
    # Of the inputs, and as much again of the weights.
    backward = operations / (machine.int8_ops if sizes.int8_backward else machine.float_ops)
    experts_read = min(sizes.local_experts, traffic.routes)
    reading = sizes.weights_per_expert * experts_read / machine.weights_per_second
    wave = machine.wave_seconds
    if choice.strategy == "alltoall":
        passes = (0.0, forward + reading + wave, 0.0), (0.0, backward + reading + wave, backward)
    else:
        own = traffic.own_routes / traffic.routes if traffic.routes and not sizes.per_route else 0.0
        own_start = reading + wave if own else 0.0
        remote = (1 - own) / choice.waves
        # What runs beside a transfer has only the rest of the device. A lone wave has all of it.
        slower = 1 / (1 - machine.library_share)
        own, remote = own * slower, remote * (slower if choice.waves > 1 else 1)
        # Int8 weights are packed once, up front, and are cheap to read from then on.
        packed, plain = (reading, reading / 4), (own_start, reading)
        early, again = packed if sizes.int8 else plain
        early_back, again_back = packed if sizes.int8_backward else plain
        if sizes.int8_backward and own:
            early_back += again_back + wave
        passes = (
            (
                early + forward * own * EARLY_SHARE,
                forward * remote + again + wave,
                forward * own * (1 - EARLY_SHARE) + (again + wave if own else 0.0),
            ),
            (early_back + backward * own, backward * remote + again_back + wave, backward),
        )
    legs = [size / link for size in _leg_bytes(sizes, traffic)]
    total = waited = 0.0
    for work, seconds in zip(passes, (legs[:2], legs[2:]), strict=True):
        simulation = _Simulation(choice.waves, work, seconds)
        simulation.start_dispatch(0)
        SCHEDULES[choice.strategy](simulation, simulation)
        simulation.wait_combine()
        total, waited = total + simulation.now, waited + simulation.waited
    return Estimate(total - waited, waited)


def unbounded_bytes(sizes: CostInputs, traffic: Traffic) -> int:
    """The transient memory of the busiest rank under `alltoall` or `mc2`, at most."""
    return (
        sizes.transient_per_copy * _most_rows(sizes, traffic)
        + sizes.transient_per_route * traffic.most_routes
    )


def workspace_share(workspace_bytes: int) -> int:
    """`fused` gives a third each to the waves in flight, to the routes being multiplied, and to
    those whose weight gradients are still to come."""
    return workspace_bytes // 3


def left_over(sizes: CostInputs, share: int, wave_copies: int, wave_routes: int) -> int:
    """What the largest wave and its routes leave of their two shares."""
    used = sizes.transient_per_copy * wave_copies, sizes.transient_per_route * wave_routes
    return sum(max(0, share - size) for size in used)


def choose(
    strategy: Strategy,
    sizes: CostInputs,
    traffic: Traffic,
    machine: Machine,
    workspace_bytes: int,
    never_blocks: bool = False,
) -> tuple[Choice, str]:
    """The schedule for a call, and the reason for it. `never_blocks` rules out `alltoall`, unless
    it was asked for."""
    if strategy in ("alltoall", "mc2"):
        return Choice(strategy), "it was asked for"
    too_large = strategy == "auto" and unbounded_bytes(sizes, traffic) > workspace_bytes
    # Rounded, so that a training run asks the same few questions again and again.
    routes, own_routes, remote_copies = map(_rounded, traffic[1:4])
    typical = Traffic(traffic.ranks, routes, own_routes, remote_copies, 0, 0)
    choice, reason = _fastest(strategy == "fused" or too_large, sizes, typical, machine)
    if too_large:
        reason = "the other strategies could outgrow workspace_bytes"
    if never_blocks and choice.strategy == "alltoall":
        choice, reason = Choice("mc2"), "this device trains with an asynchronous all-to-all"
    if choice.strategy == "fused":
        copies_per_wave = max(1, workspace_share(workspace_bytes) // sizes.transient_per_copy)
        fewest = -(-_most_rows(sizes, traffic) // copies_per_wave)
        choice = Choice("fused", max(choice.waves, fewest))
    _log.debug("strategy %s: %s, because %s", strategy, choice, reason)
    return choice, reason


def _rounded(count: float) -> float:
    fraction, exponent = math.frexp(count)
    return math.ldexp(round(fraction * 16) / 16, exponent)


@lru_cache(maxsize=1024)
def _fastest(
    only_fused: bool, sizes: CostInputs, traffic: Traffic, machine: Machine
) -> tuple[Choice, str]:
    blocking = Choice("alltoall")
    if not traffic.remote_copies:
        return Choice("fused") if only_fused else blocking, "no token leaves its rank"
    base = estimate(blocking, sizes, traffic, machine, math.inf).compute
    link = wire_bytes(sizes, traffic) / (base * PLANNED_WIRE_SHARE)
    choices = [Choice("fused", waves) for waves in _WAVES]
    choices += [] if only_fused else [blocking, Choice("mc2")]
    estimates = {choice: estimate(choice, sizes, traffic, machine, link) for choice in choices}
    # The library's share counts in the total, but not against the limit: alone, it exceeds that.
    whole = machine._replace(library_share=0.0)
    limit = base * (1 + MAX_OVERHEAD)
    affordable = [c for c in choices if estimate(c, sizes, traffic, whole, link).compute <= limit]
    best = min(affordable or choices[:1], key=lambda choice: estimates[choice].total)
    if best == blocking:
        return best, f"overlap would add more than {MAX_OVERHEAD:.0%} to a step's compute"
    hidden = 1 - estimates[best].exposed / (base * PLANNED_WIRE_SHARE)
    overhead = estimates[best].compute / base - 1
    return best, f"it hides {hidden:.0%} of a slow link's time for {overhead:.1%} more compute"


@lru_cache(maxsize=256)
def cost_inputs(
    hidden_size: int,
    expert_size: int,
    projections: int,
    local_experts: int,
    top_k: int,
    dtype: torch.dtype,
    precision: Precision,
    batch_invariant: bool = False,
    is_gpu: bool = False,
) -> CostInputs:
    wide, z_size = sum_dtype(dtype), projections * expert_size
    token, probs = Field(dtype, hidden_size), Field(wide, top_k)
    int8, int8_backward, _ = PRECISIONS[precision]
    out = row_bytes([*row_fields(dtype, hidden_size, int8), probs, Field(torch.int32, top_k)])
    gradient = row_bytes(row_fields(dtype, hidden_size, int8_backward))
    legs = out, row_bytes([token]), gradient, row_bytes([token, probs])
    # A route's output, a term of it, and its rounded form.
    output = 3 * wide.itemsize * hidden_size if batch_invariant else 0
    # dy, x and dx in the kernels' own forms.
    operands = 4 * wide.itemsize * hidden_size
    # z, dz and the activation, which forward holds twice while it is quantised.
    intermediates = 2 * wide.itemsize * (z_size + expert_size)
    if is_gpu and dtype == torch.bfloat16:
        # Backward is the larger. All is in bf16, and dx is written straight to the wire.
        operands = 2 * (int8 + int8_backward) * hidden_size
        # A recomputed z, dz and its int8 form, the activation, and the route's term of dx.
        intermediates = (4 + int8_backward) * z_size + 2 * expert_size + 2 * hidden_size
    elif is_gpu:
        intermediates += wide.itemsize * hidden_size
    return CostInputs(
        legs,
        int8,
        int8_backward,
        weights_per_expert=hidden_size * (z_size + expert_size),
        local_experts=local_experts,
        # Backward is the larger: two waves each way, as sent and as received; then the operands,
        # and the sorting of the ids.
        transient_per_copy=4 * (legs[2] + legs[3]) + operands + 32 * top_k,
        transient_per_route=intermediates + output,
        kept_per_route=z_size * (2 if int8 else dtype.itemsize) + 8 + wide.itemsize,
        per_route=batch_invariant,
    )
