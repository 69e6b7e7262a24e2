"""What a back end supplies: grouped GEMMs with fused epilogues, for forward, dgrad and wgrad.

Kernels know nothing of ranks or autograd. Callers check the arguments, except on the fast paths.

Shapes: T tokens, K routes per token, R rows (routes, sorted by expert), L experts, D inputs and
N outputs of a GEMM, H hidden size, I expert width, Z = 2I if the activation is gated, else I.
Expert e owns rows offsets[e] to offsets[e + 1]. z is the activation's input.

A GEMM runs in int8 exactly when its rows are `Int8Rows`. Its weights are then quantised in the same
way, on the fly, unless they are an untransposed `PackedWeights`. Floating operands may differ in
dtype. Sums are accumulated in `sum_dtype`, without atomics, so a call always gives the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from . import merged, routing, wire
from .activation import Activation
from .int8 import Int8Rows, Rows
from .matrices import PackedWeights, Stack, Weights, stacked_view
from .routes import Routes
from .sums import TokenSums, sum_rows_backward


class OuterProduct(NamedTuple):
    """One term of wgrad. Row r adds left[left_gather[r]]^T right[right_gather[r]] to the gradient
    of its expert. Without a gather, a side's row r is read."""

    left: Tensor
    right: Tensor
    offsets: Tensor
    left_gather: Tensor | None = None
    right_gather: Tensor | None = None


