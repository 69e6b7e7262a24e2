"""PEFT's `target_parameters` on our low-rank path, against PEFT on transformers' own experts."""

import copy
import threading
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support.commands import PYTHON, run
from support.oracle import (
    FP32_LIMIT,
    INT8_LIMIT,
    assert_same_bits,
    assert_within,
    error,
    loop_layer,
    small_config,
)
from support.tiny_models import experts_of, model_results, tiny_model, tokens
from torch import nn
from torch.nn.utils import parametrize

import moe_layer
from moe_layer import MoELayer
from moe_layer.transforms.released_weight import ReleasedWeight

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora(targets=BOTH, **options):
    settings = {"r": 2, "lora_alpha": 3, "target_modules": [], "init_lora_weights": False}
    return LoraConfig(target_parameters=targets, **settings | options)


def with_peft(model, *arguments, **options):
    torch.manual_seed(0)
    return get_peft_model(model, lora(*arguments, **options))


def no_merged_weights():
    return mock.patch.object(parametrize, "register_parametrization", side_effect=AssertionError)


def released(model):
    moe_layer.freeze(model, release=True)
    return model


def is_released(model):
    return all(m.get_base_layer().down_proj is None for m in experts_of(model))


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss", "Llama4Text"])
@pytest.mark.parametrize(
    "options",
    [
        {"targets": BOTH[:1], "use_rslora": True},
        {"targets": BOTH[1:], "target_modules": ["q_proj"]},
        {"rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 1}},
    ],
    ids=["gate_up", "down", "both"],
)
def test_logits_and_gradients_are_pefts_own_and_no_weight_is_merged(name, options):
    stock = with_peft(tiny_model(name), **options)
    with no_merged_weights(), pytest.raises(AssertionError):
        stock(tokens())
    ours = with_peft(tiny_model(name, "moe_layer_float"), **options)
    with no_merged_weights():
        got = model_results(ours, tokens())
    assert_within(got, model_results(stock, tokens()), FP32_LIMIT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_several_adapters_under_gradient_checkpointing(reentrant):
    def results(implementation):
        model = with_peft(tiny_model("Mixtral", implementation))
        model.add_adapter("second", lora(r=3))
        model.add_adapter("idle", lora())
        model.base_model.set_adapter(["default", "second"])
        model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
        return model_results(model, tokens())

    with no_merged_weights():
        got = results("moe_layer_float")
    assert len(got) == 1 + 2 * 8
    assert_within(got, results("eager"), FP32_LIMIT)


def test_pefts_adapters_add_to_add_loras_and_to_one_on_a_bias():
    model = tiny_model("GptOss", "moe_layer_float")
    for factor in moe_layer.add_lora(model, 3):
        nn.init.normal_(factor, std=0.1)
    merged = copy.deepcopy(model)
    moe_layer.merge_lora(merged)
    merged.set_experts_implementation("eager")
    targets = [BOTH[0], "experts.down_proj_bias"]
    got, wanted = (model_results(with_peft(m, targets), tokens()) for m in (model, merged))
    assert_within(got, wanted, FP32_LIMIT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Mixtral", "GptOss", "Llama4Text"])
def test_over_released_weights_in_either_order(name, dtype, tmp_path):
    def base():
        return tiny_model(name, "moe_layer").to(dtype)

    before, after = with_peft(released(base())), released(with_peft(base()))
    got = model_results(before, tokens())
    assert_same_bits(got, model_results(after, tokens()))
    if dtype == torch.float32:
        assert torch.equal(got["logits"], with_peft(base())(tokens()).logits)
    with torch.no_grad():  # where frozen experts have a fast path
        assert torch.equal(before(tokens()).logits, got["logits"])
        with before.disable_adapter():
            assert torch.equal(before(tokens()).logits, released(base())(tokens()).logits)
    with mock.patch.object(ReleasedWeight, "floats", side_effect=AssertionError):
        before.save_pretrained(tmp_path)
    for lazily in (False, True):
        loaded = PeftModel.from_pretrained(released(base()), tmp_path, low_cpu_mem_usage=lazily)
        assert torch.equal(loaded(tokens()).logits, got["logits"])
        assert is_released(loaded)
    assert is_released(before)
    assert is_released(after)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("name", ["Mixtral", "Llama4Text"])
def test_merging_into_released_weights(name, safe_merge):
    base, stock = released(tiny_model(name, "moe_layer")), tiny_model(name)
    stock.load_state_dict(base.state_dict())
    untouched = base(tokens()).logits
    model, stock = with_peft(base), with_peft(stock)
    model.merge_adapter(safe_merge=safe_merge)
    merged = model(tokens()).logits
    model.unmerge_adapter()
    with model.disable_adapter():
        assert error(model(tokens()).logits, untouched) < INT8_LIMIT < error(merged, untouched)
    wanted = stock.merge_and_unload()
    for each in (model, released(with_peft(tiny_model(name, "moe_layer")))):
        plain = each.merge_and_unload(safe_merge=safe_merge)
        assert_within(plain.state_dict(), wanted.state_dict(), 1e-6)
    wanted.set_experts_implementation("moe_layer")
    assert torch.equal(merged, wanted(tokens()).logits)


def test_transformers_own_calls_for_peft_and_the_old_names_of_experts(tmp_path):
    model = released(tiny_model("Qwen3Moe", "moe_layer"))
    model.add_adapter(lora(None, target_modules=["gate_proj", "up_proj", "down_proj"]))
    model.save_pretrained(tmp_path)
    again = released(tiny_model("Qwen3Moe", "moe_layer"))
    untouched = again(tokens()).logits
    again.load_adapter(str(tmp_path))
    assert torch.equal(again(tokens()).logits, model(tokens()).logits)
    assert error(again(tokens()).logits, untouched) > 0.01
    assert is_released(again)


def test_another_implementation_cannot_run_released_weights():
    model = with_peft(released(tiny_model("Mixtral", "moe_layer")))
    model.set_experts_implementation("eager")
    with pytest.raises(RuntimeError, match="its experts_implementation is 'eager'"):
        model(tokens())


def test_a_call_that_ends_in_another_thread_takes_no_adapter_away():
    model = with_peft(tiny_model("Mixtral", "moe_layer"))
    wanted, seen, main = model(tokens()).logits, [], threading.current_thread()

    def interrupt(*_):
        if threading.current_thread() is main:
            other = threading.Thread(target=lambda: seen.append(model(tokens()).logits))
            other.start(), other.join()

    experts_of(model)[0].get_base_layer().register_forward_pre_hook(interrupt)
    assert torch.equal(model(tokens()).logits, wanted)
    assert torch.equal(seen[0], wanted)


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_a_native_layer_with_a_shared_expert(precision):
    torch.manual_seed(0)
    config = small_config(shared_expert_size=24, precision=precision)
    layer, x = MoELayer(config), torch.randn(32, config.hidden_size)
    if precision == "int8":
        released(layer)
    model = with_peft(nn.Sequential(layer), ["gate_up_proj", "down_proj"])
    with no_merged_weights():
        y = model(x)
    merged = {key: t.double() for key, t in model.merge_and_unload()[0].state_dict().items()}
    limit = FP32_LIMIT if precision == "float" else INT8_LIMIT
    assert error(y, loop_layer(config, merged, x.double())) < limit


@pytest.mark.slow
def test_compiled_code_follows_the_adapters():
    model = with_peft(nn.Sequential(MoELayer(small_config())))
    compiled, x = torch.compile(model, backend="eager"), torch.randn(8, small_config().hidden_size)
    for _ in range(2):
        assert torch.equal(y := compiled(x), model(x))
        with model.disable_adapter():
            assert error(compiled(x), y) > 0.1
        model.model[0].experts.lora_B.default.weight.data *= 2


IMPORTS = """
import sys, torch
{}
model = torch.nn.Sequential(moe_layer.MoELayer(moe_layer.MoEConfig(16, 24, 4, 2)))
moe_layer.freeze(model, release=True)
config = peft.LoraConfig(target_modules=[], target_parameters=["down_proj"])
peft.get_peft_model(model, config)(torch.randn(8, 16)).sum().backward()
"""
WITHOUT_PEFT = """
import sys, pytest
sys.modules["peft"] = None
import moe_layer.integrations.transformers, torch
from transformers import AutoModelForCausalLM as Model
model = Model.from_pretrained(".", experts_implementation="moe_layer")
assert model.model.layers[0].mlp.experts.lora_scale == 1.5
moe_layer.export_adapters(model, "exported")
with pytest.raises(ValueError, match="saved with add_lora's adapters"):
    Model.from_pretrained(".")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    ["import peft, moe_layer", "import moe_layer; assert 'peft' not in sys.modules; import peft"],
    ids=["peft first", "moe_layer first"],
)
def test_either_can_be_imported_first(imports):
    run(*PYTHON, "-c", IMPORTS.format(imports))


@pytest.mark.slow
def test_our_own_adapters_need_no_peft(tmp_path):
    moe_layer.add_lora(model := tiny_model("Mixtral", "moe_layer"), 2, 3)
    model.save_pretrained(tmp_path)
    run(*PYTHON, "-c", WITHOUT_PEFT, cwd=tmp_path)
