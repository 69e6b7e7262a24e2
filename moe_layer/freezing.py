"""Packing experts' weights in int8 once, for inference or under adapters."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from . import checks
from .holder import PACK, Holder, holders_in
from .int8_pack import Int8Pack


def freeze(model: nn.Module, *, release: bool = False) -> None:
    """Stops training the model's int8 experts, and packs their weights once for all later calls.

    Args:
        release: also frees the float weights, and sets their attributes to None. Backward,
            `state_dict` and `thaw` then work from the int8 values.
    """
    checks.flag("release", release)
    holders = [h for _, h in holders_in(model) if h.options.precision != "float" and not h.bypassed]
    if not holders:
        raise ValueError(
            "freeze found no int8 experts: it needs a MoELayer, or a transformers model with "
            'experts_implementation="moe_layer"'
        )
    for holder in holders:
        _check_packable(holder)
    if release:
        _check_unshared(model, holders)
    for holder in holders:
        if not hasattr(holder.module, PACK):
            holder.module.add_module(PACK, Int8Pack(holder))
        getattr(holder.module, PACK).freeze(holder, release)


def thaw(model: nn.Module) -> None:
    """Undoes `freeze`. Weights that were released come back with their int8 rounding."""
    for _, holder in list(holders_in(model)):
        if hasattr(holder.module, PACK):
            getattr(holder.module, PACK).thaw(holder)
            delattr(holder.module, PACK)


@contextmanager
def editing(holder: Holder) -> Iterator[None]:
    """Inside, the module has its float weights. A pack is renewed from them afterwards. They are
    not released again, since int8 would round a small edit away."""
    pack = getattr(holder.module, PACK, None)
    if pack is not None:
        pack.end_release(holder)
    try:
        yield
    finally:
        if pack is not None:
            pack.renew(holder)


def _check_packable(holder: Holder) -> None:
    kind = type(holder.module).__name__
    if holder.under_fsdp:
        raise ValueError(
            f"{kind} is under FSDP, which gathers its weights anew in each pass; "
            "freeze with release=True before fully_shard"
        )
    for name in holder.names:
        if name not in holder.module._parameters:
            raise ValueError(
                f"{kind}.{name} is computed by a parametrization, so it cannot be packed"
            )
        parameter = holder.module._parameters[name]
        if parameter is not None and parameter.is_meta:
            raise ValueError(
                f"{kind}.{name} is on the meta device; load the weights before freezing"
            )


def _check_unshared(model: nn.Module, holders: list[Holder]) -> None:
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for holder in holders:
        for name in holder.names:
            if uses[holder.module._parameters[name]] > 1:
                raise ValueError(f"{name} is tied to another module's, so it cannot be released")
