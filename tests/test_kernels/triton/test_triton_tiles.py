"""What the tile table chooses among: main loops, descriptor loads and folds. And its warnings."""

import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from support.oracle import FP32_LIMIT, error

import moe_layer
from moe_layer import MoEConfig, MoELayer
from moe_layer.kernels import Activation, OuterProduct, Routes, WeightList
from moe_layer.kernels import triton as package
from moe_layer.kernels.triton.cards import CARDS, rows_to_repay_packing

from .test_triton import REFERENCE, kernels_of, on_triton

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore:.*rows per expert")]
SWIGLU = Activation.named("swiglu")


def routes_of(*counts):
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return Routes.sort(ids[torch.randperm(len(ids))][:, None], len(counts))


@pytest.fixture
def launches(monkeypatch):
    """The name and the arguments of each launch."""
    from moe_layer.kernels.triton.launch import Launcher

    noted, launch = [], Launcher.__call__

    def note(self, kernel, grid, *arguments, **options):
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        noted.append((kernel.__name__, named | options))
        launch(self, kernel, grid, *arguments, **options)

    monkeypatch.setattr(Launcher, "__call__", note)
    return noted


@on_triton
@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize(
    ("loop", "descriptors", "hidden", "width"),
    [("paired", False, 128, 64), ("paired", False, 80, 48), ("flat", True, 80, 48)],
)
def test_each_main_loop_and_form_of_load_gives_the_references_products(
    backend, launches, loop, descriptors, hidden, width, is_int8
):
    from moe_layer.kernels.triton import tiles

    kernels, routes = kernels_of(backend, "sm_90"), routes_of(0, 70, 0, 33)
    architecture = kernels._launch.architecture
    if descriptors and architecture not in ("sm_90", *tiles.BLACKWELL):
        pytest.skip("the table gives this GPU no descriptor loads")
    tile = tiles.Tile(32, 32, 32, 4, 3, 1, strips=2, descriptors=descriptors, loop=loop)
    x, z = torch.randn(103, hidden).bfloat16(), torch.randn(103, 2 * width).bfloat16()
    first, second = torch.randn(4, 2 * width, hidden) / 8, torch.randn(4, hidden, width) / 8
    weights = [first.bfloat16(), second.bfloat16().mT]
    if is_int8:
        x, weights = REFERENCE.quantize(x, True), [REFERENCE.pack(w, True, False) for w in weights]
    routed = routes, torch.rand(103), SWIGLU

    def results(kernels):
        products = [kernels.matmul(x, each, routes.offsets, torch.float32) for each in weights]
        products.append(kernels.gate_up(x, weights[0], None, *routed, torch.float32)[1])
        return products, kernels.down_backward(x, weights[1], *routed, z)

    table = dict.fromkeys(tiles.LARGE["sm_80"], tile)
    with mock.patch.dict(tiles.LARGE, {architecture: table}):
        (products, gradients), wanted = results(kernels), results(REFERENCE)
    assert max(map(error, products, wanted[0])) < FP32_LIMIT
    assert max(map(error, gradients, wanted[1])) < 2**-8
    forms = [
        tuple(not isinstance(arguments[name], torch.Tensor) for name in ("rows", "weights"))
        for _, arguments in launches
        if "weights" in arguments
    ]
    assert forms == [(descriptors, descriptors)] * 2 + [(False, descriptors)] * 2


def with_descriptors(backend):
    from moe_layer.kernels.triton import tiles

    kernels = kernels_of(backend, "sm_90")
    if kernels._launch.architecture not in ("sm_90", *tiles.BLACKWELL):
        pytest.skip("the table gives this GPU no descriptor loads")
    return kernels


@on_triton
def test_separate_matrices_meet_rows_that_come_by_descriptor(backend, launches):
    x, weights = torch.randn(103, 48).bfloat16(), torch.randn(3, 272, 48).bfloat16()
    rest = routes_of(70, 0, 33).offsets, torch.float32
    separate = WeightList(tuple(matrix.clone() for matrix in weights))
    got, stacked = (with_descriptors(backend).matmul(x, w, *rest) for w in (separate, weights))
    assert torch.equal(got, stacked)
    assert error(got, REFERENCE.matmul(x, weights, *rest)) < FP32_LIMIT
    first = next(arguments for name, arguments in launches if name == "matmul")
    assert first["weights"] is separate[0]
    assert not isinstance(first["rows"], torch.Tensor)


