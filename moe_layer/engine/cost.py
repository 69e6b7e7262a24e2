"""The cost model: a simulation of the real schedules, with a network and a few rates.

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
# Without `link_gbps`, `auto` plans for a link whose transfers take this share of the compute.
PLANNED_WIRE_SHARE = 1 / 3
# How much faster a link within a node is taken to be than `link_gbps`, which is between nodes.
NODE_LINK_FACTOR = 10
_WAVES = (2, 3, 4, 6, 8)

_log = logging.getLogger("moe_layer")


class Machine(NamedTuple):
    """What one rank achieves."""

    int8_ops: float  # per second
    float_ops: float
    weights_per_second: float  # read once more, and laid out for a matmul
    wave_seconds: float  # launching one more wave's kernels and transfers, per direction
    loan_link: float  # bytes per second, for which loans are priced without `link_gbps`
    is_gpu: bool = False  # whose kernels keep other values between them than other devices' do
    library_share: float = 0.0  # of the device, left to the collective library beside a transfer


MACHINES = {
    "cpu": Machine(145e9, 82e9, 3.5e9, 1e-3, 1.25e9),  # one Zen 3 core at the benchmarks' shapes
    # An H100's class on NVLink, assumed. 16 of its 132 multiprocessors are left to NCCL.
    "accelerator": Machine(800e12, 450e12, 1e12, 0.1e-3, 450e9, True, 16 / 132),
}
_OTHER_ACCELERATOR = MACHINES["accelerator"]._replace(is_gpu=False, library_share=0.0)


class Network(NamedTuple):
    """Speeds are in bytes per second, each way, for one rank."""

    link: float | None = None  # between nodes if there are several; None if it is not known
    node_size: int = 1  # ranks
    node_link: float | None = None
    relays: bool = False  # whether the exchange has two levels

    @staticmethod
    def of(link_gbps: float | None, node_size: int, ranks: int) -> "Network":
        link = None if link_gbps is None else link_gbps * 1e9 / 8
        if node_size in (1, ranks):
            return Network(link, node_link=link)
        return Network(link, node_size, link and link * NODE_LINK_FACTOR, relays=True)


_UNKNOWN_NETWORK = Network()


class CostInputs(NamedTuple):
    """What a layer's shape and dtype make of one copy or one route. Memory is in bytes."""

    legs: tuple[int, ...]  # per copy: out and back in forward, then in backward
    int8: bool
    int8_backward: bool
    weights_per_expert: int
    local_experts: int
    transient_per_copy: int
    transient_per_route: int
    kept_per_route: int
    # Whether forward's combine has a row for each route. A rank's own routes then go in the waves.
    per_route: bool = False
    top_k: int = 1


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


