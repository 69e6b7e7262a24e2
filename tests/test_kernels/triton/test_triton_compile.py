"""The kernels, compiled for GPUs that are not here.

The launches of full-size steps are compiled with the environment's triton and with the oldest that
we support. The former also compiles each kernel once with each of its other tiles. Architectures
that share their tiles and instructions with another get fewer scenarios. MOE_LAYER_EVERY_VARIANT=1
gives all of them every scenario, with the other dtypes, activations and forms of weights.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain

import pytest
from support.commands import PYTHON, ROOT, run

from moe_layer.kernels.triton import _OLDEST_TRITON

# The most that a program may have. On NVIDIA a multiprocessor has 1 KiB more, which each one takes.
SHARED_KIB = {
    **{"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_103": 227},
    **{"sm_120": 99, "gfx942": 64, "gfx950": 160},
}
INT8_INSTRUCTION = dict.fromkeys(SHARED_KIB, ("mma.sync", ".s32.s8.s8")) | {
    "sm_90": ("wgmma.mma_async", ".s32.s8.s8"),
    "sm_100": ("tcgen05.mma", "kind::i8"),
    "gfx942": ("v_mfma_i32", "_i8"),
    "gfx950": ("v_mfma_i32", "_i8"),
}
# A main loop's most instructions for each matrix instruction, by the kind of those. The second
# figure is for floating wgrad, which gathers in every step.
PER_MATRIX = {"mma": (4, 6), "wgmma": (32, 72), "tcgen05": (40, 80), "v_mfma": (9, 12)}
JOBS = {
    "matmul": "matmul",
    "gate_up": "gate_up",
    "down_backward": "down_backward",
    "sum_outer_products": "weight_gradient",
    "sum_int8_outer_products": "int8_weight_gradient",
}
QUANTIZERS = {"quantize_rows", "quantize_columns"}
OTHERS = QUANTIZERS | {
    *("dequantize_rows", "add_rows", "list_rows", "_write_addresses", "choose_experts"),
    *("weigh_experts", "count_chunks", "place_routes", "scatter_rows", "gather_fields"),
}
FULL_SIZE = "qwen3", "mixtral", "deepseek-v3", "operators"
OTHER_TILES = "few rows", "unaligned", "transposed", "full, few rows", "full, unaligned"
RELATIVES = "sm_86", "sm_89", "sm_120", "gfx950"
# Hopper has the most forms of loop and load, so it also gets these in full.
ON_HOPPER = "eight ranks", "separate", "routers", "sums", "sweep, asynchronous"
OLDEST = ".".join(map(str, _OLDEST_TRITON))

pytestmark = [pytest.mark.triton, pytest.mark.timeout(7200), pytest.mark.slow]
on_each = pytest.mark.parametrize("architecture", SHARED_KIB)
with_both = pytest.mark.parametrize("is_oldest", [False, True], ids=["installed", OLDEST])


def scenarios_for(architecture, is_oldest):
    if os.environ.get("MOE_LAYER_EVERY_VARIANT") == "1" and not is_oldest:
        return ()
    whole = FULL_SIZE[:1] if architecture in RELATIVES else FULL_SIZE
    whole += ON_HOPPER if architecture == "sm_90" else ()
    others = () if is_oldest or architecture in RELATIVES else OTHER_TILES
    return *whole, "narrow experts", "--each-tile-once", "eight ranks", *others


@pytest.fixture(scope="module")
def compiled(request):
    """The kernels of an architecture under a triton. The selected tests' are made two at a time."""

    def compile_for(architecture, is_oldest):
        folder = ROOT / "build" / f"triton-{OLDEST}"
        remedy = f"run `make build/{folder.name}.installed`, as `make test-slow` does"
        assert folder.exists() or not is_oldest, remedy
        words = "tests/support/ahead_of_time.py", architecture
        words += scenarios_for(architecture, is_oldest)
        path = os.pathsep.join(map(str, (folder, ROOT) if is_oldest else (ROOT,)))
        lines = run(*PYTHON, *words, TRITON_INTERPRET="0", PYTHONPATH=path).stdout.splitlines()
        return list(map(json.loads, lines))

    @cache
    def started(architecture, is_oldest):
        return pool.submit(compile_for, architecture, is_oldest)

    with ThreadPoolExecutor(2) as pool:
        for item in request.session.items:
            if item.module is request.module and "architecture" in item.callspec.params:
                params = item.callspec.params
                started(params["architecture"], params.get("is_oldest", False))
        yield lambda architecture, is_oldest=False: started(architecture, is_oldest).result()
        pool.shutdown(cancel_futures=True)


