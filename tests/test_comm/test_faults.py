"""What goes wrong on one rank ends all of them, with its cause."""

import contextlib
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    FP32_LIMIT,
    STRATEGIES,
    Problem,
    assert_within,
    error,
    share_of,
    small_config,
    transparent_layer,
)
from support.ranks import WireTap, launch, on_ranks, world
from torch.utils.checkpoint import checkpoint

from moe_layer import MoELayer, RoutingReplay, comm, training
from moe_layer.functional import combine_v2, dispatch_v2, moe


def on_rank_1(there, elsewhere):
    return there if dist.get_rank() == 1 else elsewhere


def assert_the_group_still_works():
    rank, counts = dist.get_rank(), [8] * dist.get_world_size()
    problem = Problem.make(sum(counts))
    got = problem.share(rank, counts).run(group=world(), precision="float")
    assert_within(got, share_of(problem.wanted(), rank, counts), FP32_LIMIT)


@on_ranks(2)
def test_a_bad_argument_or_setting_on_one_rank_raises_on_all_in_one_exchange():
    def arguments(**shape):
        own = Problem.make(16, **shape).share(dist.get_rank(), [8, 8])
        return own.leaves | {"expert_ids": own.ids}

    good = arguments()
    ids, x = good["expert_ids"], good["x"]
    for change, kind, message in [
        ({"expert_ids": ids.clone().fill_(4)}, ValueError, "on rank 1: expert_ids .*4"),
        ({"expert_ids": ids.clone().fill_(-2)}, ValueError, "on rank 1: expert_ids .*-2"),
        ({"expert_ids": ids.float()}, TypeError, "on rank 1: expert_ids .*float32"),
        ({"x": x[:, :15]}, ValueError, "on rank 1: .*15"),
        ({"x": None}, TypeError, "on rank 1: x "),
        ({"strategy": "ring"}, ValueError, "on rank 1: strategy .*ring"),
        ({"strategy": "mc2"}, ValueError, "rank 0 has strategy=auto and rank 1 has strategy=mc2"),
        ({"precision": "float"}, ValueError, "rank 1 has precision=float"),
        ({"activation": "geglu"}, ValueError, "rank 1 has activation=geglu"),
        ({"workspace_bytes": 99_999}, ValueError, "rank 1 has workspace_bytes=99999"),
        (arguments(hidden=32), ValueError, "rank 1 has hidden_size=32"),
        (arguments(top_k=3), ValueError, "rank 1 has top_k=3"),
        (arguments(experts=8), ValueError, "rank 1 has .*experts="),
        (arguments(dtype=torch.bfloat16), ValueError, "rank 1 has dtype=torch.bfloat16"),
    ]:
        with WireTap() as tap, pytest.raises(kind, match=message):
            moe(**good | on_rank_1(change, {}), group=world())
        assert len(tap.sent) == 1
    assert_the_group_still_works()


@on_ranks(2)
def test_a_layer_names_itself_and_the_rank_at_fault():
    layer, x = MoELayer(small_config(), world(), name="block 7"), torch.randn(8, 16)
    with pytest.raises(ValueError, match=r"block 7, on rank 1: x .*15"):
        layer(on_rank_1(x[:, :15], x))
    gradients_off = pytest.raises(ValueError, match="rank 1 runs with gradients disabled")
    with gradients_off, torch.set_grad_enabled(on_rank_1(False, True)):
        layer(x)
    with pytest.raises(
        ValueError, match="num_experts must be divisible by the group's size, 2; got 5"
    ):
        MoELayer(small_config(num_experts=5), world())
    assert_the_group_still_works()


@on_ranks(2)
def test_a_fault_in_dispatch_or_combine_raises_on_all():
    x, ids = torch.randn(8, 16), torch.randint(4, (8, 2))
    probs, options = torch.rand(8, 2), {"num_experts": 4, "group": world()}
    with pytest.raises(ValueError, match="on rank 1: expert_ids"):
        dispatch_v2(x, on_rank_1(ids + 4, ids), **options)
    with pytest.raises(ValueError, match="rank 1 has wire=int8"):
        dispatch_v2(x, ids, wire=on_rank_1("int8", "float"), **options)
    arrived = dispatch_v2(x, ids, **options).wait()
    good = {"rows": arrived.rows, "plan": arrived.plan, "probs": probs, "wire": "int8"}
    faults = [
        ({"rows": arrived.rows[1:]}, "on rank 1: rows"),
        ({"probs": probs[:, :1]}, "on rank 1: probs"),
        ({"shared_output": x[1:]}, "on rank 1: shared_output"),
        ({"wire": "int4"}, "on rank 1: wire"),
        ({"wire": "float"}, "rank 1 has wire=float"),
        ({"probs": None}, "rank 1 has probs=False"),
    ]
    # Before and after the ranks have once agreed on the good call's form.
    for _ in range(2):
        for change, message in faults:
            with pytest.raises(ValueError, match=message):
                combine_v2(**good | on_rank_1(change, {})).wait()
        assert error(combine_v2(**good).wait(), x * probs.sum(1, keepdim=True)) < 0.02
    assert_the_group_still_works()


def fail(how):
    if dist.get_rank() == 1:
        if how == "stalls":
            time.sleep(9)
        if how == "raises":
            raise MemoryError
        os._exit(3)


