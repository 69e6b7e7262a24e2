"""`moe` on one process."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.native import CpuKernels
from support.oracle import (
    ACTIVATIONS,
    FP32_LIMIT,
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    Problem,
    assert_same_bits,
    assert_within,
    error,
)

from benchmarks.measure import kept_bytes
from moe_layer.functional import moe

pytestmark = [pytest.mark.sanitize, pytest.mark.npu]
PRECISIONS = ["float", "int8", "int8_full"]
LIMITS = {"float": FP32_LIMIT, "int8": INT8_LIMIT, "int8_full": INT8_FULL_LIMIT}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("options", [{}, {"clamp": 0.7, "recompute": True}])
def test_gradcheck(activation, options):
    problem = Problem.make(5, 4, 3, dtype=torch.float64, bias=True, activation=activation)
    problem.ids[0, 0] = -1

    def function(*leaves):
        named = dict(zip(problem.leaves, leaves, strict=True))
        return moe(
            expert_ids=problem.ids, **named, precision="float", activation=activation, **options
        )

    assert torch.autograd.gradcheck(function, [t.requires_grad_() for t in problem.leaves.values()])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("clamp", [None, 1.0])
def test_float_matches_the_loop(backend, activation, clamp):
    problem = Problem.make(40, 72, 56, bias=True, activation=activation, clamp=clamp)
    assert_within(problem.run(precision="float", backend=backend), problem.wanted(), FP32_LIMIT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "gelu", "relu2"])
@pytest.mark.parametrize("rotate", [True, False])
def test_int8_matches_the_loop(backend, dtype, activation, rotate):
    problem = Problem.make(64, 256, 128, dtype=dtype, activation=activation)
    got, wanted = problem.run(backend=backend, rotate=rotate), problem.wanted()
    assert_within(got, wanted, INT8_LIMIT)
    assert error(got["y"], wanted["y"]) > 0.008, "this is too good for int8"
    assert {tensor.dtype for tensor in got.values()} == {dtype}


@pytest.mark.parametrize(("activation", "clamp"), [("relu", None), ("swiglu", 1.5)])
def test_int8_gradients_at_kinks_are_the_references(isa, activation, clamp):
    """Rounding moves some z across a kink, so fp64 is a fair target for the output alone."""
    problem = Problem.make(64, 256, 128, bias=True, activation=activation, clamp=clamp)
    got = problem.run()
    assert error(got["y"], problem.wanted()["y"]) < INT8_LIMIT
    assert_within(got, problem.run(backend="reference"), 2**-7)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_sixteen_bit_floats_are_a_few_roundings_off(backend, dtype, limit):
    problem = Problem.make(40, 73, 57, dtype=dtype, bias=True)
    assert_within(problem.run(precision="float", backend=backend), problem.wanted(), limit)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("hidden", "width"),
    [
        (17, 33),
        (130, 192),
        pytest.param(1100, 600, marks=[pytest.mark.slow_in_triton, pytest.mark.not_sanitized]),
    ],
)
def test_widths_and_row_counts_that_miss_every_tile(backend, precision, hidden, width):
    problem = Problem.make(257, hidden, width, top_k=1)
    problem.ids = torch.arange(4).repeat_interleave(torch.tensor([1, 127, 129, 0]))[:, None]
    got = problem.run(precision=precision, backend=backend)
    assert_within(got, problem.wanted(), LIMITS[precision])
    assert not got["gate_up"][3].any()
    assert not got["down"][3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_expert_takes_more_rows_than_a_block_holds(backend, dtype):
    problem = Problem.make(1301, 40, 300, dtype=dtype, top_k=1)
    problem.ids[:] = 2
    assert_within(problem.run(backend=backend), problem.wanted(), INT8_LIMIT)


@st.composite
def odd_problems(draw):
    experts = draw(st.integers(1, 6))
    problem = Problem.make(
        tokens=draw(st.sampled_from([0, 1, 7, 13, 50])),
        hidden=draw(st.integers(8, 150)),
        width=draw(st.integers(8, 150)),
        experts=experts,
        top_k=draw(st.integers(1, experts)),
        seed=draw(st.integers(0, 1000)),
        bias=draw(st.booleans()),
        activation=draw(st.sampled_from(["swiglu", "geglu", "gelu", "relu2"])),
    )
    routing = draw(st.sampled_from(["distinct", "repeats and gaps", "one expert", "none"]))
    if routing == "repeats and gaps":
        problem.ids = torch.randint(-1, experts, problem.ids.shape, dtype=torch.int32)
    elif routing != "distinct":
        problem.ids[:] = experts - 1 if routing == "one expert" else -1
    return problem


def joined(results):
    return {name: torch.stack([each[name] for each in results]) for name in results[0]}


@pytest.mark.slow_in_triton
@pytest.mark.not_sanitized
def test_odd_shapes_and_routings(backend):
    # Triton's interpreter takes half a second for each part, and a GPU compiles for each shape.
    is_slow = backend == "triton"

    @settings(max_examples=10 if is_slow else 40)
    @given(problem=odd_problems(), workspace=st.sampled_from([1, 50_000, 1 << 30]))
    def check(problem, workspace):
        workspace = max(workspace, 3000 * problem.ids.numel()) if is_slow else workspace
        options = {"backend": backend, "workspace_bytes": workspace}
        assert_within(problem.run(precision="float", **options), problem.wanted(), FP32_LIMIT)
        # The two back ends differ by bf16 roundings in backward, and by a rare flip of an int8 one.
        # A prob's gradient is one sum, which may cancel, so a few routes get several dy.
        draws = -(-12 // (int((problem.ids >= 0).sum()) or 12))
        others = [replace(problem, dy=torch.randn_like(problem.dy)) for _ in range(draws - 1)]
        got, wanted = (
            joined([each.run(**chosen) for each in (problem, *others)])
            for chosen in (options, {"backend": "reference"})
        )
        assert_within(got, wanted, 2**-6)

    check()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("hidden", "width"), [(1, 1), (1, 5), (5, 1), (3, 2)])
def test_the_smallest_widths(backend, precision, hidden, width):
    problem = Problem.make(200, hidden, width, bias=True)
    got = problem.run(precision=precision, backend=backend)
    assert_within(got, problem.wanted(), LIMITS[precision])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_strides_do_not_matter(backend, precision):
    problem = Problem.make(20, 33, 18, bias=True)
    problem.dy = problem.dy[:1].expand(20, -1)
    wanted = problem.run(precision=precision, backend=backend)
    problem.ids = problem.ids.T.contiguous().T
    for restride in (
        lambda t: t.mT.contiguous().mT,
        lambda t: torch.cat([t, t], -1).chunk(2, -1)[1],
    ):
        problem.leaves = {name: restride(tensor) for name, tensor in problem.leaves.items()}
        assert_within(problem.run(precision=precision, backend=backend), wanted, 1e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_down_bias_is_weighted(backend, precision):
    y = moe(
        torch.randn(8, 16),
        torch.tensor([[0, 1]] * 8),
        torch.tensor([[0.75, 0.25]] * 8),
        torch.zeros(4, 48, 16),
        torch.zeros(4, 16, 24),
        down_bias=torch.ones(4, 16),
        precision=precision,
        backend=backend,
    )
    assert torch.equal(y, torch.ones(8, 16))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_inf_stay_visible_and_in_their_token(backend, precision, activation):
    problem = Problem.make(12, activation=activation)
    clean = problem.run(precision=precision, backend=backend)
    problem.leaves["x"][3], problem.leaves["x"][5, 2] = torch.nan, torch.inf
    problem.leaves["probs"][7, 0], problem.dy[9, 1] = torch.nan, torch.inf
    got = problem.run(precision=precision, backend=backend)
    assert got["y"].isfinite().all(1).logical_not().nonzero().flatten().tolist() == [3, 5, 7]
    assert not got["x"][9].isfinite().all()
    assert not got["down"].isfinite().all()
    others = [0, 1, 2, 4, 6, 8, 10, 11]
    assert torch.equal(got["y"][others], clean["y"][others])
    assert torch.equal(got["x"][others], clean["x"][others])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_unused_slots_are_never_read(backend, precision):
    problem = Problem.make(12, bias=True)
    problem.ids[0], problem.ids[1, 1] = -1, -1
    wanted = problem.run(precision=precision, backend=backend)
    problem.leaves["x"][0] = problem.dy[0] = problem.leaves["probs"][problem.ids < 0] = torch.nan
    assert_same_bits(problem.run(precision=precision, backend=backend), wanted)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_passes_repeat_bit_for_bit(precision):
    problem = Problem.make(512, experts=8, top_k=4, dtype=torch.bfloat16)
    first = problem.run(precision=precision)
    for _ in range(20):
        assert_same_bits(problem.run(precision=precision), first)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_recompute_gives_the_same_bits_and_keeps_no_z(backend, precision):
    problem = Problem.make(64, 16, 256, bias=True)
    options = {"precision": precision, "backend": backend}
    assert_same_bits(problem.run(recompute=True, **options), problem.run(**options))
    leaves = {name: tensor.requires_grad_() for name, tensor in problem.leaves.items()}
    kept = kept_bytes(
        lambda: moe(expert_ids=problem.ids, **leaves, recompute=True, **options), leaves.values()
    )
    assert kept < 64 * (16 + 4) + 128 * 16


@pytest.mark.parametrize(
    ("trained", "products"),
    [
        ("x", ["down_backward", "matmul_sum"]),
        ("probs", ["down_backward"]),
        ("gate_up", ["down_backward", "weight_gradient"]),
        ("down", ["weight_gradient"]),
    ],
)
def test_gradients_that_nobody_needs_are_not_computed(monkeypatch, trained, products):
    calls = []
    for name in ("gate_up", "matmul_sum", "down_backward", "weight_gradient"):
        real = getattr(CpuKernels, name)
        monkeypatch.setattr(
            CpuKernels, name, lambda *a, n=name, f=real: (calls.append(n), f(*a))[1]
        )
    problem = Problem.make()
    frozen = set(problem.leaves) - {trained}
    assert_within(problem.run(frozen, precision="float"), problem.wanted(frozen), FP32_LIMIT)
    assert calls == ["gate_up", "matmul_sum", *products]


def test_weight_gradients_made_in_many_parts_are_rounded_once():
    problem = Problem.make(600, dtype=torch.bfloat16)
    whole, in_parts = (
        problem.run(precision="float", strategy="fused", workspace_bytes=size)
        for size in (1 << 30, 20_000)
    )
    # Another order of fp32 sums moves a few values by one step. Sums in bf16 would move most.
    for name in ("gate_up", "down"):
        assert (in_parts[name] != whole[name]).float().mean() < 0.01


def test_backward_can_run_twice_on_a_retained_graph():
    problem = Problem.make()
    leaves = [tensor.requires_grad_() for tensor in problem.leaves.values()]
    y = moe(expert_ids=problem.ids, **problem.leaves)
    first, second = (
        torch.autograd.grad(y, leaves, problem.dy, retain_graph=True) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


def test_weights_changed_between_forward_and_backward_are_noticed():
    problem = Problem.make()
    problem.leaves["x"].requires_grad_()
    y = moe(expert_ids=problem.ids, **problem.leaves)
    problem.leaves["down"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(problem.dy)


def test_a_second_derivative_is_refused():
    problem = Problem.make()
    x = problem.leaves["x"].requires_grad_()
    y = moe(expert_ids=problem.ids, **problem.leaves)
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (dx.sum() + y.sum()).backward()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": torch.ones(8, 15)}, ValueError, r"x must have shape \[tokens, hidden_size=16\]"),
        ({"x": torch.ones(2, 4, 16)}, ValueError, "x must have shape"),
        ({"x": [[1.0]]}, TypeError, "x must be a dense tensor"),
        ({"x": torch.ones(8, 16).half()}, TypeError, "x must have the dtype of gate_up"),
        ({"x": torch.ones(8, 16).long()}, TypeError, "x must have dtype"),
        ({"x": torch.ones(8, 16, device="meta")}, ValueError, "x must be on the device of down"),
        ({"expert_ids": torch.full((8, 2), 4)}, ValueError, r"expert_ids .* \[0, 4\).* got 4"),
        ({"expert_ids": torch.full((8, 2), -2)}, ValueError, "expert_ids .* got -2"),
        ({"expert_ids": torch.ones(8, 2)}, TypeError, "expert_ids must have dtype"),
        ({"expert_ids": torch.ones(7, 2).int()}, ValueError, "expert_ids .*tokens=8"),
        ({"probs": torch.ones(8, 3)}, ValueError, "probs .*top_k=2"),
        ({"gate_up": torch.ones(4, 16, 48)}, ValueError, r"gate_up .*2\*expert_size=48"),
        ({"down": torch.ones(0, 16, 24)}, ValueError, "down must have local_experts of at least 1"),
        ({"down_bias": torch.ones(4, 24)}, ValueError, "down_bias .*hidden_size=16"),
        ({"activation": "relu"}, ValueError, "gate_up .*expert_size=24"),
        ({"activation": "silu"}, ValueError, "activation must be one of"),
        ({"precision": "fp8"}, ValueError, "precision must be one of 'float', 'int8'"),
        pytest.param(
            {"strategy": "ring"},
            ValueError,
            "strategy must be one of",
            marks=pytest.mark.not_sanitized,
        ),
        ({"backend": "tpu"}, ValueError, "backend must be one of"),
        ({"clamp": -1.0}, ValueError, "clamp must be finite and positive"),
        ({"workspace_bytes": 0}, ValueError, "workspace_bytes must be at least 1"),
        ({"rotate": "no"}, TypeError, "rotate must be True or False"),
        ({"group": 2}, TypeError, "group must be a ProcessGroup"),
        ({"shared": torch.ones(8, 16)}, TypeError, "shared must be a function"),
        ({"shared": lambda: torch.ones(16)}, ValueError, "the result of shared must have shape"),
    ],
)
def test_bad_input_is_named(change, kind, message):
    problem = Problem.make()
    with pytest.raises(kind, match=message):
        moe(**{"expert_ids": problem.ids, **problem.leaves, **change})


def test_a_width_whose_sums_could_overflow_is_refused():
    problem = Problem.make(1, 140_000, 1, experts=1, top_k=1)
    with pytest.raises(ValueError, match="hidden_size must be at most 133144"):
        problem.run()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("precision", ["int8", "int8_full"])
def test_float64_goes_backward_through_every_activation_in_int8(precision, activation):
    problem = Problem.make(dtype=torch.float64, activation=activation, precision=precision)
    narrow = Problem.make(activation=activation, precision=precision, backend="reference")
    assert_within(problem.run(), narrow.run(), 0.01)


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_a_clamp_hides_no_nan_from_the_gradients(backend, activation):
    problem = Problem.make(activation=activation, clamp=1.0)
    problem.leaves["x"][3, 0] = torch.nan
    dx = problem.run(precision="float", backend=backend)["x"]
    assert dx.isnan().any(1).tolist() == [token == 3 for token in range(8)]