def with_tile(kernels, name, tile):
    def fits(options):
        wanted = tile.rows, tile.columns, tile.warps, tile.stages
        return tuple(options[k] for k in ("ROWS", "COLUMNS", "num_warps", "num_stages")) == wanted

    return [kernel for kernel in kernels if kernel["kernel"] == name and fits(kernel["options"])]


def is_int8(kernel):
    return kernel["dtype"] == "torch.int8"


def experts_products(kernels):
    """Those of the Qwen3 step that take the table's tiles: all but the router's forward."""
    products = [k for k in kernels if k["scenario"] == "qwen3" and k["kernel"] in JOBS]
    large = [k for k in products if k["options"]["COLUMNS"] > 64]
    assert len(large) == len(products) - 1 >= 8
    return large


@on_each
def test_every_kernel_compiles_with_each_of_its_tiles(compiled, architecture):
    from moe_layer.kernels.triton.tiles import LARGE, PLAIN, SMALL

    kernels = compiled(architecture)
    assert LARGE.keys() == SHARED_KIB.keys()
    assert {kernel["kernel"] for kernel in kernels} - {"asynchronous_gemm"} == JOBS.keys() | OTHERS
    for name, job in JOBS.items():
        rows = [tile for key, tile in LARGE[architecture].items() if key.endswith(name)]
        large = [with_tile(kernels, name, tile) for tile in rows or [LARGE[architecture][job]]]
        small, plain = (with_tile(kernels, name, tile) for tile in (SMALL, PLAIN))
        assert all(large), name
        assert all((small, plain)) or architecture in RELATIVES, name
        assert all(kernel["shared"] <= 64 << 10 for kernel in small + plain), name
        for kernel in chain(*large, small):
            assert kernel["matrix"], kernel
            assert kernel["wide loads"] or kernel["descriptor loads"], kernel
            assert kernel["asynchronous"] or architecture.startswith("gfx"), kernel


@on_each
def test_int8_products_use_the_int8_matrix_instruction(compiled, architecture):
    family, types = INT8_INSTRUCTION[architecture]
    products = [k for k in compiled(architecture) if k["kernel"] in JOBS and is_int8(k)]
    assert {kernel["kernel"] for kernel in products} == JOBS.keys() - {"sum_outer_products"}
    assert len(products) >= 12 or architecture in RELATIVES
    for kernel in products:
        assert any(family in name and types in name for name in kernel["matrix"]), kernel


@on_each
def test_quantising_along_a_strided_axis_moves_no_single_values(compiled, architecture):
    kernels = [k for k in compiled(architecture) if k["scenario"] == "qwen3" and k["transposed"]]
    assert {kernel["kernel"] for kernel in kernels} == QUANTIZERS
    for kernel in kernels:
        assert kernel["matrix"], kernel
        assert not kernel["narrow accesses"], kernel


@on_each
def test_kernels_fit_in_shared_memory_and_registers(compiled, architecture):
    for kernel in compiled(architecture):
        assert kernel["shared"] <= SHARED_KIB[architecture] << 10, kernel
        assert kernel["spilt"] == 0 or architecture == "gfx942", kernel


@on_each
@pytest.mark.parametrize("is_oldest", [True], ids=[OLDEST])
def test_full_size_steps_compile_and_fit_with_the_oldest_triton(compiled, architecture, is_oldest):
    kernels = compiled(architecture, is_oldest)
    assert {kernel["kernel"] for kernel in kernels} - {"asynchronous_gemm"} == JOBS.keys() | OTHERS
    for kernel in kernels:
        assert kernel["triton"].startswith(f"{OLDEST}."), kernel
        assert kernel["shared"] <= SHARED_KIB[architecture] << 10, kernel


