"""`moe` on several processes, against one process's loop."""

import gc
import itertools
import random
import time

import pytest
import torch
import torch.distributed as dist
from support.memory import Allocations, heap_bytes
from support.oracle import (
    FP32_LIMIT,
    INT8_LIMIT,
    STRATEGIES,
    Problem,
    assert_same_bits,
    assert_within,
    loop_moe,
    share_of,
)
from support.ranks import WireTap, gather, on_ranks, whole, world

from benchmarks.measure import kept_bytes
from moe_layer.comm import pairwise, transport
from moe_layer.comm.transport import GroupTransport, Handle
from moe_layer.engine import cost
from moe_layer.functional import moe

pytestmark = pytest.mark.emulated_npu_ranks
# With room for a few rows only, `fused` needs many waves.
SCHEDULES = [{"strategy": name} for name in STRATEGIES] + [
    {"strategy": "fused", "workspace_bytes": 20_000}
]


def mine(problem, token_counts):
    return problem.share(dist.get_rank(), token_counts)


def check(problem, token_counts, limit=FP32_LIMIT, frozen=(), **options):
    wanted = problem.wanted(frozen)
    for schedule in SCHEDULES:
        got = mine(problem, token_counts).run(frozen, group=world(), **schedule, **options)
        assert_within(whole(got), wanted, limit)


@on_ranks(1, 2, 4, pytest.param(8, marks=pytest.mark.slow))
def test_every_strategy_matches_the_loop(size):
    counts = [16, 5, 0, 31, 8, 1, 0, 9][:size]
    problem = Problem.make(sum(counts), 17, 33, experts=16, top_k=3, bias=True)
    problem.ids[::4, 1] = -1
    for backend, recompute in itertools.product(["reference", "cpu"], [False, True]):
        check(problem, counts, precision="float", backend=backend, recompute=recompute)


@pytest.mark.not_on_npu("it needs four ranks")
@on_ranks(4)
def test_the_collective_that_other_libraries_use_matches_the_loop():
    pairwise.start = transport._start_collective
    counts = [16, 5, 0, 31]
    check(Problem.make(sum(counts), 17, 33, experts=16, top_k=3), counts, precision="float")


@on_ranks(2)
def test_the_callers_own_messages_are_not_mistaken_for_ours():
    problem, peer, note = Problem.make(16), 1 - dist.get_rank(), torch.zeros(3)
    arriving = dist.irecv(note, peer)
    check(problem, [8, 8], precision="float")
    dist.send(torch.ones(3), peer)
    arriving.wait()
    assert note.tolist() == [1, 1, 1]


@on_ranks(1, 2, 4, pytest.param(8, marks=pytest.mark.slow))
def test_int8_stays_near_the_loop(size):
    counts = [64, 37, 0, 50, 8, 1, 0, 9][:size]
    for dtype, recompute in itertools.product([torch.float32, torch.bfloat16], [False, True]):
        problem = Problem.make(sum(counts), 128, 96, experts=8, top_k=3, dtype=dtype)
        check(problem, counts, INT8_LIMIT, precision="int8", recompute=recompute)


@on_ranks(2)
def test_int8_across_ranks_rounds_as_one_process_does():
    problem = Problem.make(40, 72, 40)
    wanted = problem.run(precision="int8")
    for schedule in SCHEDULES:
        got = mine(problem, [25, 15]).run(group=world(), precision="int8", **schedule)
        assert_within(whole(got), wanted, FP32_LIMIT)


@on_ranks(2)
def test_idle_ranks_join_in_and_get_zero_gradients():
    for counts in ([8, 8], [8, 0], [0, 8], [0, 0]):
        problem = Problem.make(sum(counts))
        problem.ids[:] = torch.tensor([0, 1])
        check(problem, counts, precision="float")
        got = mine(problem, counts).run(group=world(), precision="int8")
        assert dist.get_rank() == 0 or not (got["gate_up"].any() or got["down"].any())


@pytest.mark.not_on_npu("it needs three ranks, and fp64 runs on the reference")
@on_ranks(3)
def test_random_shapes_and_routings_match_the_loop():
    for seed in range(20):
        draw = random.Random(seed)
        counts, experts = draw.choices([0, 1, 2, 7, 30], k=3), 3 * draw.randint(1, 3)
        shape = draw.randint(1, 40), draw.randint(1, 40), experts, draw.randint(1, 3)
        problem = Problem.make(sum(counts), *shape, torch.float64, seed, bias=draw.random() < 0.5)
        # Ids may repeat within a token, and may leave whole ranks out.
        problem.ids.random_(-1, draw.randint(0, experts), generator=torch.manual_seed(seed))
        check(problem, counts, 1e-12, precision="float")


