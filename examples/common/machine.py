"""What this machine is good at."""

import time

import torch
import torch.nn.functional as F


def bf16_slowdown() -> float:
    """A linear layer's step on the CPU in bf16, over its time in fp32. Without bf16 instructions
    this can pass 10."""

    def seconds(dtype: torch.dtype) -> float:
        x, weight = (torch.randn(256, 512, dtype=dtype, requires_grad=True) for _ in range(2))
        started = time.perf_counter()
        F.linear(x, weight).backward(torch.ones(256, 256, dtype=dtype))
        return time.perf_counter() - started

    bf16, fp32 = (min(seconds(d) for _ in range(5)) for d in (torch.bfloat16, torch.float32))
    return bf16 / fp32
