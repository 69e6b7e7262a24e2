"""Several matmuls of the same rows as one grouped GEMM: the defaults of the kernel protocol."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .activation import Activation
from .int8 import Int8Rows
from .matrices import WeightList, Weights, stacked_view
from .routes import Routes, one_group

Rows = Tensor | Int8Rows
GroupedGemm = Callable[..., Tensor]  # a back end's `matmul`

# A narrower block would leave most of a tile empty.
_NARROWEST_BLOCK = 32


def joined(matrices: Sequence[Tensor]) -> Tensor:
    """[N_i, D] matrices, one below the other: a view if they lie so, or else a copy, which keeps
    the first one's orientation."""
    if (stack := stacked_view(matrices)) is not None:
        return stack.flatten(0, 1)
    if matrices[0].T.is_contiguous():
        return torch.cat([matrix.T for matrix in matrices], dim=1).T
    return torch.cat(list(matrices))


def _equal_blocks(weights: Sequence[Tensor]) -> WeightList | None:
    """The weights as views of one shape and layout, which a grouped GEMM reads where they lie."""
    widths = [len(matrix) for matrix in weights]
    width = math.gcd(*widths)
    if width < min(_NARROWEST_BLOCK, max(widths)) or len({w.dtype for w in weights}) > 1:
        return None
    blocks = tuple(block for matrix in weights for block in matrix.split(width))
    if all(block.is_contiguous() for block in blocks):
        return WeightList(blocks)
    transposes = tuple(block.T for block in blocks)
    return WeightList(transposes, True) if all(t.is_contiguous() for t in transposes) else None


def split_product(
    gemm: GroupedGemm, rows: Rows, whole_1ND: Weights, widths: list[int], dtype: torch.dtype
) -> list[Tensor]:
    """The rows times weights that have been joined, cut up again."""
    values = rows if isinstance(rows, Tensor) else rows.values
    offsets = one_group(values)
    product = gemm(rows, whole_1ND, offsets, dtype)
    return [part.contiguous() for part in product.unsafe_split_with_sizes(widths, 1)]


def matmul(
    gemm: GroupedGemm, rows: Rows, weights: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """Each block of the weights is an expert that gathers all the rows. Weights that have no equal
    blocks are copied into one. The results are contiguous, and autograd takes them for no views."""
    height, device = len(rows if isinstance(rows, Tensor) else rows.values), weights[0].device
    widths, blocks = [len(matrix) for matrix in weights], _equal_blocks(weights)
    if blocks is None or not height:
        return split_product(gemm, rows, joined(weights)[None], widths, dtype)
    count, width, _ = blocks.shape
    offsets = torch.arange(0, (count + 1) * height, height, device=device)
    gather = torch.arange(height, device=device).repeat(count)
    by_block = gemm(rows, blocks, offsets, dtype, gather)
    parts = by_block.unsafe_split_with_sizes([each // width * height for each in widths])
    return [part if len(part) == height else torch.cat(part.split(height), 1) for part in parts]


def gated_linear(
    gate_up: Callable[..., tuple[Rows, Tensor | None]],
    x_TH: Tensor,
    gate_IH: Tensor,
    up_IH: Tensor,
    bias_Z: Tensor | None,
    activation: Activation,
    keeps_z: bool,
) -> tuple[Tensor, Tensor | None]:
    """By a back end's `gate_up`, for one expert that has all the tokens."""
    tokens, device = len(x_TH), x_TH.device
    routes = Routes(torch.arange(tokens, device=device), one_group(x_TH), tokens, 1)
    probs = torch.ones(tokens, dtype=torch.float32, device=device)
    weights, bias = joined([gate_IH, up_IH])[None], None if bias_Z is None else bias_Z[None]
    z_dtype = x_TH.dtype if keeps_z else None
    hidden, z = gate_up(x_TH, weights, bias, routes, probs, activation, z_dtype)
    assert isinstance(hidden, Tensor)
    return hidden.to(x_TH.dtype), z


def gating_backward(
    gate: Tensor, up: Tensor, gradient: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    dgate = replace(activation, gated=False).backward(gate, gradient * up)
    return dgate, activation.curve_of(gate).mul_(gradient)
