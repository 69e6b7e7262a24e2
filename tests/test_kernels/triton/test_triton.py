"""What the shared tests do not reach: the GPUs' own tiles, spare rows, tables and other ranks."""

import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.commands import PYTHON, run
from support.oracle import (
    FP32_LIMIT,
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    STRATEGIES,
    Problem,
    assert_same_bits,
    assert_within,
    error,
)
from support.ranks import on_ranks, world

from moe_layer.comm import pairwise, transport
from moe_layer.kernels import Activation, Int8Rows, OuterProduct, Routes, WeightList, int8, select
from moe_layer.kernels import triton as package
from moe_layer.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.triton
REFERENCE = ReferenceKernels()
on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


def kernels_of(backend, architecture=None):
    """With an `architecture`, the interpreter runs its tiles. A GPU always runs its own."""
    from moe_layer.kernels.triton.kernels import TritonKernels
    from moe_layer.kernels.triton.launch import Launcher

    device = torch.get_default_device()
    if architecture and device.type == "cpu":
        return TritonKernels(Launcher(device, architecture, 3))
    return select(backend, device, torch.float32)


@on_triton
@pytest.mark.parametrize(
    ("architecture", "hidden", "width"),
    [("sm_80", 144, 80), ("sm_90", 272, 144), ("sm_89", 80, 48), ("gfx942", 70, 35)],
)
@pytest.mark.slow
def test_the_tiles_of_gpus_match_the_loop(backend, monkeypatch, architecture, hidden, width):
    kernels = kernels_of(backend, architecture)
    monkeypatch.setattr(package, "kernels_for", lambda device: kernels)
    problem = Problem.make(200, hidden, width, 3, 1, torch.bfloat16, bias=True)
    problem.ids = torch.tensor([0] * 129 + [-1] * 4 + [2] * 67)[:, None]
    assert_within(problem.run(backend=backend), problem.wanted(), INT8_LIMIT)


@on_triton
@pytest.mark.parametrize(
    ("precision", "limit"), [("float", 2**-7), ("int8", INT8_LIMIT), ("int8_full", INT8_FULL_LIMIT)]
)
@pytest.mark.slow
def test_the_large_tiles_match_the_loop(backend, monkeypatch, precision, limit):
    """A GPU has the time to go round each pipeline, and to give a program several tiles."""
    from moe_layer.kernels.triton import tiles
    from moe_layer.kernels.triton.launch import Launcher

    kernels, launch, launched = kernels_of(backend, "sm_90"), Launcher.__call__, set()

    def note(self, kernel, grid, *arguments, **options):
        launched.add((kernel.__name__, options.get("ROWS"), options.get("COLUMNS")))
        launch(self, kernel, grid, *arguments, **options)

    monkeypatch.setattr(package, "kernels_for", lambda device: kernels)
    monkeypatch.setattr(Launcher, "__call__", note)
    is_interpreted = torch.get_default_device().type == "cpu"
    sizes = (150, 272, 144, 2, 1) if is_interpreted else (9000, 1296, 784, 8, 2)
    problem = Problem.make(*sizes, torch.bfloat16)
    assert_within(problem.run(backend=backend, precision=precision), problem.wanted(), limit)

    jobs = {name: name for name in ("gate_up", "matmul", "down_backward")}
    if precision == "int8_full":
        jobs["int8_weight_gradient"] = "sum_int8_outer_products"
    else:
        jobs["weight_gradient"] = "sum_outer_products"
    architecture = kernels._launch.architecture
    if precision == "float" or architecture not in tiles.WITH_SLOW_INT8:
        for job, name in jobs.items():
            tile = tiles.LARGE.get(architecture, {}).get(job, tiles.SMALL)
            assert (name, tile.rows, tile.columns) in launched


@on_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_large_weight_gradient_without_a_gather(backend, dtype):
    """As a router's is, above 64 experts."""
    dy, x = torch.randn(450, 128).bfloat16(), torch.randn(450, 272).bfloat16()
    got, terms = (
        torch.empty(1, 128, 272, dtype=dtype),
        [OuterProduct(dy, x, torch.tensor([0, 450]))],
    )
    kernels_of(backend, "sm_90").weight_gradient(terms, got, False)
    limit = FP32_LIMIT if dtype == torch.float32 else 2**-8
    assert error(got[0], dy.double().T @ x.double()) < limit


