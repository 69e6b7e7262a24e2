"""What the shared tests leave open on one NPU: its 16-bit paths, and shapes beyond its limits."""

import pytest
import torch
from support.npu import target
from support.npu.rules import LimitError
from support.oracle import (
    FP32_LIMIT,
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    Problem,
    assert_same_bits,
    assert_within,
    error,
)

from moe_layer.kernels import OuterProduct, WeightList, select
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
        "moe_token_permute": 1,
        "moe_token_unpermute": 2,
    }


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
def test_zero_nan_and_unused_rows_keep_to_themselves(dtype, precision):
    problem = Problem.make(40, 200, 70, dtype=dtype)
    problem.leaves["x"][0], problem.ids[1], problem.ids[2, 0] = 0, -1, -1
    problem.leaves["down"][1, 5] = 0
    clean = target.run(problem, precision=precision)
    assert_within(clean, problem.wanted(), INT8_FULL_LIMIT if "full" in precision else INT8_LIMIT)
    assert not clean["y"][:2].any()
    problem.leaves["x"][1] = problem.dy[1] = problem.leaves["probs"][2, 0] = torch.nan
    assert_same_bits(target.run(problem, precision=precision), clean)

    problem.leaves["x"][3, 1], problem.leaves["x"][5, 199] = torch.nan, -torch.inf
    problem.leaves["probs"][7, 1] = torch.nan
    y = target.run(problem, precision=precision)["y"]
    finite = y.isfinite().all(1)
    assert (~finite).nonzero().flatten().tolist() == [3, 5, 7]
    assert torch.equal(y[finite], clean["y"][finite])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("depth", [7, 128, 383])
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


@pytest.mark.parametrize(
    "sizes",
    [{"experts": 1025}, {"hidden": 65536, "width": 2}, {"experts": 513, "top_k": 513}],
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
