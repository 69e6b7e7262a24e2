"""The kernels that leave large products to torch. They run on any CPU, if not on its AMX."""

import pytest
import torch
from support.native import CpuKernels
from support.oracle import (
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    Problem,
    assert_same_bits,
    assert_within,
)

from moe_layer import describe_backend
from moe_layer.kernels import backends
from moe_layer.kernels.cpu import amx


@pytest.fixture
def pretend(monkeypatch):
    """That there is AMX, which wins in the given dtypes. Returns the list of torch's products."""
    products = []
    for name in ("mm", "addmm", "_int_mm"):
        real = getattr(torch, name)
        monkeypatch.setattr(
            torch, name, lambda *a, n=name, f=real, **k: (products.append(n), f(*a, **k))[1]
        )

    def choose(*dtypes):
        monkeypatch.setattr(amx, "has_amx", lambda: True)
        monkeypatch.setattr(amx, "faster_dtypes", lambda _: set(dtypes))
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
def test_int8_products_keep_their_bits(pretend, precision, activation):
    problem = large_problem(activation=activation)
    pretend()
    wanted = problem.run(precision=precision)
    products = pretend(torch.int8)
    assert_same_bits(problem.run(precision=precision), wanted)
    assert products == ["_int_mm"] * (4 if precision == "int8" else 8)


@pytest.mark.parametrize(
    ("precision", "limit"), [("float", 2**-7), ("int8", INT8_LIMIT), ("int8_full", INT8_FULL_LIMIT)]
)
def test_bf16_products_stay_near_the_loop(pretend, precision, limit):
    problem, products = large_problem(dtype=torch.bfloat16), pretend(torch.bfloat16, torch.int8)
    got = problem.run(precision=precision)
    assert products
    assert_within(got, problem.wanted(), limit)
    assert not got["gate_up"][2].any()


def test_small_and_fp32_products_stay_native(pretend):
    products = pretend(torch.bfloat16, torch.int8)
    Problem.make(200, 64, 64, dtype=torch.bfloat16).run()
    Problem.make(4, 256, 256, dtype=torch.bfloat16).run()
    large_problem().run(precision="float")
    assert not products


def test_amx_is_used_only_where_it_wins_and_no_set_is_forced(pretend, monkeypatch):
    pretend()
    assert "AMX" not in describe_backend()
    pretend(torch.bfloat16)
    assert "AMX" in describe_backend()
    monkeypatch.setenv(backends.ISA_VARIABLE, "portable")
    assert describe_backend() == "cpu (portable)"


def test_a_dtype_wins_by_the_clock(monkeypatch):
    def seconds(run):
        is_torch, is_int8 = (
            type(run.func.__self__) is not CpuKernels,
            not torch.is_tensor(run.args[0]),
        )
        return (0.9 if is_int8 else 0.2) if is_torch else 1

    monkeypatch.setattr(amx, "_seconds", seconds)
    assert amx.faster_dtypes("portable") == {torch.bfloat16}
