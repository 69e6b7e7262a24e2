"""Real transformers models on one rank, against their eager implementation."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from support.oracle import (
    FP32_LIMIT,
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    assert_same_bits,
    assert_within,
    error,
)
from support.packings import Packings
from support.tiny_models import MODELS, experts_of, model_results, tiny_model, tokens
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import moe_layer
from benchmarks.measure import kept_bytes
from moe_layer.integrations.transformers import register_experts
from moe_layer.kernels.cpu.kernels import CpuKernels

STACKED = ["experts.gate_up_proj", "experts.down_proj"]
FLAGS = "has_gate", "is_transposed", "has_bias", "is_concatenated", "has_post_expert_norm"


@pytest.mark.parametrize("name", MODELS)
def test_float_models_match_eager_in_logits_and_every_gradient(name):
    got, wanted = (
        model_results(tiny_model(name, i), tokens()) for i in ("moe_layer_float", "eager")
    )
    assert_within(got, wanted, FP32_LIMIT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_int8_experts_match_eager_on_the_same_routing(name, dtype):
    """In a whole tiny model, one flipped route outweighs all rounding."""
    ours = experts_of(tiny_model(name, "moe_layer"))[0].to(dtype)
    eager = experts_of(tiny_model(name))[0].to(dtype).double()
    assert_within(results(ours, dtype), results(eager, torch.float64), INT8_LIMIT)


@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
def test_int8_full_rounds_backward_too(name):
    got, int8, wanted = (
        results(experts_of(tiny_model(name, implementation))[0])
        for implementation in ("moe_layer_int8_full", "moe_layer", "eager")
    )
    assert_within(got, wanted, INT8_FULL_LIMIT)
    assert torch.equal(got["y"], int8["y"])
    assert error(got["down_proj"], int8["down_proj"]) > 5e-3


@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
def test_a_scope_packs_each_projection_once_each_way(name):
    model = tiny_model(name, "moe_layer_int8_full")
    model.gradient_checkpointing_enable()
    wanted = [model_results(model, tokens(seed=seed)) for seed in range(2)]
    with Packings() as packings, moe_layer.reuse_packed_weights(model):
        for seed in range(2):
            assert_same_bits(model_results(model, tokens(seed=seed)), wanted[seed])
    assert packings.count == 4 * len(experts_of(model))


def test_a_scope_keeps_no_weight_that_peft_computes():
    model = with_peft(tiny_model("Mixtral", "moe_layer"))
    with moe_layer.reuse_packed_weights(model):
        before = model(tokens()).logits
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.data[0] += 1
        after = model(tokens()).logits
    assert not torch.equal(after, before)
    assert torch.equal(after, model(tokens()).logits)


def test_batch_invariant_experts_sum_in_k_order_or_are_refused():
    register_experts("invariant", batch_invariant=True)
    x, (probs, ids) = torch.randn(9, 32).bfloat16(), torch.rand(9, 4).topk(3)
    for name in ("invariant", "moe_layer"):
        experts = custom_experts(name).bfloat16()
        moe_layer.freeze(experts)
        routes = sum(experts(x, ids[:, [k]], probs[:, [k]]).float() for k in range(3))
        assert torch.equal(experts(x, ids, probs), routes.bfloat16()) == (name == "invariant")
    with pytest.raises(ValueError, match="batch_invariant cannot hold for Experts"):
        custom_experts("invariant", own_gate=True)(x, ids, probs)
    with pytest.raises(ValueError, match="but precision is 'float'"):
        register_experts("mine", precision="float", batch_invariant=True)


@pytest.mark.parametrize("name", MODELS)
def test_int8_is_the_default_and_keeps_a_models_loss(name):
    batch = tokens(16)
    got, wanted = (tiny_model(name, i)(batch, labels=batch) for i in ("moe_layer", "eager"))
    assert error(got.logits, wanted.logits) > 1e-4
    assert got.loss.item() == pytest.approx(wanted.loss.item(), rel=0.01)


def results(experts, dtype=torch.float32, ids=None):
    generator = torch.Generator().manual_seed(1)
    x, dy = torch.randn(2, 48, 32, generator=generator).bfloat16().to(dtype)
    probs, chosen = torch.rand(48, 4, generator=generator).bfloat16().to(dtype).topk(2)
    x, probs = x.clone().requires_grad_(), probs.requires_grad_()
    experts.zero_grad()
    y = experts(x, chosen if ids is None else ids, probs)
    assert y.dtype == dtype
    y.backward(dy)
    trained = {name: p.grad for name, p in experts.named_parameters() if p.requires_grad}
    return {"y": y, "x": x.grad, "probs": probs.grad} | trained


def custom_experts(implementation, activation="silu", own_gate=False, **flags):
    """Its eager forward spells out what each flag means."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, ACT2FN[activation]
            self.first = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
            z = 32 if flags.get("has_gate", True) else 16
            for name, shape in ((self.first, (z, 32)), ("down_proj", (32, 16))):
                weight = torch.randn(4, *shape) / shape[1] ** 0.5
                weight = weight.mT.contiguous() if flags.get("is_transposed") else weight
                self.register_parameter(name, nn.Parameter(weight))
                if flags.get("has_bias"):
                    self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(4, shape[0])))
            if flags.get("has_post_expert_norm"):
                self.gain = nn.Parameter(torch.randn(4, 32))

        def _apply_post_expert_norm(self, rows, expert_ids):
            return F.rms_norm(rows, [32], eps=1e-3) * self.gain[expert_ids]

        def project(self, name, rows, expert):
            weight = getattr(self, name)[expert]
            rows = rows @ (weight if self.is_transposed else weight.T)
            return rows + getattr(self, f"{name}_bias")[expert] if self.has_bias else rows

        def forward(self, x, ids, probs):
            y = torch.zeros_like(x)
            for expert in range(4):
                z = self.project(self.first, x, expert)
                if own_gate:
                    hidden = self._apply_gate(z)
                elif self.has_gate:
                    gate, up = z.chunk(2, 1) if self.is_concatenated else (z[:, ::2], z[:, 1::2])
                    hidden = self.act_fn(gate) * up
                else:
                    hidden = self.act_fn(z)
                out = self.project("down_proj", hidden, expert)
                if self.has_post_expert_norm:
                    out = self._apply_post_expert_norm(out, torch.full([len(x)], expert))
                y = y + out * (probs * (ids == expert)).sum(1, keepdim=True)
            return y

    if own_gate:
        Experts._apply_gate = lambda self, z: z[:, 16:].tanh() * z[:, :16]
    torch.manual_seed(0)
    config = SimpleNamespace(_experts_implementation=implementation)
    return use_experts_implementation(Experts, **flags)(config)


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=5)), ids=str)
def test_every_combination_of_layout_flags(values):
    flags = dict(zip(FLAGS, values, strict=True))
    wanted = results(custom_experts("eager", **flags).double(), torch.float64)
    assert_within(results(custom_experts("moe_layer_float", **flags)), wanted, FP32_LIMIT)
    experts = custom_experts("moe_layer", **flags)
    unfrozen = results(experts)
    assert_within(unfrozen, wanted, INT8_LIMIT)
    moe_layer.freeze(experts, release=True)
    frozen = results(experts)
    assert torch.equal(frozen["y"], unfrozen["y"])
    assert_within(frozen, {name: wanted[name] for name in frozen}, INT8_LIMIT)


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        *((n, True) for n in ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh")),
        *((n, True) for n in ("quick_gelu", "relu", "relu2")),
        *((n, False) for n in ("gelu_10", "mish", "tanh", "prelu")),
    ],
)
def test_known_activations_are_fused_and_others_are_called(monkeypatch, activation, fused):
    calls, real = [], CpuKernels.gate_up
    monkeypatch.setattr(CpuKernels, "gate_up", lambda *a: (calls.append(1), real(*a))[1])
    got, wanted = (results(custom_experts(i, activation)) for i in ("moe_layer_float", "eager"))
    assert_within(got, wanted, FP32_LIMIT)
    assert bool(calls) == fused


