"""`from_pretrained` straight into released experts, and `save_pretrained` of those."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support.oracle import assert_same_bits, assert_within
from support.ranks import on_ranks
from support.released import bytes_in, int8_of, resident_rise
from support.tiny_models import experts_of, model_results, tiny_model, tokens
from transformers import AutoModel, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import moe_layer
from moe_layer import checkpoint
from moe_layer.integrations.transformers import register_experts

INT8 = {"quantization_config": {"quant_method": "moe_layer"}}
OTHERS = "Qwen3Moe", "DeepseekV3", "Llama4Text"
load = AutoModelForCausalLM.from_pretrained


def load_then_freeze(folder, **options):
    model = load(folder, **{"experts_implementation": "moe_layer"} | options)
    moe_layer.freeze(model, release=True)
    return model


def with_other_weights(name, dtype=torch.float32):
    model = tiny_model(name, "moe_layer", initializer_range=0.5).to(dtype)
    moe_layer.freeze(model, release=True)
    return model


def assert_same_model(got, wanted):
    assert all(experts.down_proj is None for experts in experts_of(got))
    assert_same_bits(int8_of(got), int8_of(wanted))
    assert_same_bits(model_results(got, tokens()), model_results(wanted, tokens()))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    tiny_model("Mixtral").save_pretrained(folder / "float")
    load(folder / "float", **INT8).save_pretrained(folder / "int8")
    return folder


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("Mixtral", torch.float16),
        ("GraniteMoe", torch.bfloat16),
        ("GptOss", torch.float32),
        *(pytest.param(n, torch.float32, marks=pytest.mark.slow) for n in OTHERS),
    ],
)
def test_floats_and_saved_int8_both_load_as_load_then_freeze(name, dtype, tmp_path):
    tiny_model(name).save_pretrained(tmp_path / "float", max_shard_size="40KB")
    wanted = load_then_freeze(tmp_path / "float", dtype=dtype)
    model, report = load(tmp_path / "float", dtype=dtype, output_loading_info=True, **INT8)
    assert not any(report.values())
    assert_same_model(model, wanted)
    for folder in (tmp_path / "once", tmp_path / "twice"):
        model.save_pretrained(folder, max_shard_size="40KB")
        model, report = load(folder, output_loading_info=True)
        assert not any(report.values())
        assert_same_model(model, wanted)

    checkpoint.save(tmp_path / "ours", model)
    checkpoint.load(tmp_path / "ours", floats := tiny_model(name).to(dtype))
    assert_same_bits(floats.state_dict(), wanted.state_dict())
    checkpoint.save(tmp_path / "ours", tiny_model(name))
    checkpoint.load(tmp_path / "ours", other := with_other_weights(name, dtype))
    assert_same_bits(int8_of(other), int8_of(wanted))

    # With its floats back, it is saved for plain transformers.
    moe_layer.thaw(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.save_pretrained(tmp_path / "thawed")
    assert "quantization_config" not in (tmp_path / "thawed" / "config.json").read_text()
    assert_same_bits(load(tmp_path / "thawed").state_dict(), wanted.state_dict())


def test_the_model_is_then_used_as_any_released_one(mixtral):
    model, wanted = load(mixtral / "int8"), load_then_freeze(mixtral / "float")
    assert_same_model(copy.deepcopy(model).half().float(), copy.deepcopy(wanted).half().float())
    assert_same_bits(int8_of(AutoModel.from_pretrained(mixtral / "int8")), int8_of(wanted.model))
    assert torch.equal(*(m.generate(tokens(1), max_new_tokens=3) for m in (model, wanted)))
    assert_same_bits(dict(model.dequantize().named_parameters()), wanted.state_dict())


def test_adapters_are_saved_beside_the_int8(mixtral, tmp_path):
    model = load(mixtral / "float", **INT8).requires_grad_(False)
    for factor in moe_layer.add_lora(model, 2, alpha=3):
        torch.nn.init.normal_(factor, std=0.1)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert_same_bits(int8_of(loaded), int8_of(model))
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)


def test_a_peft_folder_loads_its_base_in_int8(mixtral, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    saved = get_peft_model(load_then_freeze(mixtral / "float"), config)
    saved.save_pretrained(tmp_path)
    loaded = load(tmp_path, **INT8)
    assert_same_bits(int8_of(loaded), int8_of(saved.get_base_model()))
    assert torch.equal(loaded(tokens()).logits, saved(tokens()).logits)


def test_experts_under_peft_are_released_and_checkpointed(mixtral, tmp_path):
    def adapted(model):
        config = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
        moe_layer.freeze(model := get_peft_model(model, config), release=True)
        return model

    saved = adapted(tiny_model("Mixtral", "moe_layer"))
    checkpoint.save(tmp_path, saved)
    other = adapted(tiny_model("Mixtral", "moe_layer", initializer_range=0.5))
    checkpoint.load(tmp_path, other)
    assert_same_bits(other.state_dict(), saved.state_dict())
    wanted = int8_of(load(mixtral / "int8")).values()
    assert all(torch.equal(*pair) for pair in zip(int8_of(other).values(), wanted, strict=True))


def test_what_cannot_be_loaded_in_int8_is_refused(mixtral, tmp_path):
    for implementation in ("eager", "moe_layer_float"):
        for options in ({}, INT8):
            folder = mixtral / ("float" if options else "int8")
            with pytest.raises(ValueError, match="no int8 experts"):
                load(folder, experts_implementation=implementation, **options)
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(mixtral / "int8", device_map={"model": "cpu", "lm_head": "disk"})
    for options in ({}, INT8):
        with pytest.raises(RuntimeError, match="conversion of the weights"):
            load(mixtral / ("float" if options else "int8"), intermediate_size=8, **options)

    register_experts("unrotated", rotate=False)
    with pytest.raises(ValueError, match="saved with rotate=True"):
        load(mixtral / "int8", experts_implementation="unrotated")
    unrotated = {"experts_implementation": "unrotated"}
    load(mixtral / "float", **unrotated, **INT8).save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, **unrotated), load_then_freeze(mixtral / "float", **unrotated))

    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[next(key for key in tensors if key.endswith("int8_down_scales"))]
    save_file({key: t.clone() for key, t in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        load(tmp_path, **unrotated)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"format version 2, .* reads up to 1"):
        load(tmp_path, **unrotated)


def assert_each_rank_loads_and_saves_its_own_experts(mixtral, tmp_path, **layout):
    def spread():
        config = DistributedConfig(ep_size=2, ep_implementation="moe_layer", **layout)
        return {"distributed_config": config}

    wanted = load_then_freeze(mixtral / "float", **spread())
    assert_same_model(load(mixtral / "float", **spread(), **INT8), wanted)
    assert_same_model(model := load(mixtral / "int8", **spread()), wanted)
    model.save_pretrained(tmp_path / "theirs")
    checkpoint.save(tmp_path / "ours", model)
    alone = load(tmp_path / "theirs")
    assert_same_model(alone, load(mixtral / "int8"))
    checkpoint.load(tmp_path / "ours", other := with_other_weights("Mixtral"))
    assert_same_bits(int8_of(other), int8_of(alone))


@pytest.mark.slow
@on_ranks(2)
def test_models_that_are_spread_over_ranks(mixtral, tmp_path):
    for layout in ({"tp_size": 2, "tp_plan": {}}, {"fsdp_size": 2}):
        assert_each_rank_loads_and_saves_its_own_experts(mixtral, tmp_path, **layout)

    # Tensor parallelism quantises each piece of a matrix by itself, so those are saved as floats.
    tiny_model("Llama4Text").save_pretrained(tmp_path / "llama")
    dist.barrier()
    load(tmp_path / "llama", **INT8).save_pretrained(tmp_path / "llama8")
    dist.barrier()
    pieces = load(tmp_path / "llama", distributed_config=DistributedConfig(tp_size=2), **INT8)
    pieces.save_pretrained(tmp_path / "pieces")
    floats = load(tmp_path / "pieces")
    assert experts_of(floats)[0].down_proj is not None
    assert_within(floats.state_dict(), tiny_model("Llama4Text").state_dict(), 0.012)
    checkpoint.save(tmp_path / "whole", floats)
    with pytest.raises(checkpoint.CheckpointError, match="holds separate pieces on each rank"):
        checkpoint.load(tmp_path / "whole", pieces)
    with pytest.raises(ValueError, match="which tensor parallelism cannot cut up"):
        load(tmp_path / "llama8", distributed_config=DistributedConfig(tp_size=2))


@pytest.mark.slow
@on_ranks(4)
def test_experts_with_replicas_load_in_int8(mixtral, tmp_path):
    assert_each_rank_loads_and_saves_its_own_experts(mixtral, tmp_path, fsdp_size=4)


@on_ranks(1)
def test_loading_and_saving_hold_under_half_of_the_float_experts(mixtral, tmp_path):
    load(mixtral / "float", **INT8).save_pretrained(tmp_path / "warm")  # imports what they need
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_local_experts": 8}
    model = tiny_model("Mixtral", num_hidden_layers=16, head_dim=4, **sizes)
    size = sum(p.nbytes for experts in experts_of(model) for p in experts.parameters())
    model.save_pretrained(tmp_path / "float")
    loaded = []
    rises = {
        "load floats": lambda: loaded.append(load(tmp_path / "float", **INT8)),
        "save": lambda: loaded[0].save_pretrained(tmp_path / "int8"),
        "load int8": lambda: loaded.append(load(tmp_path / "int8")),
    }
    shares = {name: resident_rise(work) / size for name, work in rises.items()}
    assert all(0.2 < share < 0.5 for share in shares.values()), shares
    assert 0.25 < bytes_in(tmp_path / "int8") / bytes_in(tmp_path / "float") < 0.27
    assert resident_rise(lambda: load_then_freeze(tmp_path / "float")) > size
