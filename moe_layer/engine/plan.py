"""Planning one call: agreeing with the other ranks, and choosing an exchange and a schedule."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import checks
from ..comm.all_to_all import AllToAllPlan
from ..comm.counts import Call, GradNeeds, Traffic, exchange_counts, sort_counted
from ..comm.exchange import ExchangePlan, Shape, VendorOffer, vendor_offer
from ..comm.header import Settings, owing_transfers
from ..comm.transport import GroupTransport
from ..kernels import PackedWeights, Routes
from . import cost
from .arithmetic import ComputeConfig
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

    def own_batches(self, expert_ids: Tensor) -> Iterator[tuple[slice, Routes]]:
        """The routes that bypass the exchange, with the run of tokens that they are of."""
        kernels, experts, most = self.config.kernels, self.local_experts, self.config.max_part_rows
        if self.exchange is not None:
            if not self.exchange.carries_own_routes:
                local_ids = expert_ids - self.call.transport.rank * experts
                yield slice(None), sort_counted(kernels, local_ids, experts, self.own_routes)
        elif not self.config.options.batch_invariant or most is None or expert_ids.numel() <= most:
            yield slice(None), kernels.sort_routes(expert_ids, experts, spare=True)
        else:  # a sum in k order needs all of a token's routes in one part
            step = max(1, most // expert_ids.shape[1])
            for first in range(0, len(expert_ids), step):
                tokens = slice(first, first + step)
                yield tokens, kernels.sort_routes(expert_ids[tokens], experts, spare=True)


def plan_call(
    shard: ExpertShard, config: ComputeConfig, expert_ids: Tensor, needs: GradNeeds
) -> CallPlan:
    """`needs` are this rank's. All ranks reach the same exchange and the same schedule."""
    transport, options, top_k = shard.transport, shard.options, expert_ids.shape[1]
    experts, hidden_size, expert_size = shard.weights.down.shape
    machine, workspace = cost.machine_for(expert_ids.device.type), options.workspace_bytes
    sizes = cost.cost_inputs(
        hidden_size,
        expert_size,
        config.activation.projections,
        experts,
        top_k,
        config.dtype,
        options.precision,
        options.batch_invariant,
        machine.is_gpu,
    )

    def choose(traffic: Traffic, never_blocks: bool = False) -> tuple[cost.Choice, int | None]:
        """A schedule, and the bytes that each of its three kinds of buffer may take."""
        choice, _ = cost.choose(options.strategy, sizes, traffic, machine, workspace, never_blocks)
        return choice, cost.workspace_share(workspace) if choice.strategy == "fused" else None

    def in_parts(share: int | None) -> ComputeConfig:
        rows = None if share is None else max(1, share // sizes.transient_per_route)
        if rows is not None and options.batch_invariant and transport.size == 1:
            rows = max(rows, top_k)  # a token's routes must stay together
        return config._replace(max_part_rows=rows)

    if transport.size == 1:
        checks.ids_in_range("expert_ids", expert_ids, experts, config.kernels.supports_padded_rows)
        routes = expert_ids.numel()
        _, share = choose(Traffic(1, routes, routes, 0, 0, routes))
        call = Call(transport, needs if torch.is_grad_enabled() else GradNeeds.NOTHING)
        return CallPlan(call, in_parts(share), experts, share, share)

    vendor = _vendor_offer(shard, config, expert_ids)
    settings = {**_settings(shard, config, expert_ids), **(vendor.settings if vendor else {})}
    offer = vendor is not None and vendor.offer()
    fingerprint = shard.weights.fingerprint()
    counts = exchange_counts(
        transport, expert_ids, experts, needs, settings, offer=offer, fingerprint=fingerprint
    )
    _warn_of_copies(transport, counts.fingerprints)
    traffic = counts.traffic
    if vendor is not None:
        unshared = traffic._replace(most_copies=traffic.most_routes)  # there, no copy is shared
        if exchange := vendor.plan(counts, cost.unbounded_bytes(sizes, unshared) <= workspace):
            return CallPlan(counts.call, config, experts, None, None, exchange)
    if options.batch_invariant:
        traffic = traffic._replace(most_copies=counts.most_tokens * top_k)
    with owing_transfers(transport):
        choice, share = choose(traffic, vendor is not None and vendor.prefers_overlap(counts))
        wave_rows = None if share is None else share // sizes.transient_per_copy
        exchange = AllToAllPlan.of(
            counts,
            config.kernels,
            config.dtype,
            experts,
            *choice,
            wave_rows,
            options.batch_invariant,
        )
    held = None
    if share is not None:
        waves = exchange.waves
        copies = max(max(sum(wave.send_counts), sum(wave.receive_counts)) for wave in waves)
        routes = max(counts.own_routes, *(sum(wave.routes_received) for wave in waves))
        held = cost.left_over(sizes, share, copies, routes)
    return CallPlan(counts.call, in_parts(share), experts, share, held, exchange, counts.own_routes)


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