@pytest.mark.parametrize("own_gate", [False, True])
def test_sentinel_and_repeated_ids(own_gate):
    ids = torch.tensor([[4, 1], [2, 2], [-1, 0], [4, 4]]).repeat(12, 1)
    got, wanted = (
        results(custom_experts(i, own_gate=own_gate), ids=ids) for i in ("moe_layer_float", "eager")
    )
    assert_within(got, wanted, FP32_LIMIT)


@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
def test_autocast_and_gradient_checkpointing(name):
    model = tiny_model(name, "moe_layer_float")
    wanted = model_results(model, tokens())
    model.gradient_checkpointing_enable()
    assert_within(model_results(model, tokens()), wanted, 0)
    experts = experts_of(model)[0]
    exact = results(experts)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = results(experts)
    assert error(rounded["y"], exact["y"]) > 1e-4
    assert_within(rounded, exact, 0.02)


def test_registered_options_reach_the_kernels():
    register_experts("plain_w8a8", rotate=False, backend="reference")
    got, rotated = (results(custom_experts(name))["y"] for name in ("plain_w8a8", "moe_layer"))
    assert 1e-3 < error(got, rotated) < INT8_LIMIT
    with pytest.raises(ValueError, match="precision must be one of"):
        register_experts("mine", precision="int4")
    with pytest.raises(ValueError, match="another implementation's, got 'grouped_mm'"):
        register_experts("grouped_mm")


