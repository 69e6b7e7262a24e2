"""A step on one rank never involves the host, so a graph can replay it on other tokens."""

import copy

import pytest
import torch
from support.graphs import HostAccess, capture
from support.oracle import assert_same_bits, assert_within, layer_results, small_config

import moe_layer
from moe_layer import MoELayer, training
from moe_layer.autograd import operators

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("backend", ["triton"], indirect=True)]

BALANCED = {"balance_loss_coeff": 0.1, "z_loss_coeff": 0.1, "bias_update_rate": 0.01}
CASES = {
    "everything": {"capacity_factor": 1.0, "bias": True, "copy_experts": 1, "constant_experts": 1},
    "groups": {"num_groups": 2, "score": "sigmoid", "precision": "float", "recompute": True},
    "adapters": {},
    "compiled": {},
    "int8_full": {"precision": "int8_full"},
}


def results(layer, x, dy, mask):
    return {n: t for n, t in layer_results(layer, x, dy, mask=mask).items() if t is not None}


@pytest.mark.parametrize(
    "case",
    [
        c if c in ("everything", "compiled") else pytest.param(c, marks=pytest.mark.slow)
        for c in CASES
    ],
)
def test_a_replayed_step_follows_new_tokens_and_keeps_counting(backend, case, monkeypatch):
    options = {"precision": "int8", "expert_size": 32, "backend": backend} | BALANCED | CASES[case]
    layer = MoELayer(small_config(**options))
    if case == "adapters":
        moe_layer.freeze(layer, release=True)
        for factor in moe_layer.add_lora(layer, 2):
            factor.data.normal_(std=0.1)
    eager = copy.deepcopy(layer)
    if case == "compiled":
        # The operators that compiled code calls. Dynamo itself stands aside under a dispatch mode.
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    x, dy, mask = torch.randn(12, 16), torch.randn(12, 16), torch.rand(12) < 0.8
    replay, got = capture(lambda: results(layer, x, dy, mask))

    monkeypatch.undo()
    layer.load_statistics(reset=True)
    layer.router._counters.demand.zero_()
    for scale in (3.0, 0.5):
        x.normal_()
        mask.copy_(torch.rand(12) < 0.6)
        for each in (layer, eager):
            training.set_loss_scale(each, scale)
        replay()
        assert_within(got, results(eager, x, dy, mask), 1e-5 if case == "compiled" else 0)
    assert eager.router._counters.load.any()
    assert torch.equal(layer.router._counters.load, eager.router._counters.load)
    assert torch.equal(layer.router._counters.demand, eager.router._counters.demand)


def test_the_compiled_matmul_replays_with_other_counts(backend):
    rows, weights, dy = torch.randn(20, 16), torch.randn(2, 32, 16), torch.randn(20, 32)
    offsets = torch.tensor([0, 9, 20])

    def step(backend=backend):
        leaves = [tensor.detach().requires_grad_() for tensor in (rows, weights)]
        y = operators.grouped_matmul(*leaves, offsets, backend, torch.float32, "float", False)
        return dict(enumerate([y.detach(), *torch.autograd.grad(y, leaves, dy)]))

    replay, got = capture(step)
    offsets.copy_(torch.tensor([0, 5, 7]))
    rows[7:] = dy[7:] = torch.nan
    replay()
    assert_within(got, step("reference"), 1e-5)
    assert_same_bits(got, step())


def test_the_imitation_notices_the_host(backend):
    if torch.get_default_device().type != "cpu":
        pytest.skip("a failed capture would spoil the device for later tests")
    x = torch.randn(4, 16)
    reference = MoELayer(small_config(backend="reference"))
    for step in (
        lambda: reference(x),
        lambda: x.new_tensor(3),
        lambda: x[x > 0],
        lambda: x.tolist(),
    ):
        with pytest.raises(HostAccess):
            capture(step)
