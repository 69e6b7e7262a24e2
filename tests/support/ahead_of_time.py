"""Compiles, for a GPU that is not there, what real steps of the layer would launch on it.

    PYTHONPATH=. python tests/support/ahead_of_time.py sm_90 [SCENARIO | --each-tile-once ...]

prints a line of JSON for each distinct kernel. Launches take Triton's own way to `triton.compile`,
so the `ASTSource` has the constants and alignments that it would have on the device. Scenarios
after `--each-tile-once` leave out a kernel that has been compiled with the same tile.
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace
from typing import get_args

import torch
import triton
from machine_code import loop_facts, resources
from triton.backends.compiler import GPUTarget

import moe_layer
from benchmarks.gpu import SHAPES
from moe_layer import MoEConfig, MoELayer
from moe_layer.functional import grouped_matmul, merged_matmul
from moe_layer.kernels import Activation, OuterProduct, Precision, Routes, WeightList
from moe_layer.kernels import triton as package
from moe_layer.kernels.triton.kernels import TritonKernels
from moe_layer.kernels.triton.launch import Launcher

MATRIX_INSTRUCTION = r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma)[\w.:]*"
NARROW_ACCESS = r"(?:ld|st)\.global\.b(?:8|16)|(?:global|buffer)_(?:load|store)_[us]?(?:byte|short)"


def full_size(name):
    """A step in each precision, on meta tensors."""
    shape = SHAPES[name]
    for precision in get_args(Precision):
        config = MoEConfig(*shape[1:], backend="triton", precision=precision)
        x = torch.empty(shape[:2], dtype=torch.bfloat16, device="meta", requires_grad=True)
        MoELayer(config, None, "meta", x.dtype)(x).backward(torch.empty_like(x))


def operators(precision="float"):
    """Neither gathers. `merged_matmul` sums its input's gradient in float32."""
    x, stack, first, second = (
        torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
        for shape in ((512, 2048), (4, 768, 2048), (2048, 768), (2048, 768))
    )
    options = {"precision": precision, "backend": "triton"}
    results = [grouped_matmul(x, stack, [128] * 4, **options)]
    results += merged_matmul(x, [first, second], **options)
    torch.autograd.backward(results, [*map(torch.empty_like, results)])


def step(tokens=512, hidden=2048, width=768, dtype=torch.bfloat16, prepare=None, **options):
    layer = MoELayer(
        MoEConfig(hidden, width, 4, 2, backend="triton", **options), None, "meta", dtype
    )
    layer.to_empty(device="cpu")
    if prepare:
        prepare(layer)
    x = torch.empty(tokens, hidden, dtype=dtype, requires_grad=True)
    layer(x).backward(torch.empty_like(x))


def full_step(**options):
    step(precision="int8_full", **options)


def transposed():
    """The quantiser's tiles for weights with a tail, and in float32."""
    for depth, dtype in ((2880, torch.bfloat16), (2048, torch.float32)):
        package.kernels_for(None).pack(torch.empty(2, depth, 64, dtype=dtype).mT, True, False)


def adapt(layer):
    moe_layer.freeze(layer, release=True)
    moe_layer.add_lora(layer, 16)


def separate_matrices():
    """As Megatron has them, with float32 buffers for their gradients."""
    kernels = package.kernels_for(None)
    weights, gradients = (
        WeightList(tuple(torch.empty(1536, 2048, dtype=dtype) for _ in range(2)))
        for dtype in (torch.bfloat16, torch.float32)
    )
    routes = Routes.sort(torch.zeros(512, 1, dtype=torch.int64), 2)
    x, dz = (torch.empty(512, width, dtype=torch.bfloat16) for width in (2048, 1536))
    kernels.pack(weights, rotate=True, gated=True)
    kernels.matmul(dz, weights.mT, routes.offsets, x.dtype)
    term = OuterProduct(dz, x, routes.offsets, right_gather=routes.tokens)
    kernels.weight_gradient([term, term], gradients, accumulate=True)
    kernels.pack(weights.mT, rotate=True, gated=False)
    kernels.int8_weight_gradient([term, term], gradients, accumulate=True, rotate=True)


def wire():
    """Rows whose stride is a multiple of 16 bytes, but not of 16 elements."""
    kernels, offsets = package.kernels_for(None), torch.tensor([0, 512])
    x = torch.empty(512, 2048 + 8, dtype=torch.bfloat16)[:, 8:]
    weights, term = x.new_empty(1, 2048, 2048), OuterProduct(x, x, offsets)
    kernels.quantize(x, rotate=True)
    kernels.matmul(x, weights, offsets, x.dtype, torch.arange(512))
    kernels.weight_gradient([term], weights, accumulate=False)


def row_lengths():
    kernels = package.kernels_for(None)
    for depth in (128, 256, 512, 2880, 4096, 7168, 14336):
        kernels.quantize(torch.empty(16, depth, dtype=torch.bfloat16), rotate=True)
    kernels.quantize(torch.empty(16, 2048, dtype=torch.float32), rotate=True)
    kernels.quantize(torch.empty(2048, 64, dtype=torch.bfloat16).T, rotate=True)


