"""Low-rank adapters on routed experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from ..comm.transport import GroupTransport
from ..kernels import shape_proxy, sum_dtype
from ..sharding.discovery import (
    ADAPTER_SCALE,
    ADAPTERS,
    PACK,
    ExpertsAccessor,
    experts_in,
    refuse_bypass,
    refuse_megatrons_wrappers,
)
from ..sharding.initialization import draw_seed, fill_like_linear_
from ..torch_support import is_dtensor
from .freezing import editing

# The least share of an update that rounding to nearest must keep, measured along the update.
_KEPT_ENOUGH = 0.99


def add_lora(model: nn.Module, rank: int, alpha: float | None = None) -> list[nn.Parameter]:
    """Gives both projections of every routed expert an adapter, and returns the new parameters.

    A projection W then acts as W + (alpha / rank) B A, without that sum ever being formed. B starts
    at zero, and `alpha` defaults to `rank`. Other parameters keep their `requires_grad`. All ranks
    call this together.
    """
    checks.integer("rank", rank)
    if alpha is not None:
        checks.number("alpha", alpha)
    refuse_megatrons_wrappers(model, "add_lora")
    accessors = {name: a for name, a in experts_in(model) if a.stacked and not a.bypassed}
    if not accessors:
        raise ValueError(
            "add_lora found no experts: it needs a MoELayer, MoEExperts, a Megatron model from "
            'use_moe_layer, or a transformers model with experts_implementation="moe_layer"'
        )
    for name, accessor in accessors.items():
        if hasattr(accessor.module, ADAPTER_SCALE):
            raise ValueError(f"{name} has adapters already; call merge_lora first")
        if accessor.under_fsdp or getattr(accessor.module, "preparation", None):
            raise ValueError(
                f"{name} is wrapped already, so nothing would average its adapters' gradients; "
                "call add_lora first"
            )
        placements = getattr(_base(accessor), "placements", ())
        if accessor.slices > 1 or not all(place.is_shard(0) for place in placements):
            raise ValueError(f"{name} is tensor-parallel, and adapters need whole experts")

    added = []
    for accessor in accessors.values():
        module = accessor.module
        for name, factor in zip(ADAPTERS, _initial_factors(accessor, rank), strict=True):
            added.append(nn.Parameter(_placed_like_base(accessor, factor)))
            accessor.adapter_holder.register_parameter(name, added[-1])
        setattr(module, ADAPTER_SCALE, 1.0 if alpha is None else alpha / rank)
        module._lora_hook = module.register_forward_pre_hook(refuse_bypass)
    return added


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Adds the adapters to their weights and removes them.

    Frozen experts are packed anew. Released ones get their float weights back, to hold the sum.
    An update too small for 16-bit weights is rounded stochastically, alike on all replicas.
    """
    accessors = {name: a for name, a in experts_in(model) if hasattr(a.module, ADAPTER_SCALE)}
    for name, accessor in accessors.items():
        if is_dtensor(getattr(accessor.adapter_holder, ADAPTERS[0])) != is_dtensor(_base(accessor)):
            raise ValueError(
                f"{name}'s adapters are sharded and its released weights are not; load a "
                "checkpoint into a model without FSDP, and merge there"
            )
    for accessor in accessors.values():
        module, scale = accessor.module, getattr(accessor.module, ADAPTER_SCALE)
        factors = accessor.adapters()
        with editing(accessor), torch.autocast(factors[0].device.type, enabled=False):
            for name, a, b in zip(accessor.names, factors[::2], factors[1::2], strict=True):
                for expert, matrix in enumerate(accessor.expert_matrices(name)):
                    _add_product_(matrix, b[expert], a[expert], scale)
        module._lora_hook.remove()
        for name in ADAPTERS:
            delattr(accessor.adapter_holder, name)
        for name in (ADAPTER_SCALE, "_lora_hook"):
            delattr(module, name)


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
    factors = [
        base.new_zeros(len(base), *shape, dtype=sum_dtype(base.dtype))
        for base in (gate_up, down)
        for shape in ((rank, base.shape[2]), (base.shape[1], rank))
    ]
    transport, mesh = accessor.transport, getattr(_base(accessor), "device_mesh", None)
    if mesh is not None:
        transport = GroupTransport(mesh.get_group(), "add_lora")
    first_seed = draw_seed(transport) + transport.rank * len(down)
    for expert in range(0 if down.is_meta else len(down)):
        fill_like_linear_(first_seed + expert, *((a[expert], None) for a in factors[::2]))
    return factors


def _base(accessor: ExpertsAccessor) -> Any:
    """The first projection's parameter, which a release has only put aside."""
    if held := accessor.matrices(accessor.names[0]):
        return held[0]
    base = getattr(accessor.module, accessor.names[0])
    return getattr(accessor.module, PACK).released_parameters[0] if base is None else base


def _placed_like_base(accessor: ExpertsAccessor, factor: Tensor) -> Tensor:
    """As a DTensor, if the base weights are."""
    base = _base(accessor)
    if not is_dtensor(base):
        return factor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(factor, base.device_mesh, base.placements)
