"""`checkpoint.import_state_dict` and `checkpoint.export_state_dict`."""

import itertools

import pytest
import torch
from support.models import Model, whole, wrap
from support.oracle import FP32_LIMIT, assert_same_bits, error, loop_layer, small_config
from support.ranks import on_ranks
from torch import nn

from moe_layer import MoELayer, comm
from moe_layer.checkpoint import (
    CheckpointError,
    ExpertLayout,
    export_state_dict,
    import_state_dict,
)

LAYOUTS = [
    ExpertLayout(stacked=stacked, gate_up=gate_up, transposed=transposed)
    for stacked, gate_up, transposed in itertools.product(
        [True, False], ["separate", "concatenated", "interleaved"], [False, True]
    )
]
OURS = ExpertLayout(stacked=True, gate_up="concatenated", transposed=False)
PER_EXPERT = ExpertLayout(stacked=False, gate_up="separate", transposed=False)


def written_as(layout, state):
    """A gated model's state dict in another layout, by plain means."""
    result = {}
    for key, tensor in state.items():
        prefix, _, name = key.rpartition(".")
        if not prefix.endswith("experts") or "proj" not in name:
            result[key] = tensor
            continue
        is_bias, found = name.endswith("_bias"), {name.removesuffix("_bias"): tensor}
        gate, up = tensor.chunk(2, dim=1)
        if name.startswith("gate_up") and layout.gate_up == "separate":
            found = {"gate_proj": gate, "up_proj": up}
        if name.startswith("gate_up") and layout.gate_up == "interleaved":
            found = {"gate_up_proj": torch.stack([gate, up], dim=2).flatten(1, 2)}
        for name, stack in found.items():
            stack = stack.mT if layout.transposed and not is_bias else stack
            if layout.stacked:
                result[f"{prefix}.{name}{'_bias' * is_bias}"] = stack
            else:
                kind = "bias" if is_bias else "weight"
                result |= {f"{prefix}.{e}.{name}.{kind}": t for e, t in enumerate(stack)}
    return result


@pytest.mark.parametrize("width", [8, 16])  # at which either projection is square
def test_every_layout_is_read_as_stated_and_gives_the_sources_output(width):
    config, x = small_config(expert_size=width, bias=True), torch.randn(8, 16)
    source = MoELayer(config).state_dict()
    for layout in LAYOUTS:
        import_state_dict(layer := MoELayer(config), written_as(layout, source), layout)
        assert_same_bits(layer.state_dict(), source)
        assert error(layer(x), loop_layer(config, source, x)) < FP32_LIMIT
        assert_same_bits(export_state_dict(layer, layout), written_as(layout, source))


@on_ranks(4)
def test_gate_and_up_rows_stay_apart_in_every_shard():
    def with_adapter(group, **options):
        model = Model(group, **options)
        experts = model.layers[0].experts
        experts.adapter = nn.Parameter(torch.zeros(len(experts.down_proj), 48, 3))
        return model

    ranks = comm.init(2, device="cpu")
    for wrapper, experts in (None, 4), ("ddp", 4), ("fsdp", 4), ("fsdp", 2):
        state = with_adapter(None, num_experts=experts).state_dict()
        model = wrap(with_adapter(ranks.expert_group, num_experts=experts), wrapper, ranks)
        for start, layout in enumerate(LAYOUTS[::5]):
            source = {
                n: start + torch.arange(t.numel()).view_as(t).float() for n, t in state.items()
            }
            import_state_dict(model, written_as(layout, source), layout)
            assert_same_bits(whole(model.state_dict(), ranks.expert_group), source)
        assert_same_bits(export_state_dict(model, LAYOUTS[-1]), written_as(LAYOUTS[-1], source))

    lacking = written_as(PER_EXPERT, source)
    del lacking["layers.1.experts.1.up_proj.weight"]
    with pytest.raises(CheckpointError, match=r"lacks layers\.1\.experts\.1\.up_proj\.weight$"):
        import_state_dict(model, lacking, PER_EXPERT)


def test_other_names_and_ungated_experts():
    source = MoELayer(small_config()).state_dict()
    renamed = {
        key.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2"): tensor
        for key, tensor in written_as(PER_EXPERT, source).items()
    }
    mixtral = ExpertLayout(**vars(PER_EXPERT) | {"names": ("w1", "w3", "w2")})
    import_state_dict(layer := MoELayer(small_config()), renamed, mixtral)
    assert_same_bits(layer.state_dict(), source)

    ungated = MoELayer(small_config(activation="relu"))
    exported = export_state_dict(ungated, PER_EXPERT)
    assert torch.equal(exported["experts.3.up_proj.weight"], ungated.experts.gate_up_proj[3])
    with pytest.raises(ValueError, match="names must stand for up_proj, down_proj"):
        export_state_dict(ungated, mixtral)


@pytest.mark.parametrize("strict", [True, False])
def test_what_is_missing_or_ambiguous_is_refused_by_name(strict):
    layer, source = MoELayer(small_config()), MoELayer(small_config()).state_dict()
    before, separate = export_state_dict(layer, OURS), written_as(PER_EXPERT, source)
    for state_dict, layout, message in [
        ({k: t for k, t in separate.items() if ".3." not in k}, PER_EXPERT, "lacks experts.3.down"),
        (separate | source, PER_EXPERT, "ambiguous, .* also have experts.down_proj"),
        (separate | {"experts.4.up_proj.weight": 0}, PER_EXPERT, "have experts.4.up_proj"),
        (separate, OURS, "lacks experts.down_proj, .* no place for experts.0.down_proj"),
        (written_as(LAYOUTS[3], source), OURS, r"gate_up_proj has shape \[4, 16, 48\]"),
        (source | {"experts.down_proj": torch.ones(4, 16, 24).char()}, OURS, "dequantise"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            import_state_dict(layer, state_dict, layout, strict=strict)
        assert_same_bits(layer.state_dict(), before)


def test_a_layout_has_no_defaults_to_guess_with():
    with pytest.raises(TypeError, match="transposed"):
        ExpertLayout(stacked=True, gate_up="concatenated")
    with pytest.raises(TypeError, match="layout must be an ExpertLayout"):
        import_state_dict(Model(), {}, None)


def test_without_strict_other_keys_may_be_missing_or_spare():
    layer, source = MoELayer(small_config()), MoELayer(small_config()).state_dict()
    router = layer.router.weight.detach().clone()
    source["gate.weight"] = source.pop("router.weight")
    with pytest.raises(CheckpointError, match=r"lacks router.weight; .* no place for gate.weight"):
        import_state_dict(layer, source, OURS)
    import_state_dict(layer, source, OURS, strict=False)
    del source["gate.weight"]
    assert_same_bits(layer.state_dict(), source | {"router.weight": router})
