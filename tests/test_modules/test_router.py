"""Routing, and the pressure to balance it."""

import math
from fractions import Fraction

import pytest
import torch
from support.oracle import (
    FP32_LIMIT,
    assert_same_bits,
    assert_within,
    error,
    layer_results,
    loop_layer_results,
    loop_moe,
    small_config,
    transparent_layer,
)
from torch.utils.checkpoint import checkpoint

from moe_layer import MoELayer, RoutingReplay, training

pytestmark = pytest.mark.npu
TOP_1 = {"top_k": 1, "renormalize": False}


def choosing(*experts, width=16):
    """For a transparent layer: tokens whose best experts are these."""
    return 5.0 * torch.nn.functional.one_hot(torch.tensor(experts), width)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_balance_losses_have_the_gradient_of_the_explicit_loss(score):
    config = small_config(score=score, balance_loss_coeff=0.3, z_loss_coeff=0.07)
    layer = MoELayer(config, dtype=torch.float64)
    x, dy = torch.randn(2, 20, 16, dtype=torch.float64)
    got, wanted = layer_results(layer, x, dy), loop_layer_results(layer, x, dy)

    x, weight = x.clone().requires_grad_(), layer.router.weight
    logits = x @ weight.T
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    fractions = scores.topk(2).indices.flatten().bincount(minlength=4).double() / 40
    balance = 4 * ((scores / scores.sum(1, keepdim=True)).mean(0) * fractions).sum()
    z = logits.logsumexp(1).square().mean()
    dx, dweight = torch.autograd.grad(0.3 * balance + 0.07 * z, (x, weight))
    wanted["x"] += dx
    wanted["router.weight"] += dweight
    assert_within(got, wanted, 1e-12)
    torch.testing.assert_close((layer.router.balance_loss, layer.router.z_loss), (balance, z))


def test_evaluation_adds_no_balance_gradient_and_no_demand():
    layer = MoELayer(small_config(balance_loss_coeff=1.0, bias_update_rate=0.1)).eval()
    x, dy = torch.randn(2, 20, 16)
    assert_within(layer_results(layer, x, dy), loop_layer_results(layer, x, dy), FP32_LIMIT)
    training.update_balancing_bias(layer)
    assert not layer.router.expert_bias.any()


def accumulate(layer, batches, task_weight=1.0):
    """The router's gradient, for (x, mask, scale) micro-batches."""
    layer.zero_grad()
    for x, mask, scale in batches:
        training.set_loss_scale(layer, scale)
        (layer(x, mask).square().mean() * scale * task_weight).backward()
    return layer.router.weight.grad


@pytest.mark.parametrize(("repeats", "scale"), [(4, 1.0), (4, 0.25), (1, torch.tensor(1024.0))])
def test_balance_and_task_gradients_keep_their_ratio(repeats, scale):
    layer, x = MoELayer(small_config(balance_loss_coeff=0.01)), torch.randn(8, 16)
    once = accumulate(layer, [(x, None, 1.0)])
    assert error(accumulate(layer, [(x, None, 1.0)], task_weight=0), 0 * once) > 0
    assert error(accumulate(layer, [(x, None, scale)] * repeats), once * repeats * scale) < 1e-6


def test_uneven_micro_batches_weigh_as_their_loss_scales():
    layer, x = MoELayer(small_config(z_loss_coeff=0.1)), torch.randn(16, 16)
    first = torch.arange(16) < 2
    parts = accumulate(layer, [(x, first, 2 / 16), (x, ~first, 14 / 16)], task_weight=0)
    assert error(parts, accumulate(layer, [(x, None, 1.0)], task_weight=0)) < 1e-6


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_padding_counts_nowhere(precision):
    config = small_config(
        precision=precision, balance_loss_coeff=0.1, z_loss_coeff=0.1, capacity_factor=1.0,
        shared_expert_size=8, bias=True, constant_experts=1,
    )  # fmt: skip
    layer, mask = MoELayer(config), torch.arange(16) % 4 == 3
    x, dy = torch.randn(2, 16, 16)

    def step(x, dy, **mask):
        results, load = layer_results(layer, x, dy, **mask), layer.load_statistics(reset=True)
        logged = {"balance": layer.router.balance_loss, "z": layer.router.z_loss}
        return results | logged | {"load": load.per_expert, "dropped": torch.tensor(load.dropped)}

    wanted = step(x[mask], dy[mask])
    got = step(x.where(mask[:, None], math.nan), dy, mask=mask)
    for name in ("x", "y"):
        assert not got[name][~mask].any()
        got[name] = got[name][mask]
    assert_within(got, wanted, 1e-6)
    assert not any(t.any() for t in step(x, dy, mask=torch.zeros_like(mask)).values())


