"""`MoEExperts` under a router of one's own, and `shard_experts`, against one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.models import Model, backward, gradients, whole, wrap
from support.oracle import FP32_LIMIT, assert_same_bits, assert_within, small_config
from support.ranks import on_ranks, world
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from moe_layer import MoEExperts, add_lora, checkpoint, comm, freeze, training

from .test_wrappers import assert_trains_like_one_process


class OwnRouter(nn.Module):
    def __init__(self, group=None):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.head = nn.Linear(16, 4), nn.Linear(16, 3)
        self.experts = MoEExperts(small_config(), group)

    def forward(self, x):
        probs, ids = self.gate(x).softmax(1).topk(2)
        return self.head(x + self.experts(x, ids, probs))


def sharded(model, mesh):
    training.shard_experts(model, mesh)
    return model


@on_ranks(2)
def test_experts_without_a_layer_work_with_the_helpers(tmp_path):
    ranks = comm.init(device="cpu")
    for wrapper in (None, "ddp"):
        model = wrap(OwnRouter(world()), wrapper, ranks)
        assert_trains_like_one_process(OwnRouter(), model, ranks, wrapper)

    root, alone = OwnRouter(world()).experts, OwnRouter().experts
    layout = checkpoint.ExpertLayout(stacked=True, gate_up="concatenated", transposed=False)
    assert_same_bits(checkpoint.export_state_dict(root, layout), alone.state_dict())
    doubled = {name: 2 * tensor for name, tensor in alone.state_dict().items()}
    checkpoint.import_state_dict(root, doubled, layout)
    training.prepare_for_fsdp(root)
    checkpoint.save(tmp_path, root)
    checkpoint.load(tmp_path, alone)
    assert_same_bits(alone.state_dict(), doubled)


@on_ranks(4)
def test_dtensor_experts_train_and_store_like_one_process(tmp_path):
    ranks, line = comm.init(2, device="cpu"), init_device_mesh("cpu", (4,))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "ep"))
    for experts, wrapper in (4, None), (4, "ddp"), (2, "fsdp"), (6, "fsdp"), (4, "fsdp"):
        options = {"num_experts": experts, "bias_update_rate": 0.01}
        alone, model = Model(**options), sharded(Model(**options), mesh["ep"])
        if wrapper == "fsdp":
            for layer in model.layers:
                fully_shard(layer.experts, mesh=mesh["replica"])
            fully_shard(model, mesh=line)
        else:
            model = wrap(model, wrapper, ranks)
        assert_trains_like_one_process(alone, model, ranks, wrapper)
        folder = tmp_path / f"{experts}{wrapper}"
        checkpoint.save(folder, model)
        checkpoint.load(folder, loaded := Model(seed=1, **options))
        assert_within(loaded.state_dict(), alone.state_dict(), FP32_LIMIT)

    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path / "dcp")
    with torch.device("meta"):
        wider = sharded(Model(**options), line)
    state = get_model_state_dict(wider.to_empty(device="cpu"))
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    set_model_state_dict(wider, state)
    full = get_model_state_dict(wider, options=StateDictOptions(full_state_dict=True))
    assert_within(full, alone.state_dict(), FP32_LIMIT)


@on_ranks(2)
def test_dtensor_experts_with_adapters_overflow_and_unsafe_fsdp():
    ranks, mesh = comm.init(device="cpu"), init_device_mesh("cpu", (2,))
    alone, model = Model(precision="int8"), sharded(Model(precision="int8"), mesh)
    x = torch.randn(1, 16, 16)
    for each in (alone, model):
        freeze(each, release=True)
        torch.manual_seed(0)
        add_lora(each, 2)
    backward(alone, x), backward(model, x, ranks)
    assert_within(whole(gradients(model)), gradients(alone), 1e-4)
    loads = [each.layers[0].load_statistics().per_expert for each in (alone, model)]
    assert torch.equal(*loads)

    model, scaler = sharded(Model(), mesh), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer, before = (
        torch.optim.SGD(model.layers[0].experts.parameters(), 1),
        whole(model.state_dict()),
    )
    scaler.scale(model(x[0]).sum()).backward()
    if ranks.rank == 1:
        model.layers[0].experts.down_proj.grad.to_local()[0, 0, 0] = torch.inf
    training.sync_gradients(model)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    for module in (model, model.layers[0].experts):
        with pytest.raises(ValueError, match="each MoEExperts alone"):
            fully_shard(module, mesh=mesh)
    with pytest.raises(ValueError, match="sharded already"):
        training.shard_experts(model, mesh)
    assert_same_bits(whole(model.state_dict()), before)
