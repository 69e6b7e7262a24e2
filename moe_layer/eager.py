"""Keeping torch.compile out of code that talks to other ranks or sizes tensors by their values."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def eager_only(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return torch._disable_dynamo(function)
