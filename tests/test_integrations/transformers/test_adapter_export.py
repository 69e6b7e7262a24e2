"""`add_lora`'s adapters on their way to other programs."""

import json

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from support.oracle import FP32_LIMIT, error, small_config
from support.ranks import on_ranks, world
from support.tiny_models import tiny_model, tokens
from torch import nn

import moe_layer
from moe_layer import MoELayer, training
from moe_layer.checkpoint import CheckpointError


def adapt(model, rank=2, alpha=3):
    for factor in moe_layer.add_lora(model, rank, alpha):
        nn.init.normal_(factor, std=0.2)
    return model


@pytest.mark.parametrize("name", ["Mixtral", "GraniteMoe", "DeepseekV3", "GptOss", "Llama4Text"])
def test_peft_gives_the_same_logits_with_other_ranks_and_alphas_in_some_layers(name, tmp_path):
    model = tiny_model(name, "moe_layer_float", num_hidden_layers=4)
    adapt(model.model.layers[1], 2, 3), adapt(model.model.layers[3], 3, 0.7)
    moe_layer.export_adapters(model, tmp_path)
    wanted, plain = model(tokens()).logits, tiny_model(name, num_hidden_layers=4)
    assert error(plain(tokens()).logits, wanted) > 0.01
    assert error(PeftModel.from_pretrained(plain, tmp_path)(tokens()).logits, wanted) < FP32_LIMIT
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_parameters"])) == (2, 3, 4)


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
