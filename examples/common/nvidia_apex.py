"""NVIDIA's apex, where it can run. PyPI's package of that name is a web toolkit."""

import importlib
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch


def is_usable() -> bool:
    """Imports nothing. FusedAdam needs apex's compiled `amp_C`, and a GPU."""
    spec = find_spec("apex")
    folders = (spec and spec.submodule_search_locations) or ()
    is_nvidias = any(Path(folder, "optimizers", "fused_adam.py").exists() for folder in folders)
    return is_nvidias and find_spec("amp_C") is not None and torch.cuda.is_available()


def hide_unless_usable() -> None:
    """Call this before importing Megatron, which trusts any package called apex."""
    if not is_usable():
        sys.modules["apex"] = None  # type: ignore[assignment]


def adamw(parameters: Any, **options: Any) -> torch.optim.Optimizer:
    if is_usable():
        return importlib.import_module("apex.optimizers").FusedAdam(parameters, **options)
    return torch.optim.AdamW(parameters, fused=True, **options)
