"""Adapters on sharded experts, with a batch on each rank, against one process."""

import weakref

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, get_peft_model
from support.oracle import FP32_LIMIT, assert_within, error, small_config
from support.ranks import on_ranks, world
from support.tiny_models import experts_of, gradients, tiny_model, tokens, whole_tensor
from torch import nn
from torch.distributed.fsdp import fully_shard

import moe_layer
from moe_layer import MoELayer, training
from moe_layer.integrations.transformers import register_experts
from moe_layer.torch_support import local

from .test_peft import lora, with_peft
from .test_transformers_parallel import SHARED_BATCH, load, two_steps

OWN_BATCH = {"fsdp_size": 2, "ep_size": 2}
REPLICAS = {"fsdp_size": 4, "ep_size": 2}
WITH_TENSOR_PARALLELISM = {"fsdp_size": 2, "tp_size": 2, "tp_plan": {}, "ep_size": 4}
# Sums in another order move a few values across an int8 step.
INT8_ORDER_LIMIT = 0.01


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("Mixtral", "GptOss"):
        tiny_model(name).save_pretrained(folder / name)
    return folder


def seed_by_rank(model):
    """Only the first rank's seed must count."""
    torch.manual_seed(dist.get_rank() if model._device_mesh is not None else 0)


def add_lora(model):
    """B is not left at zero, so that A has a gradient."""
    seed_by_rank(model)
    factors = moe_layer.add_lora(model, rank=2, alpha=3)
    with torch.no_grad():
        for a, b in zip(factors[::2], factors[1::2], strict=True):
            b += a.mT[:, :1]


def add_peft(model):
    seed_by_rank(model)
    get_peft_model(model, lora())


def release(model):
    floats = weakref.ref(local(next(experts_of(model)[0].parameters())).untyped_storage())
    moe_layer.freeze(model, release=True)
    assert floats() is None
    model.load_state_dict(model.state_dict())


def evaluate(model):
    with torch.no_grad():
        model(tokens())


def whole_state(model):
    return {key: whole_tensor(tensor) for key, tensor in model.state_dict().items()}


