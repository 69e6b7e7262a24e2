"""What the shared tests leave open on one NPU: its 16-bit paths, and shapes beyond its limits."""

import copy
import functools
import itertools

import pytest
import torch
from support.npu import target
from support.npu.rules import LimitError, state
from support.oracle import (
    FP32_LIMIT,
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    Problem,
    assert_same_bits,
    assert_within,
    error,
    layer_results,
    loop_layer_results,
    small_config,
)

import moe_layer
from moe_layer.functional import token_unpermute
from moe_layer.kernels import Activation, OuterProduct, Routes, WeightList, routing, select
from moe_layer.kernels.ascend import quantization, runtime
from moe_layer.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.ascend
__test__ = target.is_ready()
HALVES = [torch.bfloat16, torch.float16]


def kernels():
    return select("ascend", target.device(), torch.bfloat16)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(target.device(), dtype)


def test_a_step_runs_on_the_vendors_operators():
    with target.counting_calls() as calls:
        target.run(Problem.make(dtype=torch.bfloat16))
    assert calls == {
        "dynamic_quant": 2,
        "grouped_matmul": 6,
        "swiglu": 2,
        "swiglu_backward": 1,
        "moe_init_routing_v2": 2,
        "moe_token_unpermute": 3,  # y, dx and dprobs
        "moe_token_unpermute_grad": 1,
    }


@pytest.fixture(params=[pytest.param(c, marks=target.needs([c])) for c in ("A2", "A3", "950")])
def chip(request):
    target.use_chip(request.param)
    yield request.param
    target.use_chip("A2")


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_int8_full_leaves_only_the_weight_gradients_in_sixteen_bits(dtype, monkeypatch):
    operators, seen = runtime.torch_npu(), []

    def spy_on(name):
        operator = getattr(operators, name)

        def spy(first, *rest, **options):
            seen.append((first[0] if isinstance(first, list) else rest[0]).dtype)
            return operator(first, *rest, **options)

        monkeypatch.setattr(operators, name, spy)

    spy_on("npu_grouped_matmul")
    spy_on("npu_grouped_matmul_add_")
    target.run(Problem.make(dtype=dtype), precision="int8_full")
    assert seen == [torch.int8] * 4 + [torch.bfloat16] * 2


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("precision", ["float", "int8", "int8_full"])
@pytest.mark.parametrize(
    ("hidden", "width", "rotate"), [(200, 70, True), (256, 128, True), (208, 144, False)]
)
def test_zero_nan_and_unused_rows_keep_to_themselves(chip, dtype, precision, hidden, width, rotate):
    """The last two sizes are within the limits of `npu_rotate_quant`."""
    problem = Problem.make(40, hidden, width, dtype=dtype)
    run = functools.partial(target.run, problem, precision=precision, rotate=rotate)
    problem.leaves["x"][0], problem.ids[1], problem.ids[2, 0] = 0, -1, -1
    problem.leaves["down"][1, 5] = 0
    clean = run()
    assert_within(clean, problem.wanted(), INT8_FULL_LIMIT if "full" in precision else INT8_LIMIT)
    assert not clean["y"][:2].any()
    problem.leaves["x"][1] = problem.dy[1] = problem.leaves["probs"][2, 0] = torch.nan
    assert_same_bits(run(), clean)

    problem.leaves["x"][3, 1], problem.leaves["x"][5, 199] = torch.nan, -torch.inf
    problem.leaves["probs"][7, 1] = torch.nan
    y = run()["y"]
    finite = y.isfinite().all(1)
    assert (~finite).nonzero().flatten().tolist() == [3, 5, 7]
    assert torch.equal(y[finite], clean["y"][finite])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("depth", [7, 128, 383, 512])
def test_the_rotation_is_that_of_the_other_back_ends(dtype, depth):
    rows = normal(50, depth, dtype=dtype)
    got, wanted = kernels().quantize(rows, True), ReferenceKernels().quantize(rows.cpu(), True)
    assert (got.values.cpu().int() - wanted.values).abs().max() <= 2
    assert error(got.scales.cpu(), wanted.scales) < 2**-7
    assert error(kernels().dequantize(got, dtype).cpu(), rows.cpu()) < 0.01