@on_triton
@pytest.mark.parametrize("loads", ["descriptor gather", "gather descriptor", "pointers descriptor"])
def test_a_weight_gradients_descriptors_reach_no_other_experts_rows(backend, launches, loads):
    def side(load, width):
        rows = torch.randn(100, width + 8).bfloat16()[:, 8:]
        if load == "descriptor":
            rows[70:75] = rows[90:] = torch.nan  # the third expert's rows, and the spare ones
        rows = rows[:1].expand_as(rows) if load == "pointers" else rows
        return rows, torch.randint(100, (100,)) if load == "gather" else None

    terms, offsets = [], torch.tensor([0, 0, 70, 75, 90])
    for _ in range(2):
        (left, left_gather), (right, right_gather) = map(side, loads.split(), (80, 144))
        terms.append(OuterProduct(left, right, offsets, left_gather, right_gather))
    got, wanted = torch.empty(2, 4, 80, 144)
    with_descriptors(backend).weight_gradient(terms, got, False)
    REFERENCE.weight_gradient(terms, wanted, False)
    assert got[2].isnan().all()
    assert error(got[[0, 1, 3]], wanted[[0, 1, 3]]) < FP32_LIMIT
    assert "{LEFT_LOAD} {RIGHT_LOAD}".format(**launches[-1][1]) == loads


@on_triton
def test_a_kernel_gets_memory_for_its_descriptors_and_the_callers_allocator_stays(backend):
    from triton.runtime._allocation import _allocator

    launch, before, scratch = kernels_of(backend)._launch, _allocator.get(), []
    launch({(1,): lambda: scratch.append(_allocator.get()(256, 128, None))}, (1,))
    assert (scratch[0].nbytes, scratch[0].device.type) == (256, launch.device.type)
    assert _allocator.get() is before


@on_triton
def test_more_experts_than_are_counted_at_once(backend):
    counts = [0] * 260
    counts[0], counts[127], counts[128], counts[259] = 1, 2, 40, 3
    arguments = torch.randn(46, 16), torch.randn(260, 16, 16), routes_of(*counts).offsets
    got, wanted = (k.matmul(*arguments, torch.float32) for k in (kernels_of(backend), REFERENCE))
    assert error(got, wanted) < FP32_LIMIT


def test_only_what_tma_can_address_gets_a_descriptor():
    from moe_layer.kernels.triton.addresses import descriptor

    x = torch.empty(4, 48, dtype=torch.bfloat16)
    assert descriptor(x[:, 8:40], (16, 16)).strides == [48, 1]
    assert descriptor(x.as_strided((1, 16), (3, 1)), (16, 16)).strides == [16, 1]
    overlapping, odd = x.as_strided((2, 16), (8, 1)), x.as_strided((2, 16), (20, 1))
    for unusable in (x[:, 4:], x.T, x[:0], x[:1].expand(4, 48), overlapping, odd):
        assert descriptor(unusable, (16, 16)) is None


@on_triton
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_int8_weight_gradients_have_the_same_bits_with_any_tile(backend, architecture):
    left, right = torch.randn(2, 300, 144).bfloat16()
    terms = [OuterProduct(left, right, torch.tensor([0, 0, 170, 300]))]
    got, wanted = torch.empty(2, 3, 144, 144)
    kernels_of(backend, architecture).int8_weight_gradient(terms, got, False, True)
    with mock.patch.dict("moe_layer.kernels.triton.tiles.LARGE", clear=True):
        kernels_of(backend, architecture).int8_weight_gradient(terms, wanted, False, True)
    assert torch.equal(got, wanted)


