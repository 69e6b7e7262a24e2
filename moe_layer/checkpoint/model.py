"""A model's state under names that no wrapper changes."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .. import checks
from ..comm.transport import GroupTransport
from ..sharding.discovery import ADAPTER_SCALE, find_experts
from ..sharding.labels import unlabelled
from ..sharding.local_shard import LocalShard, local_shard
from ..torch_support import WRAPPED_MODULE_NAMES, is_dtensor, local
from ..transforms.released_weight import ReleasedWeight, without_floats
from .errors import CheckpointError

MODEL = "model/"  # begins the stored names of its tensors
_Module = TypeVar("_Module", bound=nn.Module)


def is_dense(value: object) -> bool:
    """Whether it is an ordinary tensor, or a DTensor of those."""
    if not isinstance(value, Tensor):
        return False
    return type(local(value.detach())) is Tensor and value.layout == torch.strided


def blank_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Room on the host, where a load waits until all of it is known to be good."""
    if is_dtensor(tensor) and _is_scattered(tensor):
        raise CheckpointError(
            f"a DTensor with the placements {tensor.placements} holds separate pieces on each "
            "rank, which cannot be loaded; load the model before tensor parallelism cuts it up"
        )
    return torch.empty_like(tensor.detach(), device="cpu", dtype=dtype)


def _is_scattered(tensor: Any) -> bool:
    """A strided shard is one block only if later axes of the mesh make up its split factor."""
    cuts = list(zip(tensor.placements, tensor.device_mesh.shape, strict=True))
    for axis, (place, ranks) in enumerate(cuts):
        if ranks > 1 and hasattr(place, "split_factor"):
            later = (n for other, n in cuts[axis + 1 :] if getattr(other, "dim", None) == place.dim)
            if place.split_factor > math.prod(later):
                return True
    return False


class ModelState:
    """A model's state dict, with each tensor's place among the ranks.

    `tensors` are those that can be stored in shards, and `others` is the rest. `experts` are the
    model's `MoEExperts`. `released` weights stay in int8, and are meta tensors in `tensors`.
    """

    def __init__(self, model: nn.Module) -> None:
        checks.module("model", model)
        self._model = model
        self._parallel = {
            tuple(_parts(name))
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, DistributedDataParallel | DataParallel)
        }
        # A wrapper may pass on its module's attributes. That module comes later under the same
        # name, and so takes its place.
        found = {self._plain(path): each for path, each in find_experts(model).items()}
        self.experts = {n: a for n, a in found.items() if a.library == "moe_layer" and a.stacked}
        self.megatron_layers = {n: a for n, a in found.items() if a.library == "Megatron"}
        for name, layer in self.megatron_layers.items():
            if layer.is_sharded:
                raise CheckpointError(
                    f"Megatron has split {name or 'the layer'} over ranks, and only it knows where "
                    "the parts belong; use megatron.core.dist_checkpointing with the model's "
                    "sharded_state_dict()"
                )
        self._adapted = {n: a.module for n, a in found.items() if hasattr(a.module, ADAPTER_SCALE)}
        # This comes before any look at the parameters, since it makes FSDP reshard them.
        with without_floats():
            self._state_dict = model.state_dict()
        self.released: dict[str, ReleasedWeight] = {}
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, object] = {}
        for key, value in self._state_dict.items():
            name, value = self._plain(key), unlabelled(value)
            held = value.pack.values if isinstance(value, ReleasedWeight) else value
            if isinstance(held, Tensor) and held.is_meta:
                raise CheckpointError(f"{name} is on the meta device; call to_empty first")
            if isinstance(value, ReleasedWeight):
                self.released[name], self.tensors[name] = value, value.on_meta()
            elif is_dense(value) and not name.endswith("_extra_state"):
                self.tensors[name] = value
            elif isinstance(value, Tensor) and self.is_split(name, value):
                raise CheckpointError(f"{name} is spread over ranks, but is no ordinary tensor")
            else:
                self.others[name] = value

    def modules(self, kind: type[_Module]) -> dict[str, _Module]:
        found = self._model.named_modules(remove_duplicate=False)
        return {self._plain(name): module for name, module in found if isinstance(module, kind)}

    def buffers(self) -> dict[str, bool]:
        """By name: whether it is a running statistic, which each rank gathers for itself."""
        return {
            f"{prefix}.{name}".removeprefix("."): bool(
                getattr(module, "track_running_stats", False)
            )
            for prefix, module in self.modules(nn.Module).items()
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        }

    def lora_scales(self) -> dict[str, float]:
        """Each adapted module's alpha / rank, which no state dict holds."""
        return {name: float(getattr(m, ADAPTER_SCALE)) for name, m in self._adapted.items()}

    def load_lora_scales(self, scales: Mapping[str, float]) -> None:
        for name, scale in scales.items():
            setattr(self._adapted[name], ADAPTER_SCALE, scale)

    def parameter_names(self) -> dict[Tensor, str]:
        return {parameter: self._plain(name) for name, parameter in self._model.named_parameters()}

    def across_experts(self, name: str) -> GroupTransport | None:
        """The ranks that shard this tensor's first axis, if it belongs to experts."""
        while name:
            name = name.rpartition(".")[0]
            if name in self.experts:
                return self.experts[name].transport
        return None

    def is_split(self, name: str, tensor: Tensor) -> bool:
        transport = self.across_experts(name)
        return is_dtensor(tensor) or (transport is not None and transport.size > 1)

    def shard(self, name: str, tensor: Tensor) -> LocalShard:
        """Of a tensor that is laid out as the one called `name`."""
        return local_shard(tensor, self.across_experts(name))

    def load(self, values: Mapping[str, Any]) -> None:
        """Goes through `load_state_dict`, since what a state dict holds may be copies. Names that
        are left out keep their values. A released weight's value is a `ReleasedWeight`."""
        complete = values.keys() == {*self.tensors, *self.others}
        for key in list(self._state_dict):
            if (name := self._plain(key)) in values:
                self._state_dict[key] = values[name]
            else:
                del self._state_dict[key]
        self._model.load_state_dict(self._state_dict, strict=complete)

    def _plain(self, name: str) -> str:
        parts = _parts(name)
        return ".".join(p for i, p in enumerate(parts) if tuple(parts[:i]) not in self._parallel)


def _parts(name: str) -> list[str]:
    return [part for part in name.split(".") if part and part not in WRAPPED_MODULE_NAMES]
