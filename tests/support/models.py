"""A small model around two MoE layers, and the ways to spread it over ranks."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_layer import MoELayer, training
from support.oracle import small_config

OPTIONS = {"bias": True, "shared_expert_size": 8, "shared_expert_gate": True}


class Model(nn.Module):
    def __init__(self, group=None, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        config = small_config(**OPTIONS | options)
        self.layers = nn.ModuleList(MoELayer(config, group) for _ in range(2))
        self.head = nn.Linear(config.hidden_size, 3)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def wrap(model, wrapper, ranks, **options):
    """`wrapper` is "ddp", "fsdp" or None."""
    if wrapper == "ddp":
        training.prepare_for_ddp(model, replica_group=ranks.replica_group)
        return DistributedDataParallel(model, **options)
    if wrapper == "fsdp":
        training.prepare_for_fsdp(model, replica_group=ranks.replica_group, **options)
        mesh = init_device_mesh("cpu", (ranks.size,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, **options)
    return model


def backward(model, micro_batches, ranks=None, wrapper=None, defer=False):
    """Each rank takes its part of each micro-batch. `defer` puts reductions off until the last."""
    for number, x in enumerate(micro_batches, 1):
        syncs = not defer or number == len(micro_batches)
        if wrapper == "fsdp":
            model.set_requires_gradient_sync(syncs)
        with model.no_sync() if wrapper == "ddp" and not syncs else contextlib.nullcontext():
            own = x if ranks is None else x.chunk(ranks.size)[ranks.rank]
            model(own).square().mean().backward()
    replica_group = ranks and ranks.replica_group
    finish = training.update_balancing_bias if wrapper else training.sync_gradients
    finish(model, replica_group=replica_group)


def whole(named_tensors, group=None):
    """Copies as one process would hold them. `group` shards those that are plain experts'."""
    result = {}
    for name, tensor in dict(named_tensors).items():
        if isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
        elif "experts." in name and group is not None and tensor.dim():
            parts = [torch.empty_like(tensor) for _ in range(group.size())]
            dist.all_gather(parts, tensor.detach(), group)
            tensor = torch.cat(parts)
        result[name.removeprefix("module.")] = tensor.detach().clone()
    return result


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@torch.no_grad()
def number_experts(model, group=None):
    """Fills each expert with its global number."""
    for layer in model.layers:
        for parameter in layer.experts.parameters():
            for row, values in enumerate(parameter, group.rank() * len(parameter) if group else 0):
                values.fill_(row)
    return model