@on_triton
@pytest.mark.parametrize(("architecture", "rotate"), [("sm_90", True), ("gfx942", False)])
def test_gate_up_quantises_rows_of_one_block_itself(backend, launches, architecture, rotate):
    from moe_layer.kernels.triton import tiles

    kernels = kernels_of(backend, architecture)
    table = tiles.LARGE.get(kernels._launch.architecture, {})
    if "quantizing_gate_up" not in table:
        pytest.skip("the table gives this GPU no such tile")
    x, probs = torch.randn(9, 32), torch.rand(9)
    x[4, 0] = torch.nan
    weights = REFERENCE.pack(torch.randn(2, 256, 32).bfloat16(), rotate, True)

    def results(tokens):
        launches.clear()
        routes = Routes.sort(torch.ones(tokens, 1, dtype=torch.int64), 2)
        rows = REFERENCE.quantize(x[:tokens], rotate)
        hidden, z = kernels.gate_up(rows, weights, None, routes, probs, SWIGLU, torch.bfloat16)
        assert hidden.rotated == rotate
        return [hidden.values, hidden.scales, z], [name for name, _ in launches]

    (folded, names), (alone, _) = results(9), results(1)
    assert names == ["gate_up"]
    assert all(torch.equal(one[0], many[0]) for one, many in zip(alone, folded, strict=True))
    with mock.patch.dict(table):
        del table["quantizing_gate_up"]
        wanted, names = results(9)
    assert names == ["gate_up", "quantize_rows"]
    torch.testing.assert_close(folded, wanted, rtol=0, atol=0, equal_nan=True)


def test_the_rows_that_repay_packing_balance_its_time_against_what_int8_saves():
    card = CARDS["sm_89"]._replace(int8_ops=400.0, bf16_flops=100.0, memory_bytes=1.0)
    rows = rows_to_repay_packing(card)
    assert 3 / 1.0 + 2 * rows / 400 == pytest.approx(2 * rows / 100)
    assert rows_to_repay_packing(CARDS["sm_103"]) == float("inf")


@pytest.fixture
def warnings_of(monkeypatch):
    """Those of two forward passes, in which no kernel is run."""
    from moe_layer.kernels.triton.advice import _warn_once
    from moe_layer.kernels.triton.kernels import TritonKernels
    from moe_layer.kernels.triton.launch import Launcher

    def run(architecture, tokens, prepare=nullcontext, dtype=torch.bfloat16, **options):
        kernels = TritonKernels(Launcher(torch.device("cpu"), architecture, 4))
        monkeypatch.setattr(package, "kernels_for", lambda device: kernels)
        config = MoEConfig(128, 128, 2, 1, backend="triton", renormalize=False, **options)
        layer = MoELayer(config, None, "cpu", dtype)
        ids, probs = torch.arange(tokens)[:, None] % 2, torch.ones(tokens, 1)
        _warn_once.cache_clear()
        with warnings.catch_warnings(record=True) as caught, prepare(layer):
            warnings.simplefilter("always")
            for _ in range(2):
                layer.experts(torch.zeros(tokens, 128, dtype=dtype), ids, probs)
        return [str(each.message) for each in caught]

    def unless_a_product(self, kernel, *arguments, **options):
        if kernel.__name__ not in ("matmul", "gate_up", "quantize_rows", "add_rows"):
            launch(self, kernel, *arguments, **options)

    if torch.get_default_device().type != "cpu":
        pytest.skip("it imitates GPUs in the interpreter")
    launch = Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", unless_a_product)
    return run


def test_too_few_rows_to_repay_packing_warn_once_and_name_the_remedies(warnings_of):
    (message,) = warnings_of("sm_89", 2 * 320)
    for words in ("330 rows", "reuse_packed_weights", "freeze", 'precision="float"'):
        assert words in message
    assert not warnings_of("sm_89", 2 * 335)
    assert not warnings_of("sm_89", 2 * 335, workspace_bytes=1 << 19)


def test_nothing_is_said_of_packing_where_none_is_done_or_it_pays(warnings_of):
    def frozen_with_adapters(layer):
        moe_layer.freeze(layer)
        moe_layer.add_lora(layer, 128)
        return torch.no_grad()

    assert not warnings_of("interpreter", 4)
    assert not warnings_of("sm_89", 4, precision="float")
    assert not warnings_of("sm_89", 4, dtype=torch.float32)
    assert not warnings_of("sm_89", 4, frozen_with_adapters)
    assert not warnings_of("sm_89", 4, moe_layer.reuse_packed_weights)
