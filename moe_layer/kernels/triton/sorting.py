"""A stable counting sort of slots by expert, in two launches and without atomics.

The slots are cut into *chunks*, one for each program. The first launch counts each chunk's routes
to each expert. In the second, a program adds up those counts to find where its own routes go.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..routes import Routes
from .launch import Launcher
from .tiles import INTERPRETER

MOST_EXPERTS = 1024  # a program holds a count for each
_MOST_CHUNKS = 128  # each program reads the counts of all
_ROWS_PER_PROGRAM = 1024


@triton.jit
def _load_ids(ids, slots, count, experts):
    """Each slot's expert, or -1 if it has none here."""
    found = tl.load(ids + slots, slots < count, -1)
    return tl.where((found >= 0) & (found < experts), found, -1).to(tl.int32)


@triton.jit(do_not_specialize=["count", "experts", "chunk"], do_not_specialize_on_alignment=["ids"])
def count_chunks(ids, counts, count, experts, chunk, BINS: tl.constexpr, STEP: tl.constexpr):
    bins, first = tl.arange(0, BINS), tl.program_id(0).to(tl.int64) * chunk
    found = tl.full((STEP, BINS), 0, tl.int32)
    for done in range(0, chunk, STEP):
        own = _load_ids(ids, first + done + tl.arange(0, STEP), count, experts)
        found += (own[:, None] == bins[None, :]).to(tl.int32)
    tl.store(counts + tl.program_id(0) * BINS + bins, tl.sum(found, 0))


@triton.jit(do_not_specialize=["count", "experts", "chunk"], do_not_specialize_on_alignment=["ids"])
def place_routes(
    ids, counts, order, offsets, rows_of_slots, count, experts, chunk,
    BINS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Unused slots get the spare rows, after all the others."""
    bins, steps, program = tl.arange(0, BINS), tl.arange(0, STEP), tl.program_id(0)
    totals, earlier = tl.full((BINS,), 0, tl.int32), tl.full((BINS,), 0, tl.int32)
    for done in range(0, tl.num_programs(0), STEP):
        chunks = done + steps[:, None]
        some = tl.load(counts + chunks * BINS + bins[None, :], chunks < tl.num_programs(0), 0)
        totals += tl.sum(some, 0)
        earlier += tl.sum(tl.where(chunks < program, some, 0), 0)
    ends = tl.cumsum(totals, 0)
    if program == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + bins, ends, bins < experts)

    first = program * chunk
    next_rows, next_spare = ends - totals + earlier, tl.sum(totals - earlier, 0) + first
    for done in range(0, chunk, STEP):
        slots = first + done + steps
        own = _load_ids(ids, slots, count, experts)
        is_bin = own[:, None] == bins[None, :]
        is_ahead = (own[:, None] == own[None, :]) & (steps[None, :] < steps[:, None])
        rows = tl.where(own < 0, next_spare, tl.sum(tl.where(is_bin, next_rows[None, :], 0), 1))
        rows += tl.sum(is_ahead.to(tl.int32), 1)
        tl.store(order + rows, slots, slots < count)
        tl.store(rows_of_slots + slots, tl.where(own < 0, -1, rows), slots < count)
        next_rows += tl.sum(is_bin.to(tl.int32), 0)
        next_spare += tl.sum((own < 0).to(tl.int32), 0)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["order", "end", "values"])
def scatter_rows(order, end, values, table, count, ROWS: tl.constexpr):
    """Each row before `end` writes its value, or else its number, to its slot."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_live = rows < tl.minimum(tl.load(end), count)
    written = rows if values is None else tl.load(values + rows, is_live, 0)
    tl.store(table + tl.load(order + rows, is_live, 0), written, is_live)


def takes(expert_ids: Tensor, experts: int) -> bool:
    """Whether these kernels can sort the ids. They number slots in int32."""
    return experts <= MOST_EXPERTS and 0 < expert_ids.numel() < 2**30


def _count(launch: Launcher, ids: Tensor, experts: int) -> tuple[Tensor, int, dict[str, int]]:
    """The counts [chunks, bins], the slots in a chunk, and the options of both kernels."""
    bins = max(16, triton.next_power_of_2(experts))
    step = 128 if launch.architecture == INTERPRETER else max(8, min(64, 4096 // bins))
    chunk = max(4, triton.cdiv(len(ids), _MOST_CHUNKS * step)) * step
    counts = launch.empty(triton.cdiv(len(ids), chunk), bins, dtype=torch.int32)
    options = {"BINS": bins, "STEP": step, "num_warps": 8, "num_stages": 1}
    launch(count_chunks, (len(counts),), ids, counts, len(ids), experts, chunk, **options)
    return counts, chunk, options


def count_routes(launch: Launcher, expert_ids: Tensor, experts: int) -> Tensor:
    return _count(launch, expert_ids.flatten().contiguous(), experts)[0][:, :experts].sum(0)


def sort_routes(launch: Launcher, expert_ids: Tensor, experts: int) -> Routes:
    """With spare rows."""
    ids, (tokens, top_k) = expert_ids.flatten().contiguous(), expert_ids.shape
    counts, chunk, options = _count(launch, ids, experts)
    order, offsets = (launch.empty(size, dtype=torch.int64) for size in (len(ids), experts + 1))
    slots = launch.empty(tokens, top_k, dtype=torch.int64)
    launch(
        place_routes, (len(counts),), ids, counts, order, offsets, slots, len(ids), experts, chunk,
        **options,
    )  # fmt: skip
    return Routes(order, offsets, tokens, top_k, slots)


def scatter(launch: Launcher, routes: Routes, values_R: Tensor | None, table_TK: Tensor) -> None:
    """Into a contiguous table. The slots of spare rows are left as they are."""
    launch(
        scatter_rows, (triton.cdiv(len(routes), _ROWS_PER_PROGRAM),),
        routes.order.contiguous(), routes.offsets[-1:],
        None if values_R is None else values_R.contiguous(), table_TK.view(-1), len(routes),
        ROWS=_ROWS_PER_PROGRAM,
    )  # fmt: skip


def slots_of(launch: Launcher, routes: Routes) -> Tensor:
    """`routes.slots`, in two launches at most."""
    if routes.known_slots is not None:
        return routes.known_slots
    slots = routes.order.new_full((routes.num_tokens, routes.top_k), -1)
    scatter(launch, routes, None, slots)
    return slots