def test_a_gpu_with_slow_int8_warns_once_and_only_of_int8():
    from moe_layer.kernels.triton.products import _warn_of_slow_int8

    _warn_of_slow_int8.cache_clear()
    x, weights = torch.randn(4, 16), torch.randn(1, 16, 16)
    rest = weights, torch.tensor([0, 4]), torch.float32
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels_of("triton", "sm_100").matmul(REFERENCE.quantize(x, True), *rest)
        kernels_of("triton", "sm_103").matmul(x, *rest)
        assert not caught
        for _ in range(2):
            kernels_of("triton", "sm_103").matmul(REFERENCE.quantize(x, True), *rest)
    assert ['use precision="float"' in str(each.message) for each in caught] == [True]


@on_triton
def test_int8_gradients_meet_a_released_packs_transpose(backend):
    kernels, weights = kernels_of(backend, "sm_90"), torch.randn(2, 144, 144)
    dy, z = REFERENCE.quantize(torch.randn(70, 144), True), torch.randn(70, 288).bfloat16()
    routes = Routes.sort(torch.ones(70, 1, dtype=torch.int64), 2)
    rest = routes, torch.rand(70), Activation.named("swiglu"), z, torch.randn(70, 144)
    packed = REFERENCE.pack(weights, True, False).mT
    got, wanted = (k.down_backward(dy, packed, *rest) for k in (kernels, REFERENCE))
    # The bf16 copy of the weights sends some of them to the other int8 neighbour.
    assert max(map(error, got, wanted)) < 0.015


