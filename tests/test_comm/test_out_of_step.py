"""Ranks that fall out of step raise. None returns a wrong number, aborts or waits for a timeout."""

import copy
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    FP32_LIMIT,
    STRATEGIES,
    Problem,
    assert_within,
    layer_results,
    small_config,
)
from support.ranks import launch, on_ranks, world

from moe_layer import MoELayer
from moe_layer.comm.transport import GroupTransport
from moe_layer.engine import passes
from moe_layer.engine.arithmetic import ComputeConfig, ExpertsBackward
from moe_layer.functional import combine_v2, dispatch_v2, moe
from moe_layer.kernels import wire


def out_of_step(*steps):
    return pytest.raises(
        RuntimeError, match="out of step: rank 0 is in {}, and rank 1 in {}".format(*steps)
    )


def build(group, count=2, **options):
    torch.manual_seed(0)
    return [MoELayer(small_config(**options), group, name=f"block {i}") for i in range(count)]


def tokens():
    return torch.randn(2, 8 + 8 * dist.get_rank(), 16)


def assert_right(layer, index=0):
    """The group still works, and gives what one process would."""
    x, dy = tokens()
    got, wanted = (
        {name: layer_results(each, x, dy)[name] for name in ("y", "x")}
        for each in (layer, build(None)[index])
    )
    assert_within(got, wanted, FP32_LIMIT)


@on_ranks(2)
def test_ranks_in_different_layers_raise():
    rank, layers, x = dist.get_rank(), build(world()), tokens()[0]
    with out_of_step("forward of block 0.*", "forward of block 1"):
        layers[rank](x)
    twins = [copy.deepcopy(layers[0]) for _ in range(2)]
    for twin in twins:
        assert_right(twin)
    for pair in (twins, (layers[0], twins[0])):
        with out_of_step("forward of block 0.*", "forward of block 0 .*copy"):
            pair[rank](x)
    own = Problem.make(16).share(rank, [8, 8])
    with out_of_step("forward of first", "forward of second"):
        own.run(group=world(), name=["first", "second"][rank])
    assert_right(layers[0])


@on_ranks(2)
def test_a_ranks_own_layers_copies_and_names_do_not_put_it_out_of_step():
    rank = dist.get_rank()
    for _ in range(rank):
        MoELayer(small_config())
    torch.manual_seed(0)
    layer = MoELayer(small_config(), world(), name=f"process {rank}")
    for _ in range(rank):
        copy.deepcopy(layer)
    assert_right(layer)
    assert_right(copy.deepcopy(layer))
    Problem.make(16).share(rank, [8, 8]).run(group=world(), name=f"rank {rank}, block 0")


@on_ranks(2)
def test_ranks_in_different_directions_or_calls_raise():
    rank = dist.get_rank()
    for strategy in STRATEGIES:
        (layer,), x = build(world(), 1, strategy=strategy), tokens()[0]
        outputs = [layer(x).sum(), layer(2 * x).sum()]
        with out_of_step(r"call \d+'s backward dispatch of block 0.*", "forward of block 0"):
            layer(x) if rank else outputs[0].backward(retain_graph=True)
        with out_of_step(r"call \d+'s backward.*", r"call \d+'s backward"):
            outputs[rank].backward()
        assert_right(layer)


@on_ranks(2)
def test_dispatch_and_combine_raise_when_one_rank_leaves_a_step_out():
    x, ids = torch.randn(8, 16, requires_grad=True), torch.tensor([[0, 1]] * 8)

    def arrive():
        return dispatch_v2(x, ids, num_experts=2, group=world()).wait()

    got = arrive()
    y = combine_v2(got.rows, got.plan).wait()
    with out_of_step(r"call \d+'s backward.*", "forward of dispatch_v2"):
        arrive() if dist.get_rank() else y.sum().backward()
    got = arrive()
    with out_of_step(r"call \d+'s combine.*", "forward of dispatch_v2"):
        arrive() if dist.get_rank() else combine_v2(got.rows, got.plan).wait()
    got = arrive()
    assert torch.equal(combine_v2(got.rows, got.plan).wait(), 2 * x)


def failing(owner, name, ranks):
    """Makes a function run out of memory on those ranks."""
    real = getattr(owner, name)

    def call(*arguments, **keywords):
        if dist.get_rank() in ranks:
            raise torch.OutOfMemoryError("no room")
        return real(*arguments, **keywords)

    return mock.patch.object(owner, name, call)


@pytest.mark.parametrize("ranks", [[1], [0, 1]], ids=str)
@on_ranks(2)
def test_ranks_that_run_out_of_memory_raise_together_and_can_carry_on(ranks):
    schedules = [{"strategy": name} for name in STRATEGIES]
    schedules.append({"strategy": "fused", "workspace_bytes": 20_000})
    for schedule in schedules:
        (layer,), x = build(world(), 1, **schedule), tokens()[0].requires_grad_()
        for owner, name in [
            (passes, "plan_call"),
            (ComputeConfig, "first_layer"),
            (ComputeConfig, "dgrad_operand"),
            (ExpertsBackward, "add"),
        ]:
            with failing(owner, name, ranks), pytest.raises(RuntimeError, match="no room"):
                layer(x).sum().backward()
            assert_right(layer)


@on_ranks(2)
def test_a_rank_that_fails_after_its_last_transfer_is_noticed_at_the_next_step():
    own = Problem.make(16).share(dist.get_rank(), [8, 8])
    x = own.leaves["x"].requires_grad_()

    def run(shared=None):
        return moe(expert_ids=own.ids, **own.leaves, group=world(), shared=shared)

    if dist.get_rank():
        with pytest.raises(ZeroDivisionError):
            run(lambda: x * (1 // 0))
    else:
        y = run()
    with out_of_step(r"call \d+'s backward.*", "forward"):
        run() if dist.get_rank() else y.sum().backward()


def lose_a_transfer(on_accelerator):
    """Rank 1 cannot even fill its send buffer, and then tries the next batch."""
    (layer,), x = build(world(), 1), tokens()[0]
    layer._transport._accelerator = torch.device("cuda") if on_accelerator else None
    with failing(wire, "pack_rows", [1]), pytest.raises(RuntimeError, match=r"no room|block 0"):
        layer(x)
    refusal = "cannot be used any more.*restart" if on_accelerator else "block 0: .* failed on rank"
    with pytest.raises(RuntimeError, match=refusal):
        layer(x)
    dist.destroy_process_group()


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_a_transfer_that_is_never_made_is_matched_with_no_later_one(on_accelerator):
    arguments = {"on_accelerator": on_accelerator}
    outcomes = launch(lose_a_transfer, 2, arguments, timeout=timedelta(seconds=4), deadline=60)
    assert outcomes == [(0, "")] * 2


@on_ranks(2)
def test_where_headers_arrive_on_a_device_an_assertion_stops_the_step():
    """On a CPU, such an assertion raises at once."""
    (layer,), x = build(world(), 1), tokens()[0]
    with mock.patch.object(GroupTransport, "has_headers_on_host", False):
        assert_right(layer)
        outputs = [layer(x).sum(), layer(2 * x).sum()]
        with pytest.raises(
            RuntimeError, match="block 0: another rank has failed, or is not in call"
        ):
            outputs[dist.get_rank()].backward()
        message = "no room" if dist.get_rank() else "another rank has failed"
        with failing(ComputeConfig, "first_layer", [1]), pytest.raises(RuntimeError, match=message):
            layer(x)
