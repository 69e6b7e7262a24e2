"""The vendor's exchanges across ranks, and our own schedules outside their limits."""

import copy
import itertools
import logging
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.npu import target
from support.oracle import (
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    Problem,
    assert_same_bits,
    assert_within,
    layer_results,
    share_of,
    small_config,
)
from support.ranks import LENDS, lending_seen, on_ranks, whole, world
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer.functional import combine_v2, dispatch_v2, moe
from moe_layer.kernels.ascend import runtime

__test__ = target.is_ready()
pytestmark = [pytest.mark.ascend, target.needs(npus=2)]
DISPATCH, COMBINE = "moe_distribute_dispatch_v2", "moe_distribute_combine_v2"
LIMITS = {"float": 2**-7, "int8": INT8_LIMIT, "int8_full": INT8_FULL_LIMIT}
HIDDEN = 1024  # the least that every chip takes


def make(tokens, width=32, dtype=torch.bfloat16, **options):
    return Problem.make(tokens, HIDDEN, width, dtype=dtype, **options)


def step(problem, counts, frozen=(), **options):
    """This rank's results, and the calls that it made."""
    with target.counting_calls() as calls:
        own = problem.share(dist.get_rank(), counts)
        return target.run(own, frozen, group=world(), **options), calls


def check(problem, counts, frozen=(), precision="float", **options):
    got, calls = step(problem, counts, frozen, precision=precision, **options)
    wanted = share_of(problem.wanted(), dist.get_rank(), counts)
    assert_within(got, {n: t for n, t in wanted.items() if n not in frozen}, LIMITS[precision])
    return calls


def listen():
    messages, log = [], logging.getLogger("moe_layer")
    log.setLevel(logging.DEBUG)
    log.addFilter(lambda record: messages.append(record.getMessage()))
    return messages


@pytest.mark.parametrize(
    ("chip", "chunks"),
    [
        pytest.param(*case, marks=target.needs(case[:1]))
        for case in [("A2", 3), ("A3", 2), ("950", 2)]
    ],
)
@on_ranks(2)
def test_mc2_goes_in_chunks_and_matches_the_loop(chip, chunks):
    target.use_chip(chip)
    counts = [530, 70]
    for dtype, precision, recompute in [
        (torch.bfloat16, "int8", False),
        (torch.bfloat16, "float", True),
        (torch.float16, "int8", True),
        (torch.float16 if chip == "A3" else torch.bfloat16, "int8_full", False),
    ]:
        problem = make(600, dtype=dtype, experts=6, top_k=3, bias=True)
        problem.ids[::5, 1], problem.ids[::7], problem.leaves["x"][1] = -1, -1, 0
        problem.dy[2] = 0
        calls = check(problem, counts, precision=precision, strategy="mc2", recompute=recompute)
        assert calls[DISPATCH] == calls[COMBINE] == 2 * chunks


@on_ranks(2)
def test_mc2_delivers_the_int8_rows_of_our_own_wire():
    problem = make(40, top_k=1)
    problem.dy *= torch.logspace(-20, 0, 40)[:, None]
    operators = runtime.torch_npu()
    dispatch = operators.npu_moe_distribute_dispatch_v2
    for precision, modes in (("int8", [2, 0]), ("int8_full", [2, 2])):
        with mock.patch.object(operators, f"npu_{DISPATCH}", side_effect=dispatch) as spy:
            ours, theirs = (
                step(problem, [25, 15], strategy=name, precision=precision)[0]
                for name in ("alltoall", "mc2")
            )
        assert_same_bits(theirs, ours)
        assert [call.kwargs["quant_mode"] for call in spy.call_args_list] == modes


@on_ranks(2)
def test_idle_ranks_join_in_mc2():
    for counts in ([8, 8], [8, 0], [0, 8], [0, 0]):
        problem = make(sum(counts))
        problem.ids[:] = torch.tensor([0, 1])
        for precision in LIMITS:
            calls = check(problem, counts, precision=precision, strategy="mc2")
            assert calls[DISPATCH] == (2 if any(counts) else 0)


