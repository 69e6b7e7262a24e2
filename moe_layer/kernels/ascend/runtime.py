"""Reaching torch_npu, which is imported only when a tensor is on its device."""

import importlib
import re
from functools import cache
from typing import Any, Literal

import torch

Chip = Literal["A2", "A3", "950"]

DEVICE_TYPE = "npu"
_OLDEST_CANN = 9, 1
_SOC_VERSIONS: dict[Chip, range] = {
    "A2": range(220, 230),
    "A3": range(250, 260),
    "950": range(260, 270),
}


@cache
def torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def _soc_version() -> int:
    return importlib.import_module("torch_npu.npu._backends").get_soc_version()


@cache
def chip() -> Chip | None:
    """None for the chips that lack the grouped operators."""
    version = _soc_version()
    return next((name for name, versions in _SOC_VERSIONS.items() if version in versions), None)


@cache
def cann_version() -> str:
    """Such as "9.1.0" or "8.3.RC1". It is empty if CANN's installation does not say."""
    return importlib.import_module("torch_npu.npu.utils").get_cann_version()


def why_not(device: torch.device) -> str | None:
    if device.type != DEVICE_TYPE:
        return f"the tensors are on {device}"
    try:
        torch_npu()
    except ImportError as error:
        return f"torch_npu could not be imported ({error})"
    if chip() is None:
        return f"it needs an A2, A3 or 950 chip, and this one has SoC version {_soc_version()}"
    numbers = tuple(map(int, re.findall(r"\d+", cann_version())[:2]))
    if numbers and numbers < _OLDEST_CANN:
        oldest = ".".join(map(str, _OLDEST_CANN))
        return f"it needs CANN {oldest} or later, and this machine has {cann_version()}"
    return None
