"""The int8 recipe, and the native kernels against the reference, bit for bit where they can be."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.native import CpuKernels
from support.oracle import FP32_LIMIT, Problem, assert_same_bits, assert_within, error
from torch.utils.flop_counter import FlopCounterMode

from moe_layer.kernels import (
    Activation,
    Int8Rows,
    OuterProduct,
    Routes,
    WeightList,
    flops,
    int8,
    routing,
    select,
)
from moe_layer.kernels.reference import ReferenceKernels

pytestmark = [pytest.mark.sanitize, pytest.mark.npu]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REFERENCE = ReferenceKernels()


def kernels_of(backend):
    return select(backend, torch.get_default_device(), torch.float32)


def test_the_forced_instruction_set_is_the_one_that_runs(isa):
    assert kernels_of("cpu").description == f"cpu ({isa})"


def test_kernels_and_their_packs_name_the_back_end(backend):
    kernels = kernels_of(backend)
    pack = kernels.pack(torch.randn(2, 16, 16), True, False)
    assert kernels.name == pack.backend == backend
    assert pack.layout == kernels.description
    assert kernels.has_fixed_order == (backend == "cpu")


@pytest.mark.parametrize("depth", [1, 7, 128, 200, 383])
def test_rotation_is_orthogonal(depth):
    rotation = int8.dequantize(Int8Rows(torch.eye(depth).char(), torch.ones(depth), rotated=True))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(depth))


def test_rounding_is_symmetric_and_ties_go_to_even(backend):
    row = torch.tensor([[127, -127, 0.5, 1.5, 2.5, -0.5, -1.5, 126.5]])
    quantized = kernels_of(backend).quantize(row, rotate=False)
    assert quantized.values.tolist() == [[127, -127, 0, 2, 2, 0, -2, 126]]
    assert quantized.scales.tolist() == [1]


def test_rotation_tames_outliers_without_making_one_of_the_mean(backend):
    kernels = kernels_of(backend)

    def loss(rows, rotate):
        return error(kernels.dequantize(kernels.quantize(rows, rotate), torch.float32), rows)

    spiky, positive = torch.randn(64, 512), torch.randn(64, 512).relu()
    spiky[:, 3] *= 100
    assert loss(spiky, True) < loss(spiky, False) / 3
    assert loss(positive, True) < 0.01


@settings(max_examples=40)
@given(
    depth=st.integers(1, 400),
    dtype=st.sampled_from(DTYPES),
    rotate=st.booleans(),
    scale=st.sampled_from([1e-30, 1e-4, 1.0, 1e3]),
)
def test_native_quantisation_has_the_references_bits(isa, depth, dtype, rotate, scale):
    rows = (torch.randn(35, depth) * scale).to(dtype)
    rows[0], rows[1, -1], rows[2, 0] = 0, torch.nan, -torch.inf
    got, wanted = CpuKernels(isa).quantize(rows, rotate), REFERENCE.quantize(rows, rotate)
    assert torch.equal(got.values, wanted.values)
    torch.testing.assert_close(got.scales, wanted.scales, rtol=0, atol=0, equal_nan=True)
    assert got.scales[:3].isnan().tolist() == [False, True, True]
    back = CpuKernels(isa).dequantize(got, torch.float32), REFERENCE.dequantize(got, torch.float32)
    torch.testing.assert_close(*back, rtol=0, atol=0, equal_nan=True)


def signs(*shape):
    return torch.randint(2, shape) * 254 - 127


@pytest.mark.parametrize("depth", [1, 5, 64, 1027, int8.MAX_DEPTH])
@pytest.mark.parametrize("fill", ["plus", "opposed", "signs", "uniform"])
def test_integer_sums_are_exact(backend, depth, fill):
    left, right = {
        "plus": lambda: (torch.full((7, depth), 127), torch.full((9, depth), 127)),
        "opposed": lambda: (torch.full((7, depth), -127), torch.full((9, depth), 127)),
        "signs": lambda: (signs(7, depth), signs(9, depth)),
        "uniform": lambda: (torch.randint(-127, 128, (n, depth)) for n in (7, 9)),
    }[fill]()
    right[:, 0] = 127  # so that each scale is 1
    rows = Int8Rows(left.to(torch.int8), torch.ones(7), rotated=False)
    got = kernels_of(backend).matmul(rows, right[None].float(), torch.tensor([0, 7]), torch.float32)
    assert torch.equal(got.cpu(), (left.cpu() @ right.cpu().T).float())


def test_integer_sums_are_exact_around_the_limits_of_sixteen_bits(isa):
    """Each row has one pattern for the four bytes whose products AVX2 adds before widening."""
    values = torch.tensor([-127, -66, -65, -64, -63, -2, 0, 1, 63, 64, 65, 66, 127])
    left = torch.cartesian_prod(*[values] * 4)[:, [0, 1, 0, 1, 2, 3, 2, 3]]
    right = torch.cartesian_prod(*[torch.tensor([-127, 127])] * 4)[:, [0, 1, 0, 1, 2, 3, 2, 3]]
    rows = Int8Rows(left.to(torch.int8), torch.ones(len(left)), rotated=False)
    offsets = torch.tensor([0, len(left)])
    got = CpuKernels(isa).matmul(rows, right[None].float(), offsets, torch.float32)
    assert torch.equal(got, (left @ right.T).float())


@settings(max_examples=30)
@given(
    counts=st.lists(st.sampled_from([0, 1, 5, 6, 13, 40]), min_size=1, max_size=4),
    depth=st.integers(1, 300),
    outputs=st.integers(1, 300),
    dtype=st.sampled_from(DTYPES),
    rotate=st.booleans(),
)
def test_native_int8_matmul_has_the_references_bits(isa, counts, depth, outputs, dtype, rotate):
    kernels, offsets = CpuKernels(isa), torch.tensor([0, *counts]).cumsum(0)
    rows = REFERENCE.quantize(torch.randn(sum(counts), depth), rotate)
    weights = torch.randn(len(counts), outputs, depth).to(dtype)
    wanted = REFERENCE.matmul(rows, weights, offsets, torch.float32)
    transposed = weights.mT.contiguous().mT
    for form in (
        weights,
        transposed,
        *(kernels.pack(w, rotate, False) for w in (weights, transposed)),
    ):
        assert torch.equal(kernels.matmul(rows, form, offsets, torch.float32), wanted)


@settings(max_examples=30)
@given(
    counts=st.lists(st.sampled_from([0, 1, 6, 127, 255, 1100]), min_size=1, max_size=3),
    height=st.integers(1, 140),
    width=st.integers(1, 140),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 3),
    rotate=st.booleans(),
    accumulate=st.booleans(),
)
def test_native_int8_weight_gradient_has_the_references_bits(
    isa, counts, height, width, dtypes, rotate, accumulate
):
    left, right = torch.randn(sum(counts), height), torch.randn(40, width)
    right[0, 0], right[1, -1] = torch.nan, torch.inf
    offsets, gather = torch.tensor([0, *counts]).cumsum(0), torch.randint(40, (sum(counts),))
    terms = [OuterProduct(left.to(dtypes[0]), right.to(dtypes[1]), offsets, right_gather=gather)]
    got = torch.randn(len(counts), height, width).to(dtypes[2])
    wanted = got.clone()
    CpuKernels(isa).int8_weight_gradient(terms, got, accumulate, rotate)
    REFERENCE.int8_weight_gradient(terms, wanted, accumulate, rotate)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_int8", [False, True])
def test_gradients_too_large_for_the_cache_have_the_same_bits(isa, set_threads, dtype, in_int8):
    """These are written past the cache, where the instruction set can."""
    kernels, experts = CpuKernels(isa), 40
    set_threads(2)

    def gradient(count):
        terms = [OuterProduct(left[: 3 * count], right[: 3 * count], torch.arange(count + 1) * 3)]
        out = torch.full((count, 450, 512), torch.nan, dtype=dtype)
        multiply = kernels.int8_weight_gradient if in_int8 else kernels.weight_gradient
        multiply(terms, out, False, *[True] * in_int8)
        return out

    left, right = (torch.randn(3 * experts, width).to(dtype) for width in (450, 512))
    large = gradient(experts)
    assert large.isfinite().all()
    assert torch.equal(large[:2], gradient(2))


@pytest.mark.parametrize("scale", [1e-34, 1e-20, 1e20, 3e38])
def test_rotation_neither_overflows_nor_vanishes(isa, scale):
    kernels, rows = CpuKernels(isa), ((torch.rand(8, 300) * 2 - 1) * scale).bfloat16()
    rows[0] = scale * int8.rotation_factors(300, rows.device).sign()
    rounded = kernels.quantize(rows, True)
    assert rounded.scales.isfinite().all()
    ones = Int8Rows(rounded.values, torch.ones(8), True)
    back = kernels.dequantize(ones, torch.float32).double() * rounded.scales[:, None]
    assert error(back[1:], rows[1:]) < 0.01
    assert error(back[0], rows[0]) < 0.01


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(0, 4, 2), (300, 1, 1), (300, 9, 9), (300, 70, 8)]
)
def test_native_routing_is_torchs(tokens, experts, k):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0])
    scores = odd[torch.randint(len(odd), (tokens, experts))]
    scores = scores.where(
        torch.rand(tokens, experts) < torch.rand(tokens, 1), torch.randn_like(scores)
    )
    assert torch.equal(kernels_of("cpu").top_k(scores, k), routing.top_k(scores, k))
    ids = torch.randint(-3, experts + 3, (k, tokens), dtype=torch.int32).T
    got, wanted = kernels_of("cpu").sort_routes(ids, experts), Routes.sort(ids, experts)
    assert torch.equal(got.order, wanted.order)
    assert torch.equal(got.offsets, wanted.offsets)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_values_convert_as_torch_converts_them(isa, dtype):
    kernels = CpuKernels(isa)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype).view(-1, 64)
    widened = torch.zeros(every.shape)
    kernels.sum_rows(every, torch.arange(len(every))[:, None], None, widened)
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    scales = torch.randn(4096) * torch.logspace(-12, 6, 4096)
    ones = Int8Rows(torch.ones(4096, 19, dtype=torch.int8), scales, rotated=False)
    assert torch.equal(kernels.dequantize(ones, dtype), scales.to(dtype)[:, None].expand(-1, 19))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("curve", ["silu", "gelu", "quick_gelu", "tanh_gelu", "relu", "relu2"])
def test_activations_hold_far_from_zero(isa, curve, gated):
    activation = Activation(curve, gated, offset=-0.5)
    gate = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-1e4, -90.0, 90.0, 1e4])])
    z = torch.stack([gate, torch.full_like(gate, 2.0)][: activation.projections], dim=1)
    routes, ones = Routes.sort(torch.zeros(len(z), 1, dtype=torch.int64), 1), torch.ones(len(z))
    arguments = ones[:, None], torch.ones(1, 1, 1), routes, ones, activation, z
    got, wanted = CpuKernels(isa).down_backward(*arguments), REFERENCE.down_backward(*arguments)
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=4e-6)


@pytest.mark.parametrize("precision", ["float", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_do_not_depend_on_the_thread_count(isa, set_threads, precision, dtype):
    problem = Problem.make(150, 330, 270, experts=3, dtype=dtype, bias=True)
    set_threads(1)
    wanted = problem.run(precision=precision)
    for threads in (2, 5):
        set_threads(threads)
        assert_same_bits(problem.run(precision=precision), wanted)


@pytest.mark.parametrize(
    ("offsets", "gather", "message"),
    [
        ([0, 9], None, "as many rows as the groups"),
        ([0, 2], [0, 4], "point at rows that exist"),
        ([0, 2], [-1, 0], "point at rows that exist"),
        ([1, 4], None, "start at 0"),
        ([0, 5, 4], None, "never fall"),
        ([0, 2, 4], None, "match the rows, the groups"),
    ],
)
def test_native_code_checks_what_it_is_given(offsets, gather, message):
    gather = None if gather is None else torch.tensor(gather)
    with pytest.raises(ValueError, match=message):
        kernels_of("cpu").matmul(
            torch.ones(4, 3), torch.ones(1, 2, 3), torch.tensor(offsets), torch.float32, gather
        )


@pytest.mark.parametrize("quantized", [False, True])
def test_separate_matrices_give_the_bits_of_a_stack(backend, quantized):
    kernels, offsets = kernels_of(backend), torch.tensor([0, 9, 9, 30])
    x, dy, stacked = torch.randn(30, 70), torch.randn(30, 45), torch.randn(3, 45, 70)
    rows, separate = (
        (kernels.quantize(x, True) if quantized else x),
        WeightList(tuple(m.clone() for m in stacked)),
    )

    def results(weights):
        products = [
            kernels.matmul(rows, weights, offsets, torch.float32),
            kernels.matmul(dy, weights.mT, offsets, torch.float32),
        ]
        kernels.weight_gradient([OuterProduct(dy, x, offsets)], weights, accumulate=True)
        return *products, torch.stack(list(weights))

    assert all(map(torch.equal, results(separate), results(stacked)))


@pytest.mark.parametrize("odd", [torch.ones(2, 4), torch.ones(1, 3), torch.ones(2, 3).bfloat16()])
def test_native_code_refuses_matrices_that_differ(odd):
    weights, offsets = WeightList((torch.ones(2, 3), odd)), torch.tensor([0, 2, 4])
    with pytest.raises(ValueError, match="one shape and dtype for all experts"):
        kernels_of("cpu").matmul(torch.ones(4, 3), weights, offsets, torch.float32)


@settings(max_examples=30)
@given(
    width=st.integers(1, 200),
    depth=st.integers(1, 420),
    gated=st.booleans(),
    rotate=st.booleans(),
    transposed=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_packed_weights_unpack_and_multiply_backwards(
    isa, set_threads, width, depth, gated, rotate, transposed, dtype
):
    set_threads(5)  # so that blocks are narrower than the rotation's
    kernels, offsets = CpuKernels(isa), torch.tensor([0, 7, 7, 10])
    weights = torch.randn(3, width * (1 + gated), depth).to(dtype)
    weights = weights.mT.contiguous().mT if transposed else weights
    ours, theirs = (k.pack(weights, rotate, gated) for k in (kernels, REFERENCE))
    rows = [kernels.unpack(ours, expert) for expert in range(3)]
    assert torch.equal(torch.stack([r.values for r in rows]), theirs.values)
    assert torch.equal(torch.stack([r.scales for r in rows]), theirs.scales)

    dy = torch.randn(10, weights.shape[1]).to(dtype)
    floats = torch.stack([REFERENCE.dequantize(r, torch.float32) for r in rows])
    got, wanted = (kernels.matmul(dy, w.mT, offsets, torch.float32) for w in (ours, floats))
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (33, 17), (70, 530)])
def test_transposed_gated_weights_give_the_same_bits(isa, width, depth, quantized):
    kernels, routes = CpuKernels(isa), Routes.sort(torch.arange(19)[:, None] % 2, 2)
    x, weights = torch.randn(19, depth), torch.randn(2, 2 * width, depth)
    rows, rest = (
        kernels.quantize(x, True) if quantized else x,
        (None, routes, torch.ones(19), Activation("silu", True), torch.float32),
    )
    got, wanted = (
        kernels.gate_up(rows, w, *rest)[1] for w in (weights.mT.contiguous().mT, weights)
    )
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("start", [16, 3], ids=["aligned", "unaligned"])
def test_gate_up_writes_z_into_a_given_buffer_and_nowhere_else(backend, quantized, dtype, start):
    kernels, routes = kernels_of(backend), Routes.sort(torch.randint(3, (19, 2)), 3)
    x, weights = torch.randn(19, 32).to(dtype), torch.randn(3, 48, 32).to(dtype)
    rows = kernels.quantize(x, True) if quantized else x
    arguments = rows, weights, None, routes, torch.rand(38), Activation("silu", True), dtype
    wanted_hidden, wanted_z = kernels.gate_up(*arguments)

    memory, end = torch.full((2000,), 7, dtype=dtype), start + wanted_z.numel()
    z_out = memory[start:end].view(wanted_z.shape)
    with FlopCounterMode(display=False) as counter:
        hidden, z = flops.counted(kernels).gate_up(*arguments, z_out=z_out)
    assert counter.get_total_flops() == 2 * 38 * 48 * 32
    assert z is z_out
    assert torch.equal(z, wanted_z)
    assert (torch.cat([memory[:start], memory[end:]]) == 7).all()
    if quantized:
        hidden, wanted_hidden = (kernels.dequantize(h, dtype) for h in (hidden, wanted_hidden))
    assert torch.equal(hidden, wanted_hidden)


@pytest.mark.parametrize("clamp", [None, 0.7])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("curve", ["silu", "gelu", "quick_gelu", "tanh_gelu", "relu", "relu2"])
def test_an_activations_backward_is_autograds(curve, gated, clamp):
    activation = Activation(curve, gated, clamp, offset=0.5)
    z = torch.randn(20, 6, dtype=torch.float64, requires_grad=True)
    gradient = torch.randn_like(activation(z))
    (wanted,) = torch.autograd.grad(activation(z), z, gradient)
    assert error(activation.backward(z.detach(), gradient), wanted) < 1e-14


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "depth"), [(3, 256), (37, 301), (130, 1024)])
def test_experts_with_few_rows_are_right(isa, dtype, width, depth):
    """They take other kernels than those with more."""
    problem = Problem.make(28, depth, width, experts=8, top_k=1, dtype=dtype, bias=True)
    problem.ids = torch.arange(8).repeat_interleave(torch.arange(8))[:, None]
    limit = FP32_LIMIT if dtype == torch.float32 else 0.01
    assert_within(problem.run(precision="float"), problem.wanted(), limit)


def test_a_single_groups_floating_sums_do_not_depend_on_the_batch(isa):
    x, weights = torch.randn(20, 512), torch.randn(1, 32, 512)
    few, many = (
        CpuKernels(isa).matmul(x[:n], weights, torch.tensor([0, n]), x.dtype) for n in (2, 20)
    )
    assert torch.equal(few, many[:2])
