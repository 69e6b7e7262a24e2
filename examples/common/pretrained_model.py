"""A pretrained transformers model on moe_layer's experts, made ready for fine-tuning."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import moe_layer
import moe_layer.integrations.transformers
from moe_layer import comm

from .machine import bf16_slowdown
from .stochastic_adam import StochasticAdam

IMPLEMENTATIONS = {
    "int8": "moe_layer",
    "int8_full": "moe_layer_int8_full",
    "float": "moe_layer_float",
}


def default_dtype(world: comm.World) -> str:
    """All ranks call this together, and agree."""
    is_slow = torch.tensor(float(world.device.type == "cpu" and bf16_slowdown() > 2))
    dist.all_reduce(is_slow := is_slow.to(world.device))
    return "float32" if is_slow else "bfloat16"


def load(name: str, dtype: str, precision: str, world: comm.World) -> Any:
    """All ranks hold the same batch and the same dense layers, and each a share of the experts."""
    sizes = {"tp_size": world.size, "tp_plan": {}, "ep_size": world.size}
    model = AutoModelForCausalLM.from_pretrained(
        name,
        dtype=dtype,
        experts_implementation=IMPLEMENTATIONS[precision],
        distributed_config=DistributedConfig(**sizes, ep_implementation="moe_layer"),
    )
    if not _experts_in(model):
        raise ValueError(f"{name} has no experts that transformers lets moe_layer run")
    return model.to(world.device) if world.size == 1 else model


def _experts_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def choose_parameters(
    model: Any, last_layers: int | None, lora_rank: int | None, precision: str
) -> dict[str, nn.Parameter]:
    """Leaves only these trainable, and packs the experts that are not. They are new adapters or,
    without a `lora_rank`, the model's own."""
    decoder = model.get_decoder()
    layers = getattr(decoder, "model", decoder).layers  # Llama-4 gives itself for its decoder
    trained = layers[-last_layers:] if last_layers else model
    model.requires_grad_(False)
    if not lora_rank:
        trained.requires_grad_()
    fixed = model if lora_rank else layers[: -(last_layers or len(layers))]
    if precision != "float" and _experts_in(fixed):
        moe_layer.freeze(fixed)
    if lora_rank:
        moe_layer.add_lora(trained, lora_rank, alpha=2 * lora_rank)
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def make_optimizer(model: nn.Module, rate: float, seed: int) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if any(parameter.dtype == torch.bfloat16 for parameter in parameters):
        return StochasticAdam(parameters, rate, seed)
    # Sharded experts are DTensors, which cannot be updated in one call with plain tensors. They
    # have their own group on one rank too, so that a run can resume on any number.
    of_experts = {parameter for module in _experts_in(model) for parameter in module.parameters()}
    groups: dict[object, list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault((parameter in of_experts, type(parameter)), []).append(parameter)
    listed = [{"params": group} for group in groups.values()]
    return torch.optim.AdamW(listed, rate, weight_decay=0, fused=True)