def test_large_fp16_rows_survive_the_rotation():
    rows = normal(20, 128, dtype=torch.float16).sign() * 60_000
    back = kernels().dequantize(kernels().quantize(rows, True), torch.float32)
    assert error(back.cpu(), rows.cpu()) < 0.01


def test_weights_are_packed_in_slices_with_bf16_scales(monkeypatch):
    weights = normal(5, 6, 140)
    whole = kernels().pack(weights, True, False)
    assert torch.equal(whole.scales, whole.scales.bfloat16().float())
    monkeypatch.setattr(quantization, "_WEIGHTS_AT_ONCE", 2 * 6 * 140)
    for form in (weights, WeightList(weights.unbind())):
        sliced = kernels().pack(form, True, False)
        assert torch.equal(sliced.values, whole.values)
        assert torch.equal(sliced.scales, whole.scales)


@pytest.mark.parametrize("experts", [1, 3, 129])
@pytest.mark.parametrize("buffer_dtype", [torch.float32, torch.bfloat16])
def test_separate_sixteen_bit_matrices_multiply_and_accumulate(experts, buffer_dtype):
    offsets = torch.arange(experts + 1, device=target.device()) * 2
    x, dy, stacked = normal(2 * experts, 10), normal(2 * experts, 6), normal(experts, 6, 10)
    separate = WeightList(tuple(matrix.clone() for matrix in stacked))
    for rows, ours, theirs in ((x, separate, stacked), (dy, separate.mT, stacked.mT)):
        got = kernels().matmul(rows, ours, offsets, x.dtype)
        wanted = rows.cpu().double().view(experts, 2, -1) @ theirs.cpu().double().mT
        assert error(got.cpu(), wanted.flatten(0, 1)) < 2**-8

    buffers = WeightList(tuple(matrix.to(buffer_dtype, copy=True) for matrix in stacked))
    kernels().weight_gradient([OuterProduct(dy, x, offsets)] * 2, buffers, accumulate=True)
    left, right = (t.cpu().double().view(experts, 2, -1) for t in (dy, x))
    limit = FP32_LIMIT if buffer_dtype == torch.float32 else 2**-8
    assert error(torch.stack(list(buffers)).cpu(), stacked.cpu() + 2 * left.mT @ right) < limit


@pytest.mark.parametrize("step", [1, -1])
def test_gradient_buffers_that_lie_together_are_added_to_in_place(step, monkeypatch):
    offsets = torch.tensor([0, 2, 2, 7], device=target.device())
    x, dy, memory = normal(5, 10), normal(9, 6), normal(4, 6, 10, dtype=torch.float32)
    dy[7:] = torch.nan  # spare rows
    terms = [OuterProduct(dy, x, offsets, None, torch.randint(5, (9,)).to(target.device()))]
    buffers = WeightList(memory[1:].unbind()[::step])
    wanted = torch.stack(list(buffers))
    ReferenceKernels().weight_gradient(terms, wanted, accumulate=True)
    monkeypatch.setattr(torch.Tensor, "new_zeros", None)
    kernels().weight_gradient(terms, buffers, accumulate=True)
    assert error(torch.stack(list(buffers)).cpu(), wanted.cpu()) < FP32_LIMIT


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("precision", ["float", "int8"])
def test_the_matmul_adds_the_bias(dtype, precision):
    problem = Problem.make(30, 128, 128, dtype=dtype, bias=True)
    limit = 2**-7 if precision == "float" else INT8_LIMIT
    assert_within(target.run(problem, precision=precision), problem.wanted(), limit)


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(0, 4, 2), (9, 1, 1), (300, 70, 8), (3, 10240, 2)]
)
def test_routing_is_torchs(tokens, experts, k):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0])
    scores = odd[torch.randint(len(odd), (tokens, experts))]
    assert torch.equal(
        kernels().top_k(scores.to(target.device()), k).cpu(), routing.top_k(scores, k)
    )

    ids = torch.randint(-3, experts + 3, (k, tokens)).T
    for spare in (False, True):
        got = kernels().sort_routes(ids.to(target.device()), experts, spare)
        wanted = Routes.sort(ids, experts, spare)
        rows = int(wanted.offsets[-1])
        assert got.offsets.tolist() == wanted.offsets.tolist()
        assert got.order[:rows].tolist() == wanted.order[:rows].tolist()
        assert (len(got), got.slots.tolist()) == (len(wanted), wanted.slots.tolist())


