"""Saving a transformers model so that a failure costs no run, and no earlier model."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch.distributed.tensor import DTensor

from . import output


def check_writable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or any(folder.glob("model*.safetensors"))


def check_room(folder: Path, model: Any) -> None:
    """Before training. A model that is already there stays until the new one is whole."""
    needed = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())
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
