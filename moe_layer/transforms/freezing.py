"""Packing experts' weights in int8 once, for inference or under adapters."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from .. import checks
from ..kernels import PackedWeights
from ..sharding import outside_fsdp
from ..sharding.discovery import PACK, ExpertsAccessor, experts_in, refuse_megatrons_wrappers
from ..torch_support import parameter_slots
from .frozen_pack import Int8Pack
from .separate_pack import SeparatePack


def freeze(model: nn.Module, *, release: bool = False) -> None:
    """Stops training the model's int8 experts, and packs their weights once for all later calls.

    Args:
        release: also frees the float weights, and sets their attributes to None. Backward,
            `state_dict` and `thaw` then work from the int8 values. The model may be on the meta
            device: call `to_empty` next, and load it.
    """
    checks.flag("release", release)
    take_from_fsdp(model)
    freeze_with(model, {}, release)


def take_from_fsdp(model: nn.Module) -> None:
    """transformers applies FSDP while it loads, so its experts cannot have been frozen before."""
    for _, accessor in experts_in(model):
        if runs_int8(accessor) and outside_fsdp.has_own_fsdp(accessor.module):
            outside_fsdp.leave_fsdp(accessor.module)


def freeze_with(
    model: nn.Module, ready: Mapping[nn.Module, Mapping[str, PackedWeights]], release: bool
) -> None:
    """`freeze`, where some weights have been packed already: by their module and name."""
    for accessor in packable(model, release):
        module = accessor.module
        if not hasattr(module, PACK):
            kind = SeparatePack if accessor.library == "Megatron" else Int8Pack
            module.add_module(PACK, kind(accessor))
        getattr(module, PACK).freeze(accessor, release, ready.get(module, {}))


def runs_int8(accessor: ExpertsAccessor) -> bool:
    return accessor.options.int8.forward and not accessor.bypassed


def packable(model: nn.Module, release: bool) -> list[ExpertsAccessor]:
    """The experts that `freeze` packs. Raises if there are none, or if any cannot be packed."""
    refuse_megatrons_wrappers(model, "freeze")
    accessors = [accessor for _, accessor in experts_in(model) if runs_int8(accessor)]
    if not accessors:
        raise ValueError(
            "freeze found no int8 experts: it needs a MoELayer, MoEExperts, a Megatron model from "
            'use_moe_layer, or a transformers model with experts_implementation="moe_layer"'
        )
    for accessor in accessors:
        _check_packable(accessor, release)
    if release:
        _check_unshared(model, accessors)
    return accessors


def thaw(model: nn.Module) -> None:
    """Undoes `freeze`. Weights that were released come back with their int8 rounding."""
    if any(hasattr(a.module, PACK) for _, a in experts_in(model)):
        refuse_megatrons_wrappers(model, "thaw")
    for _, accessor in list(experts_in(model)):
        if hasattr(accessor.module, PACK):
            getattr(accessor.module, PACK).thaw(accessor)
            delattr(accessor.module, PACK)


@contextmanager
def editing(accessor: ExpertsAccessor) -> Iterator[None]:
    """Inside, the module has its float weights. A pack is renewed from them afterwards. They are
    not released again, since int8 would round a small edit away."""
    pack = getattr(accessor.module, PACK, None)
    if pack is not None:
        pack.end_release(accessor)
    try:
        yield
    finally:
        if pack is not None:
            pack.renew(accessor)


def _check_packable(accessor: ExpertsAccessor, release: bool) -> None:
    kind = type(accessor.module).__name__
    if accessor.library == "Megatron":
        if release:
            raise ValueError(
                "Megatron's checkpoints read and write the experts' float weights in place, so "
                "those cannot be released; freeze with release=False"
            )
        return
    if accessor.under_fsdp:
        raise ValueError(
            f"{kind} is under FSDP, which gathers its weights anew in each pass; "
            "freeze with release=True before fully_shard"
        )
    for name in accessor.names:
        if name not in parameter_slots(accessor.module):
            raise ValueError(
                f"{kind}.{name} is computed by a parametrization, so it cannot be packed"
            )
        parameter = parameter_slots(accessor.module)[name]
        if parameter is not None and parameter.is_meta and not release:
            raise ValueError(
                f"{kind}.{name} is on the meta device; load the weights before freezing, or "
                "freeze with release=True and load them afterwards"
            )


def _check_unshared(model: nn.Module, accessors: list[ExpertsAccessor]) -> None:
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for accessor in accessors:
        for name in accessor.names:
            if uses[parameter_slots(accessor.module)[name]] > 1:
                raise ValueError(f"{name} is tied to another module's, so it cannot be released")
