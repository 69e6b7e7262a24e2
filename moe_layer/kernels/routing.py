"""Choosing experts from scores. A tie goes to the lower id, on every device; NaN ranks first.

Nothing here scatters under torch.compile, in forward or in backward. Inductor (torch 2.13) can
move the reader of a scattered buffer ahead of the scatter, which loses the router's gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_support import is_tracing
from .invariant import add_up


class Weighting(NamedTuple):
    """How a token's logits become the weights of its chosen experts."""

    score: str  # "softmax" or "sigmoid"
    renormalize: bool
    scale: float


# From the logits [T, E] and the chosen ids [T, K], it gives the weights. Given their gradient too,
# it gives that of the logits.
WeightsKernel = Callable[[Tensor, Tensor, Weighting, Tensor | None], Tensor]


def top_k(scores: Tensor, k: int) -> Tensor:
    """[T, k]: the ids of each row's highest scores, best first."""
    if scores.dtype != torch.float32:
        return scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    # topk is several times faster than a sort but breaks ties as it likes, so it gets none: each
    # key is a score's bits, made to sort as an integer, followed by its id's.
    bits = (scores.nan_to_num(torch.inf, torch.inf, -torch.inf) + 0.0).view(torch.int32)
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)
    ids = torch.arange(scores.shape[1], device=scores.device)
    return torch.add(-ids, ordered, alpha=2**31).topk(k, dim=1).indices


def sorted_ids(ids_TK: Tensor) -> Tensor:
    """Each row in ascending order, for ids below 2**24. An NPU sorts only floats at full speed."""
    if ids_TK.shape[1] == 1:
        return ids_TK.clone()
    return ids_TK.float().sort(dim=1).values.to(ids_TK.dtype)


def top_k_in_groups(
    scores: Tensor,
    k: int,
    num_groups: int,
    top_groups: int,
    top_k: Callable[[Tensor, int], Tensor] = top_k,
) -> Tensor:
    """Group-limited `top_k`: only among the `top_groups` groups of experts whose best
    k // top_groups scores have the highest sums."""
    grouped = scores.unflatten(1, (num_groups, -1))
    group_scores = add_up(grouped.topk(max(1, k // top_groups), dim=2).values)[..., 0]
    groups = sorted_ids(top_k(group_scores, top_groups))
    members = torch.arange(grouped.shape[2], device=scores.device)
    candidates = (groups[..., None] * len(members) + members).flatten(1)
    return candidates.gather(1, top_k(scores.gather(1, candidates), k))


def pick(values: Tensor, ids: Tensor) -> Tensor:
    """values.gather(1, ids). When traced it is a masked sum, whose backward has no scatter."""
    if not is_tracing():
        return values.gather(1, ids)
    return values[:, None].where(_one_hot(ids, values.shape[1]), 0).sum(2)


def _one_hot(ids: Tensor, choices: int) -> Tensor:
    return ids[..., None] == torch.arange(choices, device=ids.device)


def count_routes(expert_ids: Tensor, num_experts: int) -> Tensor:
    """[num_experts] int64: how many routes go to each expert. Ids of -1 are left out."""
    if is_tracing():
        return _one_hot(expert_ids, num_experts).sum((0, 1))
    ids = expert_ids.flatten() + 1
    return ids.new_zeros(num_experts + 1).index_add_(0, ids, torch.ones_like(ids))[1:]


def capacity(routes: Tensor, share: float) -> Tensor:
    """ceil(routes * share), in integers. The share is rounded down, since in floating point
    1.2 * 100 / 8 comes out above 15."""
    bits = 36
    fixed_point_share = max(1, int(min(share, 1) * 2**bits))
    return -(routes * -fixed_point_share >> bits)  # a shift rounds down, so negate to round up


def over_capacity(expert_ids: Tensor, capacity: Tensor) -> Tensor:
    """[T, K]: the routes that come after `capacity` earlier tokens' routes to the same expert."""
    ids, order = expert_ids.flatten().sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(ids, ids)
    late = (places >= capacity)[order.argsort()]
    return late.view(expert_ids.shape) & (expert_ids >= 0)
