"""Tools that store or copy plain shards of experts give the right result, or raise."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.models import Model, backward, whole
from support.oracle import assert_same_bits
from support.ranks import gather, on_ranks, world
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer

from moe_layer import add_lora, comm, freeze
from moe_layer.sharding import guards
from moe_layer.sharding.discovery import accessor_of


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
def test_only_copies_of_experts_have_the_same_fingerprint():
    def agree(experts):
        return torch.equal(*gather(accessor_of(experts).fingerprint()))

    for count in (2, 4):
        experts = Model(world(), num_experts=count, precision="int8").bfloat16().layers[0].experts
        assert not agree(experts)
        dist.broadcast(experts.down_proj.data, 0)
        assert agree(experts)
        freeze(experts)
        assert agree(experts)
        experts.down_proj.fill_(0.5)
        assert not agree(experts)


@on_ranks(2)
def test_the_hook_that_deepspeed_calls_before_its_broadcast_refuses_only_shards():
    Model().layers[0].experts.set_deepspeed_parallelism(False)
    with pytest.raises(ValueError, match="DeepSpeed would overwrite"):
        Model(world()).layers[0].experts.set_deepspeed_parallelism(False)


def test_the_warning_of_copies_comes_once(monkeypatch):
    monkeypatch.setattr(guards, "_warned_of_copies", False)
    with pytest.warns(UserWarning, match=r"ranks \[0, 1\] .* same experts") as caught:
        guards.warn_of_copies("MoELayer 0", [0, 1]), guards.warn_of_copies("MoELayer 1", [0, 1])
    assert len(caught) == 1
