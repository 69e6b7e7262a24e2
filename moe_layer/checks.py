"""Checks of arguments. Each error names the argument, what was expected and what came."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from .kernels import Backend, Precision
from .kernels.backends import assert_on_device
from .torch_support import is_tracing, refuse_transforms, why_unreadable

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a Literal."""
    if value not in get_args(choices):
        expected = ", ".join(map(repr, get_args(choices)))
        raise ValueError(f"{name} must be one of {expected}; got {value!r}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def module(name: str, value: object) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(value).__name__}")


def integer(name: str, value: object, lowest: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}")


def number(name: str, value: object, *, zero_allowed: bool = False) -> None:
    """A finite, positive number."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (0 < value < math.inf or (zero_allowed and value == 0)):
        bound = "not negative" if zero_allowed else "positive"
        raise ValueError(f"{name} must be finite and {bound}, got {value}")


def matmul_options(precision: Precision, backend: Backend, rotate: bool) -> None:
    choice("precision", precision, Precision)
    choice("backend", backend, Backend)
    flag("rotate", rotate)


def batch_invariant(value: object, precision: object, name: str = "precision") -> None:
    flag("batch_invariant", value)
    if value and precision == "float":
        raise ValueError(
            f"batch_invariant needs the exact sums of 'int8' or 'int8_full', but {name} is 'float'"
        )


def row_counts(counts: list[int], rows: int) -> None:
    if min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"tokens_per_expert must be counts that sum to at most the {rows} rows, got {counts}"
        )


def row_counts_on_device(offsets: Tensor, rows: int) -> None:
    """`row_counts` of the counts' running sums, as an assertion that the host does not wait for."""
    message = f"tokens_per_expert must be counts that sum to at most the {rows} rows"
    assert_on_device((offsets.diff() >= 0).all() & (offsets[-1] <= rows), message)


def divisible(num_experts: int, ranks: int) -> None:
    if num_experts % ranks:
        raise ValueError(
            f"num_experts must be divisible by the group's size, {ranks}; got {num_experts}"
        )


def has_values(name: str, tensor: Tensor) -> None:
    """Refuses a tensor whose values no kernel can read."""
    if obstacle := why_unreadable(tensor):
        raise TypeError(f"{name} {obstacle}")


def saved_for_backward(tensors: Sequence[Tensor | None]) -> None:
    """They were readable in forward, but a hook or a wrapper may have changed them since."""
    for tensor in () if is_tracing() else tensors:
        if tensor is not None:
            has_values("a tensor that was saved for backward", tensor)


class Tensors:
    """Checks the tensors of one call against each other: all lie on one device, and axes of the
    same name have the same size. Only axes named in `may_be_empty` may have none."""

    def __init__(self, **sizes: int) -> None:
        self.sizes = sizes
        self.may_be_empty = ["tokens", "rows", "routes"]
        self._first: tuple[str, torch.device] | None = None
        self._is_eager = not is_tracing()
        if self._is_eager:
            refuse_transforms()

    def batch_axes(self, x: object) -> str:
        """Names for all of x's axes but the last. They may be empty."""
        names = [f"axis{i}" for i in range(x.dim() - 1)] if isinstance(x, Tensor) else []
        self.may_be_empty = names
        return " ".join(names)

    def __call__(
        self, name: str, tensor: object, axes: str, dtypes: Sequence[torch.dtype] = FLOATS
    ) -> None:
        """`axes` are names, separated by spaces."""
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
        if self._is_eager:
            has_values(name, tensor)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")
        self._first = first, device = self._first or (name, tensor.device)
        if tensor.device != device:
            raise ValueError(
                f"{name} must be on the device of {first}, {device}; got {tensor.device}"
            )

        names, shape = axes.split(), list(tensor.shape)
        found = dict(zip(names, shape, strict=False))
        if len(shape) != len(names) or any(self.sizes.get(a, n) != n for a, n in found.items()):
            expected = ", ".join(f"{a}={self.sizes[a]}" if a in self.sizes else a for a in names)
            raise ValueError(f"{name} must have shape [{expected}], got {shape}")
        for axis, size in found.items():
            if size == 0 and axis not in self.may_be_empty:
                raise ValueError(f"{name} must have {axis} of at least 1, got shape {shape}")
        self.sizes |= found


def ids_in_range(name: str, ids: Tensor, limit: int | None, on_device: bool = False) -> None:
    """In [0, limit), or -1. `on_device` makes it an assertion that the host does not wait for."""
    if on_device and limit is not None:
        message = f"{name} must be in [0, {limit}), or -1 for an unused slot"
        assert_on_device((ids.clamp(-1, limit - 1) == ids).all(), message)
    elif ids.numel():
        low, high = map(int, torch.aminmax(ids))
        id_bounds(name, low, high, limit)


def id_bounds(name: str, low: int, high: int, limit: int | None) -> None:
    """`ids_in_range`, given the lowest and the highest id."""
    if low < -1 or (limit is not None and high >= limit):
        expected = "at least 0" if limit is None else f"in [0, {limit})"
        raise ValueError(
            f"{name} must be {expected}, or -1 for an unused slot; got {low if low < -1 else high}"
        )


def compute_dtype(name: str, x: Tensor, **weights: Tensor | None) -> torch.dtype:
    """As for a linear layer: autocast's dtype, or else the one that all operands share."""
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    for weight_name, weight in weights.items():
        if weight is None or weight.dtype == x.dtype:
            continue
        if not autocast or weight.dtype == torch.float64:
            raise TypeError(
                f"{name} must have the dtype of {weight_name}, {weight.dtype}; got {x.dtype}"
            )
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
