"""The kernels that leave large products to torch. They run on any CPU, if not on its AMX."""

import pytest
import torch
from support.oracle import (
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    Problem,
    assert_same_bits,
    assert_within,
)

from moe_layer import describe_backend
from moe_layer.kernels import OuterProduct, Routes, backends
from moe_layer.kernels.cpu import amx
from moe_layer.kernels.cpu.kernels import CpuKernels, instruction_sets

pytestmark = pytest.mark.sanitize


@pytest.fixture
def pretend(monkeypatch):
    """That there is AMX, or that there is none. Returns the list of torch's products."""
    products = []
    for name in ("mm", "addmm", "_int_mm"):
        real = getattr(torch, name)
        monkeypatch.setattr(
            torch, name, lambda *a, n=name, f=real, **k: (products.append(n), f(*a, **k))[1]
        )

    def choose(has_amx):
        monkeypatch.setattr(amx, "has_amx", lambda: has_amx)
        backends._cpu_kernels.cache_clear()
        products.clear()
        return products

    monkeypatch.delenv(backends.ISA_VARIABLE, raising=False)
    yield choose
    backends._cpu_kernels.cache_clear()


def large_problem(**options):
    """Odd widths, an idle expert, unused slots and repeated ids."""
    problem = Problem.make(70, 259, 270, experts=3, top_k=3, bias=True, **options)
    problem.ids.random_(-1, 2)
    return problem


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("precision", ["int8", "int8_full"])
def test_int8_products_keep_their_bits(pretend, monkeypatch, precision, activation):
    # A CPU that multiplies bf16 would give torch the floating backward too, which has other bits.
    monkeypatch.setattr(CpuKernels, "int8_backward_dtype", lambda self, dtype: dtype)
    problem = large_problem(activation=activation)
    pretend(False)
    wanted = problem.run(precision=precision)
    products = pretend(True)
    assert_same_bits(problem.run(precision=precision), wanted)
    assert products == ["_int_mm"] * (4 if precision == "int8" else 8)


@pytest.mark.parametrize(
    ("precision", "limit"), [("float", 2**-7), ("int8", INT8_LIMIT), ("int8_full", INT8_FULL_LIMIT)]
)
def test_bf16_products_stay_near_the_loop(pretend, precision, limit):
    problem, products = large_problem(dtype=torch.bfloat16), pretend(True)
    got = problem.run(precision=precision)
    assert products
    assert_within(got, problem.wanted(), limit)
    assert not got["gate_up"][2].any()


def test_a_few_rows_are_added_to_their_tokens_without_a_table_of_all_slots(pretend, monkeypatch):
    ours, native = (kind(instruction_sets()[0]) for kind in (amx.AmxKernels, CpuKernels))
    ids = torch.full((40_000, 2), -1)
    ids[100:130] = torch.tensor([1, 0])
    routes, weights = Routes.sort(ids, 2), torch.randn(2, 259, 270)
    rows, got = native.quantize(torch.randn(60, 270), True), torch.ones(40_000, 259)
    wanted, products = got.clone(), pretend(True)
    monkeypatch.delattr(Routes, "slots")
    ours.matmul_sum(rows, weights, routes, got)
    native.matmul_sum(rows, weights, routes, wanted)
    assert products == ["_int_mm"] * 2
    assert torch.equal(got, wanted)


def test_an_expert_without_rows_costs_no_accumulation(pretend):
    left, right = torch.randn(2, 64, 256).bfloat16()
    out, products = torch.ones(3, 256, 256).bfloat16(), pretend(True)
    terms = [OuterProduct(left, right, torch.tensor([0, 0, 64, 64]))]
    amx.AmxKernels(instruction_sets()[0]).weight_gradient(terms, out, accumulate=True)
    assert products == ["addmm"]
    assert [bool((matrix == 1).all()) for matrix in out] == [True, False, True]


def test_small_and_fp32_products_stay_native(pretend):
    products = pretend(True)
    Problem.make(200, 64, 64, dtype=torch.bfloat16).run()
    Problem.make(4, 256, 256, dtype=torch.bfloat16).run()
    large_problem().run(precision="float")
    assert not products


def test_amx_is_used_where_the_cpu_has_it_and_no_set_is_forced(pretend, monkeypatch):
    pretend(False)
    assert "AMX" not in describe_backend()
    pretend(True)
    assert "AMX" in describe_backend()
    monkeypatch.setenv(backends.ISA_VARIABLE, "portable")
    assert describe_backend() == "cpu (portable)"


@pytest.mark.parametrize(("tiles", "permitted"), [(True, True), (True, False), (False, True)])
def test_the_cpus_features_alone_decide(monkeypatch, tiles, permitted):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: tiles)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: permitted)
    assert amx.has_amx() == (tiles and permitted)
