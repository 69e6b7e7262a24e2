"""PEFT's `target_parameters` on our low-rank path.

PEFT wraps a module in one `ParamWrapper` for each targeted parameter, which adds its adapter to
the weight for the length of a call. It has no hook to do otherwise, so some of its methods are
wrapped here. They act as before on any module whose experts moe_layer neither runs nor has packed.

Where experts are sharded, every rank holds the adapters of all experts, like any dense parameter,
and uses its own rows. So what PEFT saves and loads does not depend on the number of ranks.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from ...engine.weights import Factors
from ...kernels import sum_dtype
from ...sharding import outside_fsdp
from ...sharding.discovery import PACK, ExpertsAccessor, accessor_of, experts_in
from ...sharding.local_shard import local_shard
from ...torch_support import child, is_dtensor, parameter_slots
from ...transforms.freezing import editing
from ...transforms.released_weight import without_floats
from .export import warn_of_unsaved_adapters

_their_activation = ParamWrapper._activate_lora
_their_parameter = ParamWrapper.get_param
_their_update = ParamWrapper.get_delta_weight
_their_merge = ParamWrapper.merge
_their_unmerge = ParamWrapper.unmerge
_their_injection = BaseTuner.inject_adapter
_their_save = PeftModel.save_pretrained


def install() -> None:
    ParamWrapper._activate_lora = _activate
    ParamWrapper.get_param = _get_param
    ParamWrapper.get_delta_weight = _get_delta_weight
    ParamWrapper.merge = _merge
    ParamWrapper.unmerge = _unmerge
    BaseTuner.inject_adapter = _inject_adapter
    PeftModel.save_pretrained = _save_pretrained


def _accessor(wrapper: Any) -> ExpertsAccessor | None:
    """Of the experts whose projection this wrapper adapts, if they are any concern of ours."""
    accessor = accessor_of(wrapper.get_base_layer())
    if accessor is None or (accessor.bypassed and child(accessor.module, PACK) is None):
        return None
    if wrapper.parameter_name in accessor.names:
        return accessor
    if accessor.is_sharded or _expert_mesh(accessor) is not None:
        raise ValueError(
            f"PEFT would mix different ranks' experts in an adapter on {wrapper.parameter_name}; "
            f"of sharded experts, target only {' and '.join(accessor.names)}"
        )
    return None


def _expert_mesh(accessor: ExpertsAccessor) -> Any:
    """The mesh of transformers' experts under our expert parallelism, or None."""
    is_ours = outside_fsdp.RANKS_PER_BATCH in vars(accessor.module)
    return accessor.base_parameter().device_mesh if is_ours else None


def _stand_ins(accessor: ExpertsAccessor) -> dict[str, Tensor]:
    """For each released weight, a tensor of its shape, dtype and device that takes no memory."""
    pack = child(accessor.module, PACK)
    if pack is None or accessor.library == "Megatron":
        return {}
    return {
        name: weight.pack.scales.new_zeros((), dtype=weight.pack.dtype).expand(
            weight.on_meta().shape
        )
        for name, weight in pack.released_weights(accessor).items()
    }


# Running


@wraps(_their_activation)
def _activate(self: Any, active_adapters: list[str]) -> AbstractContextManager[None]:
    accessor = _accessor(self)
    # Released weights that another implementation is to run make the module itself raise.
    if accessor is None or (accessor.bypassed and not _stand_ins(accessor)):
        return _their_activation(self, active_adapters)
    names = [name for name in active_adapters if name in self.lora_A]
    return accessor.adapted_by([_factors(self, name, accessor) for name in names])


def _factors(wrapper: Any, adapter: str, accessor: ExpertsAccessor) -> Factors:
    """PEFT's update is `left @ right`, in the parameter's layout. That of a single expert's 2D
    weight comes transposed."""
    left, right, scale = wrapper.get_delta_factors(adapter)
    b, a = (right.mT, left.mT) if accessor.transposed or not accessor.stacked else (left, right)
    a, b = (_own_rows(factor.to(sum_dtype(factor.dtype)), accessor) for factor in (a, b))
    return Factors(accessor.names.index(wrapper.parameter_name), a * scale, b)


