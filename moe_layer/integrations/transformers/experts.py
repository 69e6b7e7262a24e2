"""The forward of transformers' experts modules. The modules keep their parameters and names."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from ...comm.header import sharing_faults
from ...comm.schedules import Strategy
from ...comm.transport import GroupTransport
from ...engine.options import DEFAULT_WORKSPACE_BYTES, Options
from ...engine.weights import ExpertShard
from ...functional.experts import Call, driver_for, observed, observers
from ...kernels import Activation, Backend, Precision, shape_proxy
from ...sharding.discovery import ExpertsAccessor
from ...sharding.load import load_of
from ...transforms.activation_lookup import curve_of
from .unfused import engine_activation, run_unfused

# The module's own code is called between the two matmuls, so the kernels apply none.
_UNFUSED = Activation("unfused", gated=False)
_ALONE = GroupTransport(None, "experts")
_registered: dict[str, Options] = {}


def register_experts(
    name: str,
    *,
    precision: Precision = "int8",
    strategy: Strategy = "auto",
    backend: Backend = "auto",
    rotate: bool = True,
    recompute: bool = False,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    batch_invariant: bool = False,
    borrow_experts: int = 0,
    ranks_per_node: int | None = None,
    link_gbps: float | None = None,
) -> None:
    """Makes `experts_implementation=name` run moe_layer with these options of `MoEConfig`."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if name not in _registered and name in ("", "eager", *ExpertsInterface()):
        raise ValueError(f"name must not be empty or another implementation's, got {name!r}")
    options = Options(
        precision, strategy, backend, rotate, recompute, workspace_bytes, batch_invariant,
        borrow_experts, ranks_per_node, link_gbps,
    )  # fmt: skip
    _registered[name] = options.checked()
    ExpertsInterface.register(name, forward)


def is_ours(name: str | None) -> bool:
    """Whether this `experts_implementation` is one that `register_experts` made."""
    return name in _registered


def find_accessor(module: nn.Module) -> ExpertsAccessor | None:
    marks = ["config", "has_gate", "is_concatenated", "down_proj"]
    if not isinstance(module, Llama4TextExperts):
        marks.append("is_transposed")
    return accessor_of_experts(module) if all(hasattr(module, mark) for mark in marks) else None


def accessor_of_experts(module: Any, transport: GroupTransport = _ALONE) -> ExpertsAccessor:
    name = module.config._experts_implementation
    options = _registered.get(name, _registered["moe_layer"])
    return ExpertsAccessor(
        module,
        options,
        _activation(module),
        transport,
        transposed=isinstance(module, Llama4TextExperts) or module.is_transposed,
        names=("gate_up_proj" if module.has_gate else "up_proj", "down_proj"),
        bypassed="" if name in _registered else f"its experts_implementation is {name!r}",
        library="transformers",
    )


def _activation(module: Any) -> Activation:
    own_gate = (
        type(module)._apply_gate is not _default_apply_gate or "_apply_gate" in module.__dict__
    )
    if module.has_post_expert_norm or (
        module.has_gate and (own_gate or not module.is_concatenated)
    ):
        return _UNFUSED
    curve = curve_of(module.act_fn)
    return _UNFUSED if curve is None else Activation(curve, module.has_gate)


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """transformers marks a slot whose expert is on another rank with an id past the last."""
    accessor = accessor_of_experts(module)
    if accessor.activation is not _UNFUSED and not observers:
        y = accessor.infer(hidden_states, top_k_index, top_k_weights)
        if y is not None:
            load_of(module, module.num_experts).add(top_k_index)
            return y
    expert_ids = top_k_index.where(top_k_index < module.num_experts, -1)
    return run(accessor, hidden_states, expert_ids, top_k_weights)


def run(accessor: ExpertsAccessor, x: Tensor, expert_ids: Tensor, probs: Tensor) -> Tensor:
    """Ids count all the experts of the accessor's group."""
    is_unfused = accessor.activation.curve == _UNFUSED.curve
    with sharing_faults(accessor.transport):
        if is_unfused and accessor.options.batch_invariant:
            raise ValueError(
                f"batch_invariant cannot hold for {type(accessor.module).__name__}, whose own code "
                "computes the activation or a norm in torch"
            )
        shard = accessor.shard()
        if is_unfused and (activation := engine_activation(accessor)) is not None:
            shard, is_unfused = shard._replace(activation=activation), False
        # As in transformers' own implementations, the weights' dtype decides unless autocast does.
        autocast = torch.is_autocast_enabled(x.device.type)
        rows = x if autocast else x.to(shape_proxy(shard.weights.down).dtype)
    load = load_of(accessor.module, len(shard.weights.down) * accessor.transport.size)
    if accessor.transport.size > 1:
        shard = shard._replace(count_routes=load.add_computed)
    driver = partial(_run_unfused, accessor) if is_unfused else driver_for(shard)
    y = driver(shard, rows, expert_ids, probs)
    load.add(expert_ids)
    if observers:
        observed(Call(accessor.module, shard, rows, expert_ids, probs, y.dtype, driver), y)
    return y.to(x.dtype)


def _run_unfused(
    accessor: ExpertsAccessor, shard: ExpertShard, x: Tensor, expert_ids: Tensor, probs: Tensor
) -> Tensor:
    accessor = accessor._replace(options=shard.options)
    return run_unfused(accessor, x, expert_ids, probs, shard.weights)
