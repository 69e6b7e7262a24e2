"""What lending and the two-level exchange would gain on a given routing, by the cost model.

A routing is [layers, tokens, K] expert ids. Every rank is taken to draw its tokens from it alike.
"""

from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.counts import Traffic, destinations
from . import cost
from .loans import Loan, plan_loans
from .options import Options

_SAMPLED_LAYERS, _SAMPLED_TOKENS = 4, 8192


class Deployment(NamedTuple):
    ranks: int
    tokens: int  # on each rank
    sizes: cost.CostInputs
    weight_bytes: int
    machine: cost.Machine
    network: cost.Network  # with both speeds, and without relays
    options: Options


class Forecast(NamedTuple):
    busiest: float  # that rank's cost over the mean
    busiest_with_loans: float
    loans: float
    flat_crossings: float  # rows per token that go to another node
    relayed_crossings: float
    plain_seconds: float  # of a step
    lending_seconds: float
    two_level_seconds: float
    both_seconds: float


def skewed_routing(num_experts: int, top_k: int, skew: float) -> Tensor:
    """Tokens draw the n-th most popular expert with the weight n ** -skew. Each layer has its
    popular experts in other places."""
    generator = torch.Generator().manual_seed(0)
    layers = []
    for _ in range(_SAMPLED_LAYERS):
        logits = -skew * (torch.randperm(num_experts, generator=generator) + 1.0).log()
        noise = torch.empty(_SAMPLED_TOKENS, num_experts).exponential_(generator=generator)
        layers.append((logits - noise.log()).topk(top_k).indices)
    return torch.stack(layers)


def over_layers(deployment: Deployment, routing: Tensor) -> Forecast:
    """The mean."""
    layers = [_of_layer(deployment, ids) for ids in routing if (ids >= 0).any()]
    return Forecast(*map(fmean, zip(*layers, strict=True)))


def _of_layer(deployment: Deployment, ids_TK: Tensor) -> Forecast:
    ranks, tokens, sizes, weight_bytes, machine, network, options = deployment
    node_size, nodes = network.node_size, ranks // network.node_size

    def visited(parts: int) -> float:
        """How many of so many equal parts of the experts a token needs, on average."""
        _, copies = destinations(ids_TK, sizes.local_experts * ranks // parts, range(parts))
        return int((copies >= 0).sum()) / len(ids_TK)

    counts = ids_TK[ids_TK >= 0].bincount(minlength=sizes.local_experts * ranks)
    loads_WL = (counts * tokens * ranks // len(ids_TK)).view(ranks, -1)
    loads, busiest = loads_WL.flatten().tolist(), int(loads_WL.sum(1).max())
    mean, copies, elsewhere = max(1, sum(loads)) / ranks, visited(ranks), (nodes - 1) / nodes
    loans, lent = list[Loan](), busiest
    if options.borrow_experts:
        price = cost.loan_price(sizes, weight_bytes, machine, network)
        loans, lent = plan_loans(loads, ranks, options.borrow_experts, price, node_size)

    def seconds(routes: int, relays: bool) -> float:
        """The step lasts as long as the busiest rank's. Its links carry the mean load."""
        links = network._replace(relays=relays and 1 < node_size < ranks)
        remote = tokens * copies * (ranks - 1) / ranks
        traffic = Traffic(ranks, routes, routes / ranks, remote, round(tokens * copies), routes)
        workspace = options.workspace_bytes
        choice, _ = cost.choose("auto", sizes, traffic, machine, workspace, network=links)
        assert links.link is not None
        return cost.estimate(choice, sizes, traffic, machine, links.link, links).total

    return Forecast(
        busiest / mean,
        lent / mean,
        len(loans),
        copies * elsewhere,
        visited(nodes) * elsewhere,
        *(seconds(routes, relays) for relays in (False, True) for routes in (busiest, lent)),
    )
