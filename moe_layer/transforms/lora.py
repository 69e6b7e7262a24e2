"""Low-rank adapters on routed experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from ..kernels import shape_proxy, sum_dtype
from ..sharding import outside_fsdp
from ..sharding.discovery import (
    ADAPTER_SCALE,
    ADAPTERS,
    ExpertsAccessor,
    experts_in,
    refuse_bypass,
    refuse_megatrons_wrappers,
)
from ..sharding.initialization import draw_seed, fill_like_linear_
from ..sharding.local_shard import local_shard
from ..torch_support import is_dtensor
from .freezing import editing

# The least share of an update that rounding to nearest must keep, measured along the update.
_KEPT_ENOUGH = 0.99
_RESTORED = "_lora_restored"  # marks adapters that came with a loaded model, and not from add_lora


def add_lora(model: nn.Module, rank: int, alpha: float | None = None) -> list[nn.Parameter]:
    """Gives both projections of every routed expert an adapter, and returns the new parameters.

    A projection W then acts as W + (alpha / rank) B A, without that sum ever being formed. B starts
    at zero, and `alpha` defaults to `rank`. Other parameters keep their `requires_grad`. All ranks
    call this together. Adapters of this rank and alpha that `from_pretrained` has restored are
    kept, and returned.
    """
    checks.integer("rank", rank)
    if alpha is not None:
        checks.number("alpha", alpha)
    scale = 1.0 if alpha is None else alpha / rank
    refuse_megatrons_wrappers(model, "add_lora")
    accessors = {name: a for name, a in experts_in(model) if a.stacked and not a.bypassed}
    if not accessors:
        raise ValueError(
            "add_lora found no experts: it needs a MoELayer, MoEExperts, a Megatron model from "
            'use_moe_layer, or a transformers model with experts_implementation="moe_layer"'
        )
    for name, accessor in accessors.items():
        if not hasattr(accessor.module, ADAPTER_SCALE):
            _check_adaptable(name, accessor)
        elif not hasattr(accessor.module, _RESTORED):
            raise ValueError(f"{name} has adapters already; call merge_lora first")
        else:
            its_rank, its_scale = accessor.adapters()[0].shape[1], accessor.module.lora_scale
            if (its_rank, its_scale) != (rank, scale):
                raise ValueError(
                    f"{name} was loaded with adapters of rank {its_rank} and alpha "
                    f"{its_scale * its_rank:g}; pass these to train them on, or call merge_lora"
                )

    added = []
    for accessor in accessors.values():
        if not vars(accessor.module).pop(_RESTORED, False):
            _attach(accessor, _initial_factors(accessor, rank), scale)
        added += [getattr(accessor.adapter_holder, name).requires_grad_() for name in ADAPTERS]
    return added


def restore_adapters(
    name: str, accessor: ExpertsAccessor, factors: Sequence[Tensor], scale: float
) -> None:
    """Gives a module the adapters that it was saved with. `factors` are those of all experts."""
    _check_adaptable(name, accessor)
    base = accessor.base_parameter()
    if is_dtensor(base):
        factors = [f[outside_fsdp.own_experts(base.device_mesh, len(f))] for f in factors]
    # A weight that is offloaded lies on the meta device.
    device, dtype = "cpu" if base.is_meta else base.device, sum_dtype(base.dtype)
    _attach(accessor, [factor.to(device, dtype, copy=True) for factor in factors], scale)
    setattr(accessor.module, _RESTORED, True)


def _check_adaptable(name: str, accessor: ExpertsAccessor) -> None:
    module, has_own_fsdp = accessor.module, outside_fsdp.has_own_fsdp(accessor.module)
    if (accessor.under_fsdp and not has_own_fsdp) or getattr(module, "preparation", None):
        remedy = "call add_lora first"
        if accessor.library == "transformers":
            remedy += ', or load the model with an ep_size and ep_implementation="moe_layer"'
        raise ValueError(
            f"{name} is wrapped already, so nothing would average its adapters' gradients; {remedy}"
        )
    placements = getattr(accessor.base_parameter(), "placements", ())
    placements = placements[-1:] if has_own_fsdp else placements
    if accessor.slices > 1 or not all(place.is_shard(0) for place in placements):
        raise ValueError(f"{name} is tensor-parallel, and adapters need whole experts")


def _attach(accessor: ExpertsAccessor, factors: Sequence[Tensor], scale: float) -> None:
    """`factors` are those of the experts that this rank computes."""
    module, base = accessor.module, accessor.base_parameter()
    for name, own in zip(ADAPTERS, factors, strict=True):
        factor = outside_fsdp.on_mesh(base.device_mesh, own) if is_dtensor(base) else own
        accessor.adapter_holder.register_parameter(name, nn.Parameter(factor))
    if outside_fsdp.has_own_fsdp(module):
        outside_fsdp.average_gradients(module)
    setattr(module, ADAPTER_SCALE, scale)
    module._lora_hook = module.register_forward_pre_hook(refuse_bypass)
    module._lora_scale_hooks = (
        module.register_state_dict_post_hook(_note_scale),
        module.register_load_state_dict_pre_hook(_load_scale),
    )


def remove_adapters(accessor: ExpertsAccessor) -> None:
    """Without merging them."""
    state = vars(accessor.module)
    # Modules that version 0.1.0 pickled have only the first hook.
    for hook in (state.pop("_lora_hook"), *state.pop("_lora_scale_hooks", ())):
        hook.remove()
    for name in ADAPTERS:
        delattr(accessor.adapter_holder, name)
    del state[ADAPTER_SCALE]
    state.pop(_RESTORED, None)


def _note_scale(module: nn.Module, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    """In the metadata, so that a state dict's keys stay those of the parameters."""
    metadata[ADAPTER_SCALE] = float(getattr(module, ADAPTER_SCALE))


