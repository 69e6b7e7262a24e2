"""Lending and the two-level exchange on real processes, against one process's loop."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    FP32_LIMIT,
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    STRATEGIES,
    Problem,
    assert_same_bits,
    assert_within,
    loop_moe,
    share_of,
)
from support.ranks import (
    LENDS,
    WireTap,
    gather,
    lending_seen,
    on_ranks,
    padded_rows,
    whole,
    world,
)

from moe_layer.comm import pairwise, transport
from moe_layer.comm.header import OutOfStepError
from moe_layer.engine import arithmetic, passes, wgrad
from moe_layer.functional import moe

NODES = {"ranks_per_node": 2}
SCHEDULES = [{"strategy": name} for name in STRATEGIES]
SCHEDULES += [{"strategy": "fused", "workspace_bytes": 60_000}]  # many waves, in several parts


def features(size):
    return [LENDS] if size == 2 else [LENDS, NODES, LENDS | {"ranks_per_node": size // 2}]


def skewed(counts, experts=8, top_k=3, hidden=17, width=33, **arguments):
    problem = Problem.make(sum(counts), hidden, width, experts, top_k, **arguments)
    drawn = torch.rand(problem.ids.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    problem.ids[:] = (drawn**4 * experts).long()
    problem.ids[::4, -1] = -1
    return problem


def run(problem, counts, frozen=(), **options):
    """Asserts that experts are lent if that is asked for."""
    with lending_seen() as loans:
        got = problem.share(dist.get_rank(), counts).run(frozen, group=world(), **options)
    assert bool(loans) == ("borrow_experts" in options), options
    return got


def check(problem, counts, limit=FP32_LIMIT, frozen=(), schedules=SCHEDULES, **options):
    wanted = share_of(problem.wanted(frozen), dist.get_rank(), counts)
    for schedule in schedules:
        assert_within(run(problem, counts, frozen, **schedule, **options), wanted, limit)


@on_ranks(2, 4, 8)
def test_outputs_and_gradients_match_the_loop_with_idle_ranks(size):
    counts = [40, 5, 0, 31, 8, 1, 0, 9][:size]
    problem = skewed(counts, 16, bias=True)
    for options in features(size):
        check(problem, counts, precision="float", **options)
        check(
            problem, counts, precision="float", schedules=SCHEDULES[-1:], recompute=True, **options
        )


@on_ranks(2, 4, pytest.param(8, marks=pytest.mark.slow))
def test_one_expert_may_take_everything(size):
    for counts in ([12] * size, [0] * (size - 1) + [40]):
        problem = Problem.make(sum(counts), experts=size, top_k=1)
        problem.ids[:] = 1
        for options in features(size):
            check(problem, counts, precision="float", schedules=SCHEDULES[:3], **options)


@on_ranks(4)
def test_int8_rounds_as_one_process_does():
    counts = [64, 37, 0, 50]
    problem, options = skewed(counts, hidden=128, width=96, bias=True), LENDS | NODES
    for backend, recompute in itertools.product(["cpu", "reference"], [False, True]):
        settings = {"backend": backend, "recompute": recompute}
        wanted = problem.run(precision="int8", **settings)
        for schedule in SCHEDULES[:3]:
            got = run(problem, counts, precision="int8", **schedule, **settings, **options)
            assert_within(whole(got), wanted, FP32_LIMIT)
        got = run(problem, counts, precision="int8_full", **settings, **options)
        assert_within(whole(got), problem.wanted(), INT8_FULL_LIMIT)


@on_ranks(4)
def test_sixteen_bits_stay_near_the_loop():
    counts = [64, 37, 0, 50]
    for dtype in (torch.bfloat16, torch.float16):
        problem = skewed(counts, hidden=128, width=96, dtype=dtype)
        for precision, limit in (
            ("float", 0.01),
            ("int8", INT8_LIMIT),
            ("int8_full", INT8_FULL_LIMIT),
        ):
            got = run(problem, counts, precision=precision, strategy="fused", **LENDS, **NODES)
            assert_within(whole(got), problem.wanted(), limit)


@pytest.mark.slow
@on_ranks(4)
def test_the_gpu_kernels_lend_and_relay():
    from support import interpreter

    interpreter.speed_up()
    counts = [24, 9, 0, 16]
    problem = skewed(counts, hidden=64, width=32, bias=True)
    options = {"backend": "triton", **LENDS, **NODES}
    check(problem, counts, precision="float", schedules=SCHEDULES[:3], **options)
    got = run(problem, counts, precision="int8_full", strategy="fused", **options)
    assert_within(whole(got), problem.wanted(), INT8_FULL_LIMIT)


@on_ranks(4)
def test_any_inputs_may_be_frozen():
    counts = [20, 5, 0, 31]
    problem, weights = skewed(counts, bias=True), ("gate_up", "down", "gate_up_bias", "down_bias")
    for frozen in (weights, ("x", "probs"), ("x", *weights), ("gate_up", "down_bias", "probs")):
        options = {"precision": "float", **LENDS, **NODES}
        check(problem, counts, frozen=frozen, schedules=SCHEDULES[1:3], **options)


@on_ranks(6)
def test_random_shapes_and_routings_match_the_loop():
    for seed in range(8):
        draw = random.Random(seed)
        counts, experts = draw.choices([0, 1, 2, 7, 30], k=6), 6 * draw.randint(1, 3)
        shape = experts, draw.randint(1, 3), draw.randint(1, 40), draw.randint(1, 40)
        problem = skewed(counts, *shape, dtype=torch.float64, seed=seed)
        options = LENDS | {"ranks_per_node": draw.choice([1, 2, 3, 12]), **draw.choice(SCHEDULES)}
        got = problem.share(dist.get_rank(), counts).run(
            group=world(), precision="float", **options
        )
        assert_within(got, share_of(problem.wanted(), dist.get_rank(), counts), 1e-12)


@on_ranks(4)
def test_a_token_keeps_its_bits_under_batch_invariant_lent_or_relayed():
    counts = [40, 5, 0, 31]
    problem = skewed(counts, hidden=64, width=32, bias=True, dtype=torch.bfloat16)
    alone = share_of(problem.run(batch_invariant=True), dist.get_rank(), counts)
    for options, schedule in itertools.product(features(4), SCHEDULES[::2]):
        got = run(problem, counts, batch_invariant=True, **options, **schedule)
        assert_same_bits({"y": got["y"]}, {"y": alone["y"]})
        assert_within(got, alone, 0.01)


@on_ranks(4)
def test_several_layers_may_be_in_flight_and_run_backward_twice():
    counts, rank = [20, 5, 0, 31], dist.get_rank()
    problems = [skewed(counts, seed=seed) for seed in range(3)]
    problems[1].ids[:] = 7 - problems[1].ids.clamp(min=0)

    def gradients(problems, function):
        leaves = [{n: t.clone().requires_grad_() for n, t in p.leaves.items()} for p in problems]
        ys = [function(expert_ids=p.ids, **own) for p, own in zip(problems, leaves, strict=True)]
        for index in (1, 2, 0, 1):
            ys[index].backward(problems[index].dy, retain_graph=True)
        return [{name: leaf.grad for name, leaf in own.items()} for own in leaves]

    def ours(**inputs):
        return moe(**inputs, group=world(), precision="float", strategy="fused", **LENDS, **NODES)

    with lending_seen() as loans:
        got = gradients([problem.share(rank, counts) for problem in problems], ours)
    assert len(loans) == 3
    for mine, wanted in zip(got, gradients(problems, loop_moe), strict=True):
        assert_within(mine, share_of(wanted, rank, counts), FP32_LIMIT)


class _Shard(torch.autograd.Function):
    """A rank's part of a tensor that all ranks hold, with the gradient of the whole."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.chunk(dist.get_world_size())[dist.get_rank()].clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.cat(gather(gradient))


