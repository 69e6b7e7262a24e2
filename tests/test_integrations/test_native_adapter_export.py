"""Storing the adapters of native layers, alone and on several ranks."""

import pytest
import torch
import torch.distributed as dist
from support.oracle import small_config
from support.ranks import on_ranks, world
from torch import nn

import moe_layer
from moe_layer import MoELayer, training
from moe_layer.checkpoint import CheckpointError


def adapt(model, rank=2, alpha=3):
    for factor in moe_layer.add_lora(model, rank, alpha):
        nn.init.normal_(factor, std=0.2)
    return model


def native(group=None):
    torch.manual_seed(0)
    return nn.Sequential(MoELayer(small_config(), group))


def test_bad_exports_are_refused_and_leave_nothing(tmp_path):
    with pytest.raises(ValueError, match="no adapters from add_lora"):
        moe_layer.export_adapters(native(), tmp_path)
    with pytest.raises(ValueError, match="cannot adapt a model's root"):
        moe_layer.export_adapters(adapt(native())[0].experts, tmp_path)
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_sharded_experts_export_what_one_process_does_and_all_ranks_see_a_failure(tmp_path):
    def exported(model, name):
        moe_layer.export_adapters(model, tmp_path / name)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    def adapted(group):
        model = native(group)
        a, b, _, _ = moe_layer.add_lora(model, 2)
        b.data += a.data[:, :1, :1]
        return model

    wanted = exported(adapted(None), f"alone {dist.get_rank()}")
    model = adapted(world())
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"cannot export adapters to .*file"):
        moe_layer.export_adapters(model, tmp_path / "file")
    assert exported(model, "plain") == wanted
    training.prepare_for_ddp(model)
    assert exported(nn.parallel.DistributedDataParallel(model), "ddp") == wanted
    training.prepare_for_fsdp(model := adapted(world()))
    assert exported(model, "fsdp") == wanted


def test_a_state_dict_brings_its_alpha(tmp_path):
    source, x = adapt(native(), alpha=3), torch.randn(8, small_config().hidden_size)
    torch.save(source.state_dict(), tmp_path / "state")
    target = adapt(native(), alpha=16)
    target.load_state_dict(native().state_dict(), strict=False)
    assert target[0].experts.lora_scale == 8
    target.load_state_dict(torch.load(tmp_path / "state"))
    assert torch.equal(target(x), source(x))
