"""`precision="int8_full"`, where backward multiplies in int8 too."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    INT8_FULL_LIMIT,
    STRATEGIES,
    Problem,
    assert_same_bits,
    assert_within,
    error,
    layer_results,
    loop_layer_results,
    small_config,
)
from support.ranks import WireTap, on_ranks, whole, world

import moe_layer
from moe_layer import MoELayer
from moe_layer.functional import grouped_matmul, merged_matmul, moe
from moe_layer.kernels import OuterProduct, int8, select

pytestmark = [pytest.mark.sanitize, pytest.mark.npu]
FULL = {"precision": "int8_full"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize("rotate", [True, False])
def test_gradients_stay_near_the_loop(backend, dtype, activation, rotate):
    problem = Problem.make(150, 256, 136, dtype=dtype, bias=True, activation=activation)
    got = problem.run(backend=backend, rotate=rotate, **FULL)
    assert_within(got, problem.wanted(), INT8_FULL_LIMIT)
    assert {tensor.dtype for tensor in got.values()} == {dtype}


def test_forward_is_int8s_and_backward_is_not(backend):
    problem = Problem.make(150, 128, 64)
    got, other = problem.run(backend=backend, **FULL), problem.run(backend=backend)
    assert torch.equal(got.pop("y"), other["y"])
    assert min(error(got[name], other[name]) for name in got) > 0.006


@pytest.mark.parametrize("magnitude", [1e-30, 1e-12, 1e12, 1e30])
def test_the_gradients_magnitude_does_not_matter(backend, magnitude):
    problem = Problem.make(100, 128, 64)
    problem.dy *= magnitude
    assert_within(problem.run(backend=backend, **FULL), problem.wanted(), INT8_FULL_LIMIT)


def test_a_faint_tokens_gradient_is_as_good_as_a_loud_ones(backend):
    problem = Problem.make(100, 128, 64)
    problem.dy *= torch.logspace(-15, 15, 100)[:, None]
    got, wanted = problem.run(backend=backend, **FULL), problem.wanted()
    assert_within(got, wanted, INT8_FULL_LIMIT)
    assert max(map(error, got["x"], wanted["x"])) < INT8_FULL_LIMIT


def test_rotation_spreads_a_loud_token_over_the_summed_rows(backend):
    """Ascend keeps this product in 16 bits, where a loud token does no harm either way."""
    kernels = select(backend, torch.get_default_device(), torch.float32)
    left, right = torch.randn(2, 256, 48)
    left[5], right[5] = 100 * left[5], 0
    terms, errors = [OuterProduct(left, right, torch.tensor([0, 256]))], []
    for rotate in (True, False):
        kernels.int8_weight_gradient(terms, got := torch.empty(1, 48, 48), False, rotate)
        errors.append(error(got[0], left.T @ right))
    assert max(errors) < 2**-8 if backend == "ascend" else errors[0] < errors[1] / 3


@pytest.mark.parametrize("accumulate", [False, True])
def test_weight_gradients_sum_several_terms_and_many_rows(backend, accumulate):
    kernels = select(backend, torch.get_default_device(), torch.float32)
    terms, start = [], torch.randn(3, 37, 70)
    wanted = start * accumulate
    for counts in ([3, 0, int8.ROWS_PER_SCALE + 130], [130, 0, 7]):
        left, right = torch.randn(sum(counts), 37), torch.randn(50, 70)
        gather = torch.randint(50, (sum(counts),))
        offsets = torch.tensor([0, *counts]).cumsum(0)
        terms.append(OuterProduct(left, right, offsets, right_gather=gather))
        pairs = zip(left.split(counts), right[gather].split(counts), strict=True)
        wanted = wanted + torch.stack([a.T @ b for a, b in pairs])
    kernels.int8_weight_gradient(terms, got := start.clone(), accumulate, True)
    assert max(map(error, got, wanted)) < 0.02
    assert torch.equal(got[1], start[1] * accumulate)


def test_recompute_and_frozen_leaves_change_no_bit(backend):
    problem, options = Problem.make(40, 24, 40), {"backend": backend, **FULL}
    wanted = problem.run(**options)
    assert_same_bits(problem.run(recompute=True, **options), wanted)
    for trained in ("x", "probs", "gate_up"):
        got = problem.run(set(problem.leaves) - {trained}, **options)
        assert torch.equal(got[trained], wanted[trained])
    got = problem.run({"x", "probs", "gate_up"}, **options)
    assert error(got["down"], wanted["down"]) < 0.02


@pytest.mark.parametrize("release", [False, True])
def test_adapters_train_over_a_frozen_base(backend, release):
    sizes = {"hidden_size": 136, "expert_size": 72}
    x, dy = torch.randn(2, 64, 136)
    results = []
    for precision in ("int8_full", "int8"):
        torch.manual_seed(0)
        layer = MoELayer(small_config(**sizes, precision=precision, backend=backend))
        moe_layer.add_lora(layer, rank=4)
        for factor in (layer.experts.lora_gate_up_b, layer.experts.lora_down_b):
            torch.nn.init.normal_(factor, std=0.05)
        moe_layer.freeze(layer, release=release)
        results.append({n: t for n, t in layer_results(layer, x, dy).items() if t is not None})
    assert_within(*results, 0.025)
    assert error(results[0]["x"], results[1]["x"]) > 0.006


def test_the_layer_compiles_to_the_same_gradients():
    layer = MoELayer(small_config(hidden_size=64, expert_size=48, shared_expert_size=32, **FULL))
    x, dy = torch.randn(2, 80, 64)
    wanted = layer_results(layer, x, dy)
    assert_within(wanted, loop_layer_results(layer, x, dy), INT8_FULL_LIMIT)
    layer.compile(backend="aot_eager", fullgraph=True)
    assert_within(layer_results(layer, x, dy), wanted, 1e-5)


@pytest.mark.parametrize("operator", ["grouped", "merged"])
def test_the_matmul_operators(backend, operator):
    x, weights, dy = torch.randn(90, 130), torch.randn(2, 50, 130), torch.randn(90, 50)
    ids = (torch.arange(90) >= 33).long()

    def gradients(precision, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, weights)]
        options = {"precision": precision, "backend": backend}
        if operator == "grouped":
            y = grouped_matmul(*leaves, [33, 57], **options)
        else:
            y = merged_matmul(leaves[0], leaves[1].mT, ids, **options)
        return dict(enumerate(torch.autograd.grad(y, leaves, dy.to(dtype))))

    got, wanted = gradients("int8_full", torch.float32), gradients("float", torch.float64)
    assert_within(got, wanted, 0.02)
    assert error(got[0], wanted[0]) > 0.006


def test_an_axis_that_only_backward_sums_may_be_too_long():
    width = int8.MAX_DEPTH // 2 + 1
    leaves = Problem.make(1, 1, width, experts=1, top_k=1).leaves
    ids = torch.zeros(1, 1, dtype=torch.int64)
    assert moe(expert_ids=ids, **leaves).shape == (1, 1)
    with pytest.raises(ValueError, match=r"2\*expert_size must be at most 133144"):
        moe(expert_ids=ids, **leaves, **FULL)
    with pytest.raises(ValueError, match="the result's width must be at most 133144"):
        grouped_matmul(leaves["x"], leaves["gate_up"], [1], **FULL)


@pytest.mark.not_sanitized
@on_ranks(2, 4)
def test_every_strategy_stays_near_the_loop(size):
    counts = [64, 37, 0, 50][:size]
    schedules = [{"strategy": name} for name in STRATEGIES]
    schedules += [{"strategy": "fused", "workspace_bytes": 200_000}]
    for dtype, schedule in itertools.product([torch.float32, torch.bfloat16], schedules):
        problem = Problem.make(sum(counts), 128, 96, experts=8, top_k=3, dtype=dtype, bias=True)
        own = problem.share(dist.get_rank(), counts)
        got = whole(own.run(group=world(), **schedule, **FULL))
        assert_within(got, problem.wanted(), INT8_FULL_LIMIT)
        if dtype == torch.float32:
            assert error(got["x"], problem.run(**FULL)["x"]) < 1e-5


@on_ranks(2)
def test_gradients_travel_as_int8():
    own, sent = Problem.make(64, 512, 8).share(dist.get_rank(), [32, 32]), {}
    own.ids[:] = torch.tensor([0, 2])
    for precision in ("int8", "int8_full"):
        with WireTap() as tap:
            own.run(group=world(), precision=precision, strategy="mc2")
        sent[precision] = sum(tap.sent)
    assert sent["int8"] - sent["int8_full"] == 32 * (4 * 512 - (512 + 8))
