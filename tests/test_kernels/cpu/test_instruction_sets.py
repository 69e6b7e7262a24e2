"""What Python must know of the instruction sets that this CPU may not run."""

import re
from dataclasses import replace

import pytest
import torch
from support.commands import ROOT
from support.native import CpuKernels

SOURCES = sorted((ROOT / "moe_layer/kernels/cpu/csrc/isa").glob("*.cpp"))


def panel_byte_offset(source):
    text = source.read_text()
    for header in re.findall(r'#include "(\w+\.h)"', text):
        text += source.with_name(header).read_text()
    (offset,) = re.findall(r"kPanelByteOffset = (\d+);", text)
    return int(offset)


@pytest.mark.skipif(CpuKernels is None, reason="needs the CPU kernels")
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_a_pack_from_any_instruction_set_unpacks(source):
    kernels = CpuKernels("portable")
    ours = kernels.pack(torch.randn(1, 5, 11), rotate=False, gated=False)
    stored = ours.values.view(torch.uint8) - 128 + panel_byte_offset(source)
    theirs = replace(ours, values=stored.view(torch.int32), layout=f"cpu ({source.stem})")
    assert torch.equal(kernels.unpack(theirs, 0).values, kernels.unpack(ours, 0).values)