def test_capacity_drops_the_later_tokens_and_counts_them():
    layer, x = transparent_layer(capacity_factor=1.5, **TOP_1), choosing(0, 0, 1, 0, 0, 2, 0, 1)
    ids = torch.tensor([0, 0, 1, 0, -1, 2, -1, 1])[:, None]
    probs = x[:, :4].softmax(1).amax(1, keepdim=True)
    wanted = loop_moe(x, ids, probs, layer.experts.gate_up_proj, layer.experts.down_proj)
    assert error(layer(x), wanted) < FP32_LIMIT
    load = layer.load_statistics(reset=True)
    assert (load.per_expert.tolist(), load.per_rank.tolist()) == ([5, 2, 1, 0], [8])
    assert (load.dropped, layer.load_statistics().dropped) == (2, 0)


def test_renormalised_top_1_warns_and_stays_within_its_token():
    with pytest.warns(UserWarning, match="top_k=1 and renormalize=True"):
        layer = MoELayer(small_config(top_k=1))
    assert torch.equal(layer.router(torch.randn(8, 16)).probs, torch.ones(8, 1))


def test_autocast_does_not_merge_close_scores(backend):
    layer, x = transparent_layer(backend=backend, **TOP_1), torch.zeros(2, 16)
    x[:, :2] = torch.tensor([[8.0, 8.01], [8.01, 8.0]])
    with torch.autocast(x.device.type, torch.bfloat16):
        ids, probs = layer.router(x)
    assert (ids.tolist(), probs.dtype) == ([[1], [0]], torch.float32)


def test_a_bf16_router_sums_its_logits_in_fp32(backend):
    layer = transparent_layer(backend=backend, **TOP_1).bfloat16()
    layer.router.weight.data[1, 15] = 1
    x = torch.zeros(1, 16, dtype=torch.bfloat16)
    x[0, :2], x[0, 15] = 8, 0.01
    assert layer.router(x).expert_ids.tolist() == [[1]]


@pytest.mark.parametrize("options", [{}, {"bias_update_rate": 0.0}, {"num_groups": 4}], ids=str)
def test_ties_go_to_the_lower_id(options):
    groups = {"top_groups": 2} if "num_groups" in options else {}
    layer = transparent_layer(hidden_size=64, num_experts=64, top_k=3, **options, **groups)
    x = torch.zeros(2, 64)
    x[1, [50, 9, 60, 8]] = 1
    assert layer.router(x).expert_ids.tolist() == [[0, 1, 2], [8, 9, 50]]


def test_ties_resolve_alike_when_recomputed():
    layer = MoELayer(small_config())
    layer.router.weight.data.zero_()
    x = torch.randn(8, 16)
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert layer.experts.down_proj.grad.flatten(1).any(1).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    "options", [{}, {"score": "sigmoid", "bias_update_rate": 0.1}, {"num_groups": 2}], ids=str
)
def test_nan_and_inf_choose_distinct_valid_experts(options):
    x = torch.randn(4, 16)
    x[0], x[1, 3], x[2] = math.nan, math.inf, -math.inf
    ids = MoELayer(small_config(**options)).router(x).expert_ids
    assert all(len(set(row) & {0, 1, 2, 3}) == 2 for row in ids.tolist())


def test_the_bias_steers_the_choice_but_not_the_weights():
    layer = MoELayer(small_config(score="sigmoid", bias_update_rate=0.0))
    layer.router.expert_bias.copy_(torch.tensor([0.0, -0.1, 0.1, 1.0]))
    x, dy = torch.randn(2, 20, 16)
    assert_within(layer_results(layer, x, dy), loop_layer_results(layer, x, dy), FP32_LIMIT)
    assert layer.load_statistics().per_expert[3] == 20


def test_the_bias_stays_fp32_through_casts_and_checkpoints():
    layer = transparent_layer(bias_update_rate=0.001, **TOP_1)
    layer.router.expert_bias.fill_(1.0)
    layer.bfloat16()
    for _ in range(10):
        layer(choosing(1, 2, 3).bfloat16())
        training.sync_gradients(layer)
    loaded = MoELayer(layer.config, dtype=torch.bfloat16)
    loaded.load_state_dict(layer.state_dict())
    torch.testing.assert_close(loaded.router.expert_bias, torch.tensor([1.01, 0.99, 0.99, 0.99]))


