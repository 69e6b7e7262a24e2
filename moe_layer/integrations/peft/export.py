"""Writing `add_lora`'s adapters as PEFT stores those of its `target_parameters`."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ...checkpoint.agreement import compare_copies
from ...checkpoint.ranks import Ranks
from ...sharding.discovery import ADAPTER_SCALE, ADAPTERS, ExpertsAccessor, find_experts
from ...sharding.local_shard import LocalShard, local_shard
from ...torch_support import WRAPPED_MODULE_NAMES, is_dtensor, parameter_slots

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


class AdaptedLayer(NamedTuple):
    """What PEFT must know of one module's adapters, beside their values."""

    names: tuple[str, str]  # of the two projections
    innermost: str  # PEFT wraps the module once for each, in the order of its parameters
    flipped: bool  # PEFT takes the inputs for outputs, in a module that does not say its layout
    scale: float

    @staticmethod
    def of(accessor: ExpertsAccessor) -> "AdaptedLayer":
        module = accessor.module
        return AdaptedLayer(
            accessor.names,
            next(name for name in parameter_slots(module) if name in accessor.names),
            accessor.transposed != getattr(module, "is_transposed", False),
            getattr(module, ADAPTER_SCALE),
        )


def export_adapters(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes `add_lora`'s adapters and their alpha to `folder`, for `PeftModel.from_pretrained`.

    PEFT finds the experts by their paths, so `model` is the whole model. If it is sharded, all
    ranks call this together, and all raise CheckpointError if one fails.
    """
    folder, adapted = Path(folder), adapted_experts(model)
    if any(accessor.library == "Megatron" for accessor in find_experts(model).values()):
        raise ValueError(
            "PEFT cannot load adapters into Megatron's experts; save the model's "
            "sharded_state_dict(), which holds them, or call merge_lora"
        )
    layers = {path: AdaptedLayer.of(accessor) for path, accessor in adapted.items()}
    base = next(filter(None, (vars(m).get("name_or_path") for m in model.modules())), None)
    if not _is_sharded(model):
        write_adapters(folder, layers, {k: s.local for k, s in _shards(adapted).items()}, base)
        return
    ranks = Ranks(None, f"cannot export adapters to {folder}")
    with ranks.together():
        shards = _shards(adapted)
    compare_copies(shards, {}, {}, ranks)
    # The stages of a pipeline have different layers.
    layers = {path: layer for its in ranks.gather(layers) for path, layer in its.items()}
    everyones = ranks.collect(_without_copies(shards, ranks))
    with ranks.together(last=True):
        if ranks.leads:
            write_adapters(folder, layers, _joined(everyones), base)


def adapted_experts(model: nn.Module) -> dict[str, ExpertsAccessor]:
    """The modules with `add_lora`'s adapters, by their paths in the model without its wrappers."""
    adapted = {}
    for path, accessor in find_experts(model).items():
        if hasattr(accessor.module, ADAPTER_SCALE):
            parts, parent = [], model
            for name in filter(None, path.split(".")):
                if not _is_wrapper(parent, name):
                    parts.append(name)
                parent = parent.get_submodule(name)
            adapted[".".join(parts)] = accessor
    return adapted


def _is_wrapper(module: nn.Module, child: str) -> bool:
    return (
        child in WRAPPED_MODULE_NAMES
        or isinstance(module, DistributedDataParallel | DataParallel)
        or type(module).__module__.startswith("peft.")
    )


def _is_sharded(model: nn.Module) -> bool:
    """The same answer on all ranks, even on a stage of transformers' pipeline without adapters."""
    return (
        any(accessor.is_sharded for accessor in find_experts(model).values())
        or any(map(is_dtensor, model.parameters()))
        or any("_device_mesh" in vars(module) for module in model.modules())
    )


def _shards(adapted: Mapping[str, ExpertsAccessor]) -> dict[str, LocalShard]:
    shards = {}
    for path, accessor in adapted.items():
        for name in ADAPTERS:
            shard = local_shard(getattr(accessor.module, name), accessor.transport)
            if shard.local.is_meta or len(shard.shape) != 3:
                raise ValueError(
                    f"{path}.{name} is on the meta device or flattened by FSDP; export a model "
                    "that holds its adapters' values"
                )
            shards[f"{path}.{name}"] = shard._replace(local=shard.local.to("cpu", copy=True))
    return shards


def _without_copies(shards: Mapping[str, LocalShard], ranks: Ranks) -> dict[str, LocalShard]:
    """Those that no earlier rank holds."""
    places = ranks.gather({(key, s.offsets) for key, s in shards.items() if s.local.numel()})
    earlier = set().union(*places[: ranks.rank])
    return {key: shard for key, shard in shards.items() if (key, shard.offsets) not in earlier}


def _joined(everyones: list[dict[str, LocalShard]]) -> dict[str, Tensor]:
    whole: dict[str, Tensor] = {}
    for shards in everyones:
        for key, shard in shards.items():
            if key not in whole:
                whole[key] = shard.local.new_empty(shard.shape)
            whole[key][shard.slices] = shard.local
    return whole


def write_adapters(
    folder: Path,
    layers: Mapping[str, AdaptedLayer],
    factors: Mapping[str, Tensor],
    base_model: str | None,
    **metadata: str,
) -> None:
    """`factors` are those of all experts, under their keys in a state dict. Files that are there
    stay until both new ones are whole."""
    from safetensors.torch import save

    if not layers:
        raise ValueError(
            "the model has no adapters from add_lora, or merge_lora has removed them; those that "
            "PEFT made are written by its save_pretrained"
        )
    if "" in layers:
        raise ValueError("PEFT cannot adapt a model's root; pass a module that holds the experts")
    tensors, ranks, alphas = {}, {}, {}
    for path, layer in layers.items():
        found = [factors[f"{path}.{name}"].detach() for name in ADAPTERS]
        for name, a, b in zip(layer.names, found[::2], found[1::2], strict=True):
            if layer.flipped:
                a, b = b.mT, a.mT
            wrapper = f"base_model.model.{path}" + ".base_layer" * (name == layer.innermost)
            tensors[f"{wrapper}.lora_A.weight"] = a.flatten(0, 1).contiguous()
            tensors[f"{wrapper}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1).contiguous()
            target, rank = f"{path}.{name}", a.shape[1]
            alpha = layer.scale * rank
            ranks[target] = rank
            alphas[target] = round(alpha) if round(alpha) / rank == layer.scale else alpha
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(key): its for key, its in ranks.items() if its != rank},
        "alpha_pattern": {re.escape(key): its for key, its in alphas.items() if its != alpha},
        "target_modules": [],
        "target_parameters": list(ranks),
    }
    contents = {
        WEIGHTS_FILE: save(tensors, {"format": "pt"} | metadata),
        CONFIG_FILE: json.dumps(config, indent=2).encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".adapters-") as draft:
        for name, content in contents.items():
            Path(draft, name).write_bytes(content)
        for name in contents:
            Path(draft, name).replace(folder / name)


def warn_of_unsaved_adapters(model: nn.Module) -> None:
    """For a save that holds only PEFT's own adapters."""
    if adapted := adapted_experts(model):
        warnings.warn(
            f"PEFT saves only its own adapters, and not those that add_lora gave {min(adapted)}; "
            "write these to another folder with moe_layer.export_adapters, or adapt the experts "
            "with PEFT's target_parameters instead",
            stacklevel=3,
        )
