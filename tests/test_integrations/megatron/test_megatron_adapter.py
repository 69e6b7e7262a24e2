"""The adapter's interface: specs, settings, refusals and `main_grad`."""

import contextlib
import copy
import functools
import re
from fnmatch import fnmatch

import pytest
import torch
import torch.distributed as dist
from common import megatron_gpt
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, build_module
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import import_module
from support import gpt
from support.commands import ROOT
from support.gpt import FIELDS
from support.memory import Allocations
from support.oracle import INT8_FULL_LIMIT, assert_same_bits, error
from support.packings import Packings
from support.ranks import WireTap, on_ranks

from moe_layer import reuse_packed_weights
from moe_layer.integrations.megatron import settings, use_moe_layer

pytestmark = pytest.mark.megatron
MOE_SPEC = get_moe_module_spec(use_te=False, num_experts=8, moe_grouped_gemm=False)


def moe_layer(config, **options):
    gpt.seed()
    spec = use_moe_layer(MOE_SPEC, **{"precision": "float"} | options)
    layer = spec(config=config) if callable(spec) else build_module(spec, config=config)
    layer.set_layer_number(1)
    return layer


def precisions(make_spec, **changes):
    model = gpt.make_trainer(make_spec, gpt.start(pp=2) | {"num_layers": 4} | changes).gpt
    found = [re.search(r"precision=(\w+)", repr(layer))[1] for layer in gpt.our_layers(model)]
    dist.all_gather_object(stages := [None, None], found)
    return stages[0] + stages[1]


@on_ranks(2)
def test_precision_can_be_chosen_for_each_layer():
    def by_number(config):
        return gpt.ours(config, precision=lambda number: "float" if number == 3 else "int8")

    def by_flag(config):
        return import_module(("moe_layer.integrations.megatron", "layer_spec"))

    assert precisions(by_number) == ["int8", "int8", "float", "int8"]
    assert precisions(by_flag) == ["int8"] * 4
    assert precisions(by_flag, first_last_layers_bf16=True) == ["float", "int8", "int8", "float"]


@on_ranks(1)
def test_the_given_spec_stays_stock_and_a_second_call_replaces_the_first():
    layout, spec = gpt.start(), get_gpt_layer_local_spec(num_experts=8, moe_grouped_gemm=False)
    swapped = use_moe_layer(use_moe_layer(spec), strategy="mc2")
    assert not gpt.our_layers(gpt.make_trainer(lambda _: spec, layout).gpt)
    layers = gpt.our_layers(gpt.make_trainer(lambda _: swapped, layout).gpt)
    assert ["strategy=mc2" in repr(layer) for layer in layers] == [True, True]


@on_ranks(2)
def test_the_models_own_process_groups_are_used():
    config = gpt.make_config(**gpt.start(ep=2) | {"expert_model_parallel_size": 1})
    groups = ProcessGroupCollection.use_mpu_process_groups()
    groups.ep = groups.tp_ep = groups.tp  # this rank alone
    spec = use_moe_layer(get_gpt_layer_local_spec(num_experts=8, moe_grouped_gemm=False))
    layer = build_module(spec, config=config, pg_collection=groups).mlp
    with WireTap() as tap:
        layer(torch.randn(4, 2, 32))
    assert (layer.num_local_experts, tap.sent) == (8, [])


@on_ranks(2)
def test_weight_gradients_go_straight_into_main_grad_without_apex():
    layout = gpt.start(ep=2) | gpt.BF16 | {"hidden_size": 256, "moe_ffn_hidden_size": 256}
    config = gpt.make_config(**layout, gradient_accumulation_fusion=True)
    plain, layer = moe_layer(config), moe_layer(config)
    assert config.gradient_accumulation_fusion
    model = DistributedDataParallel(config, DistributedDataParallelConfig(True), layer)
    model.zero_grad_buffer()
    x = torch.randn(4, 2, 256, dtype=torch.bfloat16)
    plain(x)[0].sum().backward()
    weights = list(layer.experts.parameters())
    for weight in weights:
        weight.main_grad.fill_(1)
    for _ in range(2):
        with Allocations() as allocations:
            model(x)[0].sum().backward()
        assert allocations.peak < sum(weight.nbytes for weight in weights) / 2
    got = torch.cat([weight.main_grad.flatten() - 1 for weight in weights])
    once = torch.cat([weight.grad.flatten() for weight in plain.experts.parameters()])
    assert error(got, 2 * once) < 2**-8
    assert all(weight.grad is None for weight in weights)


@on_ranks(2)
def test_int8_full_adds_its_gradients_to_main_grad():
    config, x = gpt.make_config(**gpt.start(ep=2)), torch.randn(32, 2, 32)

    def gradients(precision):
        layer = moe_layer(config, precision=precision)
        model = DistributedDataParallel(config, DistributedDataParallelConfig(True), layer)
        model.zero_grad_buffer()
        for part in x.chunk(2):
            model(part)[0].backward(part)
        return torch.cat([weight.main_grad.flatten() for weight in layer.experts.parameters()])

    got = gradients("int8_full")
    assert error(got, gradients("float")) < INT8_FULL_LIMIT
    assert error(got, gradients("int8")) > 5e-3