@on_ranks(2)
def test_ranks_may_need_different_gradients():
    problem, rank = Problem.make(16), dist.get_rank()
    everything = tuple(problem.leaves)
    choices = [(), ("x",), ("x", "probs"), ("gate_up", "down"), everything[:3]]
    for pair in itertools.product(choices, [*choices, everything]):
        wanted = share_of(problem.wanted(), rank, [8, 8])
        for schedule in SCHEDULES:
            got = mine(problem, [8, 8]).run(
                pair[rank], group=world(), precision="float", **schedule
            )
            assert_within(got, {n: t for n, t in wanted.items() if n not in pair[rank]}, FP32_LIMIT)


@on_ranks(2)
def test_gradients_that_no_rank_needs_do_not_travel():
    def transfers(frozen):
        with WireTap() as tap:
            mine(Problem.make(16), [8, 8]).run(frozen, group=world(), strategy="mc2")
        return tap.sent

    *start, full_answers = transfers(())
    assert transfers(("x", "probs")) == start
    assert 0 < transfers(("x",))[-1] < full_answers / 4


@on_ranks(2)
def test_other_ranks_load_does_not_change_an_int8_output():
    problem = Problem.make(72, 2048, 2048, experts=2, top_k=1, dtype=torch.bfloat16)
    problem.ids[:] = 1
    problem.leaves["x"][24:] *= 100
    own = mine(problem, [8, 64])
    for strategy in STRATEGIES:
        outputs = []
        for rows in (16, 64):
            leaves = own.leaves | {name: own.leaves[name][:rows] for name in ("x", "probs")}
            y = moe(expert_ids=own.ids[:rows], **leaves, group=world(), strategy=strategy)
            outputs.append(y[:8])
        assert torch.equal(*outputs)


@on_ranks(2)
def test_nan_and_inf_on_one_rank_stay_visible_and_in_their_tokens():
    problem = Problem.make(16)
    problem.leaves["x"][9], problem.leaves["x"][12, 3] = torch.nan, torch.inf
    for precision, schedule in itertools.product(["float", "int8"], SCHEDULES):
        got = whole(mine(problem, [8, 8]).run(group=world(), precision=precision, **schedule))
        assert (~got["y"].isfinite()).any(1).nonzero().flatten().tolist() == [9, 12]
        assert not got["down"].isfinite().all()


def deliver_late(seed):
    """From now on, transfers start and end after random pauses, and a transfer's input is
    checked to be untouched until its end."""
    pauses, real = random.Random(seed), GroupTransport.all_to_all

    def all_to_all(self, rows, *arguments):
        time.sleep(pauses.choice([0, 0, 0.003]))
        snapshot, handle = rows.clone(), real(self, rows, *arguments)

        def finish():
            time.sleep(pauses.choice([0, 0, 0.003]))
            assert torch.equal(rows, snapshot)
            return handle.wait()

        return Handle(finish)

    GroupTransport.all_to_all = all_to_all
    # Fresh buffers are now filled with NaN, so reading one early shows.
    torch.use_deterministic_algorithms(True)


@on_ranks(2, 4, pytest.param(8, marks=pytest.mark.slow))
def test_delays_change_no_bit_with_layers_and_micro_batches_in_flight(size):
    rank, counts = dist.get_rank(), [6, 0, 11, 3, 5, 1, 0, 7][:size]
    problems = [Problem.make(sum(counts), experts=8, seed=seed) for seed in range(3)]

    def step(problems, function):
        """Problem i gives layer i its weights and routing, and micro-batch i its tokens."""
        leaves = [{n: t.clone().requires_grad_() for n, t in p.leaves.items()} for p in problems]
        outputs = []
        for x in (batch["x"] for batch in leaves):
            for problem, layer in zip(problems, leaves, strict=True):
                x = x + function(expert_ids=problem.ids, **layer | {"x": x})
            outputs.append(x)
        for index in (1, 2, 0):
            outputs[index].backward(problems[index].dy)
        gradients = {n: torch.stack([each[n].grad for each in leaves], 1) for n in leaves[0]}
        return gradients | {"y": torch.stack(outputs, 1).detach()}

    def run(schedule):
        return step(
            [mine(problem, counts) for problem in problems],
            lambda **tensors: moe(**tensors, group=world(), precision="float", **schedule),
        )

    wanted, punctual = step(problems, loop_moe), [run(schedule) for schedule in SCHEDULES]
    deliver_late(rank)
    for schedule, first in zip(SCHEDULES, punctual, strict=True):
        assert_within(whole(first), wanted, FP32_LIMIT)
        assert_same_bits(run(schedule), first)


