"""What a back end supplies. Kernels know nothing of ranks or autograd, and check nothing.

Shapes: T tokens, K routes per token, R sorted rows, L experts, D inputs and N outputs of a matmul,
H hidden size, I expert width, Z = 2I if the activation is gated, else I.

A matmul is in int8 just when its rows are `Int8Rows`; its weights are then quantised alike, on the
way, even a pack's `mT`. Floating operands may differ in dtype. Sums are made in `sum_dtype`, in a
fixed order.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from . import routing
from .activation import Activation
from .int8 import Int8Rows
from .matrices import PackedWeights, Stack, Weights
from .routes import Routes

Rows = Tensor | Int8Rows


class OuterProduct(NamedTuple):
    """Sorted row r contributes left[left_gather[r]]^T right[right_gather[r]]; None gathers r."""

    left: Tensor
    right: Tensor
    offsets: Tensor
    left_gather: Tensor | None = None
    right_gather: Tensor | None = None


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Kernels(Protocol):
    """A back end inherits from this, and so gets the last four methods unless it has better."""

    # The back end's name, and its instruction set if it has a choice.
    description: str
    # Whether there may be more sorted rows than offsets[-1], so that the host need not know that
    # number. Spare rows are never read. Results have them too, holding anything.
    supports_padded_rows: bool

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The fastest dtype, of 16 bits or more, for the backward products of an int8 forward."""

    def quantize(self, x_TD: Tensor, rotate: bool) -> Int8Rows: ...

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor: ...

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        """Quantises once, for several calls. `gated` weights are for a gated `gate_up`."""

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        """One expert's [N, D] rows."""

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        """sums[t] += probs[t, k] * rows[slots[t, k]], in k order, skipping slots of -1."""

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        """[R, N]: each sorted row, or rows[gather[r]], times its expert's weights, transposed."""

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        """Adds each row of `matmul` to its token's sums."""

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
        """The first grouped GEMM, z = x[token] W^T + bias + term, and the activation after it.

        Returns prob * activation(z) [R, I], in int8 if x is, and z [R, Z] in `z_dtype`, or None if
        that is None. `z_out` is a contiguous [R, Z] buffer of `z_dtype` that receives z and is
        returned in its place.
        """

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
        """dz [R, Z], prob * activation(z) [R, I] and dprobs [R], from dy W^T + term. If dy is int8,
        the first two are in bf16 or fp32."""

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        """Sets out[e], or adds to it, the sum over all terms and over expert e's rows."""

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        """`weight_gradient`, with each column of an expert's rows quantised as a row would be.

        The reference cuts a column every `ROWS_PER_SCALE` rows. Others may cut and pad elsewhere.
        """

    def top_k(self, scores_TE: Tensor, k: int) -> Tensor:
        return routing.top_k(scores_TE, k)

    def sort_routes(self, expert_ids: Tensor, num_experts: int, spare: bool = False) -> Routes:
        return Routes.sort(expert_ids, num_experts, spare and self.supports_padded_rows)

    def infer(
        self,
        x_TH: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        packs: Sequence[PackedWeights],
        activation: Activation,
    ) -> Tensor | None:
        """One rank's whole forward pass in one call, or None if there is no such short way. Its
        arguments are unchecked: it raises TypeError or ValueError for what it cannot take."""
        return None

    def invariant_form(self) -> "Kernels":
        """Kernels whose int8 forward pass gives a row the same bits beside any other rows."""
        return self
