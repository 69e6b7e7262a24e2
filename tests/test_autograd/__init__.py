"""Autograd's functions and operators, under the compiler and PyTorch's other tools."""
