"""A real GPTModel with our layer, against the same model with Megatron's own."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common.megatron_gpt import stock_spec
from megatron.core import activations
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import build_module
from support import gpt
from support.gpt import DISTRIBUTED, OVERLAPS, SHARED, recompute
from support.oracle import STRATEGIES, error
from support.ranks import on_ranks

from moe_layer.integrations import megatron as adapter
from moe_layer.testing import int8_errors

pytestmark = pytest.mark.megatron
BIAS = {"add_bias_linear": True}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def activation(function, gated):
    return {"activation_func": function, "gated_linear_unit": gated}


FEATURES = {
    "shared expert": SHARED | {"moe_shared_expert_gate": True},
    "capacity": {"moe_expert_capacity_factor": 0.75},
    "capacity by position": {
        "moe_expert_capacity_factor": 0.75,
        "moe_token_drop_policy": "position",
    },
    "padded capacity": {
        "moe_expert_capacity_factor": 1.25,
        "moe_pad_expert_input_to_capacity": True,
    },
    "biases": BIAS,
    "gelu": activation(F.gelu, False) | BIAS,
    "geglu": activation(F.gelu, True),
    "reglu": activation(F.relu, True),
    "silu": activation(F.silu, False),
    "squared relu": activation(activations.squared_relu, False),
    "tanh geglu": activation(activations.fast_gelu, True),
    "clamped quick geglu": activation(quick_gelu, True)
    | BIAS
    | {"activation_func_clamp_value": 1.0, "glu_linear_offset": 1.0},
    "fused swiglu": {"bias_activation_fusion": True},
    "grouped sigmoid router": SIGMOID
    | {
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_topk_scaling_factor": 2.5,
    },
    "other losses": {"moe_router_load_balancing_type": "seq_aux_loss", "moe_z_loss_coeff": 0.01},
    "sinkhorn": {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0.0},
    "fp64 router": {"moe_router_dtype": "fp64"},
    "probs on input": {
        "moe_apply_probs_on_input": True,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
    },
    "per-token loss": {"calculate_per_token_loss": True},
    "allgather": {"moe_token_dispatcher_type": "allgather"},
    "dense layers": {"num_layers": 3, "moe_layer_freq": [0, 1, 1]},
    "recompute moe": recompute("moe") | SIGMOID,
    "recompute shared": recompute("shared_experts") | SHARED,
    "recompute all": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
    "multi-token prediction": {"mtp_num_layers": 1},
}
# Stock needs a GPU or a library for each of these, so it runs without them.
IMPLEMENTATIONS = {
    "shared overlap": SHARED | {"moe_shared_expert_overlap": True},
    "grouped gemm": {"moe_grouped_gemm": True} | recompute("moe_act"),
    "flex": {"moe_token_dispatcher_type": "flex", "moe_router_dtype": "fp32"},
}
PLAIN = {
    "moe_shared_expert_overlap": False,
    "moe_grouped_gemm": False,
    "recompute_granularity": None,
    "recompute_modules": None,
    "moe_token_dispatcher_type": "alltoall",
}
LAYOUTS = {
    "data": (2, {}),
    "expert and data": (4, {"ep": 2}),
    "expert tensor": (2, {"tp": 2}),
    "tensor and expert": (2, {"tp": 2, "etp": 1, "ep": 2}),
    "expert and expert tensor": (4, {"tp": 2, "ep": 2}),
    "pipeline and expert": (4, {"pp": 2, "ep": 2}),
}


@pytest.mark.parametrize("feature", FEATURES)
@on_ranks(2)
def test_each_feature_trains_like_stock(feature):
    gpt.assert_trains_like_stock(gpt.start(ep=2) | FEATURES[feature])


@pytest.mark.parametrize("choice", IMPLEMENTATIONS)
@on_ranks(2)
def test_a_choice_of_implementation_needs_no_library(choice):
    gpt.assert_trains_like_stock(gpt.start(ep=2) | IMPLEMENTATIONS[choice], stock_settings=PLAIN)


@pytest.mark.parametrize(("size", "layout"), [(n, name) for name, (n, _) in LAYOUTS.items()])
@on_ranks(2)
def test_each_layout_trains_like_stock(size, layout):
    # With sliced experts, stock's other dispatcher needs an uneven all-gather, which gloo lacks.
    settings = gpt.start(**LAYOUTS[layout][1]) | FEATURES["allgather"]
    gpt.assert_trains_like_stock(settings)
    gpt.assert_trains_like_stock(settings | SHARED | FEATURES["capacity"], DISTRIBUTED)


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
@on_ranks(2)
def test_each_strategy_trains_like_stock_under_overlapped_reduction(strategy):
    make_spec = functools.partial(gpt.ours, strategy=strategy)
    gpt.assert_trains_like_stock(gpt.start(ep=2) | SHARED, OVERLAPS, make_spec)


@on_ranks(2)
def test_the_reference_back_end_trains_like_stock():
    make_spec = functools.partial(gpt.ours, backend="reference")
    gpt.assert_trains_like_stock(gpt.start(ep=2) | BIAS, make_spec=make_spec)


@on_ranks(2)
def test_the_spec_flag_honours_the_layer_pattern_on_every_pipeline_stage():
    for frequency in ([0, 1, 1, 0], 3):
        settings = gpt.start(pp=2) | {"num_layers": 4, "moe_layer_freq": frequency}
        gpt.assert_trains_like_stock(settings, make_spec=lambda _: adapter.float_layer_spec)


@pytest.mark.slow
@pytest.mark.parametrize("ddp", [{}, DISTRIBUTED, {"grad_reduce_in_fp32": False}])
@on_ranks(2)
def test_bf16_is_no_further_from_fp32_than_twice_stock(ddp):
    # With every expert chosen, no rounding can change the routing.
    settings = gpt.start(ep=2) | {"num_moe_experts": 4, "moe_router_topk": 4}
    runs = [
        gpt.make_trainer(make, settings | dtype, ddp)
        for make, dtype in ((stock_spec, {}), (stock_spec, gpt.BF16), (gpt.ours, gpt.BF16))
    ]
    for trainer in runs:
        trainer.gpt.load_state_dict(runs[-1].gpt.state_dict())
        trainer.optimizer.reload_model_params()

    def measure(trainer):
        first = gpt.train(trainer, [0])
        experts = [g.flatten() for name, g in gpt.gradients(trainer).items() if ".experts." in name]
        return *torch.cat([first, gpt.train(trainer, range(1, 12))]).T, torch.cat(experts)

    for exact, stock, ours in zip(*map(measure, runs), strict=True):
        assert error(ours, exact) <= 2 * error(stock, exact)


@pytest.mark.parametrize("layout", [{"cp": 2, "ep": 2}, {"cp": 2}])
@on_ranks(2)
def test_the_layer_alone_equals_stock_under_context_parallelism(layout):
    config = gpt.make_config(**gpt.start(**layout), **SHARED)
    spec = get_moe_module_spec(use_te=False, num_experts=8, moe_grouped_gemm=False)
    x, dy = torch.randn(2, 2, 8, 3, 32)[dist.get_rank()]
    padding = torch.arange(8).expand(3, 8) >= 6
    results = []
    for chosen in (adapter.use_moe_layer(spec, precision="float"), spec):
        gpt.seed()
        layer = chosen(config=config) if callable(chosen) else build_module(chosen, config=config)
        layer.set_layer_number(1)
        y, bias = layer(x.requires_grad_(), padding_mask=padding)
        assert bias is None
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)])
    assert max(map(error, *results)) < 1e-5


@pytest.mark.slow
@on_ranks(2)
def test_int8_follows_stock_for_200_steps_of_real_text():
    settings = gpt.start(ep=2) | {"hidden_size": 64, "init_method_std": 0.02}
    stock, int8 = (
        gpt.train(gpt.make_trainer(make, settings), range(200))[:, 0]
        for make in (stock_spec, functools.partial(gpt.ours, precision="int8"))
    )
    assert not torch.equal(int8, stock)
    assert stock[-20:].mean() < 0.5 * stock[0]
    stock, int8 = (losses.view(10, 20).mean(1) for losses in (stock, int8))
    assert (int8 / stock - 1).abs().max() < 0.02


@on_ranks(2)
def test_int8_errors_watch_a_step_without_changing_it():
    settings = gpt.start(ep=2)
    plain, watched = (
        gpt.make_trainer(lambda config: gpt.ours(config, precision="int8"), settings) for _ in "ab"
    )
    with int8_errors(watched.gpt) as report:
        got = gpt.train(watched, range(1))
    assert got.equal(gpt.train(plain, range(1)))
    assert len(report) == len(gpt.our_layers(watched.gpt))
    for errors in report.values():
        assert errors.keys() == {"output", "x", "probs", "gate_up", "down"}
        assert all(0.001 < error < 0.05 for error in errors.values())