def curves():
    kernels, x = package.kernels_for(None), torch.empty(512, 256, dtype=torch.bfloat16)
    routes = Routes.sort(torch.zeros(512, 1, dtype=torch.int64), 2)
    for curve in ("gelu", "quick_gelu", "tanh_gelu", "relu", "relu2"):
        activation = Activation(curve, gated="relu" not in curve)
        rest = routes, torch.empty(512), activation
        weights = x.new_empty(2, 256 * activation.projections, 256)
        _, z = kernels.gate_up(kernels.quantize(x, True), weights, None, *rest, x.dtype)
        kernels.down_backward(x, x.new_empty(2, 256, 256).mT, *rest, z)


SCENARIOS = {
    **{name: partial(full_size, name) for name in ("qwen3", "mixtral", "deepseek-v3")},
    "operators": operators,
    "operators, full": lambda: operators("int8_full"),
    "few rows": lambda: step(tokens=16, width=64),
    "unaligned": lambda: step(hidden=130, width=57),
    "transposed": transposed,
    "full, few rows": lambda: full_step(tokens=16, width=32),
    "full, unaligned": lambda: full_step(hidden=130, width=57),
    "full, tails": lambda: full_step(hidden=2880, width=2880),
    "full, float32": lambda: full_step(dtype=torch.float32),
    "full, float16": lambda: full_step(dtype=torch.float16, rotate=False),
    "full, adapters": lambda: full_step(prepare=adapt, bias=True),
    "full, sizes of 1": lambda: full_step(tokens=1, hidden=1, width=1),
    "separate": separate_matrices,
    "float32": lambda: step(dtype=torch.float32, precision="float"),
    "float16": lambda: step(dtype=torch.float16, rotate=False),
    "adapters": lambda: step(prepare=adapt, bias=True),
    "sizes of 1": lambda: step(tokens=1, hidden=1, width=1, bias=True),
    "wire": wire,
    "row lengths": row_lengths,
    "curves": curves,
}


def is_transposed(name, arguments):
    """Whether a quantiser reads along a strided axis."""
    return name == "quantize_columns" or (name == "quantize_rows" and arguments[4] > 1)


def describe(compiled, arguments, options):
    code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
    registers, spilt = resources(compiled)
    return {
        "triton": triton.__version__,
        "kernel": compiled.name,
        "dtype": str(arguments[0].dtype),
        "transposed": is_transposed(compiled.name, arguments),
        "options": {name: v for name, v in options.items() if isinstance(v, int | str)},
        "shared": compiled.metadata.shared,
        "registers": registers,
        "spilt": spilt,
        "matrix": sorted(set(re.findall(MATRIX_INSTRUCTION, code))),
        "narrow accesses": len(re.findall(NARROW_ACCESS, code)),
        "wide loads": len(re.findall(r"cp\.async\.cg|ld\.global\.v4|_load_dwordx4", code)),
        "asynchronous": "cp.async" in code,
        "atomics": bool(re.search(r"\b(atom|red)\.global|_atomic_", code)),
    } | (loop_facts(compiled) if "STEP" in options else {})


def let_meta_tensors_through():
    """Autocast refuses them. They also all lie at address 0, which would hide from backward how
    much it holds, and so the weight gradients that it sums early, in float32."""
    torch.is_autocast_enabled = lambda kind=None: False
    address = torch.Tensor.data_ptr
    torch.Tensor.data_ptr = lambda t: address(t) + t.is_meta * (t.untyped_storage()._cdata << 8)


def main(architecture, *words):
    if architecture.startswith("sm_"):
        target = GPUTarget("cuda", int(architecture[3:]), 32)
    else:
        target = GPUTarget("hip", architecture, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    seen, each_tile_once = set(), False

    class Compiler(Launcher):
        def __call__(self, kernel, grid, *arguments, **options):
            tile = [options.get(name) for name in ("COLUMNS", "STEP", "num_warps")]
            tile.append(is_transposed(kernel.__name__, arguments) and options.get("ROWS"))
            if (key := (kernel.__name__, arguments[0].dtype, *tile)) in seen and each_tile_once:
                return
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            if compiled.hash not in seen:
                facts = describe(compiled, arguments, options)
                print(json.dumps({"scenario": scenario} | facts), flush=True)
            seen.update((key, compiled.hash))

    # Four experts fill eight multiprocessors as a full-size layer fills a GPU.
    kernels = {
        kind: TritonKernels(Compiler(torch.device(kind), architecture, multiprocessors))
        for kind, multiprocessors in (("cpu", 8), ("meta", 132))
    }
    package.why_not = lambda device: None
    package.kernels_for = lambda device: kernels[device.type if device else "cpu"]
    let_meta_tensors_through()
    for scenario in words or SCENARIOS:
        if scenario == "--each-tile-once":
            each_tile_once = True
        else:
            SCENARIOS[scenario]()


if __name__ == "__main__":
    main(*sys.argv[1:])
