"""Frozen experts and adapters: Megatron-Bridge's LoRA, and our own `freeze` and `add_lora`."""

import functools

import pytest
import torch
from common.megatron_gpt import HAVE_TE, stock_spec
from megatron.core.package_info import MINOR
from support import gpt
from support.gpt import DISTRIBUTED, GROUPED
from support.oracle import assert_same_bits, error
from support.packings import Packings
from support.ranks import gather, on_ranks

from moe_layer import add_lora, freeze, merge_lora, thaw
from moe_layer.sharding.discovery import ADAPTERS

pytestmark = pytest.mark.megatron
INT8 = functools.partial(gpt.ours, precision="int8")
SEQUENTIAL = {"moe_grouped_gemm": False}
BRIDGE = {
    "shared by the local experts": (GROUPED, {}),
    "one for each expert": (SEQUENTIAL, {}),
    "on one projection": (GROUPED, {"target_modules": ["linear_fc2", "linear_qkv"]}),
    "under the overlap schedule": (GROUPED | {"overlap_moe_expert_parallel_comm": True}, {}),
}
if MINOR > 16:  # and so a later Bridge
    BRIDGE["grouped, one for each expert"] = GROUPED, {"share_expert_adapters": False}
    BRIDGE["shared outer factors"] = GROUPED, {"experts_shared_outer_loras": True}


def bridge_lora(**options):
    from megatron.bridge.peft.lora import LoRA

    # B does not start at zero, or the first step would say nothing of A.
    return LoRA(dim=4, alpha=8, lora_B_init_method="xavier", **options)


@pytest.mark.usefixtures("transformer_engine")
@pytest.mark.parametrize("case", gpt.mostly_slow(BRIDGE, "shared by the local experts"))
@on_ranks(2)
def test_bridges_lora_trains_like_stock(case):
    settings, options = BRIDGE[case]

    def adapt(model):
        bridge_lora(**options)(model)
        model.embedding.requires_grad_()  # the overlap schedule needs a gradient at every stage
        assert any(".experts." in n for n, p in model.named_parameters() if p.requires_grad)

    gpt.assert_trains_like_stock(gpt.start(ep=2) | settings, DISTRIBUTED, transform=adapt)


@pytest.mark.slow
@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_bridges_lora_can_be_disabled_and_runs_beside_frozen_int8_experts():
    settings, lora = gpt.start(ep=2) | GROUPED, bridge_lora()
    base = gpt.make_trainer(INT8, settings).evaluate(gpt.batches(0))
    wanted = gpt.train(gpt.make_trainer(INT8, settings, transform=lora), range(2))
    trainer = gpt.make_trainer(INT8, settings, transform=lambda model: freeze(lora(model)))
    with Packings() as packings:
        assert torch.equal(gpt.train(trainer, range(2)), wanted)
        with lora.disable_adapter(trainer.gpt):
            assert trainer.evaluate(gpt.batches(0)) == base
    assert abs(wanted[0, 0] - base) > 1e-3
    assert packings.alive == 2 * 2  # layers and projections


@pytest.mark.usefixtures("transformer_engine")
@on_ranks(2)
def test_adapters_that_the_kernels_would_bypass_are_refused():
    from megatron.bridge.peft.dora import DoRA

    for layout, transform, message in [
        ({"ep": 2}, bridge_lora(dropout=0.1), "set LoRA's dropout to 0"),
        ({"ep": 2}, DoRA(dim=4), r"wrapped or replaced \(DoRALinear\)"),
        ({"tp": 2}, bridge_lora(), "set expert_tensor_parallel_size to 1"),
    ]:
        trainer = gpt.make_trainer(gpt.ours, gpt.start(**layout) | SEQUENTIAL, transform=transform)
        with pytest.raises((TypeError, ValueError), match=message):
            gpt.train(trainer, [0])


def adapt(model):
    model.requires_grad_(False)
    for name, factor in zip(ADAPTERS * 2, add_lora(model, rank=4, alpha=8), strict=True):
        if name.endswith("_b"):
            torch.nn.init.normal_(factor, std=0.1)


def expert_weights(layer, projection):
    return [p for name, p in layer.experts.named_parameters() if f"{projection}.weight" in name]