@on_ranks(2)
def test_ranks_may_need_different_gradients_under_mc2():
    problem = make(16)
    choices = [("x",), ("probs",), ("x", "probs"), ("gate_up", "down")]
    for pair in [*zip(choices, choices, strict=True), ((), tuple(problem.leaves)), choices[2:]]:
        assert check(problem, [8, 8], pair[dist.get_rank()], strategy="mc2")[COMBINE] == 2


@on_ranks(2)
def test_nan_and_inf_stay_in_their_tokens_under_mc2():
    problem = make(16)
    problem.leaves["x"][9], problem.leaves["x"][12, 3] = torch.nan, torch.inf
    for precision in LIMITS:
        got, _ = step(problem, [8, 8], precision=precision, strategy="mc2")
        spoilt = (~got["y"].isfinite()).any(1).nonzero().flatten().tolist()
        assert spoilt == [[], [1, 4]][dist.get_rank()]

    problem = make(16)
    problem.dy[9], problem.dy[12, 3] = torch.nan, torch.inf
    got, _ = step(problem, [8, 8], precision="int8_full", strategy="mc2")
    spoilt = (~got["x"].isfinite()).any(1).nonzero().flatten().tolist()
    assert spoilt == [[], [1, 4]][dist.get_rank()]


@on_ranks(2)
def test_layers_in_flight_adapters_and_frozen_weights_under_mc2():
    def results(strategy):
        torch.manual_seed(0)
        sizes = {"hidden_size": HIDDEN, "shared_expert_size": 16, "top_k": 1, "renormalize": False}
        config = small_config(**sizes, precision="int8", backend="ascend", strategy=strategy)
        first = moe_layer.MoELayer(config, world(), target.device(), torch.bfloat16)
        second = copy.deepcopy(first)
        for factor in moe_layer.add_lora(first, 2):
            factor.data.normal_(std=0.1)
        moe_layer.freeze(first, release=True)
        model = torch.nn.ModuleList([first, second])
        model.forward = lambda x: x + checkpoint(second, x + first(x), use_reentrant=False)
        torch.manual_seed(dist.get_rank())
        x, dy = torch.randn(2, 20, HIDDEN).to(target.device(), torch.bfloat16)
        with target.counting_calls() as calls:
            found = layer_results(model, x, dy)
        return {name: t.cpu() for name, t in found.items() if t is not None}, calls

    (wanted, _), (got, calls) = results("alltoall"), results("mc2")
    assert sum("lora" in name for name in got) >= 4
    assert calls[DISPATCH] == 5
    assert_within(got, wanted, 2**-7)


@on_ranks(2)
def test_tiled_packs_and_fresh_ones_can_be_lent():
    x, dy = torch.randn(2, 40, 256).to(target.device(), torch.bfloat16)
    x[:, :2] += 2  # which favours rank 0
    for release, precision, strategy in [
        (None, "int8_full", "mc2"),
        (False, "int8", "fused"),
        (True, "int8", "alltoall"),
    ]:
        found = []
        for lends in (LENDS, {}):
            torch.manual_seed(0)
            options = {"precision": precision, "strategy": strategy, "backend": "ascend", **lends}
            config = small_config(hidden_size=256, expert_size=128, num_experts=8, **options)
            layer = moe_layer.MoELayer(config, world(), target.device(), torch.bfloat16)
            torch.nn.init.eye_(layer.router.weight)
            if release is not None:
                moe_layer.freeze(layer, release=release)
            with lending_seen() as loans:
                results = layer_results(layer, x, dy)
            assert bool(loans) == bool(lends)
            found.append({name: t.cpu() for name, t in results.items() if t is not None})
        assert_within(*found, 2**-7)


@on_ranks(2)
def test_outside_the_limits_our_own_schedules_run_and_the_log_says_why():
    messages, repeating = listen(), make(16)
    repeating.ids[12] = 3  # which only rank 1 sees
    for problem, strategy, reason in [
        (repeating, "mc2", "names an expert twice"),
        (make(16, dtype=torch.float32), "mc2", "needs a dtype"),
        (Problem.make(16, 33, dtype=torch.bfloat16), "mc2", "needs a hidden_size"),
        (make(16, experts=18, top_k=17), "mc2", "needs a top_k"),
        (make(16), "fused", "npu_alltoallv_gmm needs"),
    ]:
        messages.clear()
        calls = check(problem, [8, 8], strategy=strategy)
        assert not calls[DISPATCH] + calls["alltoallv_gmm"]
        assert reason in messages[0]