@pytest.mark.not_on_npu("dispatch_v2 sends a row per route, and past the test's tap")
@on_ranks(2)
def test_the_fine_shape_sends_at_most_seven_and_a_half_bytes_per_hidden_value():
    # The experts' width does not reach the wire.
    problem = Problem.make(2048, 1024, 8, experts=32, top_k=8, dtype=torch.bfloat16)
    for strategy in STRATEGIES:
        with WireTap() as tap:
            mine(problem, [1024, 1024]).run(group=world(), strategy=strategy)
        assert 6.9 < sum(tap.sent) / 1024 / 1024 <= 7.5


@pytest.mark.not_on_npu("it needs four ranks, and would measure the emulation's memory")
@on_ranks(4)
def test_fused_bounds_memory_when_all_tokens_choose_one_rank():
    problem = Problem.make(4096, 64, 96, experts=8)
    problem.ids[:] = torch.tensor([0, 1])
    own, wanted = mine(problem, [1024] * 4), problem.wanted()
    workspace, own_tokens = 1 << 20, own.dy.nbytes

    def peak(**options):
        with Allocations() as allocations:
            got = own.run(group=world(), precision="float", **options)
        assert_within(whole(got), wanted, FP32_LIMIT)
        return allocations.peak

    # Beside the workspace: the tokens that were received, and a few copies of this rank's own.
    bound = workspace + 4 * own_tokens + 6 * own_tokens
    assert peak(strategy="fused", recompute=True, workspace_bytes=workspace) < bound
    assert peak(strategy="auto", recompute=True, workspace_bytes=workspace) < bound
    assert peak(strategy="mc2") > 3 * bound or dist.get_rank() > 0


@on_ranks(2)
def test_recompute_keeps_nothing_wide_per_route():
    own = mine(Problem.make(128, 32, 512, experts=8, top_k=4), [64, 64])
    leaves = {name: tensor.requires_grad_() for name, tensor in own.leaves.items()}

    def kept(**options):
        return kept_bytes(
            lambda: moe(expert_ids=own.ids, **leaves, group=world(), **options), leaves.values()
        )

    routes_here = int((torch.cat(gather(own.ids)) // 4 == dist.get_rank()).sum())
    for strategy in STRATEGIES:
        lean = kept(strategy=strategy, recompute=True)
        assert lean < 128 * 200
        # What it drops is z: gate and up, in 16 bits.
        assert kept(strategy=strategy) - lean == routes_here * 2 * 512 * 2


@pytest.mark.not_on_npu("it would measure the emulation's memory")
@pytest.mark.slow
@on_ranks(2)
def test_two_thousand_steps_of_random_routing_leave_memory_flat():
    # Without the collector, a reference cycle counts as a leak.
    gc.disable()
    rank, readings = dist.get_rank(), []
    # The first 800 fill buffers of fixed size in torch.
    for step in range(2800):
        counts = random.Random(step).choices(range(64), k=2)
        problem = Problem.make(sum(counts), 64, 16, seed=step).share(rank, counts)
        problem.run(group=world(), strategy=STRATEGIES[step % 4])
        if step in (799, 2799):
            cost._fastest.cache_clear()  # bounded, but still filling
            readings.append((heap_bytes(), len(gc.get_objects())))
    (early_bytes, early_objects), (late_bytes, late_objects) = readings
    # One leaked batch per step would be 16 MB.
    assert late_bytes - early_bytes < 256 << 10, readings
    assert late_objects - early_objects < 400, readings
    leak = torch.empty(1 << 18)
    assert heap_bytes() - late_bytes > leak.nbytes / 2


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
@on_ranks(2)
def test_phases_appear_by_name_in_the_profiler(strategy):
    with torch.profiler.profile() as profile:
        mine(Problem.make(16), [8, 8]).run(group=world(), strategy=strategy)
    transfers = [f"{d} {leg}" for d in ("forward", "backward") for leg in ("dispatch", "combine")]
    phases = [f"{t}: {act}" for t in ["count exchange", *transfers] for act in ("start", "wait")]
    phases += ["forward experts", "backward experts", "backward weight gradients"]
    assert {f"moe_layer: {phase}" for phase in phases} <= {e.name for e in profile.events()}
