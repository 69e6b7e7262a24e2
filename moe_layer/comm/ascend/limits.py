"""The documented limits of the vendor's exchanges. Its operators do not all check them, and a call
beyond one may hang. Where the vendor's pages disagree, the stricter applies."""

import os
from collections.abc import Container
from typing import NamedTuple

import torch

from ...kernels.ascend.grouped import MAX_WIDTH
from ...kernels.ascend.runtime import Chip
from ..exchange import Shape

MB = 1 << 20
MOST_TOKENS = 512  # per rank and call, on any chip
FUSED_BYTES_PER_PAIR = range(2 * MB, 100 * MB + 1)
_SHARED_BUFFER_VARIABLE, _OWN_BUFFER_VARIABLE = "HCCL_BUFFSIZE", "MOE_LAYER_HCCL_BUFFSIZE"
_DEFAULT_BUFFER_MB = 200
_MIN_CHUNK = 16


class Window(NamedTuple):
    """How dispatch_v2 and combine_v2 use their communicator."""

    bytes: int
    chunk: int  # the most tokens per rank and call
    hierarchical: bool = False


class _Limit(NamedTuple):
    name: str
    value: object
    allowed: Container[object]


def _first_broken(operator: str, chip: Chip, limits: list[_Limit]) -> str | None:
    for name, value, allowed in limits:
        if value not in allowed:
            if isinstance(allowed, range):
                steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
                allowed = f"{allowed[0]} to {allowed[-1]}{steps}"
            return f"on {chip}, {operator} needs {name} of {allowed}, got {value}"
    return None


def _up_to(most: int) -> range:
    return range(1, most + 1)


def why_no_distribute(chip: Chip, shape: Shape) -> str | None:
    """The limit of dispatch_v2 and combine_v2 that a shape breaks."""
    experts = shape.ranks * shape.local_experts
    ranks: dict[Chip, Container[object]] = {
        "A2": (*range(2, 9), 16, 32, 64, 128, 256),
        "A3": range(2, 769),
        "950": range(2, 1025),
    }
    widths = range(32, 7169, 32) if chip == "A2" else range(1024, 8193)
    limits = [
        _Limit("a dtype", shape.dtype, (torch.bfloat16, torch.float16)),
        _Limit("a group size", shape.ranks, ranks[chip]),
        _Limit("a hidden_size", shape.hidden_size, widths),
        _Limit("a num_experts", experts, _up_to(1024)),
        _Limit("a top_k", shape.top_k, _up_to(min(16, experts))),
    ]
    return _first_broken("npu_moe_distribute_dispatch_v2", chip, limits)


def why_no_fused(chip: Chip, shape: Shape) -> str | None:
    """The limit of npu_alltoallv_gmm and npu_gmm_alltoallv that a shape breaks."""
    limits = [
        _Limit("a chip", chip, ("A3",)),
        _Limit("a precision", "int8" if shape.int8 else "float", ("float",)),
        _Limit("a dtype", shape.dtype, (torch.bfloat16, torch.float16)),
        _Limit("a group size", shape.ranks, (8, 16, 32, 64, 128)),
        _Limit("a number of local experts", shape.local_experts, _up_to(32)),
        _Limit("a num_experts", shape.ranks * shape.local_experts, _up_to(256)),
        _Limit("a top_k", shape.top_k, range(2, 9)),
        _Limit("a hidden_size", shape.hidden_size, _up_to(MAX_WIDTH)),
        _Limit("a gate_up width", shape.z_size, _up_to(MAX_WIDTH)),
    ]
    return _first_broken("npu_alltoallv_gmm", chip, limits)


def allows_hierarchy(chip: Chip, shape: Shape) -> bool:
    """The vendor advises it on A2, across servers. It takes no mask."""
    return chip == "A2" and shape.ranks in (16, 32, 64) and shape.ranks * shape.local_experts <= 512


def buffer_bytes(chip: Chip) -> int:
    """The size of our communicator's window. Only on A3 can it differ from all the others'."""
    has_own = chip == "A3" and _OWN_BUFFER_VARIABLE in os.environ
    name = _OWN_BUFFER_VARIABLE if has_own else _SHARED_BUFFER_VARIABLE
    text = os.environ.get(name, str(_DEFAULT_BUFFER_MB))
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise ValueError(f"{name} must be a whole number of MB above 0, got {text!r}")
    return int(text) * MB


def buffer_variable(chip: Chip) -> str:
    """The one that a user should set."""
    return _OWN_BUFFER_VARIABLE if chip == "A3" else _SHARED_BUFFER_VARIABLE


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def window_bytes(chip: Chip, shape: Shape, chunk: int, hierarchical: bool = False) -> int:
    """What dispatch_v2 and combine_v2 need of that window for `chunk` tokens per rank."""
    row, senders = 2 * shape.hidden_size, chunk * shape.ranks
    if hierarchical:
        block = _rounded_up(chunk * (row + 16 * _rounded_up(shape.top_k, 8)), 512)
        return (shape.ranks * shape.local_experts + shape.ranks // 4) * block + 8 * MB
    if chip == "A2":
        return 2 * senders * min(shape.local_experts, shape.top_k) * row + 4 * MB
    inbound = shape.local_experts * senders * _rounded_up(_rounded_up(row, 32) + 64, 512)
    # The operators count one shared expert by default, though no rank holds it.
    return 2 * (inbound + (shape.top_k + 1) * chunk * _rounded_up(row, 512))


def largest_chunk(chip: Chip, shape: Shape, available: int, hierarchical: bool = False) -> int:
    """The largest power of two that fits the chip and the window, or else the smallest chunk."""
    chunk = MOST_TOKENS // 2 if chip == "A2" and not hierarchical else MOST_TOKENS
    while chunk > _MIN_CHUNK and window_bytes(chip, shape, chunk, hierarchical) > available:
        chunk //= 2
    return chunk


def why_no_room(chip: Chip, shape: Shape, window: Window) -> str | None:
    needed = window_bytes(chip, shape, window.chunk, window.hierarchical)
    if needed <= window.bytes:
        return None
    return (
        f"{buffer_variable(chip)} must be at least {-(-needed // MB)} (MB) for "
        f"npu_moe_distribute_dispatch_v2 to take {window.chunk} tokens per rank at hidden_size "
        f"{shape.hidden_size} on {chip}, got {window.bytes // MB}"
    )
