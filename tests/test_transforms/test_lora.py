"""Adapters on the experts, against a loop over merged weights."""

import pytest
import torch
from support.oracle import (
    FP32_LIMIT,
    INT8_LIMIT,
    STRATEGIES,
    assert_within,
    error,
    here,
    layer_results,
    loop_layer,
    small_config,
)
from support.ranks import gather, on_ranks, world

import moe_layer
from benchmarks.measure import kept_bytes
from moe_layer import MoELayer

pytestmark = [pytest.mark.sanitize, pytest.mark.npu, pytest.mark.emulated_npu_ranks]
X, DY = torch.randn(2, 64, 80, generator=torch.Generator().manual_seed(0))
ALPHA = 3


def adapted(group=None, rank=2, **options):
    """A frozen base, with both factors of both adapters other than zero."""
    torch.manual_seed(0)
    layer = MoELayer(small_config(**{"hidden_size": 80, "expert_size": 70} | options), group)
    layer.experts.requires_grad_(False)
    for factor in moe_layer.add_lora(layer, rank, ALPHA):
        everyones = torch.randn(4, *factor.shape[1:]) * 0.1
        factor.data = everyones if group is None else everyones.chunk(group.size())[group.rank()]
    return layer


def results(layer):
    return {name: t for name, t in layer_results(layer, *here(X, DY)).items() if t is not None}


def merged_results(layer, x=X):
    state = {n: t.detach().double().requires_grad_() for n, t in layer.state_dict().items()}
    merged = dict(state)
    for name in ("gate_up", "down"):
        a, b = (state[f"experts.lora_{name}_{factor}"] for factor in "ab")
        merged[f"experts.{name}_proj"] = state[f"experts.{name}_proj"] + b @ a * ALPHA / a.shape[1]
    x, dy = here(x, DY)
    x = x.double().requires_grad_()
    y = loop_layer(layer.config, merged, x)
    y.backward(dy.double())
    trained = {n: state[n].grad for n, p in layer.named_parameters() if p.requires_grad}
    return {"y": y.detach(), "x": x.grad} | trained


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": True, "recompute": True, "rank": 19},
        {"activation": "gelu", "workspace_bytes": 200_000},
    ],
)
@pytest.mark.parametrize("base", ["float", "int8", "frozen", "released"])
def test_adapters_match_the_merged_weights_in_output_and_gradients(backend, base, options):
    layer = adapted(precision="float" if base == "float" else "int8", backend=backend, **options)
    wanted = merged_results(layer)
    assert sum("lora" in name for name in wanted) == 4
    if base in ("frozen", "released"):
        moe_layer.freeze(layer, release=base == "released")
    assert_within(results(layer), wanted, FP32_LIMIT if base == "float" else INT8_LIMIT)


@pytest.mark.parametrize("name", ["gate_up_a", "gate_up_b", "down_a", "down_b"])
def test_one_factor_can_be_trained_alone(name):
    layer = adapted().requires_grad_(False)
    factor = getattr(layer.experts, f"lora_{name}").requires_grad_()
    layer(X).backward(DY)
    assert error(factor.grad, merged_results(layer)[f"experts.lora_{name}"]) < FP32_LIMIT


def test_the_base_can_be_trained_beside_its_adapters():
    layer = adapted().requires_grad_()
    assert_within(results(layer), merged_results(layer), FP32_LIMIT)


def test_adapters_start_as_nothing_and_stay_fp32_over_a_bf16_base():
    layer = MoELayer(small_config(hidden_size=80, precision="int8"), dtype=torch.bfloat16)
    before = layer(X.bfloat16())
    factors = moe_layer.add_lora(layer, rank=4)
    y = layer(X.bfloat16())
    y.backward(DY.bfloat16())
    assert torch.equal(y, before)
    assert [factor.grad.dtype for factor in factors] == [torch.float32] * 4
    assert [bool(factor.grad.any()) for factor in factors] == [False, True, False, True]