@pytest.mark.parametrize("name", ["GraniteMoe", "GptOss"])
def test_a_released_model_generates_and_saves_for_plain_transformers(name, tmp_path):
    model = tiny_model(name, "moe_layer").eval()
    wanted = model.generate(tokens(1), max_new_tokens=6, do_sample=False)
    moe_layer.freeze(model, release=True)
    assert torch.equal(model.generate(tokens(1), max_new_tokens=6, do_sample=False), wanted)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_within(loaded.state_dict(), tiny_model(name).state_dict(), 0.012)


def with_adapters(model):
    model.requires_grad_(False)
    for factor in moe_layer.add_lora(model, rank=2, alpha=3):
        nn.init.normal_(factor, std=0.1)
    return model


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
def test_adapters_give_the_merged_models_output(name):
    model = with_adapters(tiny_model(name, "moe_layer_float"))
    got = model_results(model, tokens())
    assert len(got) == 1 + 2 * 4
    assert all(gradient.any() for gradient in got.values())
    moe_layer.merge_lora(model)
    plain = tiny_model(name)
    assert error(plain(tokens()).logits, got["logits"]) > 0.01
    plain.load_state_dict(model.state_dict())
    assert error(plain(tokens()).logits, got["logits"]) < FP32_LIMIT


@pytest.mark.parametrize("change", [with_adapters, lambda m: moe_layer.freeze(m, release=True)])
def test_another_implementation_cannot_bypass_adapters_or_released_weights(change):
    model = tiny_model("Mixtral", "moe_layer")
    change(model)
    model.set_experts_implementation("eager")
    with pytest.raises(RuntimeError, match="its experts_implementation is 'eager'"):
        model(tokens())


def with_peft(model):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=[], target_parameters=STACKED, init_lora_weights=False)
    return get_peft_model(model, config)


def test_pefts_adapters_are_not_bypassed():
    model = with_peft(tiny_model("Mixtral", "moe_layer_float"))
    got = model_results(model, tokens())
    assert_within(got, model_results(with_peft(tiny_model("Mixtral")), tokens()), FP32_LIMIT)
    assert error(got["logits"], model.merge_and_unload()(tokens()).logits) < FP32_LIMIT


def test_pefts_adapters_are_not_bypassed_by_a_pack_either():
    frozen, wanted = (
        tiny_model("Mixtral", "moe_layer"),
        with_peft(tiny_model("Mixtral", "moe_layer")),
    )
    moe_layer.freeze(frozen)
    frozen = with_peft(frozen)
    assert_within(model_results(frozen, tokens()), model_results(wanted, tokens()), 0)
    merged = (model.merge_and_unload()(tokens()).logits for model in (frozen, wanted))
    assert torch.equal(*merged)


def test_a_pass_keeps_no_merged_copy_under_either_kind_of_adapter():
    def copies_kept(adapt):
        model = tiny_model("Mixtral", "moe_layer", num_local_experts=32, num_hidden_layers=1)
        experts, batch = experts_of(model)[0], tokens(1)[:, :2]
        stacked_bytes = experts.gate_up_proj.nbytes + experts.down_proj.nbytes
        model = adapt(model)
        return kept_bytes(lambda: model(batch), list(model.parameters())) / stacked_bytes

    assert copies_kept(with_peft) < 0.1
    assert copies_kept(with_adapters) < 0.1


def test_a_model_compiles_whole():
    model = tiny_model("GraniteMoe", "moe_layer")
    experts = experts_of(model)[0]
    wanted = results(experts)
    experts.compile(fullgraph=True, backend="aot_eager")
    assert_within(results(experts), wanted, 0)