@on_ranks(2)
def test_a_step_packs_once_after_the_overlapped_gather_and_keeps_its_bits():
    settings = gpt.start() | {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    ddp = {"use_distributed_optimizer": True, "overlap_param_gather": True, "bucket_size": 3000}

    def train(scope):
        megatron_gpt.reuse_packed_weights = scope
        spec = functools.partial(gpt.ours, precision="int8_full")
        trainer = gpt.make_trainer(spec, settings, ddp | {"overlap_grad_reduce": True})
        with Packings() as packings:
            curve = gpt.train(trainer, range(3))
        return {"curve": curve} | gpt.gradients(trainer), packings

    wanted, usual = train(lambda model: contextlib.nullcontext())
    got, packings = train(lambda model: reuse_packed_weights([model]))
    assert_same_bits(got, wanted)
    steps, layers = 3, 2
    assert (packings.count, usual.count) == (steps * layers * 4, steps * layers * 2 * 6)


@on_ranks(2)
def test_batch_invariant_covers_the_logits_and_any_expert_group():
    x = torch.randn(24, 1, 64)

    def outputs(flag):
        for ep, batch in ((1, 24), (2, 24), (1, 1)):
            settings = gpt.start(ep=ep) | {"hidden_size": 64, "moe_router_topk": 4}
            layer = moe_layer(gpt.make_config(**settings), precision="int8", batch_invariant=flag)
            for index, expert in zip(
                layer.local_expert_indices, layer.experts.local_experts, strict=True
            ):
                torch.manual_seed(index)
                for weight in expert.parameters():
                    torch.nn.init.normal_(weight, std=0.1)
            y = torch.cat([layer(part)[0] for part in x.split(batch)])
            yield y.detach(), *torch.autograd.grad(y, layer.router.weight, x)

    (wanted, gradient), *others = outputs(True)
    (usual, usual_gradient), *usual_others = outputs(False)
    assert all(torch.equal(y, wanted) for y, _ in others)
    assert not any(torch.equal(y, usual) for y, _ in usual_others)
    assert max(error(wanted, usual), error(gradient, usual_gradient)) < 2**-8


@on_ranks(1)
def test_batch_invariant_refuses_what_would_break_it():
    layout, options = gpt.start(), {"precision": "int8", "batch_invariant": True}
    for name, value in [
        ("moe_expert_capacity_factor", 1.0),
        ("moe_input_jitter_eps", 0.1),
        ("moe_router_load_balancing_type", "sinkhorn"),
    ]:
        with pytest.raises(ValueError, match=f"{name}=.*batch_invariant rules it out"):
            moe_layer(gpt.make_config(**layout, **{name: value}), **options)
    with pytest.raises(ValueError, match="the precision of layer 1 is 'float'"):
        moe_layer(gpt.make_config(**layout, first_last_layers_bf16=True), **options)
    config = gpt.make_config(**layout)
    config.batch_invariant_mode = True
    assert "gating" not in vars(moe_layer(config, **options).router)


@on_ranks(1)
def test_frozen_experts_get_no_gradient_and_a_copy_has_its_own_weights():
    layer, x = moe_layer(gpt.make_config(**gpt.start())), torch.randn(16, 2, 32)
    frozen, trained = layer.experts.local_experts[:3], layer.experts.local_experts[3:]
    frozen.requires_grad_(False)
    layer(x)[0].sum().backward()
    assert all(p.grad is None for p in frozen.parameters())
    assert all(p.grad is not None for p in trained.parameters())

    groups = {id(g): g for g in dist.distributed_c10d._world.pg_map}
    twin = copy.deepcopy(layer, groups)
    for parameter in twin.experts.parameters():
        parameter.data.zero_()
    assert layer(x)[0].any()
    assert not twin(x)[0].any()


@on_ranks(2)
def test_a_wrapped_expert_raises_on_all_ranks():
    layer = moe_layer(gpt.make_config(**gpt.start(ep=2)))
    if dist.get_rank() == 1:
        expert = layer.experts.local_experts[1]
        expert.linear_fc2 = torch.nn.Sequential(expert.linear_fc2)
    with pytest.raises(
        TypeError, match="MoE layer 1, on rank 1: an expert's linear_fc2 was wrapped"
    ):
        layer(torch.randn(4, 2, 32))


@on_ranks(1)
def test_each_unsupported_setting_is_refused_by_name():
    layout = gpt.start()
    unsupported = dict.fromkeys(settings.REFUSED, 2) | {
        "moe_use_legacy_grouped_gemm": True,
        "moe_mlp_glu_interleave_size": 32,
        "moe_apply_probs_on_input": True,
        "activation_func": torch.tanh,
        "transformer_impl": "inference_optimized",
    }
    for name in unsupported.keys() & FIELDS:
        config = gpt.make_config(**layout)
        setattr(config, name, unsupported[name])
        with pytest.raises(ValueError, match=f"moe_layer cannot honour {name}="):
            moe_layer(config)
    with pytest.raises(ValueError, match="the precision of layer 2 must be one of"):
        gpt.make_trainer(lambda c: gpt.ours(c, precision={1: "int8", 2: "fp8"}.get), layout)


def test_bad_arguments_are_named():
    class Custom(MoELayer):
        def combine(self, output):
            return 2 * super().combine(output)

    for name in ("precision", "strategy", "backend"):
        with pytest.raises(ValueError, match=f"{name} must be one of"):
            use_moe_layer(MOE_SPEC, **{name: "fast"})
    with pytest.raises(TypeError, match=r"spec must be a block spec, .* got str"):
        use_moe_layer("gpt")
    with pytest.raises(ValueError, match="Custom does not inherit combine"):
        use_moe_layer(ModuleSpec(Custom))


def test_the_manual_names_every_setting():
    listed = re.findall(r"`([\w*]+)[`=]", (ROOT / "docs" / "megatron.md").read_text())
    wanted = {name for name in FIELDS if name.startswith("moe_")} | set(settings.REFUSED)
    patterns = [pattern for pattern in listed if pattern not in ("*", "moe_*")]
    assert not {name for name in wanted if not any(fnmatch(name, p) for p in patterns)}
