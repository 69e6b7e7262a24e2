"""Combine: each token gathers its rows and sums them in k order, so no atomics are needed."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..matrices import Weights
from ..protocol import Kernels, Rows
from ..routes import Routes
from ..sums import ALL_TOKENS, SumKernels, TokenSums
from .addresses import dense, dense_or_none
from .arithmetic import store
from .launch import Launcher
from .sorting import slots_of
from .tiles import INTERPRETER

_TERMS_PER_LAUNCH = 3


@triton.jit
def _add_term(total, rows, row_stride, slots, top_k, probs, ids, is_live, columns, has_column):
    if rows is not None:
        for k in range(top_k):
            slot = tl.load(slots + ids * top_k + k, is_live, -1).to(tl.int64)
            sources = rows + slot[:, None] * row_stride + columns[None, :]
            term = tl.load(sources, (slot >= 0)[:, None] & has_column, 0.0).to(tl.float32)
            if probs is not None:
                term *= tl.load(probs + ids * top_k + k, slot >= 0, 0.0).to(tl.float32)[:, None]
            total += term
    return total


@triton.jit(
    do_not_specialize=["top_k_0", "top_k_1", "top_k_2", "tokens"],
    do_not_specialize_on_alignment=["slots_0", "slots_1", "slots_2"],
)
def add_rows(
    rows_0, stride_0, slots_0, top_k_0,
    rows_1, stride_1, slots_1, top_k_1,
    rows_2, stride_2, slots_2, top_k_2,
    probs, start, start_token_stride, start_column_stride, out, token_stride, column_stride,
    tokens, width, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = start + the terms that are not None, one after another. `probs` weigh the first."""
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    ids = (tl.program_id(0) // column_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    is_live, has_column = ids < tokens, (columns < width)[None, :]
    down, across, mask = ids[:, None], columns.to(tl.int64)[None, :], is_live[:, None] & has_column
    total = tl.full((TOKENS, COLUMNS), 0, tl.float32)
    if start is not None:
        total = tl.load(start + down * start_token_stride + across * start_column_stride, mask, 0.0)
    total = _add_term(
        total, rows_0, stride_0, slots_0, top_k_0, probs, ids, is_live, columns, has_column
    )
    total = _add_term(
        total, rows_1, stride_1, slots_1, top_k_1, None, ids, is_live, columns, has_column
    )
    total = _add_term(
        total, rows_2, stride_2, slots_2, top_k_2, None, ids, is_live, columns, has_column
    )
    store(out + down * token_stride + across * column_stride, total, mask)


def write_sums(
    launch: Launcher,
    terms: Sequence[tuple[Tensor, Tensor]],
    probs_TK: Tensor | None,
    start_TD: Tensor | None,
    out_TD: Tensor,
) -> None:
    """A term is rows [R, D] and their slots [T, K]. `start` is float32, and may be `out` itself."""
    arguments: list[Any] = []
    for rows, slots in terms:
        if len(rows):
            rows = rows if rows.stride(1) == 1 else dense(rows)
            arguments += rows, rows.stride(0), slots.contiguous(), slots.shape[1]
    arguments += [None, 0, None, 0] * (_TERMS_PER_LAUNCH - len(arguments) // 4)
    tokens, width = out_TD.shape
    height, columns = (128, 256) if launch.architecture == INTERPRETER else (4, 512)
    launch(
        add_rows, (-(-tokens // height) * -(-width // columns),),
        *arguments, dense_or_none(probs_TK),
        start_TD, *((0, 0) if start_TD is None else start_TD.stride()), out_TD, *out_TD.stride(),
        tokens, width, TOKENS=height, COLUMNS=columns, num_warps=4,
    )  # fmt: skip


def term_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of a route's output on its way to a sum of this dtype. fp16 lacks the range."""
    return dtype if dtype == torch.bfloat16 else torch.float32


class _Term(NamedTuple):
    rows: Tensor
    slots: Tensor
    tokens: range


class HeldSums(TokenSums):
    """Holds the terms, and sums them in registers as it writes the result. Accumulators in memory,
    which each term would read and write, are used only for what is too much to hold."""

    def __init__(
        self, kernels: Kernels, launch: Launcher, like: Tensor, tokens: int, width: int
    ) -> None:
        super().__init__(kernels, like, tokens, width)
        self._launch = launch
        self._terms: list[_Term] = []
        self._result: Tensor | None = None
        self._is_finished = False

    def reserve(self) -> None:
        if self._result is None:
            self._result = self._launch.empty(*self.shape, dtype=self.dtype)

    def accumulators(self) -> Tensor:
        if (out := self._accumulators) is None:
            out = self._launch.empty(*self.shape, dtype=torch.float32)
        self._flush(out)
        self._accumulators = out
        return out

    def add_rows(self, rows_RD: Tensor, routes: Routes, tokens: slice = ALL_TOKENS) -> None:
        run = range(self.shape[0])[tokens]
        self._make_room(run, 1, rows_RD.nbytes)
        self._terms.append(_Term(rows_RD, slots_of(self._launch, routes), run))

    def add_products(
        self,
        kernels: SumKernels,
        products: Sequence[tuple[Rows, Weights]],
        routes: Routes,
        tokens: slice = ALL_TOKENS,
    ) -> None:
        run, dtype, count = range(self.shape[0])[tokens], term_dtype(self.dtype), len(products)
        self._make_room(run, count, count * len(routes) * self.shape[1] * dtype.itemsize)
        slots = slots_of(self._launch, routes)
        for rows, weights in products:
            outputs = kernels.matmul(rows, weights, routes.offsets, dtype)
            self._terms.append(_Term(outputs, slots, run))

    def result(self) -> Tensor:
        self.reserve()
        assert self._result is not None
        if not self._is_finished:
            self._flush(self._result)
            self._accumulators, self._is_finished = None, True
        return self._result

    def write(self, out_TD: Tensor) -> None:
        self._flush(out_TD)

    def _make_room(self, run: range, terms: int, size: int) -> None:
        """For so many more terms of a run of tokens, and so many more bytes."""
        held, most = self._terms, self.max_held_bytes
        depth = max((len(terms) for tokens, terms in self._runs(run)), default=0)
        too_large = most is not None and size + sum(term.rows.nbytes for term in held) > most
        if held and (too_large or depth + terms > _TERMS_PER_LAUNCH):
            self.accumulators()

    def _runs(self, within: range) -> list[tuple[slice, list[_Term]]]:
        """Cuts tokens wherever a term begins or ends, and gives the terms of each piece."""
        ends = {end for term in self._terms for end in (term.tokens.start, term.tokens.stop)}
        cuts = sorted({within.start, within.stop, *(end for end in ends if end in within)})
        return [
            (slice(first, last), [term for term in self._terms if first in term.tokens])
            for first, last in pairwise(cuts)
        ]

    def _flush(self, out_TD: Tensor) -> None:
        """Writes the accumulators plus the held terms, and lets go of those."""
        before = self._accumulators
        for run, terms in self._runs(range(self.shape[0])):
            if terms or out_TD is not before:
                pieces = [
                    (rows, slots[run.start - tokens.start : run.stop - tokens.start])
                    for rows, slots, tokens in terms
                ]
                start = None if before is None else before[run]
                write_sums(self._launch, pieces, None, start, out_TD[run])
        self._terms = []