@pytest.mark.parametrize("release", [None, False, True])
def test_merging_keeps_the_output_and_leaves_plain_weights(release):
    layer = adapted(precision="float" if release is None else "int8")
    wanted = merged_results(layer)["y"]
    if release is not None:
        moe_layer.freeze(layer, release=release)
    moe_layer.merge_lora(layer)
    assert list(layer.state_dict()) == list(MoELayer(layer.config).state_dict())
    assert error(layer(X), wanted) < (FP32_LIMIT if release is None else INT8_LIMIT)


def with_update(size, dtype=torch.float32, release=False):
    """A frozen layer, its down_proj, and what its adapter adds: `size` times as large."""
    torch.manual_seed(0)
    layer = MoELayer(small_config(hidden_size=256, expert_size=128, precision="int8"), dtype=dtype)
    moe_layer.freeze(layer, release=release)
    base = layer.state_dict()["experts.down_proj"].double()
    *_, a, b = (factor.data for factor in moe_layer.add_lora(layer, 8))
    b.mul_(size * base.norm() / (b.normal_() @ a).norm())
    return layer, base, (b @ a).double()


def share_kept(layer, base, update):
    return float(((layer.experts.down_proj - base) * update).sum() / update.square().sum())


@pytest.mark.parametrize("steps", ["merge", "merge thaw", "thaw merge"])
def test_a_small_update_to_released_weights_is_kept(steps):
    layer, base, update = with_update(0.003, release=True)
    for step in steps.split():
        {"merge": moe_layer.merge_lora, "thaw": moe_layer.thaw}[step](layer)
    layer(torch.randn(4, 256))
    assert error(layer.state_dict()["experts.down_proj"] - base, update) < 1e-3
    assert layer.experts.down_proj.requires_grad == ("thaw" in steps)
    moe_layer.freeze(layer, release=True)
    assert layer.experts.down_proj is None


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 5e-4), (torch.float16, 6e-5)])
def test_an_update_below_the_dtypes_spacing_is_kept_on_average(dtype, size, release):
    (layer, base, update), (replica, *_) = (with_update(size, dtype, release) for _ in range(2))
    assert (((base + update).to(dtype) - base) * update).sum() < 0.5 * update.square().sum()
    moe_layer.merge_lora(layer)
    moe_layer.merge_lora(replica)
    assert share_kept(layer, base, update) == pytest.approx(1, abs=0.03)
    assert error(layer.experts.down_proj, base + update) < torch.finfo(dtype).eps / 2
    assert torch.equal(layer.experts.down_proj, replica.experts.down_proj)


def test_a_large_update_to_bf16_weights_is_rounded_to_nearest():
    layer, base, update = with_update(0.05, torch.bfloat16)
    moe_layer.merge_lora(layer)
    assert (layer.experts.down_proj != (base + update).bfloat16()).float().mean() < 1e-3


def test_no_merged_copy_is_kept_and_an_update_is_seen_at_once():
    layer = adapted(num_experts=4, precision="int8")
    moe_layer.freeze(layer)
    kept = kept_bytes(lambda: layer(X[:4].clone()), list(layer.parameters()))
    assert kept < layer.experts.gate_up_proj.nbytes / 10
    layer.experts.lora_down_b.data.mul_(5)
    assert error(layer(X), merged_results(layer)["y"]) < INT8_LIMIT


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="experts has adapters already"):
        moe_layer.add_lora(adapted(), 2)
    with pytest.raises(ValueError, match="rank must be at least 1"):
        adapted(rank=0)
    with pytest.raises(ValueError, match="found no experts"):
        moe_layer.add_lora(torch.nn.Linear(2, 2), 2)


@pytest.mark.not_sanitized
@on_ranks(2)
def test_adapters_under_every_strategy():
    for precision, limit in (("float", FP32_LIMIT), ("int8", INT8_LIMIT)):
        wanted = merged_results(adapted())
        for strategy in STRATEGIES:
            got = results(adapted(world(), strategy=strategy, precision=precision))
            # Both ranks bring the same tokens.
            got |= {name: torch.cat(gather(t)) / 2 for name, t in got.items() if "lora" in name}
            assert_within(got, wanted, limit)

    def first_factor(group):
        torch.manual_seed(1)
        return moe_layer.add_lora(MoELayer(small_config(), group), 2)[0]

    assert torch.equal(torch.cat(gather(first_factor(world()))), first_factor(None))