def _visits(num_experts: int, top_k: int, parts: int) -> float:
    """The chance that a token with random experts needs a given one of so many equal parts."""
    if top_k > num_experts:
        return 1.0
    return 1 - math.comb(num_experts - num_experts // parts, top_k) / math.comb(num_experts, top_k)


def even_traffic(tokens: int, num_experts: int, top_k: int, ranks: int) -> Traffic:
    """The load to expect when every token draws its experts at random."""
    visits = _visits(num_experts, top_k, ranks)
    routes, copies = tokens * top_k, tokens * visits
    return Traffic(
        ranks, routes, routes / ranks, copies * (ranks - 1), round(copies * ranks), routes
    )


def _leg_bytes(sizes: CostInputs, traffic: Traffic) -> list[float]:
    copies = traffic.remote_copies
    returning = traffic.routes - traffic.own_routes if sizes.per_route else copies
    rows = copies, returning, copies, copies
    return [size * count for size, count in zip(sizes.legs, rows, strict=True)]


def crossing_share(sizes: CostInputs, ranks: int, network: Network) -> float:
    """Rows that cross to another node, for each of a token's copies to another rank, when tokens
    draw their experts at random."""
    experts, nodes = sizes.local_experts * ranks, ranks // network.node_size
    if not network.relays:
        return (ranks - network.node_size) / max(1, ranks - 1)
    crossings = (nodes - 1) * _visits(experts, sizes.top_k, nodes)
    return crossings / ((ranks - 1) * _visits(experts, sizes.top_k, ranks))


def _leg_seconds(
    sizes: CostInputs, traffic: Traffic, link: float, network: Network
) -> tuple[list[float], float]:
    """Of each leg, on the slower of its two links; and of all legs' hops within a node, if these
    are hops of their own."""
    legs, ranks, size = _leg_bytes(sizes, traffic), traffic.ranks, network.node_size
    if size == 1 or network.node_link is None:
        return [leg / link for leg in legs], 0.0
    crossing = [crossing_share(sizes, ranks, network)] * 4
    if sizes.per_route:  # no relay sums those rows
        crossing[1] = (ranks - size) / (ranks - 1)
    inside = (size - 1) / (ranks - 1) * (ranks // size if network.relays else 1) / network.node_link
    seconds = [leg * max(share / link, inside) for leg, share in zip(legs, crossing, strict=True)]
    return seconds, sum(legs) * inside if network.relays else 0.0


def loan_price(sizes: CostInputs, weight_bytes: int, machine: Machine, network: Network) -> int:
    """The routes of a training step that take as long as one loan's transfers: two copies out, and
    a gradient home. The expert's size cancels. It ignores whether gradients are enabled, since a
    recomputed layer must make the same loans."""
    forward, backward = sizes.int8, sizes.int8_backward
    sent = sum(1 if int8 else weight_bytes for int8 in (forward, backward, False))
    rates = (machine.int8_ops if int8 else machine.float_ops for int8 in (forward, *[backward] * 2))
    route_seconds = sum(2 / rate for rate in rates)
    return math.ceil(min(sent / (network.node_link or machine.loan_link) / route_seconds, 2**62))


def after_loans(traffic: Traffic, most_routes: int, moved_routes: int) -> Traffic:
    """A moved route makes at most one more copy, and no rank gets more copies than routes."""
    most_copies = min(traffic.most_copies + moved_routes, max(traffic.most_copies, most_routes))
    return traffic._replace(most_copies=most_copies, most_routes=most_routes)


def _most_rows(sizes: CostInputs, traffic: Traffic) -> int:
    """That a rank has on one leg."""
    return max(traffic.most_copies, traffic.most_routes if sizes.per_route else 0)


def wire_bytes(sizes: CostInputs, traffic: Traffic) -> float:
    """Sent by one rank in one step."""
    return sum(_leg_bytes(sizes, traffic))


def estimate(
    choice: Choice,
    sizes: CostInputs,
    traffic: Traffic,
    machine: Machine,
    link: float,
    network: Network = _UNKNOWN_NETWORK,
) -> Estimate:
    """`link` is in bytes per second, each way. If the `network` has nodes, it lies between them."""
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
    legs, second_hops = _leg_seconds(sizes, traffic, link, network)
    total = waited = second_hops / choice.waves  # one wave's worth has nothing to cover it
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
    network: Network = _UNKNOWN_NETWORK,
) -> tuple[Choice, str]:
    """The schedule for a call, and the reason for it. `never_blocks` rules out `alltoall`, unless
    it was asked for."""
    if strategy in ("alltoall", "mc2"):
        return Choice(strategy), "it was asked for"
    too_large = strategy == "auto" and unbounded_bytes(sizes, traffic) > workspace_bytes
    # Rounded, so that a training run asks the same few questions again and again.
    routes, own_routes, remote_copies = map(_rounded, traffic[1:4])
    typical = Traffic(traffic.ranks, routes, own_routes, remote_copies, 0, 0)
    choice, reason = _fastest(strategy == "fused" or too_large, sizes, typical, machine, network)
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
    only_fused: bool, sizes: CostInputs, traffic: Traffic, machine: Machine, network: Network
) -> tuple[Choice, str]:
    blocking = Choice("alltoall")
    if not traffic.remote_copies:
        return Choice("fused") if only_fused else blocking, "no token leaves its rank"
    choices = [Choice("fused", waves) for waves in _WAVES]
    choices += [] if only_fused else [blocking, Choice("mc2")]
    if (known := network.link) is not None:
        best = min(
            choices, key=lambda c: estimate(c, sizes, traffic, machine, known, network).total
        )
        return best, "it is the fastest on the given link"
    base = estimate(blocking, sizes, traffic, machine, math.inf).compute
    link = wire_bytes(sizes, traffic) / (base * PLANNED_WIRE_SHARE)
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
    relays: bool = False,
) -> CostInputs:
    wide, z_size = sum_dtype(dtype), projections * expert_size
    token, probs = Field(dtype, hidden_size), Field(wide, top_k)
    int8, int8_backward, _ = PRECISIONS[precision]
    out = [*row_fields(dtype, hidden_size, int8), probs, Field(torch.int32, top_k)]
    gradient = row_fields(dtype, hidden_size, int8_backward)
    legs = tuple(row_bytes(fields, is_gpu) for fields in (out, [token], gradient, [token, probs]))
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
    # A relay holds two more waves each way, as they cross, and its sums.
    relayed = 4 * (legs[2] + legs[3]) + wide.itemsize * hidden_size if relays else 0
    return CostInputs(
        legs,
        int8,
        int8_backward,
        weights_per_expert=hidden_size * (z_size + expert_size),
        local_experts=local_experts,
        # Backward is the larger: two waves each way, as sent and as received; then the operands,
        # and the sorting of the ids.
        transient_per_copy=4 * (legs[2] + legs[3]) + operands + 32 * top_k + relayed,
        transient_per_route=intermediates + output,
        kept_per_route=z_size * (2 if int8 else dtype.itemsize) + 8 + wide.itemsize,
        per_route=batch_invariant,
        top_k=top_k,
    )
