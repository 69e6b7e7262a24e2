"""`batch_invariant` across ranks on Ascend's kernels."""

import pytest
import torch
import torch.distributed as dist
from support.npu import target
from support.oracle import INT8_FULL_LIMIT, Problem, assert_within
from support.ranks import on_ranks, world

__test__ = target.is_ready()
pytestmark = [pytest.mark.ascend, target.needs(npus=2), target.needs(["A3"])]


def test_the_invariant_kernels_are_accurate_in_both_directions():
    problem = Problem.make(64, 160, 48, bias=True)
    got = target.run(problem, precision="int8_full", batch_invariant=True)
    assert_within(got, problem.wanted(), INT8_FULL_LIMIT)


@on_ranks(2)
def test_the_vendors_exchange_is_left_out():
    target.use_chip("A3")
    problem, counts = Problem.make(24, 1024, 32, top_k=3, dtype=torch.bfloat16), [16, 8]
    own = problem.share(dist.get_rank(), counts)
    for flag in (True, False):
        wanted = target.run(problem, batch_invariant=flag)["y"].split(counts)[dist.get_rank()]
        with target.counting_calls() as calls:
            got = target.run(own, group=world(), strategy="mc2", batch_invariant=flag)["y"]
        assert bool(calls["moe_distribute_dispatch_v2"]) != flag
        assert torch.equal(got, wanted) or not flag
