"""The memory that the CPU kernels keep from call to call."""

import pytest
import torch

from moe_layer import MoEConfig, MoELayer
from moe_layer.kernels import select
from moe_layer.kernels.cpu.buffers import BufferPool

MIB = 1 << 20


def pool_of(mib):
    pool = BufferPool()
    pool.limit(mib * MIB)
    return pool


def take(pool, mib):
    return pool.empty(int(mib * MIB), dtype=torch.uint8)


@pytest.mark.parametrize(
    "hold", [lambda t: t[5:], torch.Tensor.untyped_storage, torch.Tensor.numpy, torch.to_dlpack]
)
def test_a_block_is_lent_again_only_when_nothing_holds_it(hold):
    pool = pool_of(64)
    first = take(pool, 7).fill_(3)
    address, held = first.data_ptr(), hold(first)
    del first
    second = take(pool, 7)
    assert second.data_ptr() != address
    del held
    again = take(pool, 5)
    assert again.data_ptr() == address
    assert bool((again == 3).all())  # the same pages, not new ones at the same address


def test_the_pool_stays_within_its_limit():
    pool = pool_of(20)
    held = [take(pool, 8).fill_(index) for index in range(4)]
    assert pool.nbytes == 16 * MIB
    del held[:2]
    held.append(take(pool, 16).fill_(4))
    assert pool.nbytes == 16 * MIB
    pool.limit(MIB)
    assert pool.nbytes == 0
    assert [each.unique().tolist() for each in held] == [[2], [3], [4]]


def test_steps_reuse_their_operands_within_the_workspace():
    pool = select("cpu", torch.device("cpu"), torch.float32)._operands
    x, dy = torch.randn(2, 2048, 16)

    def gradients(**options):
        torch.manual_seed(0)
        layer = MoELayer(MoEConfig(16, 512, 4, 2, backend="cpu", **options))
        layer(x).backward(dy)
        return [each.grad for each in layer.parameters()]

    pool.limit(0)
    first, kept = gradients(), pool.nbytes
    assert kept > 0
    assert all(map(torch.equal, gradients(), first))
    assert pool.nbytes == kept
    assert all(each.untyped_storage().resizable() for each in first)
    gradients(workspace_bytes=kept // 2)
    assert pool.nbytes <= kept // 2