class Kernels(Protocol):
    """A back end's kernels. A subclass inherits working defaults from `new_weight_gradient` on."""

    # The back end, as `select` takes it: "reference", "cpu", "triton" or "ascend".
    name: str
    # For display: the name, and any instruction set or chip, as in "cpu (avx2)". It is also the
    # `layout` of the packs that these kernels make, which pickles store, so it must not change.
    description: str
    # Whether a floating `matmul` of a single group into float32 sums a row in the same order in
    # any batch. A router's logits are then batch-invariant as they are.
    has_fixed_order: bool = False
    # Whether there may be more rows than offsets[-1], so that the host need not read that number
    # from the device. These spare rows are never read. Results have them too, holding anything.
    supports_padded_rows: bool

    def int8_backward_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The fastest dtype, of 16 bits or more, for dgrad and wgrad after an int8 forward."""

    def quantize(self, x_TD: Tensor, rotate: bool) -> Int8Rows:
        """Symmetric int8 with a scale per row, after a block Hadamard rotation if asked."""

    def dequantize(self, x_TD: Int8Rows, dtype: torch.dtype) -> Tensor:
        """The inverse of `quantize`, which also undoes the rotation."""

    def pack(self, weights_LND: Stack, rotate: bool, gated: bool) -> PackedWeights:
        """Quantises and lays out weights ahead of time. `gated` ones are for a gated `gate_up`."""

    def unpack(self, weights_LND: PackedWeights, expert: int) -> Int8Rows:
        """One expert's [N, D] int8 matrix, in row-major order again."""

    def sum_rows(
        self, rows_RD: Tensor, slots_TK: Tensor, probs_TK: Tensor | None, sums_TD: Tensor
    ) -> None:
        """Combine: sums[t] += probs[t, k] * rows[slots[t, k]], in k order, skipping slots of -1."""

    def matmul(
        self,
        rows: Rows,
        weights_LND: Weights,
        offsets: Tensor,
        dtype: torch.dtype,
        gather_R: Tensor | None = None,
    ) -> Tensor:
        """The grouped GEMM, [R, N]: row r, or rows[gather[r]], times its expert's W^T."""

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        """`matmul` and combine in one: adds each row of the GEMM to its token's sums."""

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
        """The down projection's dgrad, dy[token] W^T + term, and the activation's backward.

        Returns dz [R, Z], the recomputed prob * activation(z) [R, I] that wgrad needs, and
        dprobs [R]. If dy is int8, the first two are in bf16 or fp32. `term` is an adapter's dgrad.
        """

    def weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool
    ) -> None:
        """Wgrad: the sum over all terms and over expert e's rows, stored in out[e] or added."""

    def int8_weight_gradient(
        self, terms: Sequence[OuterProduct], out_LND: Stack, accumulate: bool, rotate: bool
    ) -> None:
        """Wgrad in int8. It sums over an expert's rows, so each of their columns is quantised.

        The reference has a scale per `ROWS_PER_SCALE` rows. Others may cut and pad elsewhere, and
        multiply an expert in floating point if its shape makes that the faster.
        """

    def new_weight_gradient(self, terms: Sequence[OuterProduct], like_LND: Tensor) -> Tensor:
        """`weight_gradient`, in a new contiguous tensor. A back end whose GEMM allocates its own
        result saves a copy."""
        gradient = like_LND.new_empty(like_LND.shape)
        self.weight_gradient(terms, gradient, False)
        return gradient

    def lay_out(self, weights_LND: Int8Rows, dtype: torch.dtype, gated: bool) -> PackedWeights:
        """`pack` for weights of `dtype` that are quantised already: the inverse of `unpack`. They
        are contiguous, and the pack may keep them. By default it does, in row-major order."""
        values, rotated = weights_LND.values, weights_LND.rotated
        form = values.shape, dtype, self.description, rotated, gated
        return PackedWeights(values, weights_LND.scales, *form)

    def top_k(self, scores_TE: Tensor, k: int) -> Tensor:
        """[T, k]: the ids of each row's highest scores, best first. Ties go to the lower id."""
        return routing.top_k(scores_TE, k)

    def routing_weights_kernel(self, logits_TE: Tensor) -> routing.WeightsKernel | None:
        """One for logits like these, or None if the router is to use torch's operators."""
        return None

    def count_routes(self, expert_ids: Tensor, num_experts: int) -> Tensor:
        """[num_experts] int64: how many routes go to each expert. Ids of -1 are left out."""
        return routing.count_routes(expert_ids, num_experts)

    def over_capacity(self, expert_ids: Tensor, capacity: Tensor, num_experts: int) -> Tensor:
        """[T, K]: the routes that follow `capacity` earlier tokens' routes to the same expert."""
        return routing.over_capacity(expert_ids, capacity)

    def sort_routes(self, expert_ids: Tensor, num_experts: int, spare: bool = False) -> Routes:
        """`Routes.sort`. `spare` is honoured only by kernels that support padded rows."""
        return Routes.sort(expert_ids, num_experts, spare and self.supports_padded_rows)

    def put(self, routes: Routes, table_TK: Tensor, values_R: Tensor) -> None:
        """`Routes.put`, into a table whose unused slots are 0."""
        routes.put(table_TK, values_R)

    def token_sums(self, like: Tensor, tokens: int, width: int) -> TokenSums:
        """Sums that start at zero, and end with the device and the dtype of `like`."""
        return TokenSums(self, like, tokens, width)

    def sum_rows_backward(
        self,
        dy_TD: Tensor,
        slots_TK: Tensor,
        probs_TK: Tensor | None,
        height: int | None,
        rows_RD: Tensor | None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradient of `sum_rows`' rows, if their `height` is given; and that of its probs, if
        the rows are given. No row may be in two slots."""
        return sum_rows_backward(self, dy_TD, slots_TK, probs_TK, height, rows_RD)

    def pack_rows(
        self, columns: Sequence[Tensor], fields: Sequence[wire.Field], gather_R: Tensor
    ) -> Tensor:
        """[R, bytes] for a dispatch: row r holds line gather[r] of each matrix, in its field."""
        return wire.pack_rows(columns, fields, gather_R)

    def merged_matmul(
        self, rows: Rows, weights: Sequence[Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        """rows @ W^T for each W [N_i, D], in one GEMM."""
        return merged.matmul(self.matmul, rows, weights, dtype)

    def gated_linear(
        self,
        x_TH: Tensor,
        gate_IH: Tensor,
        up_IH: Tensor,
        bias_Z: Tensor | None,
        activation: Activation,
        keeps_z: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`gate_up` of a dense layer, whose gate and up weights are two tensors. The activation has
        no clamp and no offset. Results are in x's dtype, and z can be viewed as [T, 2, I]."""
        return merged.gated_linear(self.gate_up, x_TH, gate_IH, up_IH, bias_Z, activation, keeps_z)

    def reads_in_place(self, dtype: torch.dtype, gate_IH: Tensor, up_IH: Tensor) -> bool:
        """Whether `gated_linear` does without a copy of these weights, for tokens of `dtype`."""
        return stacked_view([gate_IH, up_IH]) is not None

    def gating_backward(
        self, gate: Tensor, up: Tensor, gradient: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the halves of `gated_linear`'s z."""
        return merged.gating_backward(gate, up, gradient, activation)

    def floating_weights(self, weights_LND: Weights, dtype: torch.dtype) -> Weights:
        """What a GEMM with floating rows of `dtype` would first convert the weights to, if to
        anything. A caller with several such GEMMs converts them once."""
        return weights_LND

    def check_packing(self, gate_up: Weights, routes: int) -> None:
        """May warn that a call of so many routes is too small to repay packing its weights."""
        return None

    def limit_kept_memory(self, max_bytes: int) -> None:
        """Bounds the memory that the kernels keep from one call for the next."""
        return None

    def beside_transfers(self) -> "Kernels":
        """Kernels that leave room on the device for the collective library's."""
        return self

    def choose_experts(
        self, x_TH: Tensor, weight_EH: Tensor, k: int, load: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """A router's inference fast path: its fp32 logits and their `top_k`, or None if the back
        end has none. Adds each expert's routes to the first E counts of `load`. It checks its
        arguments as `infer` does, before it counts."""
        return None

    def infer(
        self,
        x_TH: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        packs: Sequence[PackedWeights],
        activation: Activation,
    ) -> Tensor | None:
        """The inference fast path: one rank's whole forward pass on packed gate_up and down
        weights, or None if the back end has none. No caller has checked the arguments, so it must
        do that itself, and raise TypeError or ValueError for what it cannot take."""
        return None

    def invariant_form(self) -> "Kernels":
        """Kernels whose int8 forward pass gives a row the same bits beside any other rows."""
        return self