@pytest.mark.parametrize("chip", [pytest.param(c, marks=target.needs([c])) for c in ("A2", "A3")])
@on_ranks(2)
def test_auto_keeps_dispatch_for_small_batches_and_never_blocks_on_large_ones(chip):
    target.use_chip(chip)
    messages = listen()
    assert bool(check(make(16), [8, 8])[DISPATCH]) == (chip == "A3")
    assert not check(make(16, 8, experts=50), [8, 8])[DISPATCH]
    assert not check(make(16), [8, 8], workspace_bytes=100_000)[DISPATCH]
    assert not check(make(550, 8), [30, 520])[DISPATCH]
    assert "mc2, because this device trains with an asynchronous all-to-all" in messages[-1]


@target.emulated_only()
@on_ranks(2)
def test_the_window_is_checked_before_the_first_call():
    problem = make(100)

    def refused(sizes, message, problem=problem):
        os.environ["HCCL_BUFFSIZE"] = sizes[dist.get_rank()]
        with target.counting_calls() as calls, pytest.raises(ValueError, match=message):
            step(problem, [50, 50], strategy="mc2")
        assert not calls

    refused(["4", "4"], r"HCCL_BUFFSIZE must be at least 5 \(MB\) .* got 4")
    refused(["200", "lots"], "on rank 1: HCCL_BUFFSIZE must be a whole number")
    refused(["200", "100"], "rank 0 has HCCL_BUFFSIZE=200 and rank 1 has HCCL_BUFFSIZE=100")
    os.environ["HCCL_BUFFSIZE"] = "5"  # which holds 64 tokens
    assert check(problem, [99, 1], strategy="mc2")[DISPATCH] == 4
    wider = Problem.make(100, 2 * HIDDEN, dtype=torch.bfloat16)
    refused(["5", "5"], "HCCL_BUFFSIZE must be at least 6 .* 64 tokens", wider)


@target.emulated_only()
@on_ranks(2)
def test_on_a3_our_communicator_has_a_size_of_its_own():
    target.use_chip("A3")
    os.environ |= {"HCCL_BUFFSIZE": "1", "MOE_LAYER_HCCL_BUFFSIZE": "5"}  # which holds 128 tokens
    assert check(make(130), [129, 1], strategy="mc2")[DISPATCH] == 4
    with pytest.raises(ValueError, match=r"MOE_LAYER_HCCL_BUFFSIZE must be at least 8 \(MB\)"):
        step(Problem.make(16, 2 * HIDDEN, dtype=torch.bfloat16), [8, 8], strategy="mc2")


@target.needs(npus=3)
@on_ranks(3)
def test_the_communicator_opens_whatever_other_groups_the_ranks_have():
    """Rank 1 is in one group more than rank 2, and rank 0 opens none."""
    rank, options = dist.get_rank(), {"timeout": timedelta(seconds=20)}
    dist.new_group([1], **options)
    pair = dist.new_group([1, 2], **options)
    if rank:
        problem = make(16)
        with target.counting_calls() as calls:
            own = problem.share(rank - 1, [8, 8])
            got = target.run(own, group=pair, precision="float", strategy="mc2")
        assert calls[DISPATCH] == 2
        assert_within(got, share_of(problem.wanted(), rank - 1, [8, 8]), LIMITS["float"])
    ones = torch.ones(1, device=target.device())
    dist.all_reduce(ones, group=dist.new_group(**options))
    assert ones.item() == 3


def round_trip(own, early=False, wire="float", between=lambda: None, **special):
    """Through the public operators, with experts that multiply by their number plus one."""
    x, probs, ids = (t.to(target.device()) for t in (own.leaves["x"], own.leaves["probs"], own.ids))
    local = len(own.leaves["down"])
    options = {"num_experts": local * dist.get_world_size(), "group": world(), "wire": wire}
    handle = dispatch_v2(x, ids, probs if early else None, **options, **special)
    between()
    got = handle.wait()
    factors = torch.arange(1, local + 1, device=x.device) + local * dist.get_rank()
    rows = got.rows * factors.repeat_interleave(got.tokens_per_expert)[:, None]
    rows = rows * got.probs[:, None] if early else rows
    y = combine_v2(rows, got.plan, None if early else probs).wait().cpu()
    factors = (own.ids + 1).where(own.ids < options["num_experts"], 1)
    wanted = own.leaves["x"].double() * (own.leaves["probs"].double() * factors).sum(1, True)
    assert_within({"y": y}, {"y": wanted}, 2**-7 if wire == "float" else 0.02)
    return got


