"""The names by which models that earlier releases pickled whole refer to this package."""

import sys
from types import ModuleType
from typing import Any

from .. import experts, router
from ..engine import options, pack_cache
from ..sharding import discovery
from ..transforms import frozen_pack, merge_swiglu
from . import errors, layout


class _OptionsWithActivation:
    """Version 0.1.0 kept the activation among the options, in fourth place."""

    def __new__(cls, *fields: Any) -> Any:
        return options.Options(*fields[:3], *fields[4:])


def _module(name: str, **contents: object) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents)
    return module


_MOVED = {
    "checkpoint._errors": errors,
    "checkpoint._layout": layout,
    "counters": router,
    "dense": merge_swiglu,
    "functional._options": _module("_options", Options=_OptionsWithActivation),
    "holder": discovery,
    "int8_pack": frozen_pack,
    "stamp": _module("stamp", Stamp=pack_cache.WeightSnapshot),
}
sys.modules.update({f"moe_layer.{name}": module for name, module in _MOVED.items()})
vars(experts).setdefault("Experts", experts.MoEExperts)
