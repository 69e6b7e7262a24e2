"""What `freeze` leaves on a module: its packed weights, and the care that they are never stale."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..engine.pack_cache import WeightSnapshot, all_match
from ..kernels import PackedWeights, repacking, select
from ..sharding.discovery import PACK, ExpertsAccessor, accessor_of, refuse_bypass
from ..torch_support import eager_only, is_dtensor, is_tracing, local, parameter_slots, storage_of
from .released_weight import ReleasedWeight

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

    @property
    def is_blank(self) -> bool:
        """Whether weights were released on the meta device, and are still to be loaded."""
        return bool(self._emptied) and repacking.is_blank(self._packs[0])

    def extra_repr(self) -> str:
        return f"released={self._release}"

    def freeze(
        self, accessor: ExpertsAccessor, release: bool, ready: Mapping[str, PackedWeights]
    ) -> None:
        for name in (*self._trained, *accessor.names):
            if (parameter := getattr(accessor.module, name)) is not None:
                parameter.requires_grad_(False).grad = None
        self._release = release or self._release
        self.renew(accessor, ready)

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
            if not is_tracing() and not self.is_blank and not self._suits(accessor):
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
    def renew(
        self, accessor: ExpertsAccessor, ready: Mapping[str, PackedWeights] | None = None
    ) -> None:
        """Packs the module's float weights, and releases them if that was asked for. Weights that
        are released keep their int8 values, unless `rotate` has changed. Those that have a pack in
        `ready`, under their name, are not read."""
        options = accessor.options
        if self._emptied:
            if self.is_blank:
                return
            if all(pack.rotated == options.rotate for pack in self._packs):
                self._packs = [
                    _repacked(accessor, index, pack, pack.values.device, pack.dtype)
                    for index, pack in enumerate(self._packs)
                ]
                return
            self.restore(accessor)
        weights = self._frozen_weights(accessor)
        kept = self._packs if self._release else []
        self._packs, self._snapshots = [], []
        packs = []  # shown only when complete, since another thread may be in a forward pass
        for index, weight in enumerate(weights):
            matrices, gated = accessor.upright(weight.detach()), _is_gated(accessor, index)
            device, dtype = weight.device, weight.dtype
            if ready and accessor.names[index] in ready:
                pack = ready[accessor.names[index]]
            elif self._release and weight.is_meta:
                pack = repacking.blank_pack(matrices.shape, dtype, device, options.rotate, gated)
            elif kept and _came_from(kept[index], matrices, options.rotate):
                pack = _repacked(accessor, index, kept[index], device, dtype)
            else:
                pack = options.kernels(device, dtype).pack(matrices, options.rotate, gated)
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
        for name, weight in self.released_weights(accessor).items():
            parameter, values = weight.parameter, weight.floats()
            if storage_of(parameter).device == local(values).device:
                storage_of(parameter).data = local(values)
            else:
                parameter = nn.Parameter(values, requires_grad=False)
            parameter_slots(accessor.module)[name] = parameter
        self._emptied = []

    def released_weights(self, accessor: ExpertsAccessor) -> dict[str, ReleasedWeight]:
        """By the parameters' names. There are none unless they are released."""
        found = zip(accessor.names, self._emptied, self._packs, strict=False)
        return {name: ReleasedWeight(accessor, parameter, pack) for name, parameter, pack in found}

    @torch.inference_mode(False)
    def adopt(self, accessor: ExpertsAccessor, name: str, weight: ReleasedWeight) -> None:
        """Puts other values in the place of a released weight's."""
        index = accessor.names.index(name)
        old = self._packs[index]
        self._packs[index] = _repacked(accessor, index, weight.pack, old.values.device, old.dtype)

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for index, pack in enumerate(self._packs):
            moved = fn(pack.scales.new_empty(0, dtype=pack.dtype))
            device, dtype = moved.device, moved.dtype
            if (device, dtype) == (pack.scales.device, pack.dtype):
                continue
            if not self._emptied:
                self._packs, self._snapshots = [], []
                break
            if moved.is_meta or repacking.is_blank(pack):
                pack = repacking.blank_pack(pack.shape, dtype, device, pack.rotated, pack.gated)
            elif device != pack.scales.device:
                kernels = self._options.kernels(device, dtype)
                pack = repacking.repacked(pack, kernels, device, dtype, pack.gated)
            self._packs[index] = replace(pack, dtype=dtype)
        return self


def _is_gated(accessor: ExpertsAccessor, projection: int) -> bool:
    return accessor.activation.gated and projection == 0


def _repacked(
    accessor: ExpertsAccessor,
    projection: int,
    pack: PackedWeights,
    device: torch.device,
    dtype: torch.dtype,
) -> PackedWeights:
    kernels = accessor.options.kernels(device, dtype)
    return repacking.repacked(pack, kernels, device, dtype, _is_gated(accessor, projection))


def _came_from(pack: PackedWeights, matrices: Tensor, rotate: bool) -> bool:
    """Rounding twice would add to the error, so values that came out of a pack keep that pack."""
    return (
        not repacking.is_blank(pack)
        and (pack.rotated, pack.shape, pack.values.device)
        == (rotate, matrices.shape, matrices.device)
        and all(map(torch.equal, repacking.float_matrices(pack), matrices))
    )


def _parts(module: nn.Module) -> tuple[Int8Pack, ExpertsAccessor]:
    accessor = accessor_of(module)
    assert accessor is not None
    return getattr(module, PACK), accessor


def _before_forward(module: nn.Module, arguments: object) -> None:
    pack = getattr(module, PACK)
    if pack.released_parameters:
        refuse_bypass(module, arguments)
        if pack.is_blank and not pack._packs[0].values.is_meta:
            raise RuntimeError(
                f"{type(module).__name__} was released on the meta device, and has no weights "
                "yet; load them with moe_layer.checkpoint.load or load_state_dict"
            )


def _before_reading(module: nn.Module, *_: object) -> None:
    """Does nothing. Modules that version 0.1.0 pickled name it among their hooks."""


def _before_loading(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    _metadata: object,
    _strict: bool,
    missing_keys: list[str],
    *_: object,
) -> None:
    pack, accessor = _parts(module)
    keys = {name: prefix + name for name in accessor.names}
    given = [state[key] for key in keys.values() if key in state]
    if pack.released_parameters and all(isinstance(value, ReleasedWeight) for value in given):
        for name, key in keys.items():
            if key in state:
                pack.adopt(accessor, name, state.pop(key))
            else:
                missing_keys.append(key)
        return
    pack.restore(accessor)
    # With `assign`, the module would adopt another model's parameter, and a release would empty it.
    for key in keys.values():
        if isinstance(state.get(key), nn.Parameter):
            state[key] = state[key].detach()


def _after_reading(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    pack, accessor = _parts(module)
    if not pack._release:
        return
    # The module's entries are the last. Its parameters come first among them, in their order.
    keys = [*takewhile(lambda key: key.startswith(prefix), reversed(state))]
    entries = {key: state.pop(key) for key in reversed(keys)}
    # A load that broke off left the weights in place, for the next call to empty them.
    entries |= {k: entries[k].detach() for n in accessor.names if (k := prefix + n) in entries}
    released = pack.released_weights(accessor)
    entries |= {prefix + name: weight.state_dict_entry() for name, weight in released.items()}
    state.update(
        {k: entries.pop(k) for n in parameter_slots(module) if (k := prefix + n) in entries}
    )
    state.update(entries)


def _after_loading(module: nn.Module, _: object) -> None:
    pack, accessor = _parts(module)
    pack.renew(accessor)