def fail_between_dispatch_and_combine(how):
    ids = torch.tensor([[0, 2]] * 8)
    arrived = dispatch_v2(torch.randn(8, 16), ids, num_experts=4, group=world(), name="L3").wait()
    dist.barrier()
    fail(how)
    combine_v2(arrived.rows, arrived.plan).wait()


def fail_before_backward(how):
    y = MoELayer(small_config(), world(), name="L3")(torch.randn(8, 16))
    dist.barrier()
    fail(how)
    y.sum().backward()


def fail_before_the_expert_gradient_reduction(how):
    ranks = comm.init(2, device="cpu", timeout=timedelta(seconds=4))
    layer = MoELayer(small_config(), ranks.expert_group, name="L3")
    layer(torch.randn(8, 16)).sum().backward()
    dist.barrier()
    fail(how)
    training.sync_gradients(layer, replica_group=ranks.replica_group)


@pytest.mark.parametrize("how", ["raises", "exits", "stalls"])
@pytest.mark.parametrize(
    ("scenario", "size", "phase"),
    [
        (fail_between_dispatch_and_combine, 2, "forward combine"),
        (fail_before_backward, 2, "backward dispatch"),
        (fail_before_the_expert_gradient_reduction, 4, "expert gradient reduction"),
    ],
)
def test_a_lost_rank_ends_the_others_naming_layer_and_phase(scenario, size, phase, how):
    outcomes = launch(scenario, size, {"how": how}, timeout=timedelta(seconds=4), deadline=60)
    # A rank that had to be killed has a negative status.
    assert all(status > 0 for status, _ in outcomes)
    reports = "".join(text for _, text in outcomes)
    assert f"L3: {phase} failed on rank" in reports
    assert how != "stalls" or "Timed out" in reports


@on_ranks(2, 4)
def test_a_near_tie_that_flips_in_recomputation_is_consistent_or_raises_or_is_replayed(size):
    def step(strategy, reentrant, replay):
        """On rank 1, a token's second expert is 1 in the first pass and 2 in the second."""
        torch.manual_seed(0)
        layer, x = transparent_layer(world(), strategy=strategy), torch.randn(8, 16)
        x[0, :4] = torch.tensor([1, 0.5 + 1e-6, 0.5, 0])
        nudges = [torch.zeros(8, 16) for _ in range(2)]
        nudges[1][0, 2] = on_rank_1(2e-6, 0)
        passes = iter(nudges)

        def block(x):
            with replay:
                return layer(x + next(passes))

        x.requires_grad_()
        wanted = [torch.autograd.grad(layer(x + nudge).sum(), x)[0] for nudge in nudges]
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        return [error(x.grad, gradient) < FP32_LIMIT for gradient in wanted]

    for strategy in STRATEGIES:
        assert step(strategy, True, contextlib.nullcontext()) == [on_rank_1(False, True), True]
        for reentrant in (True, False):
            assert step(strategy, reentrant, RoutingReplay()) == [True, on_rank_1(False, True)]
        # Where the flip changes what a rank keeps, torch notices first.
        ours, torchs = "rank 1 chose other experts", "torch.utils.checkpoint: "
        untouched = dist.get_rank() == 3
        with pytest.raises(RuntimeError, match=ours if untouched else f"{ours}|{torchs}"):
            step(strategy, False, contextlib.nullcontext())
    assert_the_group_still_works()


@on_ranks(2)
def test_an_error_before_the_count_exchange_raises_on_all_wherever_it_is():
    class Unreadable(torch.nn.Module):
        armed = False

        def forward(self, weight):
            if self.armed and dist.get_rank() == 1:
                raise OSError("the weights are gone")
            return weight

    def refuse(*_):
        if dist.get_rank() == 1:
            raise ValueError("a hook refuses")

    layer, x = MoELayer(small_config(), world(), name="L3"), torch.randn(8, 16)
    with layer.experts.register_forward_pre_hook(refuse), WireTap() as tap:  # noqa: SIM117
        with pytest.raises(ValueError, match="L3, on rank 1: a hook refuses"):
            layer(x)
    assert len(tap.sent) == 1
    torch.nn.utils.parametrize.register_parametrization(layer.experts, "down_proj", Unreadable())
    Unreadable.armed = True
    routing = layer.router(x)
    for call in (lambda: layer(x), lambda: layer.experts(x, *routing)):
        with pytest.raises(RuntimeError, match="L3, on rank 1: the weights are gone"):
            call()
    assert_the_group_still_works()


@on_ranks(2)
def test_every_setting_that_changes_the_mathematics_must_agree():
    common = {"shared_expert_size": 8, "num_groups": 2, "routing_scale": 2}
    changes = {
        **{"score": "sigmoid", "renormalize": False, "routing_scale": 2.5, "top_groups": 2},
        **{"num_groups": 1, "capacity_factor": 0.5, "shared_expert_size": 16},
        **{"balance_loss_coeff": 1.0, "z_loss_coeff": 1.0, "bias_update_rate": 0.1},
        **{"zero_experts": 1, "copy_experts": 1, "constant_experts": 1},
    }
    x = torch.randn(8, 16)
    for name, value in changes.items():
        base = {} if name.endswith("_experts") else common
        layer = MoELayer(small_config(**base | on_rank_1({name: value}, {})), world())
        with pytest.raises(ValueError, match=f"rank 1 has {name}={value}"):
            layer(x)
    alike = on_rank_1({"routing_scale": 2.0, "backend": "reference"}, {})
    MoELayer(small_config(**common | alike), world())(x)
