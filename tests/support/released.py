"""Looking into released experts, and measuring the memory that saving and loading them takes."""

import ctypes
import re
from pathlib import Path

from moe_layer.sharding.discovery import PACK, find_experts

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def int8_of(model):
    """The values and scales of this rank's released weights."""
    found = {}
    for path, accessor in find_experts(model).items():
        for name, weight in getattr(accessor.module, PACK).released_weights(accessor).items():
            rows, key = weight.rows(), f"{path.removeprefix('module.')}.{name}"
            found |= {f"{key}/values": rows.values, f"{key}/scales": rows.scales}
    assert found
    return found


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def resident_rise(work):
    """By how many bytes the resident size rose at most during `work()`, mapped files included. It
    changes the allocator for good, so call it only in a process of the test's own."""

    def field(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    libc = ctypes.CDLL(None)
    for setting in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
        libc.mallopt(setting, 1 << 16)  # what is freed goes straight back to the system
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = field("VmRSS")
    work()
    return field("VmHWM") - before
