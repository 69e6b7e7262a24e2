"""Released experts are saved, loaded and moved as int8."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.models import Model, backward, whole, wrap
from support.oracle import assert_same_bits, assert_within, here, layer_results, small_config
from support.ranks import on_ranks, world
from support.released import bytes_in, int8_of, resident_rise
from torch.distributed.device_mesh import init_device_mesh

import moe_layer
from moe_layer import MoEConfig, MoELayer, checkpoint, comm, training
from moe_layer.checkpoint import CheckpointError, ExpertLayout
from moe_layer.kernels import int8, repacking, select
from moe_layer.kernels.backends import ISA_VARIABLE

pytestmark = pytest.mark.npu
SAMPLES = Path(__file__).parents[1] / "samples"
X, DY = torch.randn(2, 12, 46, generator=torch.Generator().manual_seed(0))
OWN_LAYOUT = ExpertLayout(stacked=True, gate_up="concatenated", transposed=False)


def make(seed=0, dtype=None, **options):
    """Its sizes fill no band, panel or word."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 46, "expert_size": 35, "shared_expert_size": 9, "bias": True}
    return MoELayer(small_config(**{"precision": "int8"} | sizes | options), dtype=dtype)


def released(model):
    moe_layer.freeze(model, release=True)
    return model


def blank(build):
    """Built and released on the meta device."""
    with torch.device("meta"):
        model = released(build())
    return model.to_empty(device=torch.get_default_device())


def results(layer):
    x, dy = (tensor.to(layer.router.weight.dtype) for tensor in here(X, DY))
    return {name: t for name, t in layer_results(layer, x, dy).items() if t is not None}


def version_of(path):
    return json.loads((path / "moe_checkpoint.json").read_text())["version"]


@pytest.mark.slow_in_triton
@pytest.mark.parametrize(
    "options", [{}, {"activation": "gelu", "rotate": False, "dtype": torch.bfloat16}]
)
def test_every_back_end_loads_the_same_int8_and_computes_the_same(backend, options, tmp_path):
    saved = released(make(backend=backend, **options))
    checkpoint.save(tmp_path, saved)
    assert version_of(tmp_path) == 2
    checkpoint.load(tmp_path, other := released(make(1, backend="reference", **options)))
    assert_same_bits(int8_of(other), int8_of(saved))

    checkpoint.save(tmp_path, other)
    checkpoint.load(tmp_path, back := blank(lambda: make(1, backend=backend, **options)))
    assert_same_bits(int8_of(back), int8_of(saved))
    assert_same_bits(results(back), results(saved))


@pytest.mark.parametrize("gated", [False, True])
def test_a_pack_that_was_laid_out_multiplies_as_a_packed_one(backend, gated):
    """Of whole tiles, which Ascend keeps in a layout of their own."""
    weights = torch.randn(3, 128, 128, dtype=torch.bfloat16)
    kernels = select(backend, weights.device, weights.dtype)
    pack = kernels.pack(weights, True, gated)
    plain = repacking.repacked(
        pack, select("reference", weights.device, pack.dtype), weights.device, pack.dtype, False
    )
    again = repacking.repacked(plain, kernels, weights.device, pack.dtype, gated)
    assert (again.layout, again.values.stride()) == (pack.layout, pack.values.stride())
    assert torch.equal(again.values, pack.values)
    assert torch.equal(again.scales, pack.scales.float())


def test_a_change_of_instruction_set_or_dtype_rounds_nothing(isa, monkeypatch):
    layer = released(make())
    wanted = int8_of(layer)
    for other in ("portable", isa):
        monkeypatch.setenv(ISA_VARIABLE, other)
        assert_same_bits(results(layer), results(released(make())))
        assert layer.experts.int8_pack._packs[0].layout == f"cpu ({other})"
        assert_same_bits(int8_of(layer), wanted)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    layer.load_state_dict(layer.state_dict())
    results(released(layer).double())
    assert layer.experts.int8_pack._packs[0].layout == "reference"
    assert_same_bits(int8_of(layer), wanted)


