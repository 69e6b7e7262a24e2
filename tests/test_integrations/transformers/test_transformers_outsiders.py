"""Models outside transformers' experts interface: Llama-4 runs our experts, and others warn."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.oracle import FP32_LIMIT, INT8_LIMIT, assert_same_bits, assert_within, error
from support.packings import Packings
from support.tiny_models import experts_of, model_results, tiny_model, tokens
from torch import nn
from transformers import AutoModelForCausalLM, Llama4Config, Llama4ForConditionalGeneration
from transformers.quantizers.base import HfQuantizer, SequentialLlama4TextExperts
from transformers.utils.quantization_config import FbgemmFp8Config

import moe_layer
from moe_layer.integrations.transformers import experts

pytestmark = pytest.mark.filterwarnings("error:experts_implementation=")
LLAMA = "Llama4Text"


@pytest.fixture
def routes(monkeypatch):
    """How many each call of our experts was given."""
    counts, run = [], experts.run
    monkeypatch.setattr(experts, "run", lambda *a: (counts.append(a[2].numel()), run(*a))[1])
    return counts


@pytest.mark.parametrize(
    "settings", [{}, {"num_experts_per_tok": 1}, {"hidden_act": "mish"}], ids=str
)
def test_llama4_runs_only_its_routes_and_matches_eager(routes, settings):
    wanted = model_results(tiny_model(LLAMA, **settings), tokens())
    assert not routes
    model = tiny_model(LLAMA, "moe_layer_float", **settings)
    assert_within(model_results(model, tokens()), wanted, FP32_LIMIT)
    assert routes == [tokens().numel() * model.config.num_experts_per_tok] * 2


def block_results(model):
    block = model.model.layers[0].feed_forward
    x, dy = torch.randn(2, 48, 32, generator=torch.Generator().manual_seed(1))
    block.zero_grad()
    y, _ = block(x.requires_grad_())
    y.backward(dy)
    return {"y": y, "x": x.grad} | {name: p.grad for name, p in block.named_parameters()}


def test_llama4_in_int8_compiled_and_under_autocast():
    model, wanted = tiny_model(LLAMA, "moe_layer"), block_results(tiny_model(LLAMA))
    got = block_results(model)
    assert error(got["y"], wanted["y"]) > 1e-4
    assert_within(got, wanted, INT8_LIMIT)
    with torch.autocast("cpu", torch.bfloat16):
        rounded, theirs = block_results(model), block_results(tiny_model(LLAMA))
    assert rounded["y"].dtype == theirs["y"].dtype
    assert_within(rounded, theirs, INT8_LIMIT)
    model.model.layers[0].feed_forward.compile(fullgraph=True, backend="aot_eager")
    assert_within(block_results(model), got, FP32_LIMIT)


def test_llama4_switches_both_ways_also_with_a_vision_tower(routes):
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "projector_input_dim": 8, "projector_output_dim": 8}
    config = Llama4Config(text_config=tiny_model(LLAMA).config.to_dict(), vision_config=vision)
    whole = Llama4ForConditionalGeneration._from_config(config, experts_implementation="moe_layer")
    early = tiny_model(LLAMA)
    for module in experts_of(early):  # as if it had been built before the import
        del module.config
    for model in (whole, early):
        for name, calls in (("eager", 0), ("moe_layer", 2), ("eager", 0)):
            routes.clear()
            model.set_experts_implementation(name)
            model(tokens())
            assert len(routes) == calls
    whole.set_experts_implementation({"text_config": "moe_layer"})
    whole(tokens())
    assert len(routes) == 2


def test_llama4_is_as_it_was_for_those_who_do_not_ask():
    model = AutoModelForCausalLM.from_config(tiny_model(LLAMA, None).config)
    assert model.config._experts_implementation == "eager"
    assert not hasattr(experts_of(model)[0], "is_transposed")  # PEFT reads it
    with pytest.raises(ValueError, match="no grouped_mm experts"):
        model.set_experts_implementation("grouped_mm")


def test_llama4_packs_once_in_a_scope():
    model = tiny_model(LLAMA, "moe_layer")
    wanted = model_results(model, tokens())
    with Packings() as packings, moe_layer.reuse_packed_weights(model):
        for _ in range(2):
            assert_same_bits(model_results(model, tokens()), wanted)
    assert packings.count == 4


def test_a_released_llama4_generates_and_saves_for_plain_transformers(tmp_path):
    model = tiny_model(LLAMA, "moe_layer").eval()
    wanted = model.generate(tokens(1), max_new_tokens=6, do_sample=False)
    moe_layer.freeze(model, release=True)
    assert experts_of(model)[0].down_proj is None
    assert torch.equal(model.generate(tokens(1), max_new_tokens=6, do_sample=False), wanted)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_within(loaded.state_dict(), tiny_model(LLAMA).state_dict(), 0.012)
    model.set_experts_implementation("eager")
    with pytest.raises(RuntimeError, match="its experts_implementation is 'eager'"):
        model(tokens())


def test_llama4s_adapters_give_the_merged_models_output():
    model, rows = tiny_model(LLAMA, "moe_layer_float").requires_grad_(False), torch.randn(12, 32)
    for factor in moe_layer.add_lora(model, rank=2, alpha=3):
        nn.init.normal_(factor, std=0.1)
    got, dense = model_results(model, tokens()), experts_of(model)[0](rows)
    assert len(got) == 1 + 2 * 4
    assert all(gradient.any() for gradient in got.values())
    assert error(tiny_model(LLAMA)(tokens()).logits, got["logits"]) > 0.01
    moe_layer.merge_lora(model)
    model.set_experts_implementation("eager")
    assert error(model(tokens()).logits, got["logits"]) < FP32_LIMIT
    assert error(experts_of(model)[0](rows), dense) < FP32_LIMIT


def test_pefts_adapters_on_llama4_are_not_bypassed(routes):
    def adapted(implementation):
        torch.manual_seed(0)
        stacked = ["experts.gate_up_proj", "experts.down_proj"]
        config = LoraConfig(
            r=2, target_modules=[], target_parameters=stacked, init_lora_weights=False
        )
        return model_results(get_peft_model(tiny_model(LLAMA, implementation), config), tokens())

    assert_within(adapted("moe_layer_float"), adapted("eager"), FP32_LIMIT)
    assert len(routes) == 2


def test_a_model_that_never_calls_us_warns_once_however_it_is_asked(tmp_path):
    model = tiny_model("JetMoe")
    model.save_pretrained(tmp_path)
    for ask in (
        lambda: tiny_model("JetMoe", "moe_layer"),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_layer"),
        lambda: model.set_experts_implementation("moe_layer_float"),
        lambda: model.set_experts_implementation({"": "moe_layer"}),
    ):
        with pytest.warns(UserWarning, match="JetMoeForCausalLM has no experts that") as caught:
            ask()
        assert len(caught) == 1


def test_experts_of_another_kind_beside_ours_are_named():
    class HomeMadeExperts(nn.Linear):
        pass

    model = tiny_model("Mixtral")
    model.model.layers[1].mlp.mine = HomeMadeExperts(2, 2)
    with pytest.warns(UserWarning, match=r"moe_layer does not run \(HomeMadeExperts\)"):
        model.set_experts_implementation("moe_layer")


def test_experts_that_a_switch_does_not_reach_are_named():
    """Some vision towers give each layer a copy of their config."""
    model = tiny_model("Mixtral")
    experts_of(model)[0].config = copy.copy(model.config)
    with pytest.warns(UserWarning, match=r"\(MixtralExperts\).*give it to from_pretrained"):
        model.set_experts_implementation("moe_layer")


def test_experts_that_a_quantizer_replaced_warn_and_run_its_way(routes):
    class Quantizer(HfQuantizer):
        is_serializable = is_trainable = False

    model = tiny_model(LLAMA, "moe_layer")
    for layer in model.model.layers:
        layer.feed_forward.experts = SequentialLlama4TextExperts(model.config)
    with pytest.warns(UserWarning, match="it has SequentialLlama4TextExperts"):
        Quantizer(FbgemmFp8Config()).postprocess_model(model)
    model(tokens())
    assert not routes
