"""dispatch_v2 and combine_v2, with experts of the test's own between them."""

import gc
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from support.oracle import FP32_LIMIT, Problem, assert_within, error, expert, share_of
from support.ranks import WireTap, gather, on_ranks, whole, world

from moe_layer.comm import pairwise
from moe_layer.functional import combine_v2, dispatch_v2


def own_experts(arrived, gate_up, down):
    groups = arrived.rows.split(arrived.tokens_per_expert.tolist())
    return torch.cat([expert(*operands) for operands in zip(groups, gate_up, down, strict=True)])


def round_trip(x, expert_ids, probs, gate_up, down, early=False, wires=("float", "float"), **rest):
    """`early` applies the weights on the experts' rank."""
    options = {"num_experts": len(down) * dist.get_world_size(), "group": world()} | rest
    arrived = dispatch_v2(x, expert_ids, probs if early else None, wire=wires[0], **options).wait()
    rows = own_experts(arrived, gate_up, down)
    rows = rows * arrived.probs[:, None] if early else rows
    return combine_v2(rows, arrived.plan, None if early else probs, wire=wires[1]).wait()


def results(problem, counts, frozen=(), **options):
    own = problem.share(dist.get_rank(), counts)
    return own.results(round_trip, own.leaves, own.dy, frozen, **options)


@on_ranks(1, 2, 4, 8)
def test_a_round_trip_matches_the_loop(size):
    counts = [16, 5, 0, 31, 8, 1, 0, 9][:size]
    problem = Problem.make(sum(counts), 17, 33, experts=16, top_k=3)
    problem.ids[::4, 1] = -1
    for early, backend, idle in itertools.product([False, True], ["reference", "cpu"], [0, 1]):
        problem.ids.clamp_(max=1 if idle else 15)
        got = results(problem, counts, early=early, backend=backend)
        assert_within(whole(got), problem.wanted(), FP32_LIMIT)


@on_ranks(2)
def test_ranks_may_need_different_gradients():
    problem, rank = Problem.make(16), dist.get_rank()
    choices = [(), ("x",), ("x", "probs"), ("gate_up", "down"), ("x", "gate_up", "down")]
    for *pair, early in itertools.product(choices, choices, [False, True]):
        wanted = share_of(problem.wanted(pair[rank]), rank, [8, 8])
        assert_within(results(problem, [8, 8], pair[rank], early=early), wanted, FP32_LIMIT)


@on_ranks(2)
def test_int8_shrinks_each_leg_and_stays_near_the_loop():
    problem = Problem.make(64, 256, 64)
    for early in (False, True):
        sent = {}
        for wires in itertools.product(["float", "int8"], repeat=2):
            with WireTap() as tap:
                got = results(problem, [32, 32], early=early, wires=wires)
            sent[wires] = tap.sent
            assert_within(whole(got), problem.wanted(), 0.02 if "int8" in wires else FP32_LIMIT)
        ratios = [a / b for a, b in zip(sent["int8", "int8"], sent["float", "float"], strict=True)]
        assert sum(ratio < 0.28 for ratio in ratios) == 2


@on_ranks(2)
def test_rows_arrive_by_expert_then_rank_then_token():
    rank = dist.get_rank()
    x = (10.0 * rank + torch.arange(3))[:, None]
    ids = torch.tensor([[[1, 0], [3, 1], [0, -1]], [[2, 0], [1, 1], [3, 2]]])[rank]
    arrived = dispatch_v2(
        x, ids, x + torch.tensor([0.25, 0.5]), num_experts=4, group=world()
    ).wait()
    probs = [[0.5, 2.25, 10.5, 0.25, 1.5, 11.25, 11.5], [10.25, 12.5, 1.25, 12.25]][rank]
    assert arrived.probs.tolist() == probs
    assert arrived.rows.flatten().tolist() == [int(value) for value in probs]
    assert arrived.tokens_per_expert.tolist() == [[3, 4], [2, 2]][rank]


@pytest.mark.parametrize("per_route", [False, True])
@on_ranks(2)
def test_inactive_entries_are_never_sent(per_route):
    problem, rank = Problem.make(16), dist.get_rank()
    mask = torch.rand((16, 2) if per_route else 16) < 0.5
    active = mask.view(16, -1).expand(16, 2)
    masked = Problem(problem.ids.where(active, -1), problem.dy, dict(problem.leaves), {})
    problem.ids[~active] = 999
    problem.leaves["x"] = problem.leaves["x"].where(active.any(1, keepdim=True), torch.nan)
    with WireTap() as tap:
        got = results(problem, [8, 8], mask=mask.chunk(2)[rank])
    assert_within(whole(got), masked.wanted(), FP32_LIMIT)
    leaving = (masked.ids.chunk(2)[rank] // 2 == 1 - rank).any(1).sum()
    assert tap.sent[1] == leaving * (16 * 4 + 2 * 4)


def with_special_experts(x, probs, scale, shared, *constants, ids, early, group=None):
    """Routed expert e multiplies by scale[e]. Ids 4, 5, 6 and 7 are zero, copy and constant."""
    special = {"zero_experts": 1, "copy_experts": 1, "constant_experts": 2}
    handle = dispatch_v2(x, ids, probs if early else None, num_experts=4, group=group, **special)
    arrived = handle.wait()
    rows = arrived.rows * scale.repeat_interleave(arrived.tokens_per_expert)[:, None]
    rows = rows * arrived.probs[:, None] if early else rows
    weights = None if early else probs
    return combine_v2(rows, arrived.plan, weights, shared_output=shared, constants=constants).wait()


def special_inputs():
    shapes = (8, 3), (8, 2), (4,), (8, 3), (2, 3), (2, 3), (2, 3)
    ids = torch.tensor([[0, 4], [5, 3], [6, 1], [7, 6], [2, -1], [4, 5], [3, 0], [1, 2]])
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes], ids


