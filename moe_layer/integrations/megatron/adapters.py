"""Low-rank adapters on Megatron's experts: Megatron-Bridge's wrappers, and `add_lora`'s own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor, nn

from ...kernels import WeightList, sum_dtype


def is_bridge_lora(module: nn.Module) -> bool:
    """Bridge's other wrappers, such as DoRA's, have the same attributes and other mathematics."""
    kind = type(module)
    return kind.__name__ == "LoRALinear" and kind.__module__.startswith("megatron.bridge.")


def enabled_adapter(module: Any) -> Any:
    """The adapter that Bridge has put around a linear layer, or None."""
    if not is_bridge_lora(module) or not module._adapter_enabled:
        return None
    adapter = module.adapter
    if not isinstance(getattr(adapter, "activation", None), nn.Identity):
        raise TypeError(
            f"an expert's {type(adapter).__name__} is no plain product of two matrices, and "
            "moe_layer would bypass it; use Bridge's LoRA, or leave the experts out of its targets"
        )
    if adapter.training and getattr(adapter.dropout, "p", 0):
        raise ValueError(
            "moe_layer has no dropout in the experts' adapters; set LoRA's dropout to 0, or leave "
            "the experts out of its targets"
        )
    return adapter


def bridge_factors(
    adapters: Sequence[Sequence[Any]], bases: Sequence[WeightList]
) -> tuple[Tensor, ...]:
    """The four factors of `ExpertWeights`. For each projection, `adapters` has one for all local
    experts or one for each. Zeros stand in for a None, and pad a lower rank."""
    rank = max(adapter.dim for each in adapters for adapter in each if adapter is not None)
    factors = []
    for each, base in zip(adapters, bases, strict=True):
        (experts, outputs, inputs), dtype = base.shape, sum_dtype(base[0].dtype)
        count, pairs = experts // len(each), []
        for adapter in each:
            if adapter is None:
                a, b = base[0].new_zeros(rank, inputs), base[0].new_zeros(outputs, rank)
            else:
                a = adapter.linear_in.weight.to(dtype) * (adapter.alpha / adapter.dim)
                a = F.pad(a, (0, 0, 0, rank - adapter.dim))
                b = F.pad(adapter.linear_out.weight, (0, rank - adapter.dim))
            pairs.append([factor.to(dtype).expand(count, -1, -1) for factor in (a, b)])
        factors += [torch.cat(factor) for factor in zip(*pairs, strict=True)]
    return tuple(factors)


class OwnAdapters(nn.Module):
    """Holds `add_lora`'s factors [L, ...], if any, for Megatron's DDP and its checkpoints."""

    def __init__(self, groups: Any, sharded_unlike_dense: bool) -> None:
        super().__init__()
        self._ep_rank, self._ep_size = groups.ep.rank(), groups.ep.size()
        self._replica, self._unlike_dense = groups.expt_dp.rank(), sharded_unlike_dense

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if param is not None and self._unlike_dense:
            mark_as_experts(param)

    def forward(self) -> None:
        """DDP waits for an overlapped parameter gather in this call's pre-hook."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[Any] = (), metadata: object = None
    ) -> dict[str, Any]:
        axis = len(sharded_offsets)
        offsets = *sharded_offsets, (axis, self._ep_rank, self._ep_size)
        return {
            key: ShardedTensor.from_rank_offsets(
                key, factor, *offsets, replica_id=(0, 0, self._replica), prepend_axis_num=axis
            )
            for key, factor in self.state_dict(prefix=prefix, keep_vars=True).items()
        }


def mark_as_experts(parameter: Tensor) -> None:
    """Megatron then reduces its gradient among the expert's replicas alone, and takes no
    tensor-parallel neighbour's parameter for a copy of it."""
    vars(parameter).update(allreduce=False, tensor_model_parallel=True, sequence_parallel=False)
