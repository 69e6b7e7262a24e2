"""Lets files with shared tests be imported where the CPU extension is not built."""

from moe_layer.kernels.backends import why_no_cpu_kernels

if why_no_cpu_kernels():
    CpuKernels = None
else:
    from moe_layer.kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]
