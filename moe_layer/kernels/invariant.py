"""Float arithmetic whose result for a row depends on nothing but that row.

torch's own does not promise that. Its CPU kernels round a transcendental function differently in a
loop's vector body and in its tail, and its sums and matmuls choose their order by the whole shape.
Here every step is exact, or is a single correctly rounded operation.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from .activation import Activation

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # the first times any exponent is exact
_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]
# Numerical Recipes' fit for erfc, whose relative error is below 1.2e-7.
_ERFC_FIT = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)
_OPERAND_BITS = 20
_WITHOUT_FLOAT64 = ("npu", "mps")


def add_up(values: Tensor) -> Tensor:
    """sum(-1, keepdim=True) as a pairwise tree, whose order depends on the width alone."""
    while (width := values.shape[-1]) > 1:
        half = width // 2
        pairs = values[..., :half] + values[..., half : 2 * half]
        values = torch.cat([pairs, values[..., -1:]], dim=-1) if width % 2 else pairs
    return values


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    *lower, highest = coefficients
    return reduce(lambda y, term: y * x + term, reversed(lower), torch.full_like(x, highest))


def _exp(x: Tensor) -> Tensor:
    """exp(x) for float32 values up to 88. Results below 1e-38 are 0."""
    bounded = x.clamp(min=-88)
    exponent = (bounded * math.log2(math.e)).round()
    rest = bounded - exponent * _LN2_HIGH - exponent * _LN2_LOW
    power = ((exponent.int() + 127) << 23).view(torch.float32)
    return _polynomial(rest, _EXP_SERIES) * power


def sigmoid(x: Tensor) -> Tensor:
    small = _exp(-x.float().abs())
    return (small.where(x < 0, 1) / (small + 1)).to(x.dtype)


def softmax(logits_TE: Tensor, factors_TE: Tensor | float = 1.0) -> Tensor:
    """Each row's factors * exp(logits), divided by their sum."""
    terms = _exp((logits_TE - logits_TE.amax(1, keepdim=True)).float()) * factors_TE
    return (terms / add_up(terms)).to(logits_TE.dtype)


def sigmoid_shares(logits_TE: Tensor) -> Tensor:
    """Each row's sigmoids, divided by their sum, safe from underflow."""
    return softmax(logits_TE.clamp(max=0), sigmoid(logits_TE.abs()))


def _normal_cdf(x: Tensor) -> Tensor:
    distance = x.float().abs() * math.sqrt(0.5)
    t = (distance * 0.5 + 1).reciprocal()
    tail = t * 0.5 * _exp(_polynomial(t, _ERFC_FIT) - distance * distance)
    return tail.where(x < 0, 1 - tail)


_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": sigmoid,
    "gelu": _normal_cdf,
    "quick_gelu": lambda z: sigmoid(1.702 * z),
    "tanh_gelu": lambda z: sigmoid((z * z * z * 0.044715 + z) * math.sqrt(8 / math.pi)),
}


class InvariantActivation(Activation):
    """A batch-invariant activation, for back ends that evaluate it in torch. Fused epilogues are
    invariant already, and read only its fields."""

    def curve_of(self, gate: Tensor) -> Tensor:
        is_smooth = self.curve in _GATES
        return gate * _GATES[self.curve](gate) if is_smooth else super().curve_of(gate)


def _digits(rows: Tensor, bits: int) -> tuple[list[Tensor], Tensor]:
    """Each row as integers in base 2**bits, most significant first, and the first one's unit."""
    unit = (rows.abs().amax(1, keepdim=True) * 2.0**-bits).clamp(min=torch.finfo(rows.dtype).tiny)
    scaled = rows / unit
    digits = [scaled.round()]
    while len(digits) * bits < _OPERAND_BITS:
        scaled = (scaled - digits[-1]) * 2.0**bits
        digits.append(scaled.round())
    return digits, unit


def linear(x_TD: Tensor, weight_ND: Tensor) -> Tensor:
    """x @ weight^T in float32 or wider, from at least 20 bits below each row's largest value.

    Operands are cut into integers so short that a matmul sums their products exactly, in any order.
    """
    is_narrow = x_TD.device.type in _WITHOUT_FLOAT64
    dtype, exact_bits = (torch.float32, 24) if is_narrow else (torch.float64, 53)
    bits = (exact_bits - (x_TD.shape[1] - 1).bit_length()) // 2
    (left, left_unit), (right, right_unit) = (_digits(t.to(dtype), bits) for t in (x_TD, weight_ND))
    sums = x_TD.new_zeros(len(x_TD), len(weight_ND), dtype=dtype)
    with torch.autocast(x_TD.device.type, enabled=False):
        for place in reversed(range(len(left))):
            sums *= 2.0**-bits
            for digit in range(place + 1):
                sums += left[digit] @ right[place - digit].T
    return sums * left_unit * right_unit.T