@pytest.mark.parametrize("early", [False, True])
def test_special_and_shared_experts_follow_their_formulas(early):
    inputs, ids = special_inputs()
    x, probs, scale, shared, alpha_1, alpha_2, v = inputs
    wanted = shared.clone()
    for t, k in (ids >= 0).nonzero():
        outputs = [*(scale[:, None] * x[t]), 0 * x[t], x[t], *(alpha_1 * x[t] + alpha_2 * v)]
        wanted[t] += probs[t, k] * outputs[ids[t, k]]
    assert error(with_special_experts(*inputs, ids=ids, early=early), wanted) < 1e-14


class Replicated(torch.autograd.Function):
    """Of a tensor that all ranks hold: its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return sum(gather(gradient))


@pytest.mark.parametrize("early", [False, True])
@on_ranks(1, 2)
def test_gradcheck(size, early):
    """All ranks check the same function of all ranks' inputs, in step."""
    rank, (inputs, ids) = dist.get_rank(), special_inputs()

    def function(*inputs):
        flat = Replicated.apply(torch.cat([tensor.flatten() for tensor in inputs]))
        parts = flat.split([tensor.numel() for tensor in inputs])
        inputs = [part.view_as(tensor) for part, tensor in zip(parts, inputs, strict=True)]
        own = [tensor.chunk(size)[rank] for tensor in inputs[:4]]
        own_ids = ids.chunk(size)[rank]
        y = with_special_experts(*own, *inputs[4:], ids=own_ids, early=early, group=world())
        return torch.cat([y if r == rank else other for r, other in enumerate(gather(y))])

    assert torch.autograd.gradcheck(function, inputs, check_undefined_grad=False)


@on_ranks(2)
def test_both_calls_return_before_the_rows_have_arrived():
    """Rank 1 sends its rows only when rank 0, back from its call, tells it to."""
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    real, stage = pairwise.start, iter(["dispatch", "combine"])

    def held_back(output, rows, *arguments):
        if rank == 1 and rows.dtype == torch.uint8:
            store.wait([next(stage)])
        return real(output, rows, *arguments)

    pairwise.start = held_back
    x, ids = torch.randn(8, 16), torch.tensor([[0, 1]] * 8)
    handle = dispatch_v2(x, ids, num_experts=2, group=world())
    store.set("dispatch", "returned")
    arrived = handle.wait()
    handle = combine_v2(arrived.rows, arrived.plan)
    store.set("combine", "returned")
    assert torch.equal(handle.wait(), 2 * x)
    assert next(stage, None) == (None if rank == 1 else "dispatch")


@on_ranks(2)
def test_combine_does_not_wait_for_a_late_rank_unless_its_form_changes():
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    x, ids = torch.randn(8, 16), torch.tensor([[0, 1]] * 8)
    arrived = dispatch_v2(x, ids, num_experts=2, group=world()).wait()
    for step, wire in enumerate(["float", "int8", "int8"]):
        if rank == 1 and step != 1:
            store.wait([f"step {step}"])
        handle = combine_v2(arrived.rows, arrived.plan, torch.ones(8, 2), wire=wire)
        store.set(f"step {step}", "returned")
        assert error(handle.wait(), 2 * x) < 0.02


@on_ranks(2)
def test_dropped_reordered_and_twice_waited_handles_corrupt_nothing():
    rank = dist.get_rank()
    x = torch.randn(2, 512, 256)[rank].requires_grad_()
    ids, options = torch.tensor([[0, 1]] * 512), {"num_experts": 2, "group": world()}
    time.sleep(0.1 * rank)
    dispatch_v2(7 * x, ids, **options)
    handles = [dispatch_v2(factor * x, ids, **options) for factor in (1, 4)]
    second, first = handles[1].wait(), handles[0].wait()
    assert handles[0].wait() is first
    time.sleep(0.1 * rank)
    combine_v2(9 * first.rows, first.plan)
    gc.collect()
    handles = [combine_v2(arrived.rows, arrived.plan) for arrived in (first, second)]
    y = handles[1].wait() + handles[0].wait() + handles[0].wait()
    y.sum().backward()
    torch.testing.assert_close(y, 12 * x)
    assert torch.equal(x.grad, torch.full_like(x, 12))


@on_ranks(2)
def test_inputs_may_be_overwritten_once_a_call_has_returned():
    x, ids, probs = torch.randn(8, 16), torch.tensor([[0, 1]] * 8), torch.rand(8, 2)
    shared, options = torch.randn(8, 16), {"num_experts": 2, "group": world()}
    wanted = x * probs.sum(1, keepdim=True) + shared
    handle = dispatch_v2(x, ids, **options)
    x.zero_(), ids.zero_()
    arrived = handle.wait()
    handle = combine_v2(arrived.rows, arrived.plan, probs, shared_output=shared)
    arrived.rows.zero_()
    torch.testing.assert_close(handle.wait(), wanted)
