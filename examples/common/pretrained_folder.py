"""Saving a model or its adapters so that a failure costs no run, and no earlier model."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.tensor import DTensor

import moe_layer

from . import output
from .command_line import stop_if_any_failed


def check_writable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or any(folder.glob("model*.safetensors"))


def holds_adapters(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def check_unmixed(folder: Path, adapters_only: bool) -> None:
    """transformers would apply a folder's adapters to the model beside them."""
    if holds_model(folder) if adapters_only else holds_adapters(folder):
        held, wanted = ("a model", "adapters") if adapters_only else ("adapters", "a model")
        raise ValueError(f"{folder} holds {held}, so it cannot take {wanted}; set another --out")


def check_room(folder: Path, tensors: Iterable[Tensor]) -> None:
    """Before training. A model that is already there stays until the new one is whole."""
    needed = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(f"the model needs {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free")


def save(folder: Path, model: Any, tokenizer: Any) -> None:
    """All ranks call this together."""
    # Left to gather them itself, transformers would keep the others waiting for a rank that failed.
    weights = {
        name: tensor.full_tensor().cpu() if isinstance(tensor, DTensor) else tensor
        for name, tensor in model.state_dict().items()
    }
    model.config.distributed_config = None

    def write(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
            try:
                tokenizer.save_pretrained(staging)
                model.save_pretrained(staging, state_dict=weights)
            except Exception as error:
                # Both libraries' native writers have error types of their own.
                if type(error) in (Exception, SafetensorError):
                    raise OSError(str(error)) from error
                raise
            written = {path.replace(folder / path.name) for path in Path(staging).iterdir()}
        for stale in set(folder.glob("model*.safetensors*")) - written:
            stale.unlink()

    output.write(folder, write)


def save_adapters(folder: Path, model: Any) -> None:
    """In PEFT's format. All ranks call this together."""
    fault = None
    try:
        moe_layer.export_adapters(model, folder)
    except OSError as error:
        fault = f"cannot write {folder}: {error.strerror or error}"
    stop_if_any_failed(fault)
