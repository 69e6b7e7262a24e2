"""MoELayer in one process."""

import copy
import io

import pytest
import torch
from support.oracle import (
    ACTIVATIONS,
    FP32_LIMIT,
    INT8_LIMIT,
    assert_same_bits,
    assert_within,
    layer_results,
    loop_layer_results,
    small_config,
)
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import kept_bytes
from moe_layer import MoEConfig, MoELayer, training

pytestmark = pytest.mark.npu
FEATURES = {
    "plain": {},
    "raw scores": {"renormalize": False, "routing_scale": 2.5},
    "sigmoid": {"score": "sigmoid"},
    "raw sigmoid": {"score": "sigmoid", "renormalize": False},
    "groups": {"num_experts": 12, "top_k": 4, "num_groups": 4, "top_groups": 2},
    "bias": {"bias": True},
    "clamp": {"clamp": 0.5},
    "shared": {"shared_expert_size": 10},
    "gated shared": {"shared_expert_size": 10, "shared_expert_gate": True, "bias": True},
    "special": {"zero_experts": 1, "copy_experts": 2, "constant_experts": 2, "top_k": 3},
    "recompute": {"recompute": True},
} | {name: {"activation": name, "shared_expert_size": 10} for name in ACTIVATIONS[1:]}
every_feature = pytest.mark.parametrize("options", FEATURES.values(), ids=FEATURES)


