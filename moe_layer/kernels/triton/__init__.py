"""The back end for CUDA and ROCm. Triton is imported only when it is asked for."""

from functools import cache

import torch

from ..protocol import Kernels

_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = (8, 0)


@cache
def why_not(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"triton could not be imported ({error}); moe_layer's `triton` extra installs it"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs triton 3.6 or newer, and found {triton.__version__}"

    from .arithmetic import INTERPRETED

    if INTERPRETED:
        return None if device.type == "cpu" else "TRITON_INTERPRET=1 is for CPU tensors only"
    if device.type != "cuda":
        return (
            f"the tensors are on {device}; it needs a GPU, or CPU tensors and TRITON_INTERPRET=1 "
            "set before triton is imported"
        )
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < _OLDEST_NVIDIA:
        return f"it needs compute capability 8.0 or newer, which {device} lacks"
    return None


@cache
def kernels_for(device: torch.device) -> Kernels:
    from .kernels import TritonKernels
    from .launch import Launcher

    return TritonKernels(Launcher.of(device))
