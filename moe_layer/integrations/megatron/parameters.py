"""Megatron's own experts module keeps the parameters, and our kernels read them in place.

Initialisation, names, checkpoints, gradient buffers and optimizer state are therefore stock.
"""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.weights import ExpertWeights
from ...kernels import WeightList
from ...sharding.discovery import ADAPTER_SCALE, PACK, ExpertsAccessor
from ...torch_support import child, is_dtensor, parameter_slots
from . import adapters

_PROJECTIONS = "linear_fc1", "linear_fc2"


def _slots(experts: nn.Module, projection: str) -> list[Any]:
    """SequentialMLP has a linear layer for each expert, and TEGroupedMLP one for all. Bridge may
    have wrapped them."""
    return [getattr(owner, projection) for owner in getattr(experts, "local_experts", [experts])]


def _linears(experts: nn.Module, projection: str) -> list[nn.Module]:
    slots = _slots(experts, projection)
    return [slot.to_wrap if adapters.is_bridge_lora(slot) else slot for slot in slots]


def _bypassed(experts: nn.Module) -> list[nn.Module]:
    return [*(linear for name in _PROJECTIONS for linear in _linears(experts, name)), experts]


def _bypass(module: nn.Module, edge: Tensor | None = None, *_: object) -> Tensor | None:
    """Takes the place of a module's forward. It is still called as a module, for its hooks: in
    those, DDP and FSDP gather its parameters."""
    return edge


def take_over(experts: nn.Module, sharded_unlike_dense: bool) -> None:
    owners = getattr(experts, "local_experts", [experts])
    if not all(hasattr(owner, name) for owner in owners for name in _PROJECTIONS):
        raise ValueError(
            "moe_layer needs SequentialMLP or TEGroupedMLP to hold the experts' weights, "
            f"but the spec has {type(experts).__name__}; see moe_grouped_gemm"
        )
    for module in _bypassed(experts):
        module.forward = MethodType(_bypass, module)
    for parameter in experts.parameters():
        # Transformer Engine's mark on a delayed gradient, for which it would run DDP's hook itself.
        vars(parameter).pop("skip_backward_post_hook", None)
        # Megatron 0.16 takes experts for dense weights when EP = 1 and ETP != TP, and a
        # tensor-parallel neighbour's down bias for a copy of this rank's.
        if sharded_unlike_dense:
            adapters.mark_as_experts(parameter)


def as_output_of_modules(experts: nn.Module, edge: Tensor) -> Tensor:
    """FSDP may gather a module's weights for backward in a hook on that module's output."""
    for module in _bypassed(experts):
        edge = module(edge)
    return edge


def _read(experts: nn.Module, projection: str, counts: object) -> tuple[WeightList, Tensor | None]:
    for linear in _linears(experts, projection):
        if getattr(linear.forward, "__func__", None) is not _bypass:
            raise TypeError(
                f"an expert's {projection} was wrapped or replaced ({type(linear).__name__}), "
                "and moe_layer would bypass that; of adapters it takes only Bridge's LoRA and its "
                "own add_lora"
            )
        linear(None, counts)
    weights, biases = (_parameters(experts, projection, kind) for kind in ("weight", "bias"))
    if not weights or type(weights[0]) is not nn.Parameter:
        raise TypeError(
            "moe_layer needs the experts' weights whole and unquantised, but "
            f"{projection} has {f'a {type(weights[0]).__name__}' if weights else 'none'}"
        )
    return WeightList(tuple(weights)), torch.stack(biases) if biases else None


def _parameters(experts: nn.Module, projection: str, kind: str) -> list[Tensor]:
    """Each local expert's weight or bias, without waiting for its values to be gathered."""
    slots = (parameter_slots(linear).items() for linear in _linears(experts, projection))
    found = (p for each in slots for name, p in each if name.startswith(kind))
    return [parameter for parameter in found if parameter is not None and parameter.numel()]


def _is_fsdps(parameter: Tensor) -> bool:
    return is_dtensor(parameter) or "__fsdp_param__" in vars(parameter)