def test_backward_does_without_what_the_sort_left_on_the_order():
    problem = Problem.make(40, dtype=torch.bfloat16)
    problem.ids[::3, 1] = -1
    for options in ({}, {"strategy": "fused", "workspace_bytes": 20_000}):
        wanted = target.run(problem, **options)
        assert_within(wanted, problem.wanted(), INT8_LIMIT)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            assert_same_bits(target.run(problem, **options), wanted)


def test_unpermute_has_a_gradient_for_rows_and_slots_that_are_not_used(chip):
    rows, probs = normal(5, 8).requires_grad_(), normal(3, 2, dtype=torch.float32).requires_grad_()
    indices, dy = torch.tensor([3, -1, 0, 1, -1, -1], device=target.device()), normal(3, 8)
    dy[2] = torch.nan
    with target.counting_calls() as calls:
        got, wanted = (
            torch.autograd.grad(
                token_unpermute(rows, indices, probs, backend=name), [rows, probs], dy
            )
            for name in ("ascend", "reference")
        )
    assert calls["moe_token_unpermute_grad"] == (chip != "950")
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("dtype", HALVES)
def test_merged_matmuls_take_the_weights_where_they_lie(dtype):
    x, gate, up, bias = (normal(*s, dtype=dtype) for s in ((9, 32), (48, 32), (48, 32), (96,)))
    swiglu, dy = Activation.named("swiglu"), normal(9, 48, dtype=dtype)
    with target.counting_calls() as calls:
        products = kernels().merged_matmul(x, [gate, up[:7]], dtype)
        hidden, z = kernels().gated_linear(x, gate, up, bias, swiglu, keeps_z=True)
        dz = kernels().gating_backward(*z.unbind(1), dy, swiglu)
    assert calls == {"grouped_matmul": 2, "swiglu": 1, "swiglu_backward": 1}
    plain = x.cpu().double() @ torch.cat([gate, up]).cpu().double().T
    wanted_z = plain + bias.cpu()
    assert error(torch.cat(products, 1).cpu(), plain[:, :55]) < 2**-8
    assert error(hidden.cpu(), swiglu(wanted_z)) < 2**-7
    assert error(torch.cat(dz, 1).cpu(), swiglu.backward(wanted_z, dy.cpu().double())) < 2**-7


def frozen_layer(release=False, **options):
    sizes = {"hidden_size": 256, "expert_size": 128, "precision": "int8", "backend": "ascend"}
    layer = moe_layer.MoELayer(
        small_config(**sizes | options), None, target.device(), torch.bfloat16
    )
    x, dy = normal(2, 30, 256)
    wanted = loop_layer_results(copy.deepcopy(layer).cpu(), x.cpu(), dy.cpu())
    moe_layer.freeze(layer, release=release)
    return layer, x, dy, wanted


@pytest.mark.parametrize(
    ("release", "rotate", "top_k"), list(itertools.product([False, True], [False, True], [2, 3]))
)
def test_kept_packs_are_tiled_and_take_the_fused_matmuls(chip, release, rotate, top_k):
    layer, x, dy, wanted = frozen_layer(release, rotate=rotate, top_k=top_k)
    is_tiled = chip != "950"
    with target.counting_calls() as calls, torch.no_grad():
        y = layer(x)
    assert calls["grouped_matmul_swiglu_quant"] == (is_tiled and not rotate)
    assert calls["grouped_matmul_finalize_routing"] == (is_tiled and top_k == 2)
    assert error(y.cpu(), wanted["y"]) < INT8_LIMIT
    assert torch.equal(layer(x), layer(x))

    for each in (layer, copy.deepcopy(layer)):
        got = {n: t.cpu() for n, t in layer_results(each, x, dy).items() if t is not None}
        assert_within(got, {name: wanted[name] for name in ("y", "x", "router.weight")}, INT8_LIMIT)
    moe_layer.thaw(layer)
    assert error(layer(x).cpu(), wanted["y"]) < INT8_LIMIT