@on_each
def test_no_kernel_uses_atomics_or_tf32(compiled, architecture):
    for kernel in compiled(architecture):
        assert not kernel["atomics"], kernel
        assert not any("tf32" in name or "xf32" in name for name in kernel["matrix"]), kernel


@on_each
@with_both
def test_rows_are_sent_and_summed_with_wide_loads(compiled, architecture, is_oldest):
    kernels = [
        kernel
        for kernel in compiled(architecture, is_oldest)
        if kernel["kernel"] in ("add_rows", "gather_fields")
        and kernel["dtype"] != "torch.float32"  # which is the few columns of dprobs
        and kernel["scenario"] in ("qwen3", "eight ranks", "sums")
    ]
    assert len(kernels) >= 3
    for kernel in kernels:
        assert kernel["wide loads"], kernel
        assert not kernel["narrow accesses"], kernel


@on_each
@with_both
def test_main_loops_are_mostly_matrix_work_and_spill_nothing(compiled, architecture, is_oldest):
    for kernel in experts_products(compiled(architecture, is_oldest)):
        name = re.match(r"wgmma|tcgen05|mma|v_mfma", kernel["matrix"][0])[0]
        most = PER_MATRIX[name][kernel["kernel"] == "sum_outer_products"]
        assert not kernel["spilt"], kernel
        if architecture == "sm_103" and is_int8(kernel):
            most += 5  # ptxas puts about so many idle instructions after each of these
        if (architecture, is_oldest) != ("sm_103", True):  # which cannot be disassembled
            assert 0 < kernel["loop"] <= most * kernel["loop's matrix"], kernel


def residents(kernel, architecture):
    """How many programs a multiprocessor has the registers and the shared memory for."""
    registers = -(-kernel["registers"] // 8) * 8 * 32 * kernel["options"]["num_warps"]
    shared = (SHARED_KIB[architecture] + 1 << 10) // (kernel["shared"] + 1024)
    return min(65536 // registers, shared)


@pytest.mark.parametrize("architecture", [name for name in SHARED_KIB if name.startswith("sm_")])
def test_as_many_programs_fit_on_a_multiprocessor_as_are_launched(compiled, architecture):
    persistent = [k for k in experts_products(compiled(architecture)) if "LOOP" in k["options"]]
    assert persistent
    for kernel in persistent:
        assert residents(kernel, architecture) * 132 >= kernel["programs"], kernel


@pytest.mark.parametrize("architecture", ["sm_90"])
@with_both
def test_hopper_has_a_matrix_instruction_in_flight_or_a_second_program(
    compiled, architecture, is_oldest
):
    kernels = compiled(architecture, is_oldest)
    for kernel in experts_products(kernels):
        assert kernel["descriptor loads"], kernel
        if not is_int8(kernel):
            assert kernel["in flight"] == 1, kernel
        elif kernel["kernel"] != "sum_int8_outer_products":  # whose two sets of sums leave no room
            assert residents(kernel, architecture) == 2, kernel
    asynchronous = [kernel for kernel in kernels if kernel["kernel"] == "asynchronous_gemm"]
    assert len(asynchronous) >= 6
    for kernel in asynchronous:
        assert (kernel["in flight"], kernel["spilt"]) == (1, 0), kernel
        assert kernel["loop"] <= PER_MATRIX["wgmma"][0] * kernel["loop's matrix"]


@pytest.mark.parametrize("architecture", ["sm_90"])
@with_both
def test_separate_matrices_keep_the_large_tiles_and_their_pipelines(
    compiled, architecture, is_oldest
):
    kernels = compiled(architecture, is_oldest)
    products = [k for k in kernels if k["scenario"] == "separate" and "LOOP" in k["options"]]
    assert {kernel["kernel"] for kernel in products} == {"matmul", "gate_up", "down_backward"}
    for kernel in products:
        assert (kernel["options"]["ROWS"], kernel["in flight"], kernel["spilt"]) == (128, 1, 0)
        assert kernel["wide loads"], kernel