def test_a_move_to_another_device_rounds_nothing():
    """A CPU with an index stands for another device: that is all that a pack sees of a move."""

    class Moved:
        device, dtype, is_meta = torch.device("cpu", 0), torch.float32, False

    layer = released(make())
    wanted, before = int8_of(layer), layer.experts.int8_pack._packs[0].values
    layer.experts.int8_pack._apply(lambda _: Moved)
    assert layer.experts.int8_pack._packs[0].values.data_ptr() != before.data_ptr()
    assert_same_bits(int8_of(layer), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_floats_load_into_a_released_model_as_freezing_packs_them(dtype, tmp_path):
    checkpoint.save(tmp_path, floats := make())
    assert version_of(tmp_path) == 1
    wanted = released(make().to(dtype))
    checkpoint.load(tmp_path, loaded := released(make(1, dtype)))
    imported, assigned = (blank(lambda: make(1, dtype)) for _ in range(2))
    layout = ExpertLayout(stacked=False, gate_up="interleaved", transposed=True)
    checkpoint.import_state_dict(imported, checkpoint.export_state_dict(floats, layout), layout)
    assigned.load_state_dict(floats.state_dict())
    for model in (loaded, imported, assigned):
        assert_same_bits(int8_of(model), int8_of(wanted))
        assert_same_bits(results(model), results(wanted))


def test_int8_loads_into_a_float_model_and_is_exported_as_floats(tmp_path):
    saved = released(make())
    checkpoint.save(tmp_path, saved)
    checkpoint.load(tmp_path, floats := make(1, precision="float"))
    assert_same_bits(floats.state_dict(), saved.state_dict())
    assert_same_bits(checkpoint.export_state_dict(saved, OWN_LAYOUT), saved.state_dict())

    # These floats are what earlier releases stored. They are not rounded again by their own model.
    checkpoint.save(tmp_path, floats)
    checkpoint.load(tmp_path, saved)
    routed = {key: t for key, t in floats.state_dict().items() if key.startswith("experts.")}
    routed["shared_expert.down_proj"] = floats.shared_expert.down_proj
    checkpoint.import_state_dict(saved, routed, OWN_LAYOUT, strict=False)
    assert_same_bits(int8_of(saved), int8_of(released(make())))


def test_another_rotation_is_a_second_rounding_and_says_so(tmp_path):
    checkpoint.save(tmp_path, released(make()))
    with pytest.warns(match="rotate=True and are rounded again"):
        checkpoint.load(tmp_path, loaded := released(make(1, rotate=False)))
    assert_within(loaded.state_dict(), make().state_dict(), 0.012)


def test_a_load_that_fails_leaves_released_weights_alone(tmp_path):
    checkpoint.save(tmp_path, released(make()))
    for options, message in [
        ({"shared_expert_size": 8}, r"shared_expert.gate_up_proj has shape \[18, 46\], but"),
        ({"shared_expert_size": 0}, "no place for shared_expert.down_proj"),
    ]:
        layer = released(make(1, **options))
        with pytest.raises(CheckpointError, match=message):
            checkpoint.load(tmp_path, layer)
        assert_same_bits(int8_of(layer), int8_of(released(make(1, **options))))


def test_weights_that_were_never_loaded_are_neither_run_nor_saved(tmp_path):
    layer = blank(make)
    state = {key: t for key, t in make().state_dict().items() if not key.endswith("_proj")}
    assert len(layer.load_state_dict(state, strict=False).missing_keys) == 4
    with pytest.raises(RuntimeError, match="released on the meta device, and has no weights yet"):
        layer(X)
    with pytest.raises(CheckpointError, match="gate_up_proj was released on the meta device"):
        checkpoint.save(tmp_path, layer)
    assert layer.state_dict()["experts.down_proj"].isnan().all()
    checkpoint.save(tmp_path, released(make()))
    with pytest.raises(CheckpointError, match="meta device; call to_empty"):
        checkpoint.load(tmp_path, layer.to("meta"))


@on_ranks(2)
def test_two_ranks_and_one_exchange_their_int8(tmp_path):
    alone, wanted = dist.new_subgroups(1)[0], int8_of(released(Model(precision="int8")))
    checkpoint.save(tmp_path, released(Model(world(), precision="int8")))
    one = released(Model(seed=1, precision="int8"))
    checkpoint.load(tmp_path, one, process_group=alone)
    assert_same_bits(int8_of(one), wanted)
    checkpoint.save(tmp_path, one)
    checkpoint.load(tmp_path, two := released(Model(world(), seed=1, precision="int8")))
    assert_same_bits(whole(int8_of(two), world()), wanted)


@pytest.mark.slow
@on_ranks(4)
def test_adapters_over_int8_resume_at_any_group_size(tmp_path):
    grids = {ep: comm.init(ep, device="cpu") for ep in (1, 2, 4)}

    def build(ep, wrapper, seed):
        group = None if wrapper == "dtensor" else grids[ep].expert_group
        with torch.device("meta" if seed else "cpu"):
            model = Model(group, seed, precision="int8")
            if wrapper == "dtensor":
                training.shard_experts(model, init_device_mesh("cpu", (ep,)))
            moe_layer.add_lora(released(model), 2, alpha=3 + seed)
        model = model.to_empty(device="cpu") if seed else model
        model = wrap(model, wrapper if wrapper != "dtensor" else None, grids[ep])
        return model, torch.optim.Adam(p for p in model.parameters() if p.requires_grad)

    def everything(model, optimizer, ep):
        state = {
            f"{name}/exp_avg": optimizer.state[parameter]["exp_avg"]
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        tensors = model.state_dict() | int8_of(model) | state
        return whole(tensors, grids[ep].expert_group)

    model, optimizer = build(2, None, seed=0)
    backward(model, torch.ones(1, 8, 16).cumsum(1).sin(), grids[2])
    optimizer.step()
    wanted = everything(model, optimizer, 2)
    checkpoint.save(tmp_path, model, optimizer)
    for ep, wrapper in (4, None), (1, None), (2, "fsdp"), (4, "dtensor"), (2, None):
        model, optimizer = build(ep, wrapper, seed=1)
        checkpoint.load(tmp_path, model, optimizer)
        assert_same_bits(everything(model, optimizer, ep), wanted)
        assert model.layers[0].experts.lora_scale == 1.5
        checkpoint.save(tmp_path, model, optimizer)

    floats = Model(grids[2].expert_group, seed=1)
    moe_layer.add_lora(floats, 2)
    checkpoint.load(tmp_path, wrap(floats, "fsdp", grids[2]))
    got = whole(floats.state_dict(), grids[2].expert_group)
    assert_same_bits(got, {name: wanted[name] for name in got})

    checkpoint.save(tmp_path, Model(precision="int8"))
    checkpoint.load(tmp_path, model := released(Model(world(), seed=1, precision="int8")))
    assert_same_bits(whole(int8_of(model), world()), int8_of(released(Model(precision="int8"))))

    replica = Model(precision="int8")
    replica.layers[0].experts.down_proj.data[0] *= 1 + dist.get_rank()
    with pytest.raises(CheckpointError, match=r"different values of int8/layers.0.experts.down"):
        checkpoint.save(tmp_path, released(replica))


@on_ranks(1)
def test_int8_takes_a_quarter_of_the_disk_and_under_half_of_the_memory(tmp_path):
    """A single layer, so that not even one layer's floats may be held."""

    def build(experts=64):
        return MoELayer(MoEConfig(256, 256, experts, 2))

    checkpoint.save(tmp_path / "warm", small := released(build(2)))  # which imports what it needs
    checkpoint.load(tmp_path / "warm", small)
    blank(lambda: build(2))

    model = build()
    size, state = sum(p.nbytes for p in model.experts.parameters()), build().state_dict()
    checkpoint.save(tmp_path / "float", model)
    released(model)
    rises = {
        "save": lambda: checkpoint.save(tmp_path / "int8", model),
        "load": lambda: checkpoint.load(tmp_path / "int8", model),
        "load floats": lambda: checkpoint.load(tmp_path / "float", model),
        "import": lambda: checkpoint.import_state_dict(model, state, OWN_LAYOUT),
        "build and load": lambda: checkpoint.load(tmp_path / "int8", blank(build)),
    }
    shares = {name: resident_rise(work) / size for name, work in rises.items()}
    assert all(0.2 < share < 0.5 for share in shares.values()), shares
    assert 0.25 < bytes_in(tmp_path / "int8") / bytes_in(tmp_path / "float") < 0.26


def test_the_sample_of_format_2_still_loads(backend):
    """Two ranks saved it. It stands for users' checkpoints, so it must never be written anew."""
    layer = released(MoELayer(MoEConfig(6, 3, 4, 2, shared_expert_size=2, backend=backend)))
    optimizer = torch.optim.SGD(adapters := moe_layer.add_lora(layer, 1), momentum=0.9)
    assert checkpoint.load(SAMPLES / "checkpoint-2", layer, optimizer) == {"step": 7}

    def waves(shape):
        return torch.arange(shape.numel(), device="cpu").view(shape) * 7 % 11 - 5.0

    for name, values in (got := int8_of(layer)).items():
        if name.endswith("/values"):
            wanted = int8.quantize(waves(values.shape), rotate=True, bf16_scales=True)
            assert torch.equal(values, wanted.values)
            assert torch.equal(got[name.replace("/values", "/scales")], wanted.scales)
    assert len(got) == 8
    for adapter in adapters:
        assert torch.equal(adapter.cpu(), waves(adapter.shape))
        assert torch.equal(optimizer.state[adapter]["momentum_buffer"], -adapter)
    assert layer.experts.lora_scale == 2
