"""Tools that store or copy plain shards of experts give the right result, or raise."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.models import Model, backward, whole
from support.oracle import assert_same_bits
from support.ranks import on_ranks, world
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer

from moe_layer import add_lora, comm, freeze


def trained():
    model = Model(world())
    optimizer = torch.optim.Adam(model.parameters())
    backward(model, torch.randn(1, 8, 16), comm.init(device="cpu"))
    optimizer.step()
    return model, optimizer


def everything(model, optimizer, group=None):
    moments = {f"{n}.m": optimizer.state[p]["exp_avg"] for n, p in model.named_parameters()}
    return whole(model.state_dict() | moments, group)


def first_ranks(state):
    torch.save(state, buffer := io.BytesIO())
    dist.broadcast_object_list(box := [buffer.getvalue()], 0)
    return torch.load(io.BytesIO(box[0]), weights_only=True)


@on_ranks(2)
def test_torchs_checkpoints_hold_all_experts_and_their_optimizer_state(tmp_path):
    saved = trained()
    state = dict(zip("mo", get_state_dict(*saved), strict=True))
    dcp.save(copy.deepcopy(state), checkpoint_id=tmp_path / "0")
    dcp.async_save(state, checkpoint_id=tmp_path / "1").result()
    dcp.async_save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "2")).result()
    for folder, group in ("0", world()), ("0", None), ("1", world()), ("2", None):
        model = Model(group, seed=1)
        optimizer = torch.optim.Adam(model.parameters())
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path / folder)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert_same_bits(everything(model, optimizer, group), everything(*saved, world()))


@on_ranks(2)
def test_another_ranks_state_is_refused_before_anything_changes():
    model, optimizer = trained()
    weights, moments = first_ranks(model.state_dict()), first_ranks(optimizer.state_dict())
    assert {type(tensor) for tensor in weights.values()} == {torch.Tensor}
    fresh = Model(world(), seed=1)
    before = copy.deepcopy(fresh.state_dict())
    adapted = Model(world(), precision="int8", bias=False)
    freeze(adapted, release=True), add_lora(adapted, 2)
    stored = first_ranks(adapted.state_dict())
    loads = [(fresh, weights), (torch.optim.Adam(fresh.parameters()), moments)]
    for key in ("layers.1.experts.down_proj", "layers.1.experts.lora_down_a"):
        loads.append((adapted, {key: stored[key]}))
    for target, state in loads if dist.get_rank() == 1 else ():
        with pytest.raises(ValueError, match="holds the shard of rank 0 of 2"):
            target.load_state_dict(state)
    full = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with pytest.raises(ValueError, match="shard_experts"):
        get_model_state_dict(fresh, options=full)
    with pytest.raises(ValueError, match="shard_experts"):
        set_model_state_dict(fresh, weights, options=full)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer would overwrite"):
        ZeroRedundancyOptimizer(fresh.parameters(), torch.optim.SGD, lr=1)
    assert_same_bits(fresh.state_dict(), before)
    fresh.load_state_dict(model.state_dict(), assign=True)
    assert {type(parameter) for parameter in fresh.parameters()} == {torch.nn.Parameter}


@on_ranks(2)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("num_experts", [2, 4])
def test_ranks_that_hold_the_same_experts_are_warned_once(num_experts, frozen):
    model = Model(dist.new_group(), num_experts=num_experts, precision="int8").bfloat16()
    x = torch.randn(8, 16, dtype=torch.bfloat16)
    weights = [layer.experts.down_proj.data for layer in model.layers]

    def warnings_of_two_passes():
        if frozen:
            freeze(model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(x), model(x)
        return [str(warning.message) for warning in caught]

    assert not warnings_of_two_passes()
    for weight in weights:
        weight.fill_(0.5)  # alike on purpose
    assert not warnings_of_two_passes()
    for weight in weights:
        dist.broadcast(weight.normal_(), 0)
    (message,) = warnings_of_two_passes()
    assert "ranks [0, 1] of the group hold the same experts" in message


@on_ranks(2)
def test_the_hook_that_deepspeed_calls_before_its_broadcast_refuses_only_shards():
    Model().layers[0].experts.set_deepspeed_parallelism(False)
    with pytest.raises(ValueError, match="DeepSpeed would overwrite"):
        Model(world()).layers[0].experts.set_deepspeed_parallelism(False)
