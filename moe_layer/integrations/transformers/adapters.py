"""`add_lora`'s adapters through `save_pretrained` and `from_pretrained`.

A saved model holds them twice. They are among its weights, where a resuming Trainer and our
`from_pretrained` find them. And they lie beside those in PEFT's format, which transformers loads
by itself for any other program.
"""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.modeling_utils import PreTrainedModel
from transformers.utils import is_peft_available
from transformers.utils.loading_report import LoadStateDictInfo

from ...sharding.discovery import ADAPTER_SCALE, ADAPTERS, find_experts
from ...transforms.lora import remove_adapters, restore_adapters
from ...transforms.released_weight import without_floats
from ..peft import export

_KEY_ENDINGS = tuple(f".{name}" for name in (*ADAPTERS, ADAPTER_SCALE))
_COPY = "copy_of_add_lora"  # marks PEFT's file as a part of the model beside it
_folder: ContextVar[Path] = ContextVar("folder")  # of the running save

_their_save = PreTrainedModel.save_pretrained
_their_gather = PreTrainedModel.gather_sharded_state_dict_for_save
_their_renaming = modeling_utils.revert_weight_conversion
_their_load_adapter = PreTrainedModel.load_adapter


def install() -> None:
    PreTrainedModel.save_pretrained = _save_pretrained
    PreTrainedModel.gather_sharded_state_dict_for_save = _gather_for_save
    modeling_utils.revert_weight_conversion = _revert_weight_conversion
    PreTrainedModel._load_pretrained_model = staticmethod(
        _restoring(PreTrainedModel._load_pretrained_model)
    )
    PreTrainedModel.load_adapter = _load_adapter


# Saving


@wraps(_their_save)
def _save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
    only_pefts = getattr(self, "_hf_peft_config_loaded", False)
    if only_pefts:
        export.warn_of_unsaved_adapters(self)
    elif options.get("distributed_checkpoint") and export.adapted_experts(self):
        export.export_adapters(self, save_directory)
    token = _folder.set(Path(save_directory))
    try:
        with without_floats() if only_pefts else nullcontext():
            return _their_save(self, save_directory, *arguments, **options)
    finally:
        _folder.reset(token)


@wraps(_their_gather)
def _gather_for_save(self: Any, model: Any, *arguments: Any, **options: Any) -> dict[str, Tensor]:
    """From here on, the saving rank has the whole state dict."""
    state, folder = _their_gather(self, model, *arguments, **options), _folder.get(None)
    if folder is None or not options.get("save_on_this_rank", True):
        return state
    layers = {
        path: export.AdaptedLayer.of(accessor)
        for path, accessor in export.adapted_experts(model).items()
        if f"{path}.{ADAPTERS[0]}" in state and accessor.transport.size == 1
    }
    if not layers:
        if not model._hf_peft_config_loaded and _has_copy(folder):
            # Left beside a model that has been merged since, the adapters would count twice.
            (folder / export.CONFIG_FILE).unlink(missing_ok=True)
            (folder / export.WEIGHTS_FILE).unlink()
        return state
    export.write_adapters(folder, layers, state, os.fspath(folder.resolve()), **{_COPY: "yes"})
    return state | {
        f"{path}.{ADAPTER_SCALE}": torch.tensor(layer.scale, dtype=torch.float64, device="cpu")
        for path, layer in layers.items()
    }


def _has_copy(folder: Path) -> bool:
    if not (folder / export.WEIGHTS_FILE).is_file():
        return False
    with safe_open(folder / export.WEIGHTS_FILE, "pt") as file:
        return _COPY in (file.metadata() or {})


@wraps(_their_renaming)
def _revert_weight_conversion(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapters keep the model's own keys, since a Trainer resumes without renaming any."""
    ours = {key: tensor for key, tensor in state.items() if key.endswith(_KEY_ENDINGS)}
    if not ours:
        return _their_renaming(model, state)
    return _their_renaming(model, {k: t for k, t in state.items() if k not in ours}) | ours


# Loading


def _restoring(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def load_and_restore(
        model: Any, state_dict: Any, checkpoint_files: list[str] | None, *rest: Any, **options: Any
    ) -> Any:
        report, _ = result = load(model, state_dict, checkpoint_files, *rest, **options)
        keys = {key for key in report.unexpected_keys if key.endswith(_KEY_ENDINGS)}
        if checkpoint_files and any(key.endswith(ADAPTER_SCALE) for key in keys):
            _restore(model, checkpoint_files)
            report.unexpected_keys -= keys
        elif keys:
            warnings.warn(
                f"the stored weights include add_lora's adapters, such as {min(keys)}, but not "
                "their alpha, so the model is loaded without them; call add_lora as before, and "
                "give the stored tensors to load_state_dict",
                stacklevel=3,
            )
        return result

    return load_and_restore


def _restore(model: Any, files: list[str]) -> None:
    # A head puts the decoder under a prefix, and either model can load the other's weights.
    prefix = f"{model.base_model_prefix}."
    found = {path.removeprefix(prefix): each for path, each in find_experts(model).items()}
    if not found or any(accessor.bypassed for accessor in found.values()):
        if is_peft_available() and _has_copy(Path(files[0]).parent):
            return
        raise ValueError(
            "the model was saved with add_lora's adapters, which would be left out; load it with "
            'experts_implementation="moe_layer", or with peft installed and the adapter_* files '
            "that were saved beside it"
        )
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(name, "pt")) for name in files]
        stored = {
            key.removeprefix(prefix): file.get_tensor(key)
            for file in opened
            for key in file.offset_keys()
            if key.endswith(_KEY_ENDINGS)
        }
        paths = {key.rpartition(".")[0] for key in stored}
        for path in sorted(paths & found.keys()):
            factors = [stored[f"{path}.{name}"] for name in ADAPTERS]
            restore_adapters(path, found[path], factors, float(stored[f"{path}.{ADAPTER_SCALE}"]))
    stages = getattr(getattr(model.config, "distributed_config", None), "pp_size", 1)
    if stages == 1 and (spare := paths - found.keys()):
        warnings.warn(
            f"{type(model).__name__} has no {min(spare)}, so its adapters are left out",
            stacklevel=4,
        )


@wraps(_their_load_adapter)
def _load_adapter(self: Any, *arguments: Any, **options: Any) -> Any:
    """`from_pretrained` calls this last, with its `load_config`, if it has found PEFT's files."""
    config, restored = options.get("load_config"), export.adapted_experts(self)
    if config is not None and restored:
        source = config.pretrained_model_name_or_path
        folder = Path(source, config.download_kwargs.get("subfolder") or "")
        if arguments[:1] == (source,) and _has_copy(folder):
            return LoadStateDictInfo(set(), set(), set(), [], {}, set())
        # As in any other program, the adapter that was asked for replaces its base model's.
        for accessor in restored.values():
            remove_adapters(accessor)
    return _their_load_adapter(self, *arguments, **options)
