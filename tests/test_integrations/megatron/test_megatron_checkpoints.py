"""Distributed checkpoints between stock Megatron and ours."""

import pytest
import torch
from common.megatron_gpt import stock_spec
from support import gpt
from support.ranks import on_ranks

from moe_layer import checkpoint, training
from moe_layer.sharding.discovery import find_experts

pytestmark = pytest.mark.megatron
LAYOUT = checkpoint.ExpertLayout(stacked=True, gate_up="concatenated", transposed=False)
BIAS = {"add_bias_linear": True}
# The balance loss is a mean over each rank's tokens, which would differ between layouts.
NO_BALANCE = {"moe_aux_loss_coeff": 0.0}


@pytest.mark.parametrize(
    ("saved_ep", "loaded_ep"), [(2, 4), pytest.param(4, 2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("saver", ["stock", pytest.param("ours", marks=pytest.mark.slow)])
@on_ranks(4)
def test_training_resumes_with_the_other_layer_at_another_size(
    saver, saved_ep, loaded_ep, tmp_path
):
    first, second = (stock_spec, gpt.ours) if saver == "stock" else (gpt.ours, stock_spec)
    trainer = gpt.make_trainer(first, gpt.start(ep=saved_ep) | BIAS, lr=1e-2)
    gpt.train(trainer, range(2))
    gpt.save(trainer, tmp_path)
    unbroken = gpt.train(trainer, range(2, 5))

    trainer = gpt.make_trainer(second, gpt.start(ep=loaded_ep) | BIAS, weights_seed=2, lr=1e-2)
    gpt.train(trainer, [9])  # torch's AdamW has no state to load into before its first step
    gpt.load(trainer, tmp_path)
    gpt.assert_same_curves(gpt.train(trainer, range(2, 5)), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"tp": 2, "etp": 1}, {"tp": 2, "etp": 1, "ep": 2}, {"tp": 2}, {"etp": 2}]
)
@on_ranks(2)
def test_tensor_parallel_layouts_train_like_one_process(layout, tmp_path):
    """Stock 0.16 is wrong in some of these. Two ranks with the same data stand for one process,
    where stock cannot run with biases."""
    settings = NO_BALANCE | (BIAS if layout.get("etp") == 1 else {})
    trainer = gpt.make_trainer(stock_spec, gpt.start(ep=2) | settings)
    gpt.save(trainer, tmp_path, with_optimizer=False)
    wanted = gpt.train(trainer, replicas=1)

    trainer = gpt.make_trainer(gpt.ours, gpt.start(**layout) | settings, weights_seed=2)
    gpt.load(trainer, tmp_path, with_optimizer=False)
    gpt.assert_same_curves(gpt.train(trainer), wanted)


@on_ranks(2)
def test_the_distributed_optimizer_sees_the_buffers_of_stock():
    """Its fastest format stores these buffers as they lie."""
    settings, ddp = gpt.start(ep=2) | BIAS | gpt.BF16, {"use_distributed_optimizer": True}

    def describe(make_spec):
        trainer = gpt.make_trainer(make_spec, settings, ddp)
        names = {parameter: name for name, parameter in trainer.gpt.named_parameters()}
        buffers = [*trainer.model.buffers, *trainer.model.expert_parallel_buffers]
        places = [[(names[p], at) for p, at in b.param_index_map.items()] for b in buffers]
        return places, [buffer.param_data for buffer in buffers]

    (places, values), (stock_places, stock_values) = describe(gpt.ours), describe(stock_spec)
    assert len(places) == 2
    assert places == stock_places
    assert all(map(torch.equal, values, stock_values))


@on_ranks(2)
def test_our_own_checkpoints_store_a_megatron_model_whole_or_refuse_it(tmp_path):
    def build(seed, **layout):
        return gpt.make_trainer(gpt.ours, gpt.start(**layout), weights_seed=seed).gpt

    saved, loaded, imported = build(1), build(2), build(3)
    checkpoint.save(tmp_path, saved)
    checkpoint.load(tmp_path, loaded)
    state = checkpoint.export_state_dict(saved, LAYOUT)
    checkpoint.import_state_dict(imported, state, LAYOUT)
    for model in (loaded, imported):
        assert all(map(torch.equal, model.parameters(), saved.parameters()))
    dense = {key: value for key, value in state.items() if ".experts." not in key}
    with pytest.raises(checkpoint.CheckpointError, match=r"lacks \S*experts"):
        checkpoint.import_state_dict(imported, dense, LAYOUT, strict=False)

    for layout in ({"ep": 2}, {"etp": 2}, {"tp": 2, "etp": 1}):
        model = build(1, **layout)
        for function, *arguments in [
            (checkpoint.save, tmp_path, model),
            (checkpoint.load, tmp_path, model),
            (checkpoint.export_state_dict, model, LAYOUT),
            (checkpoint.import_state_dict, model, state, LAYOUT),
        ]:
            with pytest.raises(checkpoint.CheckpointError, match=r"mlp over .*dist_checkpointing"):
                function(*arguments)


@on_ranks(2)
def test_megatrons_experts_are_found_and_our_other_helpers_refuse_them():
    model = gpt.make_trainer(gpt.ours, gpt.start(ep=2)).gpt
    accessor, *_ = find_experts(model).values()
    held = accessor.experts_held()
    assert set(held) == set(accessor.module.experts.parameters())
    assert set().union(*held.values()) == set(accessor.module.local_expert_indices)
    for function, *arguments in [
        (training.sync_gradients,),
        (training.sync_parameters,),
        (training.clip_grad_norm_, 1.0),
        (training.prepare_for_ddp,),
        (training.prepare_for_fsdp,),
    ]:
        with pytest.raises(ValueError, match=rf"{function.__name__} .*Megatron"):
            function(model, *arguments)