@pytest.mark.usefixtures("either_modules")
@on_ranks(2)
def test_add_lora_has_the_gradients_of_stock_with_merged_weights():
    settings = gpt.start(ep=2) | (GROUPED if HAVE_TE else {})
    ours, stock = (
        gpt.make_trainer(gpt.ours, settings, transform=adapt, lr=0, weight_decay=0),
        gpt.make_trainer(stock_spec, settings, lr=0, weight_decay=0),
    )
    pairs = [
        (*list(layer.mlp.adapters.parameters())[first : first + 2], expert_weights(twin.mlp, name))
        for layer, twin in zip(ours.gpt.decoder.layers, stock.gpt.decoder.layers, strict=True)
        for first, name in ((0, "linear_fc1"), (2, "linear_fc2"))
    ]
    for a, b, weights in pairs:
        for weight, update in zip(weights, 2 * b @ a, strict=True):
            weight.data += update.detach()
    for trainer in (ours, stock):
        trainer.optimizer.step = lambda: (True, 0, None)  # it would clip the gradients
    gpt.assert_same_curves(gpt.train(ours, [0]), gpt.train(stock, [0]))
    for a, b, weights in pairs:
        gradient = 2 * torch.stack([weight.main_grad for weight in weights])
        assert error(a.main_grad, b.mT @ gradient) < 1e-4
        assert error(b.main_grad, gradient @ a.mT) < 1e-4

    merge_lora(ours.gpt)
    for merged, wanted in zip(ours.gpt.parameters(), stock.gpt.parameters(), strict=True):
        torch.testing.assert_close(merged, wanted)


@pytest.mark.slow
@on_ranks(2)
def test_own_adapters_resume_and_load_at_another_expert_group_size(tmp_path):
    def transform(model):
        adapt(model)
        model.embedding.requires_grad_()  # Megatron cannot save an optimizer without dense weights

    def build(ep, seed):
        settings = gpt.start(ep=ep)
        return gpt.make_trainer(gpt.ours, settings, weights_seed=seed, transform=transform, lr=1e-2)

    trainer = build(2, seed=1)
    gpt.train(trainer, range(2))
    gpt.save(trainer, tmp_path)
    unbroken = gpt.train(trainer, range(2, 5))

    trainer = build(2, seed=2)
    gpt.train(trainer, [9])  # torch's AdamW has no state to load into before its first step
    gpt.load(trainer, tmp_path)
    gpt.assert_same_curves(gpt.train(trainer, range(2, 5)), unbroken)

    trainer = build(1, seed=2)
    gpt.load(trainer, tmp_path, with_optimizer=False)  # Megatron now has one optimizer, not two
    gpt.assert_same_curves(gpt.train(trainer, [2]), unbroken[:1])
    for factor in gpt.our_layers(trainer.gpt)[0].adapters.parameters():
        assert torch.equal(*gather(factor))


@on_ranks(2)
def test_frozen_experts_pack_once_keep_their_bits_and_follow_a_load():
    settings = gpt.start(ep=2)

    def stop_training(model):
        for layer in gpt.our_layers(model):
            layer.experts.requires_grad_(False)

    plain, frozen = (gpt.make_trainer(INT8, settings, transform=t) for t in (stop_training, freeze))
    with Packings() as packings:
        got = {"curve": gpt.train(frozen)} | gpt.gradients(frozen)
    assert_same_bits(got, {"curve": gpt.train(plain)} | gpt.gradients(plain))
    assert packings.count == 2 * 2  # layers and projections
    assert list(frozen.gpt.state_dict()) == list(plain.gpt.state_dict())

    other = gpt.make_trainer(INT8, settings, weights_seed=2)
    frozen.gpt.load_state_dict(other.gpt.state_dict())
    assert frozen.evaluate(gpt.batches(0)) == other.evaluate(gpt.batches(0))


@on_ranks(2)
def test_freezing_and_adapters_say_what_they_cannot_do():
    wrapped = gpt.make_trainer(INT8, gpt.start(ep=2), transform=freeze).gpt
    for function, *arguments in [(freeze,), (thaw,), (add_lora, 2)]:
        with pytest.raises(ValueError, match=f"call {function.__name__} before its Distributed"):
            function(wrapped, *arguments)
    with pytest.raises(ValueError, match="freeze with release=False"):
        gpt.make_trainer(INT8, gpt.start(), transform=functools.partial(freeze, release=True))
    with pytest.raises(ValueError, match="adapters need whole experts"):
        gpt.make_trainer(INT8, gpt.start(tp=2), transform=adapt)

    def freeze_and_thaw(model):
        freeze(model)
        thaw(model)

    model = gpt.make_trainer(INT8, gpt.start(), transform=freeze_and_thaw).gpt
    assert all(parameter.requires_grad for parameter in model.parameters())
