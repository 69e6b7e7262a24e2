"""Planning one call: agreeing with the other ranks, and choosing an exchange and a schedule."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import checks
from ..comm.all_to_all import AllToAllPlan
from ..comm.counts import (
    Call,
    Counts,
    GradNeeds,
    Tally,
    Traffic,
    exchange_counts,
    exchange_rows,
    sort_counted,
)
from ..comm.exchange import ExchangePlan, Shape, VendorOffer, vendor_offer
from ..comm.header import Settings, owing_transfers
from ..comm.transport import GroupTransport
from ..comm.two_level import Nodes, TwoLevelPlan
from ..kernels import PackedWeights, Routes, shape_proxy
from . import cost
from .arithmetic import ComputeConfig
from .lending import LendingPlan, lending_settings
from .loans import Loans, apply_loans, plan_loans
from .weights import ExpertShard

# Ranks may differ in these options, which change no transfer.
_LOCAL_OPTIONS = "backend", "recompute"


class CallPlan(NamedTuple):
    """What forward and backward of one call share. It holds no large tensor."""

    call: Call
    config: ComputeConfig
    local_experts: int
    max_deferred_bytes: int | None  # of wgrad's operands
    max_held_bytes: int | None  # of the rows that wait to be summed
    exchange: ExchangePlan | None = None  # None on a lone rank
    own_routes: int = 0  # across ranks: of this rank's tokens to its own experts
    lending: LendingPlan | None = None  # None if no expert is lent

    def own_batches(self, expert_ids: Tensor) -> Iterator[tuple[slice, Routes]]:
        """The routes that bypass the exchange, with the run of tokens that they are of. Where
        experts are lent, the ids are the renamed ones."""
        kernels, experts, most = self.config.kernels, self.local_experts, self.config.max_part_rows
        if self.exchange is not None:
            if not self.exchange.carries_own_routes:
                slots = experts if self.lending is None else self.lending.loans.slots
                local_ids = expert_ids - self.call.transport.rank * slots
                yield slice(None), sort_counted(kernels, local_ids, slots, self.own_routes)
        elif not self.config.options.batch_invariant or most is None or expert_ids.numel() <= most:
            yield slice(None), kernels.sort_routes(expert_ids, experts, spare=True)
        else:  # a sum in k order needs all of a token's routes in one part
            step = max(1, most // expert_ids.shape[1])
            for first in range(0, len(expert_ids), step):
                tokens = slice(first, first + step)
                yield tokens, kernels.sort_routes(expert_ids[tokens], experts, spare=True)


class _CostModel(NamedTuple):
    """The cost model's inputs for one call."""

    config: ComputeConfig
    sizes: cost.CostInputs
    machine: cost.Machine
    network: cost.Network

    @staticmethod
    def of(shard: ExpertShard, config: ComputeConfig, expert_ids: Tensor) -> "_CostModel":
        options, ranks = shard.options, shard.transport.size
        experts, hidden_size, expert_size = shard.weights.down.shape
        machine = cost.machine_for(expert_ids.device.type)
        network = cost.Network.of(options.link_gbps, options.node_size(ranks), ranks)
        sizes = cost.cost_inputs(
            hidden_size,
            expert_size,
            config.activation.projections,
            experts,
            expert_ids.shape[1],
            config.dtype,
            options.precision,
            options.batch_invariant,
            machine.is_gpu,
            network.relays,
        )
        return _CostModel(config, sizes, machine, network)

    def choose(
        self, traffic: Traffic, never_blocks: bool = False
    ) -> tuple[cost.Choice, int | None]:
        """A schedule, and the bytes that each of its three kinds of buffer may take."""
        config, sizes, machine, network = self
        strategy, workspace = config.options.strategy, config.options.workspace_bytes
        choice, _ = cost.choose(strategy, sizes, traffic, machine, workspace, never_blocks, network)
        return choice, cost.workspace_share(workspace) if choice.strategy == "fused" else None

    def in_parts(self, share: int | None, fewest_rows: int = 1) -> ComputeConfig:
        """The config, with parts that fit the share."""
        if share is None:
            return self.config
        rows = max(fewest_rows, share // self.sizes.transient_per_route)
        return self.config._replace(max_part_rows=rows)


def plan_call(
    shard: ExpertShard, config: ComputeConfig, expert_ids: Tensor, needs: GradNeeds
) -> CallPlan:
    """`needs` are this rank's. All ranks reach the same exchange and the same schedule."""
    model = _CostModel.of(shard, config, expert_ids)
    if shard.transport.size > 1:
        return _plan_across_ranks(shard, model, expert_ids, needs)
    experts, routes = model.sizes.local_experts, expert_ids.numel()
    checks.ids_in_range("expert_ids", expert_ids, experts, config.kernels.supports_padded_rows)
    _, share = model.choose(Traffic(1, routes, routes, 0, 0, routes))
    call = Call(shard.transport, needs if torch.is_grad_enabled() else GradNeeds.NOTHING)
    together = expert_ids.shape[1] if shard.options.batch_invariant else 1  # a token's routes
    return CallPlan(call, model.in_parts(share, together), experts, share, share)


def _plan_across_ranks(
    shard: ExpertShard, model: _CostModel, expert_ids: Tensor, needs: GradNeeds
) -> CallPlan:
    transport, options, (config, sizes, machine, network) = shard.transport, shard.options, model
    experts = sizes.local_experts
    vendor = None if network.relays else _vendor_offer(shard, config, expert_ids)
    settings = {**_settings(shard, config, expert_ids), **(vendor.settings if vendor else {})}
    offer = vendor is not None and vendor.offer()
    fingerprint = shard.weights.fingerprint()
    counts = exchange_counts(
        transport, expert_ids, experts, needs, settings, offer=offer, fingerprint=fingerprint
    )
    _warn_of_copies(transport, counts.fingerprints)
    traffic, loans = counts.traffic, None
    if options.borrow_experts:
        price = cost.loan_price(sizes, shape_proxy(shard.weights.down).itemsize, machine, network)
        with owing_transfers(transport):
            loans = _make_loans(counts, config, expert_ids, experts, price)
    if loans is not None:
        traffic = cost.after_loans(traffic, loans.most_routes, loans.moved_routes)
    if shard.count_routes is not None:
        shard.count_routes(counts.routes_computed if loans is None else loans.routes_computed)
    if vendor is not None and loans is None:
        unshared = traffic._replace(most_copies=traffic.most_routes)  # there, no copy is shared
        fits = cost.unbounded_bytes(sizes, unshared) <= options.workspace_bytes
        if offered := vendor.plan(counts, fits):
            return CallPlan(counts.call, config, experts, None, None, offered)
    if options.batch_invariant:
        traffic = traffic._replace(most_copies=counts.most_tokens * sizes.top_k)
    with owing_transfers(transport):
        choice, share = model.choose(traffic, vendor is not None and vendor.prefers_overlap(counts))
        wave_rows = None if share is None else share // sizes.transient_per_copy
        exchange, lending = _plan_exchange(shard, config, counts, loans, choice, wave_rows, network)
    own_routes, held = (counts if loans is None else loans).own_routes, None
    if share is not None:
        waves = exchange.waves
        copies = max(max(sum(wave.send_counts), sum(wave.receive_counts)) for wave in waves)
        routes = max(own_routes, *(sum(wave.routes_received) for wave in waves))
        held = cost.left_over(sizes, share, copies, routes)
    config = model.in_parts(share)
    return CallPlan(counts.call, config, experts, share, held, exchange, own_routes, lending)


def _make_loans(
    counts: Counts, config: ComputeConfig, expert_ids: Tensor, experts: int, price: int
) -> Loans | None:
    """No more is exchanged if the header shows already that no loan could pay."""
    traffic, transport, options = counts.traffic, counts.call.transport, config.options
    node_size = options.node_size(transport.size)
    if node_size == 1 or traffic.most_routes <= traffic.routes + 2 * price:
        return None
    own_E = config.kernels.count_routes(expert_ids, experts * transport.size)
    _, counts_WE = exchange_rows(counts.call, own_E.expand(transport.size, -1))
    loads = counts_WE.sum(0).tolist()
    loans, _ = plan_loans(loads, transport.size, options.borrow_experts, price, node_size)
    if not loans:
        return None
    return apply_loans(config.kernels, loans, transport.rank, counts_WE, expert_ids)


def _plan_exchange(
    shard: ExpertShard,
    config: ComputeConfig,
    counts: Counts,
    loans: Loans | None,
    choice: cost.Choice,
    wave_rows: int | None,
    network: cost.Network,
) -> tuple[AllToAllPlan | TwoLevelPlan, LendingPlan | None]:
    experts, in_k_order = len(shard.weights.down), config.options.batch_invariant
    slots = experts if loans is None else loans.slots
    flat = AllToAllPlan.for_strategy(
        counts.call, config.kernels, config.dtype, slots, choice.strategy, in_k_order
    )
    if loans is None and not network.relays:
        return flat.over(counts, choice.waves, wave_rows), None

    # One recount gives the sizes of the renamed routes, of both hops, and of the borrowed routes.
    ranks_TK, tallies = counts.ranks_TK, list[Tally]()
    if loans is not None:
        ranks_TK = loans.expert_ids.div(slots, rounding_mode="floor")
    if not flat.carries_own_routes:
        ranks_TK = ranks_TK.where(ranks_TK != counts.call.transport.rank, -1)
    counts = counts.towards(ranks_TK)
    nodes = Nodes(counts, network.node_size) if network.relays else None
    if nodes is not None:
        tallies += nodes.tallies
    if loans is not None:
        borrowed = counts.towards(ranks_TK.where(loans.expert_ids % slots >= experts, -1))
        tallies.append(borrowed.tally)
    relayed = network.node_size if nodes else 1
    counts, tables = counts.recount(choice.waves, wave_rows, in_k_order, tallies, relayed)

    exchange = flat.over(counts) if nodes is None else nodes.plan(flat, counts, tables)
    if loans is None:
        return exchange, None
    waves = borrowed.with_tally(tables[-1]).wave_sizes(counts.ranges)
    own = 0 if flat.carries_own_routes else loans.own_borrowed_routes
    in_waves = [sum(wave.routes_received) for wave in waves]
    return exchange, LendingPlan.of(loans, in_waves, own, shard, config)


def _warn_of_copies(transport: GroupTransport, fingerprints: list[int]) -> None:
    """The net under the tools that `sharding.guards` does not know. It warns once in a group."""
    known = [fingerprint for fingerprint in fingerprints if fingerprint]
    if len(set(known)) == len(known) or transport.state.warned_of_copies:
        return
    transport.state.warned_of_copies = True
    ranks = [rank for rank, each in enumerate(fingerprints) if known.count(each) > 1]
    warnings.warn(
        f"{transport.name}: ranks {ranks} of the group hold the same experts, where each should "
        "have its own. Unless you meant that, a tool that broadcast, averaged or loaded the "
        "parameters has taken them for replicas, and experts are lost. Store the model with "
        "moe_layer.checkpoint, and keep the experts out of that tool",
        stacklevel=2,
    )


def _settings(shard: ExpertShard, config: ComputeConfig, expert_ids: Tensor) -> Settings:
    """What all ranks must have in common."""
    weights, activation, options = shard.weights, shard.activation, shard.options
    experts, hidden_size, expert_size = weights.down.shape
    settings = {
        "operator": "moe",
        "hidden_size": hidden_size,
        "expert_size": expert_size,
        "local_experts": experts,
        "top_k": expert_ids.shape[1],
        "dtype": config.dtype,
        "device": expert_ids.device.type,
        **{name: value for name, value in options._asdict().items() if name not in _LOCAL_OPTIONS},
        "activation": activation.name,
        "clamp": activation.clamp and float(activation.clamp),
        "gate_up_bias": weights.gate_up_bias is not None,
        "down_bias": weights.down_bias is not None,
        **(shard.settings or {}),
    }
    if options.batch_invariant:
        settings["backend"] = config.kernels.description  # each rounds activations in its own way
    if options.link_gbps is not None:
        settings["link_gbps"] = float(options.link_gbps)
    if options.borrow_experts:
        settings.update(lending_settings(shard, config))
    return settings


def _vendor_offer(
    shard: ExpertShard, config: ComputeConfig, expert_ids: Tensor
) -> VendorOffer | None:
    weights, options, transport = shard.weights, shard.options, shard.transport
    if options.batch_invariant:
        return None  # a vendor's exchange has its own order of summing
    experts, z_size, hidden_size = weights.gate_up.shape
    top_k, int8 = expert_ids.shape[1], options.int8.forward
    shape = Shape(transport.size, experts, top_k, hidden_size, z_size, config.dtype, int8)
    packed = any(isinstance(weight, PackedWeights) for weight in weights)
    plain = not packed and weights.down_bias is None and weights.down_a is None
    return vendor_offer(transport, config.kernels, options.strategy, shape, expert_ids, plain)
