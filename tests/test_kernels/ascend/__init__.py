"""The Ascend kernels."""
