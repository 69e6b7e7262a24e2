"""What `freeze` leaves on a module: its packed weights, and the care that they are never stale."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..engine.pack_cache import WeightSnapshot, all_match
from ..kernels import PackedWeights, select
from ..sharding.discovery import PACK, ExpertsAccessor, accessor_of, refuse_bypass
from ..torch_support import eager_only, is_dtensor, is_tracing, parameter_slots, storage_of

_FEW_ROUTES = 1024


@torch.library.custom_op("moe_layer::is_fresh", mutates_args=())
def _is_fresh(weight: Tensor, source: Tensor, version: Tensor, seen: Tensor | None) -> Tensor:
    snapshot = WeightSnapshot.of(source)._replace(version=int(version), seen=seen)
    return torch.tensor(snapshot.matches(weight), device="cpu")


@_is_fresh.register_fake
def _(*_: Tensor | None) -> Tensor:
    return torch.empty((), dtype=torch.bool, device="cpu")


class Int8Pack(nn.Module):
    """The int8 copies of frozen experts' two projections, as a child of the experts' module.

    It packs them again whenever the float weights change. After a release it holds the only copy,
    and stands in for the float weights in state dicts. The packs are no buffers, so that no wrapper
    casts, saves or broadcasts them; this is a module so that they follow a move to another device.
    """

    def __init__(self, accessor: ExpertsAccessor) -> None:
        super().__init__()
        module = accessor.module
        self._release = False
        self._options = accessor.options
        self._packs: list[PackedWeights] = []  # none, once they may be stale
        self._snapshots: list[WeightSnapshot] = []
        self._versions: list[Tensor] = []  # the snapshots', as tensors: no recompilation
        self._emptied: list[nn.Parameter] = []  # while released
        base = [*accessor.names, *(f"{name}_bias" for name in accessor.names)]
        tensors = {name: getattr(module, name, None) for name in base}
        self._trained = [name for name, t in tensors.items() if t is not None and t.requires_grad]
        self._hooks: list[RemovableHandle] = [
            module.register_forward_pre_hook(_before_forward),
            module.register_state_dict_post_hook(_after_reading),
            module.register_load_state_dict_pre_hook(_before_loading),
            module.register_load_state_dict_post_hook(_after_loading),
        ]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_stamps" in state:  # as version 0.1.0 pickled them
            state["_snapshots"] = state.pop("_stamps")
        super().__setstate__(state)

    @property
    def released_parameters(self) -> list[nn.Parameter]:
        """The projections' parameters, without their memory, while they are released."""
        return self._emptied

    def extra_repr(self) -> str:
        return f"released={self._release}"

    def freeze(self, accessor: ExpertsAccessor, release: bool) -> None:
        self.restore(accessor)
        for name in (*self._trained, *accessor.names):
            parameter = getattr(accessor.module, name)
            parameter.requires_grad_(False).grad = None
        self._release = release or self._release
        self.renew(accessor)

    def end_release(self, accessor: ExpertsAccessor) -> None:
        """Gives the float weights back to stay. The caller renews the packs."""
        self.restore(accessor)
        self._release = False

    def thaw(self, accessor: ExpertsAccessor) -> None:
        self.restore(accessor)
        for name in self._trained:
            getattr(accessor.module, name).requires_grad_()
        for hook in self._hooks:
            hook.remove()

    def read(self, accessor: ExpertsAccessor) -> list[PackedWeights]:
        """Packs that match the module's weights, or none if it must use those themselves."""
        if self._emptied:
            if accessor.options.precision == "float":
                raise RuntimeError("released weights can only run in int8; call moe_layer.thaw")
            if not is_tracing() and not self._suits(accessor):
                self.restore(accessor)
                self.renew(accessor)
            return self._packs
        weights = self._frozen_weights(accessor)
        if not weights:
            return []
        if is_tracing() and is_dtensor(weights[0]):
            return self._fresh_packs_eagerly(accessor, weights)  # no operator sees their versions
        if is_tracing() and self._snapshots:
            return [
                replace(pack, fresh=_is_fresh(w, s.source, version, s.seen))
                for pack, w, s, version in zip(
                    self._packs, weights, self._snapshots, self._versions, strict=True
                )
            ]
        return self._fresh_packs(accessor, weights)

    def _fresh_packs(self, accessor: ExpertsAccessor, weights: list[Tensor]) -> list[PackedWeights]:
        if not (all_match(self._snapshots, weights) and self._suits(accessor)):
            self.renew(accessor)
        return self._packs

    _fresh_packs_eagerly = eager_only(_fresh_packs)

    def infer(
        self, accessor: ExpertsAccessor, x: Tensor, expert_ids: Tensor, probs: Tensor
    ) -> Tensor | None:
        """The inference fast path: one native call, for a few tokens that need no gradients. It
        returns None for whatever is unusual. That is left to the general path, and its errors."""
        module = accessor.module
        if (
            accessor.transport.size > 1
            or accessor.options.batch_invariant  # the fast path sums by expert
            or any(type(tensor) is not Tensor for tensor in (x, expert_ids, probs))
            or (torch.is_grad_enabled() and (x.requires_grad or probs.requires_grad))
            or torch.is_autocast_enabled("cpu")
            or not (x.is_cpu and 0 < expert_ids.numel() <= _FEW_ROUTES)
            or any(
                name not in accessor.names
                for name, p in parameter_slots(module).items()
                if p is not None
            )
        ):
            return None
        packs = self.read(accessor)
        if not packs or packs[0].dtype != x.dtype:
            return None
        kernels = select(accessor.options.backend, x.device, x.dtype)
        with suppress(TypeError, ValueError, BufferError):
            return kernels.infer(x, expert_ids, probs, packs, accessor.activation)
        return None

    def _frozen_weights(self, accessor: ExpertsAccessor) -> list[Tensor]:
        """The parameters to pack: none if they are being trained, or computed for each call."""
        slots = parameter_slots(accessor.module)
        found: list[Any] = [slots.get(name) for name in accessor.names]
        gathered = accessor.under_fsdp and not self._release
        if gathered or any(w is None or w.requires_grad for w in found):
            self._packs, self._snapshots = [], []
            return []
        return found if accessor.options.precision != "float" else []

    def _suits(self, accessor: ExpertsAccessor) -> bool:
        """Whether the packs are for the kernels and the options that will run."""
        if not self._packs:
            return False
        pack, options = self._packs[0], accessor.options
        kernels = options.kernels(pack.values.device, pack.dtype)
        wanted = kernels.description, options.rotate, accessor.activation.gated
        return (pack.layout, pack.rotated, pack.gated) == wanted

    @eager_only
    @torch.inference_mode(False)
    @torch.no_grad()
    def renew(self, accessor: ExpertsAccessor) -> None:
        """Packs the module's float weights, and releases them if that was asked for."""
        weights, options = self._frozen_weights(accessor), accessor.options
        # Rounding twice would add to the error, so values that came out of a pack keep that pack.
        kept = self._packs if self._release and self._suits(accessor) else []
        self._packs, self._snapshots = [], []
        packs = []  # shown only when complete, since another thread may be in a forward pass
        for index, weight in enumerate(weights):
            matrices = accessor.upright(weight.detach())
            if kept and all(map(torch.equal, _unpacked(kept[index]), matrices)):
                pack = kept[index]
            else:
                kernels = options.kernels(weight.device, weight.dtype)
                is_gate_up = index == 0
                pack = kernels.pack(
                    matrices, options.rotate, accessor.activation.gated and is_gate_up
                )
            packs.append(pack if self._release else replace(pack, source=matrices))
        self._packs = packs
        if self._release and weights:
            self.release(accessor)
        else:
            self._snapshots = [WeightSnapshot.of(weight) for weight in weights]
            self._versions = [
                torch.tensor(snapshot.version, device="cpu") for snapshot in self._snapshots
            ]

    def release(self, accessor: ExpertsAccessor) -> None:
        """The parameters are put aside and not dropped, since an optimizer may hold them."""
        self._emptied = [parameter_slots(accessor.module)[name] for name in accessor.names]
        for name, parameter in zip(accessor.names, self._emptied, strict=True):
            storage_of(parameter).data = storage_of(parameter).new_empty(0)
            parameter_slots(accessor.module)[name] = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def restore(self, accessor: ExpertsAccessor) -> None:
        """Gives released parameters back, with the values of the packs."""
        for name, parameter, pack in zip(accessor.names, self._emptied, self._packs, strict=False):
            values = _as_stored(accessor, pack)
            if parameter.device == values.device:
                storage_of(parameter).data = values
            else:
                parameter = nn.Parameter(values, requires_grad=False)
            parameter_slots(accessor.module)[name] = parameter
        self._emptied = []

    @torch.inference_mode(False)
    @torch.no_grad()
    def released_weights(self, accessor: ExpertsAccessor) -> dict[str, Tensor]:
        """What `restore` would give back, as new tensors. Nothing of the module changes."""
        weights = {}
        for name, parameter, pack in zip(accessor.names, self._emptied, self._packs, strict=False):
            values = _as_stored(accessor, pack)
            weights[name] = (
                _placed_like(parameter, values) if parameter.device == values.device else values
            )
        return weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for index, pack in enumerate(self._packs):
            moved = fn(pack.scales.new_empty(0, dtype=pack.dtype))
            if (moved.device, moved.dtype) == (pack.scales.device, pack.dtype):
                continue
            if not self._emptied:
                self._packs, self._snapshots = [], []
                break
            if moved.device != pack.scales.device:
                floats = torch.stack([matrix.to(moved.device) for matrix in _unpacked(pack)])
                kernels = self._options.kernels(moved.device, moved.dtype)
                pack = kernels.pack(floats, pack.rotated, pack.gated)
            self._packs[index] = replace(pack, dtype=moved.dtype)
        return self