class _Whole(torch.autograd.Function):
    forward, backward = staticmethod(_Shard.backward), staticmethod(_Shard.forward)


@on_ranks(4)
def test_gradcheck_passes():
    problem = Problem.make(12, 3, 2, experts=4, top_k=2, dtype=torch.float64, bias=True)
    problem.ids[:] = torch.tensor([0, 3])
    ids = problem.ids.chunk(4)[dist.get_rank()]

    def function(*leaves):
        own = dict(zip(problem.leaves, map(_Shard.apply, leaves), strict=True))
        options = {"precision": "float", "strategy": "fused", **LENDS, **NODES}
        return _Whole.apply(moe(expert_ids=ids, **own, group=world(), **options))

    leaves = [tensor.requires_grad_() for tensor in problem.leaves.values()]
    with lending_seen() as loans:
        assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert loans


@on_ranks(4)
def test_over_a_collective_library_both_hops_share_one_call():
    """Gloo stands in for the library, which matches transfers by their order alone."""
    shared = []

    def all_to_all(outputs, inputs, group, async_op):
        peers = {rank // 2 for rank, rows in enumerate(inputs) if len(rows)}
        shared.append(len(peers) == 2)
        sizes = [len(rows) for rows in outputs], [len(rows) for rows in inputs]
        dist.all_to_all_single(
            flat := inputs[0].new_empty(sum(sizes[0])), torch.cat(inputs), *sizes
        )
        pieces = flat.split(sizes[0])
        return mock.Mock(wait=lambda: torch._foreach_copy_(outputs, pieces))

    dist.all_to_all = all_to_all
    transport.GroupTransport._libraries = lambda self: {"cpu": "collective"}
    counts = [40] * 4
    check(skewed(counts), counts, precision="float", **LENDS, **NODES)
    shared.clear()
    problem = Problem.make(sum(counts), experts=8, top_k=3)
    check(problem, counts, precision="float", schedules=[{"strategy": "fused"}], **NODES)
    waves = len(shared) // 4
    assert waves > 1
    assert sum(shared) == 4 * (waves - 1)


def bytes_between_nodes(problem, counts, **options):
    sent, start = [], pairwise.start

    def tapped(output, rows, receive_counts, send_counts, group, call):
        far = sum(n for rank, n in enumerate(send_counts) if rank // 2 != group.rank() // 2)
        sent.append(far * rows.shape[1:].numel() * rows.itemsize)
        return start(output, rows, receive_counts, send_counts, group, call)

    with mock.patch.object(pairwise, "start", tapped):
        run(problem, counts, **options)
    return sum(gather(torch.tensor(sum(sent))))


@on_ranks(4)
def test_a_token_crosses_to_a_node_once_and_loans_stay_within_it():
    counts = [256] * 4
    problem = Problem.make(sum(counts), 1024, 8, experts=32, top_k=8, dtype=torch.bfloat16)
    flat, relayed = (bytes_between_nodes(problem, counts, **options) for options in ({}, NODES))
    assert 0.5 < relayed / flat < 0.58
    problem.ids[:, :4] = torch.arange(4)
    plain, lent = (bytes_between_nodes(problem, counts, **NODES, **more) for more in ({}, LENDS))
    assert lent < 1.01 * plain


@on_ranks(4)
def test_rows_padded_as_on_a_gpu_give_the_same_bits():
    counts = [40, 5, 0, 31]
    problem = skewed(counts, hidden=41, dtype=torch.bfloat16)
    for feature, schedule, precision in itertools.product(
        [{}, *features(4)], SCHEDULES[:-1], ["float", "int8_full"]
    ):
        options = {**feature, **schedule, "precision": precision}
        with WireTap() as tight:
            wanted = run(problem, counts, **options)
        with padded_rows(), WireTap() as padded:
            got = run(problem, counts, **options)
        assert_same_bits(got, wanted)
        assert sum(padded.sent) > sum(tight.sent)


@on_ranks(2)
def test_an_even_load_or_a_slow_link_sends_nothing_more():
    even, counts = Problem.make(64), [32, 32]
    even.ids[:] = torch.tensor([0, 2])
    for problem, options in (
        (even, LENDS),
        (even, {"ranks_per_node": 2}),
        (skewed(counts), LENDS | {"link_gbps": 0.001}),
    ):
        taps = []
        for more in ({}, options):
            with WireTap() as tap:
                problem.share(dist.get_rank(), counts).run(group=world(), strategy="mc2", **more)
            taps.append(tap.sent)
        assert taps[0] == taps[1]
        assert len(taps[0]) == 8  # two headers and two legs in each direction


@on_ranks(2)
def test_lent_weights_travel_in_int8_where_only_int8_reads_them():
    problem = Problem.make(16, 256, 256, experts=2, top_k=1, dtype=torch.bfloat16)
    problem.ids[:] = 0
    for precision, size in (("float", 6), ("int8", 5), ("int8_full", 4)):
        with WireTap() as tap:
            run(problem, [8, 8], precision=precision, **LENDS)
        sent = sum(gather(torch.tensor(sum(tap.sent))))
        assert sent / (3 * 256 * 256) == pytest.approx(size, abs=0.2)


@on_ranks(2)
def test_a_borrower_starts_on_its_own_experts_and_returns_gradients_before_its_own_wgrad():
    problem, events = skewed([40, 40]), []

    def noting(owner, name, label):
        real = getattr(owner, name)

        def noted(*arguments):
            events.append(label(*arguments))
            return real(*arguments)

        return mock.patch.object(owner, name, noted)

    def whose(self, *_):
        return "own" if len(self._weights.down) == 4 else "borrowed"

    with (
        noting(passes, "start_lending", lambda *_: "lend"),
        noting(passes, "start_returning", lambda *_: "return"),
        noting(arithmetic.ExpertsForward, "add", whose),
        noting(arithmetic.ExpertsBackward, "add", whose),
        noting(wgrad.WeightGradients, "sums", lambda self: f"{whose(self)} wgrad"),
    ):
        run(problem, [40, 40], strategy="alltoall", **LENDS)
    direction = ["lend", "own", "borrowed"]
    if dist.get_rank() == 1:
        assert events == [*direction, *direction, "borrowed wgrad", "return", "own wgrad"]


@on_ranks(4)
def test_bad_or_unlike_values_raise_on_all_ranks():
    counts, first = [8] * 4, dist.get_rank() == 0
    problem = skewed(counts).share(dist.get_rank(), counts)
    for on_first, on_others, error, message in (
        ({"borrow_experts": -1}, {}, ValueError, "borrow_experts must be at least 0"),
        ({"borrow_experts": True}, {}, TypeError, "borrow_experts must be an integer"),
        ({"ranks_per_node": 0}, {}, ValueError, "ranks_per_node must be at least 1"),
        ({"ranks_per_node": 3}, NODES, ValueError, "must divide the group's 4 ranks"),
        ({"link_gbps": float("inf")}, {}, ValueError, "link_gbps must be finite and positive"),
        ({"borrow_experts": 1}, {"borrow_experts": 2}, ValueError, "rank 0 has borrow_experts=1"),
        (NODES, {}, ValueError, "rank 0 has ranks_per_node=2"),
        ({"link_gbps": 10}, {"link_gbps": 20}, ValueError, "rank 0 has link_gbps=10.0"),
        (LENDS | {"recompute": True}, LENDS, ValueError, "rank 0 has recompute=True"),
        (LENDS | {"frozen": ["down"]}, LENDS, ValueError, "rank 0 has trained=gate_up "),
    ):
        with pytest.raises(error, match=message):
            problem.run(group=world(), **on_first if first else on_others)
    problem.run(group=world(), link_gbps=10 if first else 10.0)


@on_ranks(4)
def test_a_failure_on_a_lender_a_borrower_or_a_relay_raises_on_all_ranks():
    counts = [20] * 4
    problem, options = skewed(counts), {"precision": "float", **LENDS, **NODES}
    for rank, owner, name in (
        (0, passes, "to_lend"),
        (1, arithmetic.ExpertsForward, "with_weights"),
        (2, arithmetic.ExpertsBackward, "add"),
        (1, wgrad.WeightGradients, "sums"),
    ):
        real = getattr(owner, name)
        failing = mock.Mock(side_effect=MemoryError("no room")) if dist.get_rank() == rank else real
        with (
            mock.patch.object(owner, name, failing),
            pytest.raises((MemoryError, RuntimeError), match="no room"),
        ):
            run(problem, counts, strategy="alltoall", **options)
        check(problem, counts, schedules=SCHEDULES[2:3], **options)


@on_ranks(2)
def test_a_borrower_cannot_skip_gradients_that_the_owner_wants():
    problem = skewed([20, 20]).share(dist.get_rank(), [20, 20])
    leaves = {name: tensor.requires_grad_() for name, tensor in problem.leaves.items()}

    def gradients(*names):
        y = moe(expert_ids=problem.ids, **leaves, group=world(), **LENDS)
        return torch.autograd.grad(y, [leaves[name] for name in names], problem.dy)

    with mock.patch.object(wgrad.WeightGradients, "_multiply", side_effect=AssertionError):
        (dx,) = gradients("x")
    assert torch.equal(dx, gradients("x", "down")[0])
    with pytest.raises(OutOfStepError, match="without weight gradients"):
        gradients("x") if dist.get_rank() else gradients("x", "down")
