"""Plain state dicts, which hold all experts in a layout of their own."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import checks
from ..sharding.local_shard import LocalShard
from ..torch_support import is_dtensor
from .errors import CheckpointError, check_names, check_shape, listed
from .layout import ExpertLayout, Part, parts_of
from .model import ModelState, blank_like


class _Translation:
    """Where each of a model's tensors lies in a state dict of some layout."""

    def __init__(self, model: nn.Module, layout: ExpertLayout) -> None:
        if not isinstance(layout, ExpertLayout):
            raise TypeError(f"layout must be an ExpertLayout, got {layout!r}")
        self.state = state = ModelState(model)
        self._stacked = layout.stacked
        self.parts: dict[str, list[Part]] = {}  # of the tensors that are rearranged
        self.shapes: dict[str, tuple[int, ...]] = {}  # by the state dict's keys
        for name, tensor in state.tensors.items():
            shape, (owner, _, attribute) = state.shard(name, tensor).shape, name.rpartition(".")
            parts = []
            if owner in state.experts and len(shape) > 1:
                gated = state.experts[owner].activation.gated
                parts = parts_of(layout, attribute, shape[1], gated)
            if not parts:
                self.shapes[name] = shape
                continue
            prefix = name.removesuffix(attribute)
            self.parts[name] = [part._replace(key=prefix + part.key) for part in parts]
            for part in self.parts[name]:
                if layout.stacked:
                    self.shapes[part.key] = (shape[0], *part.shape(shape))
                else:
                    self.shapes |= {_key(part, e): part.shape(shape) for e in range(shape[0])}

    def rows(self, state_dict: Mapping[str, Tensor], part: Part, expert: int) -> Tensor:
        """A view of what `state_dict` holds of this part of one expert."""
        found = state_dict[_key(part, expert)]
        return part.view(found[expert] if self._stacked else found)


def _key(part: Part, expert: int) -> str:
    return part.key.replace("{}", str(expert))


@torch.no_grad()
def import_state_dict(
    model: nn.Module, state_dict: Mapping[str, Any], layout: ExpertLayout, *, strict: bool = True
) -> None:
    """Loads this rank's shard of a whole model's state dict, whose experts have this `layout`.

    Without `strict`, other keys than the experts' weights and biases may be missing or spare.
    Nothing is sent. Every rank checks all experts, so ranks that are given the same state dict
    raise the same CheckpointError, before anything has changed.
    """
    checks.flag("strict", strict)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}")
    translation = _Translation(model, layout)
    state = translation.state
    try:
        _check(translation, state_dict, strict)
    except CheckpointError as error:
        raise CheckpointError(f"cannot import this state dict as {layout}: {error}") from None

    values = {name: state_dict[name] for name in state.others if name in state_dict}
    for name, tensor in state.tensors.items():
        if name not in translation.parts and name not in state_dict:
            continue
        if name in state.released:
            matrices = _experts(state.shard(name, tensor), name, translation, state_dict)
            values[name] = state.released[name].with_floats(matrices)
        else:
            values[name] = blank_like(tensor)
            _fill(state.shard(name, values[name]), name, translation, state_dict)
    state.load(values)


def _check(translation: _Translation, state_dict: Mapping[str, Any], strict: bool) -> None:
    state, shapes = translation.state, translation.shapes
    found, wanted = set(state_dict), {*shapes, *state.others}
    optional = {*state.tensors, *state.others} - translation.parts.keys()
    megatrons = tuple(f"{name}.experts.".removeprefix(".") for name in state.megatron_layers)
    optional -= {name for name in state.tensors if name.startswith(megatrons)}
    if not strict:
        wanted -= optional - found
        found = {key for key in found if key in wanted or state.across_experts(key)}
    if found > wanted and (strays := set(filter(state.across_experts, found - wanted))):
        raise CheckpointError(f"it is ambiguous, since the experts also have {listed(strays)}")
    check_names(found, wanted)
    for key in (key for key in shapes if key in found):
        if not isinstance(value := state_dict[key], Tensor) or is_dtensor(value) or value.is_meta:
            raise CheckpointError(f"{key} must be a whole tensor with data")
        check_shape(key, value.shape, shapes[key])
        if key not in optional and not (value.is_floating_point() and value.itemsize > 1):
            raise CheckpointError(f"{key} has dtype {value.dtype}; dequantise it first")


def _fill(
    shard: LocalShard, name: str, translation: _Translation, state_dict: Mapping[str, Any]
) -> None:
    if name not in translation.parts:
        shard.local.copy_(state_dict[name][shard.slices])
        return
    for own, whole in zip(shard.local, _experts(shard, name, translation, state_dict), strict=True):
        own.copy_(whole[shard.slices[1:]])


def _experts(
    shard: LocalShard, name: str, translation: _Translation, state_dict: Mapping[str, Any]
) -> Iterator[Tensor]:
    """The whole of each expert that the shard has a part of, valid until the next."""
    if name not in translation.parts:
        whole = state_dict[name]
        yield from whole[shard.slices[0]] if whole.dim() > 2 else [whole]
        return
    whole = torch.empty(shard.shape[1:], dtype=shard.local.dtype, device="cpu")
    for expert in range(shard.offsets[0], shard.offsets[0] + len(shard.local)):
        for part in translation.parts[name]:
            whole[part.ours] = translation.rows(state_dict, part, expert)
        yield whole


@torch.no_grad()
def export_state_dict(model: nn.Module, layout: ExpertLayout) -> dict[str, Any]:
    """A copy of the whole model's state dict on the CPU, with all experts in this `layout`.

    All ranks call this together, and each gets all of it.
    """
    translation = _Translation(model, layout)
    state = translation.state
    exported: dict[str, Any] = dict(state.others)
    for name, tensor in state.tensors.items():
        own = state.released[name].floats() if name in state.released else tensor
        whole = _gather(state, name, own)
        if name not in translation.parts:
            exported[name] = whole.to("cpu", copy=True)
            continue
        for part in translation.parts[name]:
            for expert, weights in enumerate(whole):
                if (key := _key(part, expert)) not in exported:
                    exported[key] = whole.new_empty(translation.shapes[key], device="cpu")
                translation.rows(exported, part, expert).copy_(weights[part.ours])
    return exported


def _gather(state: ModelState, name: str, tensor: Tensor) -> Tensor:
    if is_dtensor(tensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    transport = state.across_experts(name)
    if transport is None or transport.size == 1 or not tensor.dim():
        return tensor
    whole = tensor.new_empty(state.shard(name, tensor).shape)
    dist.all_gather(list(whole.chunk(transport.size)), tensor.contiguous(), transport.group)
    return whole