def trained_like_one_process(folder, implementation, steps, layout):
    ours, alone = (load(folder, implementation, **each) for each in (layout, {}))
    for model in (ours, alone):
        model.requires_grad_(False)
        for step in steps:
            step(model)
    got = two_steps(ours, layout.get("fsdp_size", 1), dist.get_rank() // layout.get("tp_size", 1))
    limit = INT8_ORDER_LIMIT if implementation == "moe_layer" else FP32_LIMIT
    assert_within(got, two_steps(alone), limit)
    return ours, alone


def check_add_lora(saved, folder, layout):
    everything = nn.Module.requires_grad_
    ours, alone = trained_like_one_process(
        saved / "Mixtral", "moe_layer_float", [everything, add_lora], layout
    )
    wanted = alone(tokens()).logits
    ours.save_pretrained(folder / "whole")
    for again in (load(folder / "whole", "moe_layer_float", **each) for each in (layout, {})):
        assert error(again(tokens()).logits, wanted) < FP32_LIMIT
    for model in (ours, alone):
        moe_layer.merge_lora(model)
    assert_within(whole_state(ours), alone.state_dict(), FP32_LIMIT)

    ours, _ = trained_like_one_process(saved / "Mixtral", "moe_layer_float", [add_lora], layout)
    moe_layer.export_adapters(ours, folder / "adapters")
    stock = PeftModel.from_pretrained(load(saved / "Mixtral", "eager"), folder / "adapters")
    assert error(stock(tokens()).logits, ours(tokens()).logits) < FP32_LIMIT

    ours, alone = trained_like_one_process(
        saved / "Mixtral", "moe_layer", [release, add_lora], layout
    )
    ours.save_pretrained(folder / "released")
    assert_within(load(folder / "released", "moe_layer").state_dict(), alone.state_dict(), 1e-3)
    for model in (ours, alone):
        moe_layer.merge_lora(model)
    assert_within(whole_state(ours), alone.state_dict(), 1e-3)


def check_other_orders(saved, layout):
    def frozen_and_thawed(model):
        register_experts("switched")
        moe_layer.freeze(model)
        moe_layer.thaw(model.requires_grad_())
        register_experts("switched", precision="float")

    trained_like_one_process(saved / "GptOss", "moe_layer", [add_lora, evaluate, release], layout)
    trained_like_one_process(saved / "GptOss", "moe_layer", [moe_layer.freeze, add_lora], layout)
    register_experts("switched")
    trained_like_one_process(saved / "GptOss", "switched", [frozen_and_thawed], layout)


def check_peft(saved, folder, layout):
    trained_like_one_process(saved / "GptOss", "moe_layer", [release, add_peft], layout)
    trained_like_one_process(saved / "Mixtral", "moe_layer_float", [add_peft], layout)
    ours, alone = (
        with_peft(load(saved / "Mixtral", "moe_layer_float", **each)) for each in (layout, {})
    )
    ours.save_pretrained(folder / f"rank {dist.get_rank()}")
    again = PeftModel.from_pretrained(
        load(saved / "Mixtral", "moe_layer_float", **layout), folder / f"rank {dist.get_rank()}"
    )
    assert error(again(tokens()).logits, alone(tokens()).logits) < FP32_LIMIT
    with pytest.raises(ValueError, match="merge without it"):
        ours.merge_and_unload(safe_merge=True)
    merged = alone.merge_and_unload().state_dict()
    assert_within(whole_state(ours.merge_and_unload()), merged, FP32_LIMIT)


def check_distributed_checkpoint(saved, folder):
    add_lora(model := load(saved / "GptOss", "moe_layer_float", **OWN_BATCH))
    model.save_pretrained(folder, distributed_checkpoint=True)
    again = load(folder, "moe_layer_float", **OWN_BATCH)
    assert error(again(tokens()).logits, model(tokens()).logits) < FP32_LIMIT


def check_peft_on_a_native_layer():
    def adapted(group):
        torch.manual_seed(0)
        return with_peft(nn.Sequential(MoELayer(small_config(), group)))

    alone, by_hand, under_fsdp = adapted(None), adapted(world()), adapted(world())
    x = torch.randn(2, 16, small_config().hidden_size)
    training.prepare_for_fsdp(under_fsdp)
    fully_shard(under_fsdp)
    alone(x).square().mean().backward()
    for model in (by_hand, under_fsdp):
        model(x[dist.get_rank()]).square().mean().backward()
    training.sync_gradients(by_hand)
    for model in (by_hand, under_fsdp):
        assert_within(gradients(model), gradients(alone), FP32_LIMIT)
    assert error(by_hand.merge_and_unload()(x), alone(x)) < FP32_LIMIT
    with pytest.raises(ValueError, match="target only gate_up_proj and down_proj"):
        with_peft(nn.Sequential(MoELayer(small_config(bias=True), world())), ["down_proj_bias"])


@on_ranks(2)
def test_add_lora_with_a_batch_on_each_rank(saved):
    trained_like_one_process(saved / "Mixtral", "moe_layer_float", [add_lora], OWN_BATCH)
    trained_like_one_process(saved / "Mixtral", "moe_layer", [release, add_lora], OWN_BATCH)


@pytest.mark.slow
@on_ranks(2)
def test_saving_merging_and_freezing_later(saved, tmp_path):
    check_add_lora(saved, tmp_path, OWN_BATCH)
    check_other_orders(saved, OWN_BATCH)
    check_distributed_checkpoint(saved, tmp_path / "distributed")


@pytest.mark.slow
@on_ranks(2)
def test_peft_on_sharded_experts(saved, tmp_path):
    check_peft_on_a_native_layer()
    for layout in (OWN_BATCH, SHARED_BATCH):
        check_peft(saved, tmp_path, layout)
    with pytest.raises(ValueError, match="nothing would average its gradient"):
        with_peft(load(saved / "Mixtral", "moe_layer", **OWN_BATCH), target_modules=["q_proj"])
    theirs = with_peft(load(saved / "Mixtral", "moe_layer", "all_to_all", **SHARED_BATCH))
    with pytest.raises(ValueError, match="adapters need whole experts"):
        theirs(tokens())


@pytest.mark.slow
@on_ranks(4)
def test_with_replicas_or_tensor_parallelism(saved):
    """Each load leaves process groups that slow the next one down, so there are few."""
    folder = saved / "Mixtral"
    ours, alone = trained_like_one_process(folder, "moe_layer_float", [add_lora], REPLICAS)
    for model in (ours, alone):
        moe_layer.merge_lora(model)
    assert_within(whole_state(ours), alone.state_dict(), FP32_LIMIT)
    trained_like_one_process(folder, "moe_layer", [release, add_peft], REPLICAS)
    trained_like_one_process(folder, "moe_layer", [release, add_lora], WITH_TENSOR_PARALLELISM)
