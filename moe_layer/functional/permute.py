"""token_permute and token_unpermute."""

import torch
from torch import Tensor

from .. import checks
from ..autograd.permute import Permute, Unpermute
from ..kernels import Backend, select, sum_dtype
from ..torch_support import eager_only

_MAP_DTYPES = (torch.bool, torch.int8)
_MOST_COUNTED_EXPERTS = 1 << 16


@eager_only
def token_permute(
    x: Tensor,
    expert_ids: Tensor | None = None,
    *,
    routing_map: Tensor | None = None,
    row_range: tuple[int, int] | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Copies each token [T, H] to one row per route, sorted by expert and then by token.

    Returns the rows and `sorted_indices`: entry t * K + k, an int32, is the row of that route, or
    -1 for an unused slot.

    Args:
        expert_ids: [T, K] or [T]; -1 marks an unused slot.
        routing_map: [T, E] flags, instead of ids. A token's routes are then in the order of their
            experts, and K is the most that any token has.
        row_range: (first, last) returns only those rows. `sorted_indices` still counts them all.
    """
    checks.choice("backend", backend, Backend)
    check = checks.Tensors()
    check("x", x, "tokens hidden_size")
    if routing_map is not None and expert_ids is None:
        check("routing_map", routing_map, "tokens experts", _MAP_DTYPES)
        expert_ids = _ids_of(routing_map)
    elif expert_ids is not None and routing_map is None:
        flat = isinstance(expert_ids, Tensor) and expert_ids.dim() == 1
        check("expert_ids", expert_ids, "tokens" if flat else "tokens top_k", checks.INTEGERS)
        checks.ids_in_range("expert_ids", expert_ids, None)
        expert_ids = expert_ids[:, None] if flat else expert_ids
    else:
        raise TypeError("token_permute needs either expert_ids or routing_map, and not both")

    kernels, ids = select(backend, x.device, x.dtype), expert_ids
    experts = max(1, int(ids.max()) + 1 if ids.numel() else 0)
    if experts > _MOST_COUNTED_EXPERTS:  # only the order of the ids matters
        distinct, numbers = ids.unique(return_inverse=True)
        ids, experts = numbers.where(ids >= 0, -1), len(distinct)
    routes = kernels.sort_routes(ids, experts)
    indices, (first, last) = routes.slots, _span(row_range, len(routes))
    rows = Permute.apply(kernels, x, routes.tokens[first:last], _within(indices, first, last))
    return rows, indices.flatten().int()


@eager_only
def token_unpermute(
    rows: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    *,
    routing_map: Tensor | None = None,
    row_range: tuple[int, int] | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """[T, H]: y[t] = sum over k of probs[t, k] * rows[sorted_indices[t * K + k]].

    Args:
        probs: [T, K]. Without them K counts as 1, so T * K rows come back and nothing is summed.
        routing_map: the [T, E] flags given to `token_permute`. `probs` are then [T, E], and without
            them a token's rows are simply summed.
        row_range: (first, last) says that `rows` are only those; other routes add nothing.
    """
    checks.choice("backend", backend, Backend)
    check = checks.Tensors()
    check("rows", rows, "rows hidden_size")
    check("sorted_indices", sorted_indices, "routes", checks.INTEGERS)
    shape = (len(sorted_indices), 1)
    if routing_map is not None:
        check("routing_map", routing_map, "tokens experts", _MAP_DTYPES)
        ids = _ids_of(routing_map)
        shape = (ids.shape[0], ids.shape[1])
        if probs is not None:
            check("probs", probs, "tokens experts")
            probs = probs.gather(1, ids.clamp(min=0))
    elif probs is not None:
        check("probs", probs, "tokens top_k")
        shape = (probs.shape[0], probs.shape[1])
    if shape[0] * shape[1] != len(sorted_indices):
        raise ValueError(
            f"sorted_indices must have an entry for each of {shape[0]} tokens' {shape[1]} routes, "
            f"got {len(sorted_indices)}"
        )

    checks.ids_in_range("sorted_indices", sorted_indices, len(rows) if row_range is None else None)
    routes = int(sorted_indices.max()) + 1 if len(sorted_indices) else 0
    first, last = _span(row_range, routes)
    if last - first > len(rows):
        raise ValueError(f"rows must hold the {last - first} rows of row_range, got {len(rows)}")
    slots = _within(sorted_indices.long(), first, last)
    kernels = select(backend, rows.device, rows.dtype)
    if bool((kernels.count_routes(slots.view(shape), max(1, last - first)) > 1).any()):
        raise ValueError("sorted_indices must not name a row twice")
    probs = None if probs is None else probs.to(sum_dtype(rows.dtype))
    return Unpermute.apply(kernels, rows, slots.view(shape), probs)


def _ids_of(routing_map: Tensor) -> Tensor:
    """[T, K]: each token's experts in ascending order, then -1."""
    chosen = routing_map != 0
    top_k = max(1, int(chosen.sum(1).max())) if len(chosen) else 1
    ids = chosen.logical_not().float().argsort(dim=1, stable=True)[:, :top_k]
    return ids.where(chosen.gather(1, ids), -1)


def _span(row_range: tuple[int, int] | None, rows: int) -> tuple[int, int]:
    """Like a slice, a range may reach past the last row."""
    if row_range is None:
        return 0, rows
    if not isinstance(row_range, tuple | list) or len(row_range) != 2:
        raise TypeError(f"row_range must be a pair (first, last), got {row_range!r}")
    checks.integer("row_range's first", row_range[0], lowest=0)
    checks.integer("row_range's last", row_range[1], lowest=row_range[0])
    return min(row_range[0], rows), min(row_range[1], rows)


def _within(indices: Tensor, first: int, last: int) -> Tensor:
    return (indices - first).where((first <= indices) & (indices < last), -1)
