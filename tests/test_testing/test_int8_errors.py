"""`int8_errors` gives the error that two separate layers show, and disturbs no step."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.models import Model, gradients, whole, wrap
from support.oracle import assert_same_bits, error
from support.ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoEConfig, MoELayer, comm
from moe_layer.testing import int8_errors


def results(experts, x, ids, probs, dy):
    x, probs = x.clone().requires_grad_(), probs.clone().requires_grad_()
    y = experts(x, ids, probs)
    y.backward(dy)
    found = {"output": y, "x": x.grad, "probs": probs.grad}
    return found | {"gate_up": experts.gate_up_proj.grad, "down": experts.down_proj.grad}


@pytest.mark.parametrize("precision", ["int8", "int8_full", "float"])
def test_the_report_is_the_distance_from_a_float_copy(precision):
    experts = moe_layer.MoEExperts(MoEConfig(64, 32, 4, 2, precision=precision))
    exact, rounded = copy.deepcopy(experts), copy.deepcopy(experts)
    exact.config = replace(exact.config, precision="float")
    rounded.config = replace(exact.config, precision=precision.replace("float", "int8"))
    probs, ids = torch.rand(40, 4).topk(2)
    call = torch.randn(40, 64), ids, probs, torch.randn(40, 64) * torch.randn(40, 1).exp()
    with int8_errors(experts) as report:
        results(experts, *call)
    got, wanted = results(rounded, *call), results(exact, *call)
    errors = {name: error(got[name], wanted[name]) for name in wanted}
    assert report == {"MoEExperts": pytest.approx(errors, rel=1e-3)}
    assert min(errors.values()) > 1e-3


def test_an_outlier_channel_shows_in_its_own_layer():
    model = nn.ModuleList(MoELayer(MoEConfig(256, 128, 4, 2)) for _ in range(2))
    x, gain = torch.randn(64, 256), torch.ones(256)
    gain[3] = 100
    with torch.no_grad():
        model[1].experts.gate_up_proj /= gain
        model[1].router.weight /= gain
    with int8_errors(model) as report:
        (model[0](x) + model[1](x * gain)).square().sum().backward()
        model[1](x)  # a harmless call hides nothing
    assert report["0.experts"]["output"] < 0.025 < 0.05 < report["1.experts"]["output"]
    assert report["0.experts"]["down"] < 0.025 < 0.05 < report["1.experts"]["down"]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_step_keeps_its_bits_and_its_statistics(reentrant):
    def step(model):
        x = torch.ones(20, 16).cumsum(0).sin().requires_grad_()
        y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        y.square().sum().backward()
        return gradients(model) | {"y": y, "load": model.layers[0].load_statistics().per_expert}

    model = Model(precision="int8", balance_loss_coeff=0.1)
    wanted = step(copy.deepcopy(model))
    with int8_errors(model) as report:
        assert_same_bits(step(model), wanted)
    assert len(report) == 4  # with the shared experts
    assert all(0 < layer["gate_up_bias"] < 0.1 for layer in report.values())


@pytest.mark.parametrize("release", [False, True])
def test_frozen_experts_report_their_output_and_their_adapters(release):
    layer, x = MoELayer(MoEConfig(64, 32, 4, 2)), torch.randn(8, 64)
    moe_layer.freeze(layer, release=release)
    with int8_errors(layer) as report, torch.no_grad():
        layer(x)
    assert list(report["experts"]) == ["output"]
    assert 0.003 < report["experts"]["output"] < 0.035
    moe_layer.add_lora(layer, 2)
    with int8_errors(layer) as report:
        layer(x).square().sum().backward()
    assert 0.003 < report["experts"]["down_b"] < 0.035
    assert "down" not in report["experts"]


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="found no experts"), int8_errors(nn.Linear(2, 2)):
        pass


@on_ranks(2)
def test_ranks_under_wrappers_report_what_one_process_does():
    ranks, x = comm.init(), torch.randn(40, 16)

    def step(model, x):
        model(x).square().sum().backward()
        return whole(gradients(model), ranks.expert_group)

    with int8_errors(alone := Model(precision="int8")) as wanted:
        alone(x).square().sum().backward()
    own = x.chunk(2)[dist.get_rank()]
    for wrapper in ("ddp", "fsdp"):
        plain, watched = (
            wrap(Model(ranks.expert_group, precision="int8"), wrapper, ranks) for _ in "ab"
        )
        with int8_errors(watched) as report:
            got = step(watched, own)
        assert_same_bits(got, step(plain, own))
        first = report[("module." if wrapper == "ddp" else "") + "layers.0.experts"]
        assert first == pytest.approx(wanted["layers.0.experts"], rel=0.02)