@target.needs(["A2", "A3"])
def test_more_than_two_terms_are_summed_in_the_matmul_only_under_determinism():
    layer, x, _, wanted = frozen_layer(top_k=4)
    torch.use_deterministic_algorithms(True)
    try:
        with target.counting_calls() as calls:
            first, second = layer(x), layer(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert calls["grouped_matmul_finalize_routing"] == 2
    assert torch.equal(first, second)
    assert error(first.cpu(), wanted["y"]) < INT8_LIMIT


@target.emulated_only()
def test_packs_stay_ordinary_where_the_tiled_layout_is_refused(monkeypatch):
    monkeypatch.setitem(state, "internal_formats", False)
    layer, x, _, wanted = frozen_layer(rotate=False)
    assert error(layer(x), wanted["y"]) < INT8_LIMIT


@target.emulated_only()
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_bad_id_spoils_the_output_until_the_host_hears_of_it(monkeypatch, batch_invariant):
    good, bad = Problem.make(), Problem.make()
    bad.ids[3, 0] = 4
    with monkeypatch.context() as behind:
        behind.setitem(state, "lagging", True)
        assert target.run(good, batch_invariant=batch_invariant)["y"].isfinite().all()
        assert target.run(bad, batch_invariant=batch_invariant)["y"].isnan().any(1).all()
    with pytest.raises(RuntimeError, match=r"expert_ids must be in \[0, 4\)"):
        target.run(good)
    assert_within(target.run(good), good.wanted(), INT8_LIMIT)


@pytest.mark.parametrize(
    "sizes",
    [
        {"experts": 1025},
        {"hidden": 65536, "width": 2},
        {"experts": 513, "top_k": 513},
    ],
    ids=str,
)
def test_shapes_beyond_the_operators_limits_still_work(sizes):
    problem = Problem.make(**{"tokens": 4, "hidden": 8, "width": 8} | sizes)
    problem.ids[0, 0] = -1
    assert_within(target.run(problem, precision="float"), problem.wanted(), FP32_LIMIT)


@target.emulated_only()
def test_an_older_chip_is_refused():
    target.use_chip("910A")
    try:
        with pytest.raises(RuntimeError, match=r"needs an A2, A3 or 950 chip, .* version 104"):
            kernels()
    finally:
        target.use_chip("A2")


@target.emulated_only()
@pytest.mark.parametrize("version", ["8.3.RC1", "9.0.0", "9.1.RC1", "10.0.0", ""])
def test_an_older_cann_is_refused(version, monkeypatch):
    monkeypatch.setattr(runtime, "cann_version", lambda: version)
    wanted = f"it needs CANN 9.1 or later, and this machine has {version}"
    assert runtime.why_not(target.device()) == (wanted if version in ("8.3.RC1", "9.0.0") else None)


@target.emulated_only()
def test_the_emulation_is_strict_and_leaves_spare_rows_unwritten():
    npu, rows, weights = runtime.torch_npu(), normal(4, 8), normal(1, 8, 3)
    groups = {"group_list": torch.tensor([3]), "group_type": 0, "split_item": 2}
    (y,) = npu.npu_grouped_matmul([rows], [weights], **groups)
    assert y.isnan().all(1).tolist() == [False, False, False, True]
    with pytest.raises(RuntimeError, match="Unknown keyword argument"):
        npu.npu_grouped_matmul([rows], [weights], **groups, groups=1)
    with pytest.raises(LimitError, match="equal inner sizes"):
        npu.npu_grouped_matmul([rows], [weights.mT], **groups)
    with pytest.raises(LimitError, match="16-bit rows"):
        npu.npu_dynamic_quant(rows.float())
