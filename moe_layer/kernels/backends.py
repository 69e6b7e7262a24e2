"""Choosing a back end."""

import importlib
import os
import warnings
from functools import cache
from typing import Any, Literal

import torch

from .protocol import Kernels
from .reference import ReferenceKernels

Backend = Literal["auto", "reference", "cpu", "triton", "ascend"]
ISA_VARIABLE = "MOE_LAYER_CPU_ISA"
_BACKEND_OF_DEVICE = {"cpu": "cpu", "cuda": "triton", "npu": "ascend"}


@cache
def why_no_cpu_kernels() -> str | None:
    try:
        importlib.import_module(f"{__package__}.cpu._native")
    except ImportError as error:
        return (
            f"the native CPU kernels could not be loaded ({error}); "
            "reinstall moe_layer where GCC or Clang and Python's headers are present"
        )
    return None


@cache
def _cpu_kernels(wanted: str | None) -> Kernels:
    from .cpu import amx
    from .cpu import kernels as cpu

    available = cpu.instruction_sets()
    if wanted and wanted not in available:
        raise ValueError(f"{ISA_VARIABLE} must be one of {available} on this CPU, got {wanted!r}")
    if not wanted and amx.has_amx():
        return amx.AmxKernels(available[0])
    return cpu.CpuKernels(wanted or available[0])


@cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"moe_layer is using its slow reference back end: {obstacle}", stacklevel=1)


def _accelerator(name: str) -> Any:
    """The package of an accelerator's back end. Importing it imports no vendor library. It has:

    why_not(device) -> str | None: what keeps the back end from running on that device.
    kernels_for(device) -> Kernels
    """
    return importlib.import_module(f"{__package__}.{name}")


def why_not(backend: str, device: torch.device) -> str | None:
    """What keeps a back end other than "reference" from running on a device."""
    if backend != "cpu":
        return _accelerator(backend).why_not(device)
    return why_no_cpu_kernels() if device.type == "cpu" else f"the tensors are on {device}"


def has_kernels(device: torch.device) -> bool:
    """Whether "auto" finds a back end other than "reference"."""
    name = _BACKEND_OF_DEVICE.get(device.type)
    return name is not None and why_not(name, device) is None


def select(backend: Backend, device: torch.device, dtype: torch.dtype) -> Kernels:
    """A back end asked for by name raises if it cannot run; "auto" falls back, and warns once."""
    if backend == "reference":
        return ReferenceKernels()
    name = _BACKEND_OF_DEVICE.get(device.type) if backend == "auto" else backend
    obstacle = why_not(name, device) if name else f"there are no kernels for device {device.type!r}"
    if name and obstacle is None:
        # float64 is for checking, and there torch's own matmuls are as good as any.
        if dtype == torch.float64:
            return ReferenceKernels()
        if name == "cpu":
            return _cpu_kernels(os.environ.get(ISA_VARIABLE))
        return _accelerator(name).kernels_for(device)
    if backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot run: {obstacle}")
    _warn_once(obstacle)
    return ReferenceKernels()


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """An assertion that the host does not wait for. On an accelerator a later call raises."""
    if _BACKEND_OF_DEVICE.get(condition.device.type) == "ascend":
        _accelerator("ascend").assert_on_device(condition, message)
    else:
        torch._assert_async(condition, message)


def describe_backend(device: torch.device | str = "cpu") -> str:
    """The back end that "auto" picks on a device, with its instruction set: "cpu (avx2)"."""
    return select("auto", torch.device(device), torch.float32).description
