"""A call on a few rows touches only their tokens and their experts' gradients.

The other memory is made unreadable, in a process of its own: touching it ends that process.
"""

import ctypes
import mmap

import pytest
import torch
from support.native import CpuKernels
from support.ranks import launch

from moe_layer.kernels import Activation, Int8Rows, OuterProduct, Routes

pytestmark = pytest.mark.sanitize
TOKENS, WIDTH, EXPERTS = 256, 512, 4
# No chosen row is at an edge of the readable ones, since the kernels may read a little past a row.
CHOSEN, READABLE = [70, 65, 70, 99, 80], slice(64, 128)


def fenced(tensor, readable):
    """A copy, of which only tensor[readable] can be touched. That slice must be whole pages."""
    copy = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)
    copy.copy_(tensor)
    for part in (copy[: readable.start], copy[readable.stop :]):
        start, size = ctypes.c_void_p(part.data_ptr()), ctypes.c_size_t(part.nbytes)
        assert ctypes.CDLL(None).mprotect(start, size, 0) == 0
    return copy


def results(kernels, rows, routes):
    torch.manual_seed(1)
    weights, z = torch.randn(EXPERTS, 32, WIDTH), torch.randn(len(routes), 64)
    probs, swiglu = torch.rand(len(routes)), Activation.named("swiglu")
    return [
        kernels.matmul(rows, weights, routes.offsets, torch.float32, routes.tokens),
        kernels.gate_up(rows, weights, None, routes, probs, swiglu, torch.float32)[1],
        *kernels.down_backward(rows, weights, routes, probs, swiglu, z),
    ]


def read_few_tokens(isa):
    kernels, offsets = CpuKernels(isa), torch.tensor([0, 0, 2, 5, 5])
    routes = Routes(torch.tensor(CHOSEN), offsets, TOKENS, 1)
    alone = Routes(torch.arange(len(CHOSEN)), offsets, len(CHOSEN), 1)
    for dtype in (torch.int8, torch.bfloat16, torch.float16, torch.float32):
        for step in (1, 2):  # at 2, the strides call for a copy
            values = (torch.randn(TOKENS, WIDTH * step) * 40).clamp(-127, 127).to(dtype)
            rows, picked = fenced(values, READABLE)[:, ::step], values[CHOSEN][:, ::step]
            if dtype == torch.int8:
                scales = torch.rand(TOKENS * step)[::step]
                rows, picked = Int8Rows(rows, scales, True), Int8Rows(picked, scales[CHOSEN], True)
            got, wanted = results(kernels, rows, routes), results(kernels, picked, alone)
            assert all(map(torch.equal, got, wanted)), (dtype, step)


def add_to_few_gradients(isa):
    kernels, offsets = CpuKernels(isa), torch.tensor([0, 0, 5, 5, 5])
    left, tokens = torch.randn(5, 32), torch.randn(TOKENS, 2 * WIDTH)
    few = OuterProduct(left, fenced(tokens, READABLE)[:, ::2], offsets, None, torch.tensor(CHOSEN))
    plain = OuterProduct(left, tokens[CHOSEN][:, ::2], offsets)
    wanted = torch.randn(EXPERTS, 32, WIDTH)
    got = fenced(wanted, slice(1, 2))
    for term, out in ((few, got), (plain, wanted)):
        kernels.weight_gradient([term], out, accumulate=True)
        kernels.int8_weight_gradient([term], out, accumulate=True, rotate=True)
    assert torch.equal(got[1], wanted[1])


@pytest.mark.skipif(mmap.PAGESIZE > 32768, reason="the fences are finer than a page")
@pytest.mark.parametrize("work", [read_few_tokens, add_to_few_gradients])
def test_the_rest_is_left_alone(isa, work):
    assert launch(work, 1, {"isa": isa}) == [(0, "")]