def perturbed(layer):
    """So that no parameter is left at a value that hides it, such as 0 or 1."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return layer


@every_feature
def test_layer_matches_the_loop(options, backend):
    layer = perturbed(MoELayer(small_config(backend=backend, **options)))
    x, dy = torch.randn(2, 40, 16)
    assert_within(layer_results(layer, x, dy), loop_layer_results(layer, x, dy), FP32_LIMIT)


@pytest.mark.parametrize("feature", ["plain", "gated shared", "special"])
def test_int8_layer_stays_near_the_loop(feature, backend):
    options = {"hidden_size": 128, "expert_size": 96, "precision": "int8", "backend": backend}
    layer = MoELayer(small_config(**options | FEATURES[feature]))
    x, dy = torch.randn(2, 100, 128)
    got, wanted = layer_results(layer, x, dy), loop_layer_results(layer, x, dy)
    assert_within(got, wanted, INT8_LIMIT)
    with pytest.raises(AssertionError):
        assert_within(got, wanted, 1e-3)


@every_feature
def test_gradcheck(options):
    config = small_config(**{"hidden_size": 5, "expert_size": 3} | options)
    layer = perturbed(MoELayer(config, dtype=torch.float64))
    names, parameters = zip(*layer.named_parameters(), strict=True)
    x = torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    mask = torch.tensor([True, True, False, True, True, True])

    def function(x, *values):
        return functional_call(layer, dict(zip(names, values, strict=True)), (x, mask))

    assert torch.autograd.gradcheck(function, (x, *parameters))


@pytest.mark.parametrize("shape", [(16,), (3, 5, 16), (2, 1, 3, 16), (0, 16), (2, 0, 16)])
def test_any_leading_axes_are_tokens(shape):
    layer, x = MoELayer(small_config(shared_expert_size=8)), torch.randn(shape)
    got, flat = layer_results(layer, x, x), layer_results(layer, *[x.view(-1, 16)] * 2)
    assert_same_bits(got, flat | {name: flat[name].view(shape) for name in ("x", "y")})


def test_output_can_be_changed_in_place():
    layer, x = MoELayer(small_config()), torch.randn(2, 4, 16, requires_grad=True)
    wanted = torch.autograd.grad((layer(x) + x).square().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(layer(x).add_(x).square().sum(), x), wanted)


def test_the_fine_shape_keeps_at_most_20_mib():
    config = MoEConfig(1024, 512, 32, 8, balance_loss_coeff=0.01, z_loss_coeff=1e-3)
    layer = MoELayer(config, dtype=torch.bfloat16)
    x = torch.randn(1024, 1024, dtype=torch.bfloat16, requires_grad=True)
    assert 16 << 20 < kept_bytes(lambda: layer(x), layer.parameters()) <= 20 << 20


@pytest.mark.parametrize("precision", ["float", "int8"])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_dtypes_of_a_linear_layer(layer_dtype, x_dtype, precision, backend):
    options = {"hidden_size": 64, "expert_size": 64, "precision": precision, "backend": backend}
    config = small_config(**options | FEATURES["gated shared"] | FEATURES["special"])
    layer = MoELayer(config, dtype=layer_dtype)
    x, dy = torch.randn(2, 64, 64)
    x = x.to(x_dtype).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        y = layer(x)
    y.backward(dy.bfloat16())
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, x_dtype)
    got = {name: parameter.grad for name, parameter in layer.named_parameters()}
    assert {gradient.dtype for gradient in got.values()} == {layer_dtype}
    assert_within(got | {"x": x.grad, "y": y}, loop_layer_results(layer, x, dy), INT8_LIMIT)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_no_gradient_count_loss_or_bias(reentrant):
    config = small_config(
        precision="int8", balance_loss_coeff=0.1, z_loss_coeff=0.1, bias_update_rate=0.01
    )
    x, dy = torch.randn(2, 8, 16)

    def step(call):
        torch.manual_seed(1)
        layer, leaf = MoELayer(config), x.clone().requires_grad_()
        call(layer, leaf).backward(dy)
        training.sync_gradients(layer)
        load, router = layer.load_statistics().per_expert, layer.router
        assert load.sum() == 16
        logged = {"load": load, "balance": router.balance_loss, "z": router.z_loss}
        gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
        return gradients | logged | {"x": leaf.grad, "bias": router.expert_bias}

    assert_same_bits(
        step(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)),
        step(lambda layer, x: layer(x)),
    )


def reloaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_equal_and_independent(duplicate):
    layer = MoELayer(small_config(precision="int8", balance_loss_coeff=0.1, bias_update_rate=0.1))
    x, dy = torch.randn(2, 8, 16)
    wanted = layer_results(layer, x, dy)
    twin = duplicate(layer)
    perturbed(layer)
    assert_same_bits(layer_results(twin, x, dy), wanted)
    assert layer.load_statistics().per_expert.sum() == 16


@pytest.mark.parametrize("update", ["data", "optimizer", "load"])
def test_the_next_forward_pass_uses_updated_weights(update, backend):
    layer = MoELayer(small_config(precision="int8", backend=backend))
    x, down = torch.randn(8, 16), layer.experts.down_proj
    before = layer(x)
    if update == "data":
        down.data.mul_(2)
    elif update == "optimizer":
        # As a sharded optimizer does: it steps on a flat slice of the parameter's memory.
        shard = down.data.view(-1).requires_grad_()
        shard.grad = -shard.detach().clone()
        torch.optim.SGD([shard], lr=1).step()
    else:
        layer.load_state_dict(layer.state_dict() | {"experts.down_proj": 2 * down})
    torch.testing.assert_close(layer(x), 2 * before)


def test_a_layer_built_on_the_meta_device_can_be_filled_later():
    config = small_config(shared_expert_size=8, constant_experts=1, bias_update_rate=0.1)
    layer = MoELayer(config, device="meta").to_empty(device="cpu")
    torch.manual_seed(3)
    for module in layer.children():
        module.reset_parameters()
    torch.manual_seed(3)
    assert_same_bits(layer.state_dict(), MoELayer(config).state_dict())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_goes_on_after_an_evaluation(mode):
    layer = MoELayer(small_config(precision="int8", balance_loss_coeff=0.1, bias_update_rate=0.1))
    x, dy = torch.randn(2, 8, 16)
    with mode():
        evaluated = layer(x)
    assert torch.equal(layer_results(layer, x, dy)["y"], evaluated)
    training.sync_gradients(layer)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(8, 15),), ValueError, r"x .*16.*15"),
        ((torch.zeros(()),), ValueError, "x "),
        ((torch.zeros(8, 16, dtype=torch.int64),), TypeError, "x .*int64"),
        ((torch.zeros(8, 16, dtype=torch.bfloat16),), TypeError, "bfloat16"),
        ((torch.zeros(8, 16, device="meta"),), ValueError, "x .*meta"),
        (([1.0] * 16,), TypeError, "x .*list"),
        ((torch.zeros(8, 16), torch.ones(8)), TypeError, "mask .*bool"),
        ((torch.zeros(8, 16), torch.ones(7, dtype=torch.bool)), ValueError, "mask "),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        MoELayer(small_config())(*arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_size": 0},
        {"expert_size": 2.5},
        {"top_k": 5},
        {"activation": "swish"},
        {"clamp": -1.0},
        {"score": "tanh"},
        {"precision": "int4"},
        {"strategy": "ring"},
        {"backend": "tpu"},
        {"num_groups": 3},
        {"top_groups": 2},
        {"capacity_factor": 0},
        {"balance_loss_coeff": float("nan")},
        {"bias_update_rate": -0.1},
        {"shared_expert_gate": True},
        {"zero_experts": -1},
        {"renormalize": "no"},
        {"workspace_bytes": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        small_config(**options)