def _load_scale(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Factors mean what they meant only with their own alpha. Files that cannot hold a state
    dict's metadata, such as `save_pretrained`'s, have it under a key."""
    has_factors = any(key.startswith(prefix) and key.endswith(ADAPTERS) for key in state)
    noted = metadata.get(ADAPTER_SCALE) if has_factors else None
    if (scale := state.pop(prefix + ADAPTER_SCALE, noted)) is not None:
        setattr(module, ADAPTER_SCALE, float(scale))


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Adds the adapters to their weights and removes them.

    Frozen experts are packed anew. Released ones get their float weights back, to hold the sum.
    An update too small for 16-bit weights is rounded stochastically, alike on all replicas.
    """
    accessors = {name: a for name, a in experts_in(model) if hasattr(a.module, ADAPTER_SCALE)}
    for name, accessor in accessors.items():
        factor = getattr(accessor.adapter_holder, ADAPTERS[0])
        if is_dtensor(factor) != is_dtensor(accessor.base_parameter()):
            raise ValueError(
                f"{name}'s adapters are sharded and its released weights are not; load a "
                "checkpoint into a model without FSDP, and merge there"
            )
    for accessor in accessors.values():
        scale, factors = getattr(accessor.module, ADAPTER_SCALE), accessor.adapters()
        with editing(accessor), torch.autocast(factors[0].device.type, enabled=False):
            for index, name in enumerate(accessor.names):
                a, b = factors[2 * index : 2 * index + 2]
                if accessor.under_fsdp and is_dtensor(accessor.base_parameter()):
                    a, b = _factors_of_shard(accessor, index)
                for expert, matrix in enumerate(accessor.expert_matrices(name)):
                    _add_product_(matrix, b[expert], a[expert], scale)
        remove_adapters(accessor)


def _factors_of_shard(accessor: ExpertsAccessor, projection: int) -> tuple[Tensor, Tensor]:
    """a and b for this rank's part of a weight. FSDP need not cut all three along the same axis."""
    shard = local_shard(getattr(accessor.module, accessor.names[projection]))
    experts, *matrix = shard.slices
    outputs, inputs = reversed(matrix) if accessor.transposed else matrix
    a, b = (
        getattr(accessor.module, name).full_tensor().to(shard.local.device)
        for name in ADAPTERS[2 * projection : 2 * projection + 2]
    )
    return a[experts, :, inputs], b[experts, outputs]


def _add_product_(matrix: Tensor, b: Tensor, a: Tensor, scale: float) -> None:
    wide = torch.promote_types(sum_dtype(matrix.dtype), a.dtype)
    before, b, a = matrix.to(wide), b.to(wide), a.to(wide)
    exact = before.addmm(b, a, alpha=scale)
    matrix.copy_(exact)
    if matrix.itemsize > 2 or matrix.is_meta:
        return
    # The weights lie on their dtype's grid, so rounding to nearest drops every small change.
    update = exact - before
    if ((matrix - before) * update).sum() < _KEPT_ENOUGH * update.square().sum():
        # Replicas must draw alike, and one merge after another must not.
        seed = int(b.float().contiguous().view(torch.int32).sum()) % 2**32
        generator = torch.Generator(matrix.device).manual_seed(seed)
        draws = torch.rand(matrix.shape, generator=generator, device=matrix.device)
        missing = exact - matrix
        neighbour = matrix.nextafter(torch.full_like(matrix, torch.inf).copysign_(missing))
        matrix.copy_(neighbour.where(draws * (neighbour - matrix).abs() < missing.abs(), matrix))


def _initial_factors(accessor: ExpertsAccessor, rank: int) -> Sequence[Tensor]:
    """In fp32 or wider. One seed gives the same adapters at every group size."""
    gate_up, down = map(shape_proxy, accessor.weights()[:2])
    base, transports = accessor.base_parameter(), [accessor.transport]
    own = slice(accessor.transport.rank * len(down), (accessor.transport.rank + 1) * len(down))
    if is_dtensor(base):
        transports = outside_fsdp.transports(base.device_mesh)
        own = outside_fsdp.own_experts(base.device_mesh, len(base))
    factors = [
        weight.new_zeros(own.stop - own.start, *shape, dtype=sum_dtype(weight.dtype))
        for weight in (gate_up, down)
        for shape in ((rank, weight.shape[2]), (weight.shape[1], rank))
    ]
    first_seed = draw_seed(transports[-1]) + own.start
    for expert in range(0 if down.is_meta else len(factors[0])):
        fill_like_linear_(first_seed + expert, *((a[expert], None) for a in factors[::2]))
    for replicas in transports[:-1]:
        for a in factors[::2]:
            replicas.broadcast_(a, "initialisation")
    return factors
