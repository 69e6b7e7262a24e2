"""The kernel protocol in Triton. This side allocates, chooses and launches; it reads no values."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..activation import Activation
from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, Weights
from ..protocol import Kernels, OuterProduct, Rows
from ..routes import Routes
from ..routing import WeightsKernel
from ..sums import TokenSums
from ..wire import Field
from . import advice, combine, int8_wgrad, products, quantization, routing, sorting, wgrad, wire
from .launch import Launcher

_LIBRARY_MULTIPROCESSORS = 16  # that NCCL is taken to use, unless NCCL_MAX_CTAS gives its limit


class TritonKernels(Kernels):
    """The Triton kernels on one device, for float32, bfloat16 and float16 tensors."""

    name = "triton"
    supports_padded_rows = True

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self.description = f"triton ({launch.architecture})"

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if dtype == torch.float32 else dtype

    def quantize(self, x_TD: Tensor, rotate: bool) -> Int8Rows:
        return quantization.quantize_tokens(self._launch, x_TD, rotate)

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor:
        return quantization.dequantize(self._launch, x_TD, dtype)

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        rows = quantization.quantize(self._launch, weights_LND, rotate, bf16_scales=True)
        shape, dtype = weights_LND.shape, weights_LND[0].dtype
        return PackedWeights(
            rows.values, rows.scales, shape, dtype, self.description, rotate, gated
        )

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        return Int8Rows(weights_LND.values[expert], weights_LND.scales[expert], weights_LND.rotated)

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        combine.write_sums(self._launch, [(rows_RD, slots_TK)], probs_TK, sums_TD, sums_TD)

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        return products.matmul(self._launch, rows, weights_LND, offsets, dtype, gather_R)

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        dtype = products.intermediate_dtype(rows_RD, weights_LND)
        terms = self.matmul(rows_RD, weights_LND, routes.offsets, dtype)
        self.sum_rows(terms, sorting.slots_of(self._launch, routes), None, sums_TN)

    def gate_up(
        self,
        x_TH: Rows,
        weights_LZH: Weights,
        bias_LZ: Tensor | None,
        routes: Routes,
        probs_R: Tensor,
        activation: Activation,
        z_dtype: torch.dtype | None,
        term_RZ: Tensor | None = None,
        z_out: Tensor | None = None,
    ) -> tuple[Rows, Tensor | None]:
        return products.gate_up(
            self._launch, x_TH, weights_LZH, bias_LZ, routes, probs_R, activation, z_dtype,
            term_RZ, z_out,
        )  # fmt: skip

    def down_backward(
        self,
        dy_TH: Rows,
        weights_LIH: Weights,
        routes: Routes,
        probs_R: Tensor,
        activation: Activation,
        z_RZ: Tensor,
        term_RI: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return products.down_backward(
            self._launch, dy_TH, weights_LIH, routes, probs_R, activation, z_RZ, term_RI
        )

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        wgrad.weight_gradient(self._launch, terms, out_LND, accumulate)

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        int8_wgrad.weight_gradient(self._launch, terms, out_LND, accumulate, rotate)

    def top_k(self, scores_TE: Tensor, k: int) -> Tensor:
        if not routing.takes(scores_TE):
            return super().top_k(scores_TE, k)
        return routing.top_k(self._launch, scores_TE, k)

    def routing_weights_kernel(self, logits_TE: Tensor) -> WeightsKernel | None:
        return partial(routing.routing_weights, self._launch) if routing.takes(logits_TE) else None

    def count_routes(self, expert_ids: Tensor, num_experts: int) -> Tensor:
        if not sorting.takes(expert_ids, num_experts):
            return super().count_routes(expert_ids, num_experts)
        return sorting.count_routes(self._launch, expert_ids, num_experts)

    def sort_routes(self, expert_ids: Tensor, num_experts: int, spare: bool = False) -> Routes:
        if not sorting.takes(expert_ids, num_experts):
            return super().sort_routes(expert_ids, num_experts, spare)
        routes = sorting.sort_routes(self._launch, expert_ids, num_experts)
        return routes if spare else routes.without_spare_rows(int(routes.offsets[-1]))

    def put(self, routes: Routes, table_TK: Tensor, values_R: Tensor) -> None:
        sorting.scatter(self._launch, routes, values_R, table_TK)

    def token_sums(self, like: Tensor, tokens: int, width: int) -> TokenSums:
        return combine.HeldSums(self, self._launch, like, tokens, width)

    def pack_rows(
        self, columns: Sequence[Tensor], fields: Sequence[Field], gather_R: Tensor
    ) -> Tensor:
        return wire.pack_rows(self._launch, columns, fields, gather_R)

    def floating_weights(self, weights_LND: Weights, dtype: torch.dtype) -> Weights:
        return products.floating_weights(self._launch, weights_LND, dtype)

    def check_packing(self, gate_up: Weights, routes: int) -> None:
        advice.check_packing(self._launch.architecture, gate_up, routes)

    def beside_transfers(self) -> Kernels:
        return self._on_fewer_multiprocessors

    @cached_property
    def _on_fewer_multiprocessors(self) -> "TritonKernels":
        """NCCL's programs take whole multiprocessors. A persistent program that finds none free
        starts only when another has finished, which would double its kernel's time."""
        every, limit = self._launch.multiprocessors, os.environ.get("NCCL_MAX_CTAS", "")
        taken = int(limit) if limit.isdecimal() else _LIBRARY_MULTIPROCESSORS
        return TritonKernels(replace(self._launch, multiprocessors=every - min(taken, every // 2)))