@pytest.mark.parametrize("chip", [pytest.param(c, marks=target.needs([c])) for c in ("A2", "A3")])
@on_ranks(2)
def test_the_public_operators_take_the_vendors_for_inference(chip):
    target.use_chip(chip)
    problem = make(20, top_k=3)
    problem.ids[::3, 1], problem.ids[4], problem.ids[::4, 2] = -1, -1, 4  # a copy expert
    for counts, early, wire in itertools.product([[13, 7], [20, 0]], [0, 1], ["float", "int8"]):
        own = problem.share(dist.get_rank(), counts)
        for tracks, vendors in ((False, 1), (True, 0)):
            with target.counting_calls() as calls, torch.set_grad_enabled(tracks):
                round_trip(own, early, wire, copy_experts=1)
            assert calls[DISPATCH] == calls[COMBINE] == vendors
    with target.counting_calls() as calls, torch.no_grad():
        round_trip(make(520).share(dist.get_rank(), [519, 1]))
    assert not calls[DISPATCH]


@on_ranks(2)
def test_the_public_combine_may_come_late_twice_never_or_with_gradients():
    problem = make(16)
    own = problem.share(dist.get_rank(), [8, 8])
    x, ids = own.leaves["x"].to(target.device()), own.ids.to(target.device())

    def dispatched():
        with torch.no_grad():
            return dispatch_v2(x, ids, num_experts=4, group=world()).wait()

    with target.counting_calls() as calls, torch.no_grad():
        round_trip(own, between=lambda: round_trip(own))
        got = dispatched()
        for _ in range(2):
            assert torch.equal(combine_v2(got.rows, got.plan).wait(), 2 * x)
        dispatched()
    assert (calls[DISPATCH], calls[COMBINE]) == (4, 3)
    assert check(problem, [8, 8], strategy="mc2")[COMBINE] == 3

    got = dispatched()
    combine_v2(got.rows.requires_grad_(), got.plan).wait().sum().backward()
    assert torch.equal(got.rows.grad, torch.ones_like(got.rows))

    got = dispatched()
    with torch.no_grad(), pytest.raises(ValueError, match="on rank 1: rows must have shape"):
        combine_v2(got.rows[dist.get_rank() :], got.plan).wait()
    with torch.no_grad():
        round_trip(own)


@pytest.mark.slow
@target.needs(["A2"], npus=16)
@on_ranks(16)
def test_across_a2_servers_the_algorithm_is_hierarchical():
    target.use_chip("A2")
    counts, messages, operators = [3, 5] * 8, listen(), runtime.torch_npu()
    problem = Problem.make(sum(counts), 32, 8, experts=32, top_k=3, dtype=torch.bfloat16)
    dispatch = operators.npu_moe_distribute_dispatch_v2
    with mock.patch.object(operators, f"npu_{DISPATCH}", side_effect=dispatch) as spy:
        got, _ = step(problem, counts, precision="float")
        for early in (False, True):
            torch.no_grad()(round_trip)(problem.share(dist.get_rank(), counts), early)
    assert [call.kwargs["comm_alg"] for call in spy.call_args_list] == ["hierarchy"] * 4
    assert_within(whole(got), problem.wanted(), LIMITS["float"])

    problem.ids[9, 1] = -1
    messages.clear()
    got, calls = step(problem, counts, precision="float")
    assert not calls[DISPATCH]
    assert "no unused slot" in messages[0]
    assert_within(whole(got), problem.wanted(), LIMITS["float"])


