"""Megatron's own experts module keeps the parameters, and our kernels read them in place.

Initialisation, names, checkpoints, gradient buffers and optimizer state are therefore stock.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.weights import ExpertWeights
from ...kernels import WeightList
from ...sharding.discovery import ExpertsAccessor
from ...torch_support import parameter_slots

_PROJECTIONS = "linear_fc1", "linear_fc2"


def _linears(experts: nn.Module, projection: str) -> list[nn.Module]:
    """SequentialMLP has one for each expert, and TEGroupedMLP one for all."""
    return [getattr(owner, projection) for owner in getattr(experts, "local_experts", [experts])]


def _hand_over(linear: nn.Module) -> list[tuple[str, Tensor]]:
    """Takes the place of a linear layer's forward. It is called as a module, because DDP waits
    for an overlapped parameter gather in that module's pre-hook."""
    slots = parameter_slots(linear)
    return [(name, p) for name, p in slots.items() if p is not None and p.numel()]


def take_over(experts: nn.Module, sharded_unlike_dense: bool) -> None:
    owners = getattr(experts, "local_experts", [experts])
    if not all(hasattr(owner, name) for owner in owners for name in _PROJECTIONS):
        raise ValueError(
            "moe_layer needs SequentialMLP or TEGroupedMLP to hold the experts' weights, "
            f"but the spec has {type(experts).__name__}; see moe_grouped_gemm"
        )
    for projection in _PROJECTIONS:
        for linear in _linears(experts, projection):
            linear.forward = MethodType(_hand_over, linear)
    # Megatron 0.16 takes experts for dense weights when EP = 1 and ETP != TP, and a tensor-parallel
    # neighbour's down bias for a copy of this rank's.
    for parameter in experts.parameters() if sharded_unlike_dense else ():
        vars(parameter).update(allreduce=False, tensor_model_parallel=True, sequence_parallel=False)


def read(experts: nn.Module) -> ExpertWeights:
    (gate_up, gate_up_bias), (down, down_bias) = (_read(experts, name) for name in _PROJECTIONS)
    return ExpertWeights(gate_up, down, gate_up_bias, down_bias)


def _read(experts: nn.Module, projection: str) -> tuple[WeightList, Tensor | None]:
    found = []
    for linear in _linears(experts, projection):
        if getattr(linear.forward, "__func__", None) is not _hand_over:
            raise TypeError(
                f"an expert's {projection} was wrapped or replaced ({type(linear).__name__}), "
                "and moe_layer would bypass that"
            )
        found += linear()
    weights = tuple(p for name, p in found if name.startswith("weight"))
    biases = [p for name, p in found if name.startswith("bias")]
    if type(weights[0]) is not nn.Parameter or hasattr(weights[0], "__fsdp_param__"):
        raise TypeError("moe_layer needs whole expert weights; FSDP's shards are not supported")
    return WeightList(weights), torch.stack(biases) if biases else None


class MegatronAccessor(ExpertsAccessor):
    """The experts of a `MegatronMoELayer`, which is the `module`. Each expert has parameters of its
    own, and tensor parallelism may leave a rank only a slice of each."""

    @staticmethod
    def of(layer: Any) -> "MegatronAccessor":
        fields = layer, layer._options, layer._activation, layer._transport
        return MegatronAccessor(*fields, names=_PROJECTIONS, library="Megatron")

    @property
    def is_sharded(self) -> bool:
        return self.transport.size > 1 or self.module.config.tensor_model_parallel_size > 1

    def experts_held(self) -> dict[Tensor, range]:
        held: dict[Tensor, range] = {}
        for projection in _PROJECTIONS:
            for kind in ("weight", "bias"):
                parameters = _parameters(self.module.experts, projection, kind)
                pairs = zip(parameters, self.module.local_expert_indices, strict=False)
                held |= {parameter: range(expert, expert + 1) for parameter, expert in pairs}
        return held

    def matrices(self, name: str) -> list[Tensor]:
        return _parameters(self.module.experts, name, "weight")

    def weights(self) -> ExpertWeights:
        return read(self.module.experts)


def _parameters(experts: nn.Module, projection: str, kind: str) -> list[Tensor]:
    """Each local expert's weight or bias, without waiting for its values to be gathered."""
    found = (each for linear in _linears(experts, projection) for each in _hand_over(linear))
    return [parameter for name, parameter in found if name.startswith(kind)]


def claim_main_grads(weights: ExpertWeights) -> dict[str, WeightList]:
    """The `GradientBuffers` of Megatron's DDP, whose hook then discards the placeholders."""
    buffers = {}
    for name, matrices in weights._asdict().items():
        states = [vars(p) for p in matrices.tensors] if isinstance(matrices, WeightList) else []
        if states and matrices.requires_grad and all(map(_accumulates_in_place, states)):
            buffers[name] = WeightList(tuple(state["main_grad"] for state in states))
            for state in states:
                state["grad_added_to_main_grad"] = True
    return buffers


def _accumulates_in_place(state: dict[str, object]) -> bool:
    in_ddp = "grad_added_to_main_grad" in state and state.get("main_grad") is not None
    return in_ddp and not state.get("zero_out_wgrad")
