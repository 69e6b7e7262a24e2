"""Importing this makes CPU tensors stand for an NPU's, for the rest of the process.

A call passes through the wheel's schema to the emulation, and what comes out must have the shapes
and dtypes that the wheel's meta function gives. An argument that the emulation lacks is an error.
"""

import sys
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from moe_layer.kernels import ascend, backends
from moe_layer.kernels.ascend import runtime

from . import collectives, compute, streams, wheel
from .rules import HALVES, SOC_VERSIONS, state


def use_chip(chip):
    state["chip"] = chip
    runtime.chip.cache_clear()


def _described(tree):
    if isinstance(tree, list | tuple):
        return tuple(map(_described, tree))
    return (tree.shape, tree.dtype) if isinstance(tree, torch.Tensor) else tree


def _mm(left, right):
    """The same sums in fp32, without the CPU's very slow 16-bit loops."""
    wide = torch.float32 if left.dtype == right.dtype and left.dtype in HALVES else None
    operands = (left.to(wide), right.to(wide)) if wide else (left, right)
    return torch.mm(*operands, out=operands[0].new_empty(0)).to(left.dtype)


def _held_to_meta(emulated):
    operator, expected = getattr(torch.ops.npu, emulated.__name__).default, {}

    def run(*arguments, **keywords):
        key = state["chip"], _described((arguments, *keywords.items()))
        if key not in expected:
            on_meta = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (arguments, keywords))
            expected[key] = _described(operator(*on_meta[0], **on_meta[1]))
        results = emulated(*arguments, **keywords)
        assert _described(results) == expected[key], (operator, _described(results), expected[key])
        return results

    return run


torch_npu = wheel.load(lambda: SOC_VERSIONS[state["chip"]], lambda: "9.1.0")
torch_npu.npu, torch_npu.get_npu_format = streams, compute.get_npu_format
torch_npu._C = SimpleNamespace(_distributed_c10d=collectives)
_library = torch.library.Library("npu", "IMPL", "CPU")
for _emulated in (*compute.OPERATORS, *collectives.OPERATORS):
    _has_meta = _emulated is not compute.npu_format_cast
    _library.impl(_emulated.__name__, _held_to_meta(_emulated) if _has_meta else _emulated)
    setattr(torch_npu, _emulated.__name__, getattr(torch.ops.npu, _emulated.__name__))

_aten = torch.library.Library("aten", "IMPL", "CPU")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that a kernel is overridden
    _aten.impl("mm", _mm)

dist.ProcessGroupGloo.get_hccl_comm_name = collectives.get_hccl_comm_name
runtime.DEVICE_TYPE = "cpu"
# The back end keeps the package once it has it. Other libraries must not find it.
assert runtime.torch_npu() is sys.modules.pop("torch_npu")
# So that "auto" and "cpu" lead here too, in tests that name no back end.
backends._cpu_kernels = lambda isa: ascend.kernels_for(torch.device("cpu"))
backends._BACKEND_OF_DEVICE["cpu"] = "ascend"