@target.emulated_only()
@on_ranks(2)
def test_rows_in_another_order_are_noticed():
    from support.npu import collectives

    problem, by_expert = make(16), collectives._by_expert
    own = problem.share(dist.get_rank(), [8, 8])
    own.leaves["x"].requires_grad_()
    pending = moe(expert_ids=own.ids, **own.leaves, group=world(), strategy="mc2")
    collectives._by_expert = lambda counts: by_expert(counts).flip(0)
    with pytest.raises(RuntimeError, match="delivered rows in an unexpected order"):
        step(problem, [8, 8], strategy="mc2")
    collectives._by_expert = by_expert
    with pytest.raises(RuntimeError, match="an earlier dispatch_v2 was never combined"):
        pending.backward(own.dy)
    assert not check(problem, [8, 8], strategy="mc2")[DISPATCH]


@on_ranks(2)
def test_a_layer_inside_anothers_shared_term_keeps_off_the_communicator():
    own = make(16).share(dist.get_rank(), [8, 8])
    leaves = {name: t.to(target.device()).requires_grad_() for name, t in own.leaves.items()}

    def layer(**options):
        ids = own.ids.to(target.device())
        return moe(expert_ids=ids, **leaves, group=world(), strategy="mc2", **options)

    with target.counting_calls() as calls:
        (both,) = torch.autograd.grad(layer(shared=layer).sum(), leaves["x"])
        (one,) = torch.autograd.grad(layer().sum(), leaves["x"])
    assert calls[DISPATCH] == 4
    assert_within({"x": both.cpu()}, {"x": 2 * one.cpu()}, 2**-7)


@on_ranks(2)
def test_bad_input_on_one_rank_stops_both_before_any_dispatch():
    problem = make(16)
    problem.ids[15, 0] = 4
    with pytest.raises(ValueError, match="on rank 1: expert_ids"):
        step(problem, [8, 8], strategy="mc2")
    assert check(make(16), [8, 8], strategy="mc2")[DISPATCH] == 2


@pytest.mark.slow
@target.needs(["A3"], npus=8)
@on_ranks(8)
def test_fused_takes_the_vendors_pair_where_it_applies():
    target.use_chip("A3")
    counts, messages = [1130, 1120, 1140, 1130, 1110, 1150, 1130, 1130], listen()
    problem = make(sum(counts), 8, experts=16, top_k=8, bias=True)
    problem.ids = (torch.randperm(16)[:8] + torch.arange(sum(counts))[:, None]) % 16
    problem.ids[::50, 2] = -1

    def forward_calls():
        own = problem.share(dist.get_rank(), counts)
        tensors = {
            n: t.to(target.device()) for n, t in (own.leaves | {"expert_ids": own.ids}).items()
        }
        with target.counting_calls() as calls:
            moe(**tensors, group=world(), precision="float", strategy="fused")
        return calls

    assert not forward_calls()["alltoallv_gmm"]
    assert "down_bias" in messages[0]

    del problem.leaves["down_bias"]
    wanted, shares = [None], None
    if dist.get_rank() == 0:
        everything = problem.wanted()
        shares = [
            {n: t.float() for n, t in share_of(everything, r, counts).items()} for r in range(8)
        ]
    dist.scatter_object_list(wanted, shares)
    for frozen, recompute, returns in [((), False, 2), (("x", "down"), True, 1)]:
        options = {"precision": "float", "strategy": "fused", "recompute": recompute}
        got, calls = step(problem, counts, frozen, **options)
        assert_within(got, {n: t for n, t in wanted[0].items() if n not in frozen}, LIMITS["float"])
        assert (calls["alltoallv_gmm"], calls["gmm_alltoallv"]) == (2, returns)
        # Only the gradients of weights and bias, and a recomputed z, are left to multiply.
        assert calls["grouped_matmul"] == 3 - ("down" in frozen) + recompute

    # Rank 0 now has too little for rank 7, though both send and receive far more than 2 MB.
    problem.ids[:500].masked_fill_(problem.ids[:500] >= 14, -1)
    messages.clear()
    assert not forward_calls()["alltoallv_gmm"]
    assert "2 MB" in messages[0]

    problem.ids[problem.ids >= 14] = -1  # so that the last rank receives nothing
    messages.clear()
    assert not forward_calls()["alltoallv_gmm"]
    assert "2 MB" in messages[0]
    assert check(make(64, 8, experts=16, top_k=4), [8] * 8, strategy="mc2")[DISPATCH] == 2
