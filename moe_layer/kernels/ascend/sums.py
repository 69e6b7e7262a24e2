"""A combine's sums, without fp32 accumulators where one or two terms make up all of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..matrices import Weights
from ..protocol import Kernels, Rows
from ..routes import Routes
from ..sums import ALL_TOKENS, SumKernels, TokenSums
from . import assertions, grouped, permutation, routing


class HeldSums(TokenSums):
    """Unpermute gives a term in the rows' dtype. Adding two such terms rounds once, as accumulators
    would, so up to two are held as they are."""

    def __init__(self, kernels: Kernels, like: Tensor, tokens: int, width: int) -> None:
        super().__init__(kernels, like, tokens, width)
        self._terms: list[Tensor] = []
        self._room: Tensor | None = None

    def reserve(self) -> None:
        self._room = torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def accumulators(self) -> Tensor:
        self._room = None
        if self._accumulators is None and self._terms:
            self._accumulators = self._terms.pop(0).float()
        accumulators = super().accumulators()
        while self._terms:
            accumulators += self._terms.pop(0)
        return accumulators

    def _by_token(self, rows_RD: Tensor, routes: Routes) -> Tensor:
        return permutation.unpermute(rows_RD, routing.places_of(routes))

    def add_rows(self, rows_RD: Tensor, routes: Routes, tokens: slice = ALL_TOKENS) -> None:
        if not len(routes):
            return
        self._room = None
        term = self._by_token(rows_RD, routes)
        if self._accumulators is None and term.shape == self.shape and len(self._terms) < 2:
            self._terms.append(term)
        else:
            self.accumulators()[tokens].add_(term)

    def add_products(
        self,
        kernels: SumKernels,
        products: Sequence[tuple[Rows, Weights]],
        routes: Routes,
        tokens: slice = ALL_TOKENS,
    ) -> None:
        for rows, weights in products:
            if grouped.sums_its_rows(rows, weights, routes):
                super().add_products(kernels, [(rows, weights)], routes, tokens)
            else:
                dtype = grouped.product_dtype(rows, weights)
                outputs = kernels.matmul(rows, weights, routes.offsets, dtype)
                self.add_rows(grouped.widened(outputs, weights), routes, tokens)

    def total(self) -> Tensor:
        """The sums so far, in whatever dtype they have."""
        terms = self._terms
        if len(terms) == 2 and terms[0].dtype == terms[1].dtype == self.dtype:
            terms[0] += terms.pop()
        return terms[0] if len(terms) == 1 else self.accumulators()

    def result(self) -> Tensor:
        return assertions.spoil_if_failed(self.total().to(self.dtype))

    def write(self, out_TD: Tensor) -> None:
        out_TD.copy_(self.total())
