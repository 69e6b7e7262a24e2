"""The back end for Ascend NPUs, on torch_npu's operators."""

from .kernels import AscendKernels, kernels_for
from .runtime import why_not

__all__ = ["AscendKernels", "kernels_for", "why_not"]