def _own_rows(factor: Tensor, accessor: ExpertsAccessor) -> Tensor:
    """Other rows get a gradient of zero. Whatever averages a native layer's dense parameters then
    gives the right mean. transformers' FSDP came before PEFT, so there we average them."""
    if (mesh := _expert_mesh(accessor)) is None:
        return factor.chunk(accessor.transport.size)[accessor.transport.rank]
    if factor.requires_grad:
        batches = mesh.size() // getattr(accessor.module, outside_fsdp.RANKS_PER_BATCH)
        over = outside_fsdp.transports(mesh)
        factor.register_hook(partial(outside_fsdp.mean_over_batches, over=over, batches=batches))
    return factor[outside_fsdp.own_experts(mesh, len(factor))]


@wraps(_their_parameter)
def _get_param(self: Any) -> Tensor:
    """PEFT asks this only for the shape of all experts, their dtype and their device."""
    parameter, accessor = _their_parameter(self), _accessor(self)
    if accessor is None:
        return parameter
    if parameter is None:
        parameter = _stand_ins(accessor)[self.parameter_name]
    if accessor.transport.size == 1:
        return parameter
    shape = accessor.module.config.num_experts, *parameter.shape[1:]
    return torch.zeros((), dtype=parameter.dtype, device=parameter.device).expand(shape)


# Adding adapters


@wraps(_their_injection)
def _inject_adapter(
    self: Any, model: nn.Module, adapter_name: str, *rest: Any, **options: Any
) -> None:
    with _showing_released_weights(model):
        _their_injection(self, model, adapter_name, *rest, **options)
    wrappers = [m for m in model.modules() if isinstance(m, ParamWrapper)]
    on_mesh: set[Tensor] = set()
    batches = 1
    for wrapper in wrappers:
        accessor = _accessor(wrapper)
        if accessor is None or (mesh := _expert_mesh(accessor)) is None:
            continue
        batches = mesh.size() // getattr(accessor.module, outside_fsdp.RANKS_PER_BATCH)
        for factors in (wrapper.lora_A, wrapper.lora_B):
            on_mesh.update(factors.parameters())
            if adapter_name in factors and not factors[adapter_name].weight.is_meta:
                for transport in outside_fsdp.transports(mesh):
                    transport.broadcast_(factors[adapter_name].weight.data, "initialisation")
    trained = (
        name
        for name, p in model.named_parameters()
        if p.requires_grad and not is_dtensor(p) and p not in on_mesh
    )
    if batches > 1 and (other := next(trained, None)):
        raise ValueError(
            f"transformers applied FSDP before PEFT added {other}, so nothing would average its "
            "gradient; with a batch on each rank, target only the experts' projections"
        )


@contextmanager
def _showing_released_weights(model: nn.Module) -> Iterator[None]:
    """PEFT looks for its targets among the modules' parameters."""
    shown = [
        (parameter_slots(accessor.module), name, stand_in)
        for _, accessor in experts_in(model)
        for name, stand_in in _stand_ins(accessor).items()
    ]
    for slots, name, stand_in in shown:
        slots[name] = nn.Parameter(stand_in, requires_grad=False)
    try:
        yield
    finally:
        for slots, name, _ in shown:
            slots[name] = None


# Merging


@wraps(_their_update)
def _get_delta_weight(self: Any, adapter_name: str, *rest: Any, **options: Any) -> Tensor:
    """Placed like the weight that it is to be added to."""
    update, accessor = _their_update(self, adapter_name, *rest, **options), _accessor(self)
    if accessor is None or is_dtensor(update):
        return update
    weight = _their_parameter(self)
    if not is_dtensor(weight):
        transport = accessor.transport
        return update.chunk(transport.size)[transport.rank]
    own = update[local_shard(weight).slices]
    return type(weight).from_local(
        own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


def _editing(wrapper: Any) -> AbstractContextManager[None]:
    """PEFT writes through `.data`, which a pack need not notice."""
    accessor = _accessor(wrapper)
    return nullcontext() if accessor is None else editing(accessor)


@wraps(_their_merge)
def _merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    accessor = _accessor(self)
    if safe_merge and accessor is not None and is_dtensor(accessor.base_parameter()):
        raise ValueError("safe_merge assigns to `.data`, which a DTensor ignores; merge without it")
    with _editing(self):
        _their_merge(self, safe_merge, adapter_names)


@wraps(_their_unmerge)
def _unmerge(self: Any) -> None:
    with _editing(self) if self.merged else nullcontext():
        _their_unmerge(self)


# Saving


@wraps(_their_save)
def _save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
    """PEFT picks its adapters from a state dict of the whole model."""
    warn_of_unsaved_adapters(self)
    with without_floats():
        return _their_save(self, *arguments, **options)