def test_counts_that_bf16_would_merge_move_the_bias():
    layer = transparent_layer(num_experts=2, bias_update_rate=0.5, **TOP_1).bfloat16()
    layer(choosing(*[0] * 1001, *[1] * 999).bfloat16())
    training.update_balancing_bias(layer)
    assert layer.router.expert_bias.tolist() == [-0.5, 0.5]


def test_replay_repeats_the_choices_of_every_layer_and_still_trains_the_router():
    layers = [MoELayer(small_config()) for _ in range(2)]
    x, other = torch.randn(2, 8, 16)
    replay = RoutingReplay()
    with replay:
        first = {i: layer.router(x).expert_ids for i, layer in enumerate(layers)}
    with replay:
        again = [layer.router(other) for layer in layers]
    assert_same_bits({i: routing.expert_ids for i, routing in enumerate(again)}, first)
    assert not torch.equal(layers[0].router(other).expert_ids, first[0])
    wanted = (other @ layers[0].router.weight.T).gather(1, first[0]).softmax(1)
    torch.testing.assert_close(again[0].probs, wanted)
    assert again[0].probs.requires_grad


def test_replay_refuses_another_batch_size():
    layer, replay = MoELayer(small_config()), RoutingReplay()
    with replay:
        layer(torch.randn(8, 16))
    with pytest.raises(ValueError, match="RoutingReplay"), replay:
        layer(torch.randn(7, 16))


def test_a_recorded_routing_can_be_stored_and_replayed_elsewhere():
    layer, (x, other) = transparent_layer(), torch.randn(2, 8, 16)
    with RoutingReplay() as recording:
        chosen = layer.router(x).expert_ids
    with RoutingReplay(ids.to(torch.uint8) for ids in recording.expert_ids):
        ids, probs = layer.router(other)
    assert torch.equal(ids, chosen)
    torch.testing.assert_close(probs, other.gather(1, chosen).softmax(1))

    with RoutingReplay([chosen + 3]), pytest.raises(ValueError, match=r"must be in \[0, 4\)"):
        layer(x)
    with pytest.raises(TypeError, match="each of expert_ids must have dtype"):
        RoutingReplay([probs])


def test_a_tie_between_groups_goes_to_the_lower_id_not_the_better_group():
    layer, x = transparent_layer(num_groups=2, top_groups=2), torch.zeros(1, 16)
    x[0, :4] = torch.tensor([1.0, 0, 2, 1])
    assert layer.router(x).expert_ids.tolist() == [[2, 0]]


@pytest.mark.parametrize("factor", ["1.2", "1.1", "0.7", "2/3", "1/1000000", "1.25", "100"])
def test_the_capacity_is_the_exact_ceiling(factor):
    layer = transparent_layer(**TOP_1, capacity_factor=float(Fraction(factor)))
    for tokens in (1, 6, 7, 40, 50, 100, 200, 360):
        kept = int((layer.router(choosing(*[0] * tokens)).expert_ids >= 0).sum())
        assert kept == min(tokens, math.ceil(Fraction(factor) * tokens / 4))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{"capacity_factor": 0.5}, {"zero_experts": 4}])
def test_no_drop_and_no_zero_expert_hides_a_token_that_is_not_finite(options, bad):
    layer, x = MoELayer(small_config(score="sigmoid", **options)), torch.randn(32, 16)
    x[16:].fill_diagonal_(bad)
    assert layer(x).isfinite().all(1).tolist() == [True] * 16 + [False] * 16


@pytest.mark.parametrize("precision", ["float", "int8_full"])
def test_a_nan_gradient_at_padding_reaches_nothing(precision):
    special = {"copy_experts": 1, "constant_experts": 1, "bias": True, "precision": precision}
    layer = MoELayer(small_config(shared_expert_size=8, shared_expert_gate=True, **special))
    (x, dy), mask = torch.randn(2, 16, 16), torch.arange(16) < 12
    wanted = layer_results(layer, x, dy, mask=mask)
    assert_same_bits(layer_results(layer, x, dy.where(mask[:, None], math.nan), mask=mask), wanted)
