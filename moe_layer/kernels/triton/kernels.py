"""The kernel protocol in Triton. This side allocates, chooses and launches; it reads no values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation import Activation
from ..int8 import Int8Rows
from ..matrices import PackedWeights, Stack, Weights
from ..protocol import Kernels, OuterProduct, Rows
from ..routes import Routes
from . import combine, int8_wgrad, products, quantization, wgrad
from .launch import Launcher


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
        combine.sum_rows(self._launch, rows_RD, slots_TK, probs_TK, sums_TD)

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
        self.sum_rows(terms, routes.slots, None, sums_TN)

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
