"""The kernels, compiled for GPUs that are not here.

The launches of full-size steps are compiled with the environment's triton and with the oldest that
we support. The former also compiles each kernel once with each of its other tiles.
MOE_LAYER_EVERY_VARIANT=1 adds the other dtypes, activations and forms of weights, which takes
several minutes.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import PYTHON, ROOT, run

from moe_layer.kernels.triton import _OLDEST_TRITON

SHARED_KIB = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227, "gfx942": 64}
INT8_INSTRUCTION = {
    "sm_80": ("mma.sync", ".s32.s8.s8"),
    "sm_90": ("wgmma.mma_async", ".s32.s8.s8"),
    "sm_100": ("tcgen05.mma", "kind::i8"),
    "sm_103": ("mma.sync", ".s32.s8.s8"),
    "gfx942": ("v_mfma_i32", "_i8"),
}
JOBS = {
    "matmul": "matmul",
    "gate_up": "gate_up",
    "down_backward": "down_backward",
    "sum_outer_products": "weight_gradient",
    "sum_int8_outer_products": "int8_weight_gradient",
}
QUANTIZERS = {"quantize_rows", "quantize_columns"}
OTHERS = QUANTIZERS | {"dequantize_rows", "add_rows", "list_rows", "_write_addresses"}
FULL_SIZE = "qwen3", "mixtral", "deepseek-v3", "operators"
EACH_TILE = (
    *(*FULL_SIZE, "--each-tile-once", "few rows", "unaligned", "transposed"),
    *("full, few rows", "full, unaligned"),
)
OLDEST = ".".join(map(str, _OLDEST_TRITON))

pytestmark = [
    pytest.mark.triton,
    pytest.mark.parametrize("architecture", SHARED_KIB),
    pytest.mark.timeout(1800),
    pytest.mark.slow,
]


def compile_all(scenarios, *paths):
    def compile_for(architecture):
        command = *PYTHON, "tests/support/ahead_of_time.py", architecture, *scenarios
        path = os.pathsep.join(map(str, (*paths, ROOT)))
        lines = run(*command, TRITON_INTERPRET="0", PYTHONPATH=path).stdout.splitlines()
        return list(map(json.loads, lines))

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(SHARED_KIB, pool.map(compile_for, SHARED_KIB), strict=True))


@pytest.fixture(scope="module")
def compiled():
    return compile_all(() if os.environ.get("MOE_LAYER_EVERY_VARIANT") == "1" else EACH_TILE)


@pytest.fixture(scope="module")
def compiled_by_the_oldest():
    folder = ROOT / "build" / f"triton-{OLDEST}"
    assert folder.exists(), f"run `make build/{folder.name}.installed`, as `make test-slow` does"
    return compile_all(FULL_SIZE, folder)


def with_tile(kernels, name, tile):
    def fits(options):
        wanted = tile.rows, tile.columns, tile.warps, tile.stages
        return tuple(options[k] for k in ("ROWS", "COLUMNS", "num_warps", "num_stages")) == wanted

    return [kernel for kernel in kernels if kernel["kernel"] == name and fits(kernel["options"])]


def test_every_kernel_compiles_with_each_of_its_tiles(compiled, architecture):
    from moe_layer.kernels.triton.tiles import LARGE, PLAIN, SMALL

    kernels = compiled[architecture]
    assert LARGE.keys() == SHARED_KIB.keys()
    assert {kernel["kernel"] for kernel in kernels} == JOBS.keys() | OTHERS
    for name, job in JOBS.items():
        large, small, plain = (
            with_tile(kernels, name, tile) for tile in (LARGE[architecture][job], SMALL, PLAIN)
        )
        assert all((large, small, plain)), name
        assert all(kernel["shared"] <= 64 << 10 for kernel in small + plain), name
        for kernel in large + small:
            assert kernel["matrix"], kernel
            assert kernel["wide loads"], kernel
            assert kernel["asynchronous"] or architecture == "gfx942", kernel


def test_int8_products_use_the_int8_matrix_instruction(compiled, architecture):
    family, types = INT8_INSTRUCTION[architecture]
    products = [k for k in compiled[architecture] if k["kernel"] in JOBS and "int8" in k["dtype"]]
    assert {kernel["kernel"] for kernel in products} == JOBS.keys() - {"sum_outer_products"}
    assert len(products) >= 12
    for kernel in products:
        assert any(family in name and types in name for name in kernel["matrix"]), kernel


def test_quantising_along_a_strided_axis_moves_no_single_values(compiled, architecture):
    kernels = [k for k in compiled[architecture] if k["scenario"] == "qwen3" and k["transposed"]]
    assert {kernel["kernel"] for kernel in kernels} == QUANTIZERS
    for kernel in kernels:
        assert kernel["matrix"], kernel
        assert not kernel["narrow accesses"], kernel


def test_kernels_fit_in_shared_memory_and_registers(compiled, architecture):
    for kernel in compiled[architecture]:
        assert kernel["shared"] <= SHARED_KIB[architecture] << 10, kernel
        assert kernel["spilt"] == 0 or architecture == "gfx942", kernel


def test_full_size_steps_compile_and_fit_with_the_oldest_triton(
    compiled_by_the_oldest, architecture
):
    kernels = compiled_by_the_oldest[architecture]
    assert {kernel["kernel"] for kernel in kernels} == JOBS.keys() | OTHERS
    for kernel in kernels:
        assert kernel["triton"].startswith(f"{OLDEST}."), kernel
        assert kernel["shared"] <= SHARED_KIB[architecture] << 10, kernel


def test_no_kernel_uses_atomics_or_tf32(compiled, architecture):
    for kernel in compiled[architecture]:
        assert not kernel["atomics"], kernel
        assert not any("tf32" in name or "xf32" in name for name in kernel["matrix"]), kernel