class MegatronAccessor(ExpertsAccessor):
    """The experts of a `MegatronMoELayer`, which is the `module`. Each expert has parameters of its
    own, and tensor parallelism may leave a rank only a slice of each."""

    @staticmethod
    def of(layer: Any) -> "MegatronAccessor":
        fields = layer, layer._options, layer._activation, layer._transport
        slices = layer.token_dispatcher.tp_size
        return MegatronAccessor(*fields, names=_PROJECTIONS, library="Megatron", slices=slices)

    @property
    def is_sharded(self) -> bool:
        return self.transport.size > 1 or self.module.config.tensor_model_parallel_size > 1

    @property
    def under_fsdp(self) -> bool:
        return super().under_fsdp or any(map(_is_fsdps, self.matrices(_PROJECTIONS[0])[:1]))

    @property
    def adapter_holder(self) -> Any:
        return self.module.adapters

    def experts_held(self) -> dict[Tensor, range]:
        indices = self.module.local_expert_indices
        held = dict.fromkeys(self.adapter_holder.parameters(), range(indices[0], indices[-1] + 1))
        for projection in _PROJECTIONS:
            for kind in ("weight", "bias"):
                parameters = _parameters(self.module.experts, projection, kind)
                pairs = zip(parameters, indices, strict=False)
                held |= {parameter: range(expert, expert + 1) for parameter, expert in pairs}
        return held

    def matrices(self, name: str) -> list[Tensor]:
        return _parameters(self.module.experts, name, "weight")

    def expert_matrices(self, name: str) -> Iterable[Tensor]:
        return _read(self.module.experts, name, None)[0]

    def adapters(self) -> list[Tensor]:
        if self.under_fsdp:
            raise ValueError(
                "FSDP would take add_lora's adapters for dense weights, and average those of "
                "different experts; use Megatron's DistributedDataParallel"
            )
        self.adapter_holder()
        return super().adapters()

    def weights(self, tokens_per_expert: object = None) -> ExpertWeights:
        """`tokens_per_expert` is for the hooks on the linear layers."""
        experts = self.module.experts
        if any(kind.__name__ == "FsdpModule" for kind in type(experts).__mro__):
            raise ValueError(
                "moe_layer cannot honour megatron_fsdp_version=2, which holds the experts' weights "
                "only inside their module's forward; use version 1"
            )
        if self.under_fsdp:
            experts()
        bases, biases = zip(
            *(_read(experts, n, tokens_per_expert) for n in _PROJECTIONS), strict=True
        )
        pack = child(self.module, PACK)
        matrices: Any = (pack is not None and pack.read(self)) or bases
        factors: Any = self._bridge_factors(bases) or self.scaled_adapters()
        return ExpertWeights(*matrices, *biases, *factors)

    def _bridge_factors(self, bases: tuple[WeightList, ...]) -> tuple[Tensor, ...]:
        slots = (_slots(self.module.experts, name) for name in _PROJECTIONS)
        found = [[adapters.enabled_adapter(slot) for slot in each] for each in slots]
        enabled = [adapter for each in found for adapter in each if adapter is not None]
        if not enabled:
            return ()
        if self.slices > 1:
            raise ValueError("adapters need whole experts; set expert_tensor_parallel_size to 1")
        if hasattr(self.module, ADAPTER_SCALE):
            raise ValueError("the experts have both Bridge's adapters and add_lora's; use one kind")
        for linear in (each for a in enabled for each in (a.linear_in, a.linear_out)):
            linear.forward = MethodType(_bypass, linear)
            linear()
        return adapters.bridge_factors(found, bases)


def claim_main_grads(weights: ExpertWeights) -> dict[str, WeightList]:
    """The `GradientBuffers` of Megatron's DDP, whose hook then discards the placeholders."""
    buffers = {}
    for name, matrices in weights._asdict().items():
        tensors = matrices.tensors if isinstance(matrices, WeightList) else ()
        if tensors and matrices.requires_grad and all(map(_accumulates_in_place, tensors)):
            states = [vars(parameter) for parameter in tensors]
            buffers[name] = WeightList(tuple(state["main_grad"] for state in states))
            for state in states:
                state["grad_added_to_main_grad"] = True
    return buffers


def _accumulates_in_place(parameter: Tensor) -> bool:
    """FSDP's `main_grad` may be freed, or hold another layer's. Its hook copies `grad` instead."""
    state = vars(parameter)
    in_ddp = "grad_added_to_main_grad" in state and state.get("main_grad") is not None
    return in_ddp and not state.get("zero_out_wgrad") and not _is_fsdps(parameter)