def _unpacked(pack: PackedWeights) -> Iterator[Tensor]:
    """Each expert's matrix."""
    family: Any = pack.backend
    kernels = select(family, pack.values.device, torch.float32)
    for expert in range(len(pack)):
        yield kernels.dequantize(kernels.unpack(pack, expert), torch.float32).to(pack.dtype)


def _as_stored(accessor: ExpertsAccessor, pack: PackedWeights) -> Tensor:
    """The pack's values, in the layout of the parameter that it was made from."""
    experts, *matrix = pack.shape
    if accessor.transposed:
        matrix.reverse()
    shape = [experts, *matrix] if accessor.stacked else matrix
    values = pack.scales.new_empty(shape, dtype=pack.dtype)
    for place, unpacked in zip(accessor.upright(values), _unpacked(pack), strict=True):
        place.copy_(unpacked)
    return values


def _placed_like(parameter: Tensor, values: Tensor) -> Tensor:
    if not is_dtensor(parameter):
        return values
    mesh, placements = parameter.device_mesh, parameter.placements
    return type(parameter).from_local(
        values, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def _parts(module: nn.Module) -> tuple[Int8Pack, ExpertsAccessor]:
    accessor = accessor_of(module)
    assert accessor is not None
    return getattr(module, PACK), accessor


def _before_forward(module: nn.Module, arguments: object) -> None:
    if getattr(module, PACK).released_parameters:
        refuse_bypass(module, arguments)


def _before_reading(module: nn.Module, *_: object) -> None:
    """Does nothing. Modules that version 0.1.0 pickled name it among their hooks."""


def _before_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    pack, accessor = _parts(module)
    pack.restore(accessor)
    # With `assign`, the module would adopt another model's parameter, and a release would empty it.
    for key in (prefix + name for name in accessor.names):
        if isinstance(state.get(key), nn.Parameter):
            state[key] = state[key].detach()


def _after_reading(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    pack, accessor = _parts(module)
    if not pack._release:
        return
    # The module's entries are the last. Its parameters come first among them, in their order.
    keys = [*takewhile(lambda key: key.startswith(prefix), reversed(state))]
    entries = {key: state.pop(key) for key in reversed(keys)}
    # A load that broke off left the weights in place, for the next call to empty them.
    entries |= {k: entries[k].detach() for n in accessor.names if (k := prefix + n) in entries}
    entries |= {prefix + name: w for name, w in pack.released_weights(accessor).items()}
    state.update(
        {k: entries.pop(k) for n in parameter_slots(module) if (k := prefix + n) in entries}
    )
    state.update(entries)


def _after_loading(module: nn.Module, _: object) -> None:
    pack, accessor = _parts(module)
    pack.renew(accessor)
