"""Tensors and weights in the forms that the native module takes."""

import importlib
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ...torch_support import readable
from ..activation import Activation
from ..int8 import Int8Rows, rotation_factors
from ..matrices import PackedWeights, Stack, WeightList, Weights
from ..protocol import OuterProduct, Rows

native = importlib.import_module(f"{__package__}._native")


def capsule(tensor: Tensor) -> Any:
    """A tensor as a DLPack capsule, which the bindings take ten times as fast as a tensor."""
    return to_dlpack(readable(tensor))


def as_native(arguments: tuple[Any, ...] | list[Any]) -> Any:
    """The arguments with each tensor as a capsule, in nested tuples and lists too."""
    converted = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            argument = to_dlpack(readable(argument))
        elif type(argument) in (tuple, list):
            argument = as_native(argument)
        converted.append(argument)
    return type(arguments)(converted)


def call(kernel: Callable[..., None], *arguments: Any) -> None:
    """Runs a native kernel on torch's number of threads."""
    kernel(*as_native(arguments), torch.get_num_threads())


def as_optional(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _is_row_major(tensor: Tensor) -> bool:
    """Rows may lie any distance apart, as long as each is contiguous and none overlap."""
    return tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if _is_row_major(tensor) else tensor.contiguous()


def as_rows(rows: Rows) -> tuple[Tensor, Tensor | None]:
    if isinstance(rows, Int8Rows):
        return as_matrix(rows.values), rows.scales.contiguous()
    return as_matrix(rows), None


def as_gathered(
    rows: Rows, gather: Tensor | None
) -> tuple[tuple[Tensor, Tensor | None], Tensor | None]:
    """`as_rows`, and the gather for them. Where their strides call for a copy and few of them are
    gathered, only those are copied, so that a call on a few rows never walks all the tokens."""
    values, scales = (rows.values, rows.scales) if isinstance(rows, Int8Rows) else (rows, None)
    if gather is None or gather.shape[0] >= values.shape[0]:
        return as_rows(rows), gather
    if _is_row_major(values) and (scales is None or scales.is_contiguous()):
        return (values, scales), gather
    values = as_matrix(values.index_select(0, gather))
    scales = None if scales is None else scales.index_select(0, gather)
    return (values, scales), torch.arange(len(gather), device="cpu")


def as_rotation(rotate: bool, depth: int) -> Tensor | None:
    return rotation_factors(depth, torch.device("cpu")) if rotate else None


def as_arrays(stack: Stack) -> list[Any]:
    return [capsule(t.contiguous()) for t in (stack if isinstance(stack, WeightList) else [stack])]


def as_floating(weights: Stack, gated: bool, rotate: bool) -> Any:
    """Unpacked weights. A transposed view, as dgrad has, is passed without a copy."""
    *_, down, across = (weights[0] if isinstance(weights, WeightList) else weights).stride()
    transposed = down == 1 and across > 1
    arrays = as_arrays(weights.mT if transposed else weights)
    (rotation,) = as_native([as_rotation(rotate, weights.shape[2])])
    return native.Weights(arrays, [], transposed, gated, rotation)


def as_weights(weights: Weights, rows: Rows, gated: bool = False) -> Any:
    if isinstance(weights, PackedWeights):
        return as_packed(weights)
    return as_floating(weights, gated, isinstance(rows, Int8Rows) and rows.rotated)


def as_finished_gemm(product_RN: Tensor, weights: Weights, gated: bool) -> Any:
    """Passes a GEMM's result in place of its weights, so that only the native epilogue runs."""
    return native.Weights(capsule(product_RN), len(weights), weights.shape[2], gated)


_native_packs: "WeakKeyDictionary[PackedWeights, Any]" = WeakKeyDictionary()


def as_packed(pack: PackedWeights) -> Any:
    """A pack's native view, which is made once for the pack's life."""
    if (known := _native_packs.get(pack)) is None:
        _, outputs, depth = pack.shape
        if pack.transposed:  # the native side takes the shape as it was packed
            outputs, depth = depth, outputs
        rotations = (as_rotation(pack.rotated, size) for size in (depth, pack.shape[2]))
        storage = as_native((pack.values, pack.scales))
        known = native.Weights(*storage, outputs, depth, pack.transposed, pack.gated, *rotations)
        _native_packs[pack] = known
    return known


def as_term(term: OuterProduct) -> tuple[Tensor | None, ...]:
    (left, _), left_gather = as_gathered(term.left, term.left_gather)
    (right, _), right_gather = as_gathered(term.right, term.right_gather)
    return left, left_gather, right, right_gather, term.offsets


def as_results(out_LND: Stack) -> list[Tensor]:
    return list(out_LND) if isinstance(out_LND, WeightList) else [out_LND]


@lru_cache(maxsize=64)
def as_activation(activation: Activation) -> Any:
    clamp = math.inf if activation.clamp is None else activation.clamp
    curve = native.Function[activation.curve]
    return native.Activation(curve, activation.gated, clamp, activation.offset)
