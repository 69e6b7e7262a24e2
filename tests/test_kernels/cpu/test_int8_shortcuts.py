"""The int8 kernels' shortcuts, at the edges of where they apply."""

import math

import pytest
import torch
from support.native import CpuKernels

from moe_layer.kernels import Int8Rows, OuterProduct
from moe_layer.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.sanitize


@pytest.fixture
def kernels(isa):
    return CpuKernels(isa)


@pytest.mark.parametrize("depth", [512, 527])
@pytest.mark.parametrize("signs", [(1,), (1, -1), (1, 1, -1, -1, -1)])
def test_sums_in_16_bits_never_overflow(kernels, signs, depth):
    """Rows and weights are parallel, which is the worst case of the bound on their norms. Every
    size of a byte meets every other, and the weights of a panel are alike."""
    direction = torch.tensor(signs).repeat(depth)[:depth]
    rows = torch.arange(-128, 128)[:, None] * direction.clamp(min=0)
    rows += torch.arange(127, -129, -1)[:, None] * (direction < 0)
    weights = torch.arange(1, 128).repeat_interleave(16)[:, None] * direction
    weights[:, :16] = 0
    weights[:, 0] = 127  # so that the scale is 1
    operand = Int8Rows(rows.to(torch.int8), torch.ones(len(rows)), rotated=False)
    offsets = torch.tensor([0, len(rows)])
    got = kernels.matmul(operand, weights.float()[None], offsets, torch.float32)
    assert torch.equal(got, (rows.double() @ weights.double().T).float())


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("depth", [128, 384])
def test_bf16_weights_are_packed_to_the_references_bits(kernels, depth, gated):
    torch.manual_seed(0)
    weights = torch.randn(2, 86, depth) * torch.logspace(-30, 37, 86)[:, None]
    weights[:, 3], weights[:, 9, 5], weights[:, 17, -1] = 0, math.nan, -math.inf
    weights = weights.bfloat16()
    reference = ReferenceKernels()
    pack, references = (each.pack(weights, True, gated) for each in (kernels, reference))
    for expert in range(2):
        got, wanted = kernels.unpack(pack, expert), reference.unpack(references, expert)
        assert torch.equal(got.values, wanted.values)
        torch.testing.assert_close(got.scales, wanted.scales, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("outputs", "width", "fewest"), [(64, 1024, 40), (256, 256, 64), (128, 256, 1)]
)
def test_an_experts_weight_gradient_takes_int8_by_its_own_shape(kernels, outputs, width, fewest):
    torch.manual_seed(0)
    sizes = torch.tensor([0, fewest - 1, fewest, 0, 3 * fewest, fewest // 2])
    left, right = (torch.randn(int(sizes.sum()), n).bfloat16() for n in (outputs, width))
    terms = [OuterProduct(left, right, sizes.cumsum(0))]
    got, in_int8, in_floats = torch.full((3, 5, outputs, width), math.nan)
    kernels.int8_weight_gradient(terms, got, False, True)
    ReferenceKernels().int8_weight_gradient(terms, in_int8, False, True)
    kernels.weight_gradient(terms, in_floats, False)
    for expert, rows in enumerate(sizes[1:]):
        wanted = in_int8 if rows >= fewest else in_floats
        torch.testing.assert_close(got[expert], wanted[expert], rtol=1e-6, atol=1e-6)
