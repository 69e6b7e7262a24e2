"""The back end for Ascend NPUs, on torch_npu's operators."""

from .assertions import assert_on_device
from .kernels import AscendKernels, kernels_for
from .runtime import why_not

__all__ = ["AscendKernels", "assert_on_device", "kernels_for", "why_not"]
