"""How the experts compute: on which kernels, and in what precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels import (
    Activation,
    Int8Rows,
    Kernels,
    PackedWeights,
    Precision,
    Routes,
    Rows,
    Weights,
    sum_dtype,
)
from ..kernels.flops import counted
from ..kernels.invariant import InvariantActivation
from .pack_cache import reused
from .weights import ExpertWeights


def z_dtype(dtype: torch.dtype, int8: bool) -> torch.dtype:
    return torch.bfloat16 if int8 and dtype.itemsize > 2 else dtype


def backward_dtype(kernels: Kernels, precision: Precision, dtype: torch.dtype) -> torch.dtype:
    """Of backward's floating operands. Between two roundings to int8, only their range matters."""
    if precision == "int8_full":
        return torch.bfloat16
    return kernels.int8_backward_dtype(dtype) if precision == "int8" else dtype


@dataclass(frozen=True)
class ComputeConfig:
    kernels: Kernels
    dtype: torch.dtype  # of tokens and outputs
    activation: Activation
    precision: Precision
    rotate: bool
    recompute: bool
    batch_invariant: bool = False

    @property
    def int8(self) -> bool:
        """Whether forward is."""
        return self.precision != "float"

    @property
    def int8_backward(self) -> bool:
        return self.precision == "int8_full"

    @property
    def backward_dtype(self) -> torch.dtype:
        return backward_dtype(self.kernels, self.precision, self.dtype)

    def counted(self) -> "ComputeConfig":
        """With kernels that report their products, if a FlopCounterMode is active."""
        kernels = counted(self.kernels)
        return self if kernels is self.kernels else replace(self, kernels=kernels)

    def tokens_operand(self, x: Tensor) -> Rows:
        return self.kernels.quantize(x, self.rotate) if self.int8 else x

    def gradient_operand(self, gradient: Tensor) -> Rows:
        return self.kernels.quantize(gradient, self.rotate) if self.int8_backward else gradient

    def weights_for(self, rows: Rows, weights: Weights, gated: bool = False) -> Weights:
        """The operand that multiplies these rows: a kept pack, if there is one."""
        is_int8 = isinstance(rows, Int8Rows)
        return reused(self.kernels, weights, self.rotate, gated) if is_int8 else weights

    def packed(self, weights: Weights, gated: bool = False) -> Weights:
        weights = reused(self.kernels, weights, self.rotate, gated)
        if isinstance(weights, PackedWeights):
            return weights
        return self.kernels.pack(weights, self.rotate, gated)

    def reads_x(self, trained: Sequence[str]) -> bool:
        """Whether backward does."""
        return self.recompute or any(
            name in trained for name in ("gate_up", "gate_up_a", "gate_up_b")
        )

    def narrow(
        self, rows: Rows, factor: Weights, offsets: Tensor, gather: Tensor | None = None
    ) -> Tensor:
        """[R, r]: rows times a factor of an adapter, or any other matrix of few outputs."""
        return self.kernels.matmul(rows, factor, offsets, sum_dtype(self.dtype), gather)

    def low_rank(
        self, rows: Rows, a: Weights, offsets: Tensor, gather: Tensor | None = None
    ) -> Rows:
        """Forward's operand for an adapter's B. Only in int8 is its sum the same in every batch."""
        low = self.narrow(rows, a, offsets, gather)
        return self.tokens_operand(low) if self.batch_invariant else low

    def first_layer(
        self, x: Rows, weights: ExpertWeights, routes: Routes, probs: Tensor, keeps_z: bool
    ) -> tuple[Rows, Tensor | None]:
        """p a, and z."""
        term = None
        if weights.gate_up_a is not None and weights.gate_up_b is not None:
            low = self.low_rank(x, weights.gate_up_a, routes.offsets, routes.tokens)
            term = self.kernels.matmul(low, weights.gate_up_b, routes.offsets, self.dtype)
        kept_as = z_dtype(self.dtype, self.int8) if keeps_z else None
        activation = self.activation
        if self.batch_invariant:
            activation = InvariantActivation(**vars(activation))
        gate_up = self.weights_for(x, weights.gate_up, activation.gated)
        return self.kernels.gate_up(
            x, gate_up, weights.gate_up_bias, routes, probs, activation, kept_as, term
        )