@pytest.fixture
def poisoned_memory():
    """Fresh tensors hold NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@on_triton
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("architecture", "height", "width", "counts"),
    [
        ("sm_90", 80, 144, [[1030, 0], [70, 0]]),
        ("sm_100", 80, 80, [[0, 1000], [0, 130]]),
        ("gfx942", 5, 7, [[100, 0, 1], [29, 0, 0]]),
        (None, 16, 32, [[2100]]),  # so many that programs share them
    ],
)
def test_int8_weight_gradients_are_the_references_of_padded_rows(
    backend, architecture, height, width, counts
):
    terms, x = [], torch.randn(50, width).bfloat16()
    for each in counts:
        offsets, rows = torch.tensor([0, *each]).cumsum(0), sum(each)
        dz, gather = torch.randn(rows + 3, height).bfloat16(), torch.randint(50, (rows + 3,))
        dz[rows:], gather[rows:] = torch.nan, 2**40
        terms.append(OuterProduct(dz, x, offsets, right_gather=gather))
    got = WeightList(tuple(torch.full((height, width), -0.0) for _ in counts[0]))
    kernels_of(backend, architecture).int8_weight_gradient(terms, got, True, True)

    for expert, matrix in enumerate(got):
        spans = [(t, slice(*t.offsets[expert : expert + 2].tolist())) for t in terms]
        left = torch.cat([t.left[span] for t, span in spans])
        right = torch.cat([x[t.right_gather[span]] for t, span in spans])
        left, right = (F.pad(side, (0, 0, 0, -len(side) % int8.BLOCK)) for side in (left, right))
        padded = OuterProduct(left, right, torch.tensor([0, len(left)]))
        wanted = torch.empty(1, height, width)
        REFERENCE.int8_weight_gradient([padded], wanted, False, True)
        # Other cuts would differ by 1e-2. Near ties, which bf16 rows often make, account for this.
        assert error(matrix, wanted[0]) < 1e-3
        assert len(left) or matrix.signbit().all()


@on_triton
@pytest.mark.parametrize("rotate", [True, False])
def test_nan_and_inf_spoil_their_own_lines_of_an_int8_weight_gradient(backend, rotate):
    left, right = torch.randn(2, 20, 16)
    left[3, 5], right[3], right[12, 7] = torch.nan, 0, -torch.inf
    terms, got = [OuterProduct(left, right, torch.tensor([0, 10, 20]))], torch.empty(2, 16, 16)
    kernels_of(backend).int8_weight_gradient(terms, got, False, rotate)
    spoilt = torch.zeros_like(got, dtype=torch.bool)
    spoilt[0, 5] = spoilt[1, :, 7] = True
    assert torch.equal(~got.isfinite(), spoilt)


@on_triton
@pytest.mark.parametrize(
    "architecture", ["sm_80", "sm_90", "sm_100", "sm_103", "gfx942", "interpreter"]
)
@pytest.mark.filterwarnings("ignore:.*far more slowly than bf16")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_number_of_rows_chooses_nothing_that_orders_a_floating_sum(
    backend, architecture, dtype
):
    from moe_layer.kernels.triton.kernels import TritonKernels
    from moe_layer.kernels.triton.launch import Launcher

    def launches(rows, is_strided=False):
        seen = []

        class Recorder(Launcher):
            def __call__(self, kernel, grid, *arguments, **options):
                # Integer sums have no order, and without fusion neither have their epilogues.
                is_exact = arguments[0].dtype == torch.int8 and not options["enable_fp_fusion"]
                seen.append((kernel.__name__, None if is_exact else options))

        kernels = TritonKernels(Recorder(torch.get_default_device(), architecture, 8))
        x = torch.empty(rows, 512 + is_strided, dtype=dtype)[:, :512]
        routes = Routes.sort(torch.zeros(rows, 1, dtype=torch.int64), 2)
        rest = None, routes, torch.empty(rows), Activation.named("swiglu"), None
        for operand in (kernels.quantize(x, True), x):
            hidden, _ = kernels.gate_up(operand, x.new_empty(2, 768, 512), *rest)
            kernels.matmul_sum(hidden, x.new_empty(2, 512, 384), routes, torch.empty(rows, 512))
        for experts, outputs, depth in [(1, 256, 512), (2, 16, 512), (2, 512, 16), (2, 512, 1)]:
            weights, offsets = x.new_empty(experts, outputs, depth), routes.offsets[: experts + 1]
            kernels.matmul(x[:, :depth], weights, offsets, torch.float32)
        return seen

    wanted = launches(1)
    for rows in (1, 2, 17, 130, 4096):
        assert launches(rows) == launches(rows, is_strided=True) == wanted


@on_triton
def test_a_row_has_the_same_bits_alone_and_in_a_batch(backend):
    kernels, x, weights = kernels_of(backend), torch.randn(150, 200), torch.randn(1, 48, 200)

    def results(x):
        routes = Routes.sort(torch.zeros(len(x), 1, dtype=torch.int64), 1)
        rest = weights[:, :, 0], routes, torch.ones(len(x)), Activation.named("swiglu"), None
        hidden, _ = kernels.gate_up(kernels.quantize(x, True), weights, *rest)
        products = (
            kernels.matmul(rows, weights[:, :, :depth], routes.offsets, torch.float32)
            for rows, depth in ((hidden, 24), (x, 200), (x[:, :4], 4))
        )
        return torch.cat([*products], dim=1)

    together = results(x)
    for row in (0, 37, 63, 149):
        assert torch.equal(results(x[row : row + 1])[0], together[row])


@on_triton
def test_every_tile_is_visited_once_where_rows_fill_more_than_a_band(backend):
    rows, weights = torch.randn(660, 16).bfloat16(), torch.randn(3, 80, 16).bfloat16()
    arguments = rows, weights, torch.tensor([0, 70, 70, 660]), torch.float32
    assert (
        error(kernels_of(backend, "sm_89").matmul(*arguments), REFERENCE.matmul(*arguments)) < 1e-6
    )


@on_triton
@pytest.mark.parametrize(
    ("depth", "dtype", "transposed"),
    [
        (1, torch.float32, False),
        (383, torch.float16, False),
        (300, torch.bfloat16, True),
        (768, torch.bfloat16, False),
        (8320, torch.float32, False),
    ],
)
def test_quantisation_is_the_references_but_for_near_ties(backend, depth, dtype, transposed):
    kernels, weights = kernels_of(backend, "sm_90"), torch.randn(1, 9, depth).to(dtype)
    weights[0, 0], weights[0, 1, -1], weights[0, 2, 0] = 0, torch.nan, -torch.inf
    weights = weights.mT.contiguous().mT if transposed else weights
    got, wanted = (k.unpack(k.pack(weights, True, False), 0) for k in (kernels, REFERENCE))
    differences = (got.values.int() - wanted.values.int()).abs()
    assert differences.max() <= 1
    assert differences.sum() <= differences.numel() // 1000
    torch.testing.assert_close(got.scales, wanted.scales, rtol=0, atol=0, equal_nan=True)
    back = (k.dequantize(got, torch.float32) for k in (kernels, REFERENCE))
    torch.testing.assert_close(*back, equal_nan=True)


@on_triton
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("curve", ["silu", "gelu", "quick_gelu", "tanh_gelu", "relu", "relu2"])
def test_activations_hold_far_from_zero(backend, curve, gated):
    activation = Activation(curve, gated, offset=-0.5)
    gate = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-1e4, -90.0, 90.0, 1e4])])
    z = torch.stack([gate, gate.cos()][: activation.projections], dim=1)
    routes, probs = Routes.sort(torch.zeros(len(z), 1, dtype=torch.int64), 1), torch.rand(len(z))
    arguments = torch.ones(len(z), 1), torch.ones(1, 1, 1), routes, probs, activation, z
    got, wanted = (k.down_backward(*arguments) for k in (kernels_of(backend), REFERENCE))
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=4e-6)


@on_triton
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16, torch.float32])
def test_float32_operands_keep_all_their_bits(backend, narrow):
    kernels, offsets, x = kernels_of(backend), torch.tensor([0, 32]), torch.randn(32, 32)
    identity, out = torch.eye(32, dtype=narrow), torch.empty(1, 32, 32)
    assert error(kernels.matmul(x, identity[None], offsets, torch.float32), x) < 2e-7
    kernels.weight_gradient([OuterProduct(identity, x, offsets)], out, False)
    assert error(out[0], x) < 2e-7


@on_triton
@pytest.mark.parametrize(("rows", "shift"), [(40, 0), (40, 1), (3200, 0)])
def test_weight_gradients_add_terms_into_separate_matrices(backend, rows, shift):
    """Unaligned matrices take another way, and so do rows so many that programs share them."""
    dz, x, gather = torch.randn(rows, 16), torch.randn(30, 32), torch.randint(30, (rows,))
    dz[-3:] = torch.nan
    terms = [
        OuterProduct(dz, x, torch.tensor([0, 7, 7, rows - 3]), right_gather=gather),
        OuterProduct(dz[:30].bfloat16(), x, torch.tensor([0, 30, 30, 30])),
    ]
    flat = torch.randn(3 * 512 + shift)
    wanted = flat[shift:].view(3, 16, 32).clone()
    REFERENCE.weight_gradient(terms, wanted, True)
    buffers = WeightList(tuple(flat[shift:].view(3, 16, 32).unbind()))
    kernels_of(backend).weight_gradient(terms, buffers, True)
    assert error(torch.stack(list(buffers)), wanted) < FP32_LIMIT


@on_triton
def test_separate_matrices_are_read_where_they_lie(backend, monkeypatch):
    weights = WeightList(tuple(torch.randn(16, 16) for _ in range(35)))
    arguments = torch.randn(2, 16), weights, torch.tensor([0] + [1] * 34 + [2]), torch.float32
    monkeypatch.setattr(torch, "stack", None)
    assert error(kernels_of(backend).matmul(*arguments), REFERENCE.matmul(*arguments)) < FP32_LIMIT
    with pytest.raises(ValueError, match="one shape, dtype and device"):
        kernels_of(backend).pack(WeightList((weights[0], weights[1][:3])), True, False)


def as_on_the_wire(rows):
    """A view into rows of bytes, whose stride is an odd multiple of 16, between bytes of NaN."""
    values = rows.values if isinstance(rows, Int8Rows) else rows
    size = values[0].nbytes
    wire = torch.full((len(values), (size // 32 + 1) * 32 + 48), 255, dtype=torch.uint8)
    view = wire[:, 16 : 16 + size].view(values.dtype).copy_(values)
    if isinstance(rows, Int8Rows):
        return Int8Rows(view, wire[:, 4:8].view(torch.float32)[:, 0].copy_(rows.scales), True)
    return view


@on_triton
@pytest.mark.parametrize(("dtype", "hidden"), [(torch.bfloat16, 48), (torch.float32, 35)])
def test_rows_are_read_where_they_lie_on_the_wire(backend, monkeypatch, dtype, hidden):
    kernels, x = kernels_of(backend), torch.randn(20, hidden).to(dtype)
    weights, z = torch.randn(2, 32, hidden).to(dtype), torch.randn(20, 64).to(dtype)
    routes = Routes.sort(torch.randint(2, (20, 1)), 2)
    rest = routes, torch.rand(20), Activation.named("swiglu")

    def results(x, rounded):
        term = OuterProduct(x, x, routes.offsets, right_gather=routes.tokens)
        gradients = torch.empty(2, 2, hidden, hidden)
        kernels.weight_gradient([term, term._replace(right=z.new_ones(x.shape))], gradients[0], 0)
        kernels.int8_weight_gradient([term], gradients[1], False, True)
        found = [gradients, kernels.quantize(x, True).values, kernels.dequantize(rounded, dtype)]
        for rows in (x, rounded):
            found.append(kernels.matmul(rows, weights, routes.offsets, dtype))
            found.append(kernels.gate_up(rows, weights, None, *rest, dtype)[1])
            found += kernels.down_backward(rows, weights, *rest, z)
        return dict(enumerate(found))

    operands = x, kernels.quantize(x, True)
    wanted, views = results(*operands), [*map(as_on_the_wire, operands)]
    for copying in ("clone", "contiguous"):
        monkeypatch.setattr(torch.Tensor, copying, None)
    got = results(*views)
    monkeypatch.undo()
    assert_same_bits(got, wanted)


@on_triton
def test_offsets_past_32_bits(backend):
    """Of the two GiB, only a few pages are touched."""
    values = torch.empty(2**27 + 1, 16, dtype=torch.int8)
    scales, gather = torch.empty(len(values)), torch.tensor([len(values) - 1, 0])
    values[gather], scales[gather] = torch.randint(-127, 128, (2, 16)).char(), 1
    rows = Int8Rows(values, scales, False)
    arguments = rows, torch.randn(1, 16, 16), torch.tensor([0, 2]), torch.float32, gather
    assert error(kernels_of(backend).matmul(*arguments), REFERENCE.matmul(*arguments)) < 1e-6

    floats, got = values.view(torch.bfloat16), torch.empty(1, 8, 8)
    floats[gather] = picked = torch.randn(2, 8).bfloat16()
    term = OuterProduct(floats, picked, torch.tensor([0, 2]), left_gather=gather)
    kernels_of(backend).int8_weight_gradient([term], got, False, True)
    assert error(got[0], picked.float().T @ picked.float()) < 0.02


@on_triton
def test_what_fresh_memory_holds_changes_no_bit(backend, monkeypatch):
    problem = Problem.make(12, bias=True)
    problem.ids[::3], problem.ids[problem.ids == 1] = -1, 2
    wanted = problem.run(backend=backend)
    monkeypatch.setattr(
        type(kernels_of(backend)._launch),
        "empty",
        lambda _, *shape, dtype: torch.full(
            shape, torch.nan, dtype=dtype, device=problem.dy.device
        ),
    )
    assert_same_bits(problem.run(backend=backend), wanted)


def test_a_bad_id_is_an_assertion_on_the_device():
    problem = Problem.make()
    problem.ids[0, 0] = 4
    with pytest.raises(RuntimeError, match=r"expert_ids must be in \[0, 4\)"):
        problem.run(backend="triton")


def test_cpu_tensors_are_refused_without_the_interpreter():
    code = "import torch, moe_layer.kernels as k; k.select('triton', torch.device('cpu'), None)"
    stderr = run(*PYTHON, "-c", code, status=1, TRITON_INTERPRET="0").stderr
    assert "backend='triton' cannot run: the tensors are on cpu" in stderr


@on_ranks(2)
def test_buffers_outlive_a_transfer_that_runs_as_late_as_it_may():
    """As on another stream: nothing moves until the wait, and the library holds no buffer."""
    exchange, waits = dist.all_to_all_single, []

    def late(received, rows, *rest, async_op):
        received.view(torch.uint8).fill_(255)
        buffers, sent = (weakref.ref(received), weakref.ref(rows)), rows.clone()

        def wait():
            received, rows = (buffer() for buffer in buffers)
            assert torch.equal(rows, sent)
            waits.append(exchange(received, rows, *rest))

        return SimpleNamespace(wait=wait)

    problem = Problem.make(20).share(dist.get_rank(), [13, 7])
    for strategy in STRATEGIES:
        wanted = problem.run(group=world(), strategy=strategy)
        with (
            mock.patch.object(pairwise, "start", transport._start_collective),
            mock.patch.object(dist, "all_to_all_single", late),
        ):
            assert_same_bits(problem.run(group=world(), strategy=strategy), wanted)
    assert len(waits) >= 5 * len(STRATEGIES)
