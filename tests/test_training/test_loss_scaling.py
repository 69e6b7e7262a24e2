"""An overflow that one rank alone sees makes a gradient scaler skip the step on all ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support.models import whole
from support.oracle import assert_same_bits, transparent_layer
from support.ranks import gather, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moe_layer import comm, training


class Model(nn.Module):
    """The dense layer's gradient stays finite."""

    def __init__(self, group):
        super().__init__()
        self.dense = nn.Linear(16, 16)
        self.layer = transparent_layer(group, top_k=1, renormalize=False)
        self.layer.router.requires_grad_(False)

    def forward(self, x):
        return self.layer(x).float() + 1e-9 * self.dense(x).float()


def wrapped(model, wrapper, ranks):
    if wrapper == "ddp":
        training.prepare_for_ddp(model, replica_group=ranks.replica_group)
        return DistributedDataParallel(model)
    if wrapper is not None:
        training.prepare_for_fsdp(model, replica_group=ranks.replica_group)
        if wrapper == "fsdp":
            return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        names = "replicate", "shard"
        return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
    return model


@pytest.mark.parametrize("wrapper", [None, "ddp", "fsdp", "hsdp"])
@on_ranks(4)
def test_all_ranks_skip_the_step_and_then_train_on(wrapper):
    """The loud token's experts are on one rank."""
    for ep, dense_too in itertools.product([2, 4], [True, False]):
        ranks = comm.init(ep, device="cpu")
        torch.manual_seed(0)
        model = Model(ranks.expert_group)
        model.dense.requires_grad_(dense_too or wrapper == "ddp")  # DDP needs a parameter
        model = wrapped(model, wrapper, ranks)
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.SGD(trained, 0.1, foreach=False)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        x = torch.randn(8, 16)
        x[0, 3] = 9
        for loudness in (1e6, 1):
            before = whole(model.state_dict(), ranks.expert_group)
            weights = torch.ones(8, 1)
            weights[0] = loudness if dist.get_rank() == 0 else 1
            with torch.autocast("cpu", torch.float16):
                y = model(x)
            scaler.scale((y * weights).mean()).backward()
            if wrapper is None:
                training.sync_gradients(model, replica_group=ranks.replica_group)
            scaler.unscale_(optimizer)
            training.clip_grad_norm_(model, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert gather(torch.tensor(scaler.get_scale())) == [32] * 4
            after = whole(model.state_dict(), ranks.expert_group)
            assert all(tensor.isfinite().all() for tensor in after.values())
            if loudness > 1:
                assert_same_bits(after, before)
        assert not torch.equal(after["layer.experts.down_proj"], before["layer.experts.down_proj"])


@on_ranks(2)
def test_only_the_parameter_that_overflowed_is_marked():
    layer = transparent_layer(dist.group.WORLD)
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    layer.experts.down_proj.grad[1, 2, 3] = -torch.inf if dist.get_rank() else 1
    training.sync_gradients(layer)
    assert not layer.experts.down_proj.grad.isfinite().all()
    assert (layer.experts.gate_up_proj.grad == 0.5).all()
