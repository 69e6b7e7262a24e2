"""Reporting the kernels' GEMMs to FlopCounterMode, which sees only torch's operators."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..torch_support import is_counting_flops, without_flop_counting
from .matrices import Stack, Weights
from .protocol import Kernels, OuterProduct
from .routes import Routes


def report_product(rows: int, weights_shape: Sequence[int]) -> None:
    """Counts `rows` rows, each times one [N, D] matrix, by doing so on the meta device."""
    outputs, depth = weights_shape[-2:]
    torch.mm(torch.empty(rows, depth, device="meta"), torch.empty(depth, outputs, device="meta"))


def counted(kernels: Kernels) -> Kernels:
    """The kernels, reporting their GEMMs if a FlopCounterMode is active."""
    return cast(Kernels, _Counted(kernels)) if is_counting_flops() else kernels


class _Counted:
    """A proxy for kernels that reports each GEMM. It hides their own torch operators from the
    counter, so that all back ends count the same."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def _run(
        self, name: str, offsets: Sequence[Tensor], weights: Weights, *arguments: Any, **named: Any
    ) -> Any:
        report_product(sum(int(each[-1]) for each in offsets), weights.shape)
        with without_flop_counting():
            return getattr(self._kernels, name)(*arguments, **named)

    def matmul(self, rows: Any, weights: Weights, offsets: Tensor, *rest: Any) -> Any:
        return self._run("matmul", [offsets], weights, rows, weights, offsets, *rest)

    def matmul_sum(self, rows: Any, weights: Weights, routes: Routes, *rest: Any) -> Any:
        return self._run("matmul_sum", [routes.offsets], weights, rows, weights, routes, *rest)

    def gate_up(
        self, x: Any, weights: Weights, bias: Any, routes: Routes, *rest: Any, **named: Any
    ) -> Any:
        arguments = x, weights, bias, routes, *rest
        return self._run("gate_up", [routes.offsets], weights, *arguments, **named)

    def down_backward(self, dy: Any, weights: Weights, routes: Routes, *rest: Any) -> Any:
        return self._run("down_backward", [routes.offsets], weights, dy, weights, routes, *rest)

    def weight_gradient(self, terms: Sequence[OuterProduct], out: Stack, *rest: Any) -> Any:
        return self._run("weight_gradient", [t.offsets for t in terms], out, terms, out, *rest)

    def new_weight_gradient(self, terms: Sequence[OuterProduct], like: Tensor) -> Any:
        return self._run("new_weight_gradient", [t.offsets for t in terms], like, terms, like)

    def int8_weight_gradient(self, terms: Sequence[OuterProduct], out: Stack, *rest: Any) -> Any:
        return self._run("int8_weight_gradient", [t.offsets for t in terms], out, terms, out, *rest)
