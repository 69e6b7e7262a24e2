"""Warning of experts that moe_layer was asked to run, and does not.

transformers accepts any registered `experts_implementation` for any model, and has no hook for
this check. So it follows the three methods after which a model's experts can be other ones. The
experts that it does run get their load counters there.
"""

import traceback
import warnings
from collections.abc import Iterable
from functools import wraps
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from ...sharding.discovery import accessor_of
from ...sharding.load import LOAD, load_of
from . import llama4
from .experts import find_accessor, is_ours

_their_post_init = PreTrainedModel.post_init
_their_setter = PreTrainedModel.set_experts_implementation
_their_postprocess = HfQuantizer.postprocess_model


def install() -> None:
    PreTrainedModel.post_init = _post_init
    PreTrainedModel.set_experts_implementation = _set_experts_implementation
    HfQuantizer.postprocess_model = _postprocess_model


@wraps(_their_post_init)
def _post_init(self: Any) -> None:
    _their_post_init(self)
    names = _configured(self)
    if any(map(is_ours, names)) and not _is_part_of_another(self):
        _start_counting(self)
        _warn_of_others(self, names)


@wraps(_their_setter)
def _set_experts_implementation(self: Any, experts_implementation: str | dict[str, str]) -> None:
    _their_setter(self, experts_implementation)
    llama4.adopt(self)
    _start_counting(self)
    asked = experts_implementation
    _warn_of_others(self, asked.values() if isinstance(asked, dict) else [asked])


@wraps(_their_postprocess)
def _postprocess_model(self: Any, model: Any, **options: Any) -> Any:
    result = _their_postprocess(self, model, **options)
    _warn_of_others(model, _configured(model))
    return result


def _start_counting(model: nn.Module) -> None:
    """Left to the first call, it would make torch.compile trace the model twice."""
    for accessor in map(find_accessor, model.modules()):
        if accessor is not None and not accessor.bypassed and not hasattr(accessor.module, LOAD):
            load_of(accessor.module, accessor.module.num_experts)


def _configured(model: Any) -> list[str | None]:
    """The names in a model's config and in those of its parts."""
    parts: list[Any] = [getattr(model.config, key, None) for key in model.config.sub_configs]
    configs = model.config, *parts
    return [c._experts_implementation for c in configs if hasattr(c, "_experts_implementation")]


def _is_part_of_another(model: nn.Module) -> bool:
    """Whether another model's constructor is building this one. A vision tower needs no experts."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    builders = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "__init__")
    return any(isinstance(each, PreTrainedModel) and each is not model for each in builders)


def _warn_of_others(model: nn.Module, asked: Iterable[str | None]) -> None:
    names = list(asked)
    ours = [name for name in names if is_ours(name)]
    if not ours:
        return
    # Where parts of the model were given different names, other experts are no surprise.
    others = _other_experts(model) if len(ours) == len(names) else []
    if not _runs_any(model):
        found = "has no experts that moe_layer can run"
        found += f" (it has {', '.join(others)})" if others else ""
    elif others:
        found = f"has experts that moe_layer does not run ({', '.join(others)})"
    else:
        return
    remedy = "Leave the option out, or build such experts as a moe_layer.MoELayer"
    if any(accessor and accessor.bypassed for accessor in map(find_accessor, model.modules())):
        remedy = "The name did not reach their config; give it to from_pretrained"
    warnings.warn(
        f"experts_implementation={ours[0]!r} was asked for, but {type(model).__name__} {found}. "
        f"transformers' own code runs instead. {remedy}",
        stacklevel=3,
    )


def _runs_any(model: nn.Module) -> bool:
    accessors = map(accessor_of, model.modules())
    return any(accessor is not None and not accessor.bypassed for accessor in accessors)


def _other_experts(model: nn.Module) -> list[str]:
    """The classes of modules that are named like routed experts, and that moe_layer leaves be."""
    return sorted(
        {
            type(module).__name__
            for path, module in model.named_modules()
            if (path.endswith(".experts") or type(module).__name__.endswith("Experts"))
            and "shared" not in path.rpartition(".")[2]
            and not _runs_any(module)
        }
    )
