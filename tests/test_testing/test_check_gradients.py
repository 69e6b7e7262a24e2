"""`check_gradients` passes right models in every precision, and names what is wrong in others."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Model, wrap
from support.oracle import assert_same_bits
from support.ranks import LENDS, on_ranks, world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoEConfig, MoEExperts, MoELayer, comm, functional, training
from moe_layer.autograd.auxiliary_loss import WithLoss
from moe_layer.testing import check_gradients

LOSSES = {"balance_loss_coeff": 0.01, "z_loss_coeff": 0.001}
FINITE_DIFFERENCES = "differ from finite differences"


def layer_of(group=None, **options):
    return MoELayer(MoEConfig(64, 32, 4, 2, **LOSSES | options), group)


def tokens(*shape):
    return torch.randn(*shape, requires_grad=True)


class Scaled(torch.autograd.Function):
    """The identity, with a backward that is wrong unless `factor` is 1."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


class Applying(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def named_in(failure):
    return [line.split(":")[0].strip() for line in str(failure.value).splitlines()[1:]]


@pytest.mark.parametrize(
    ("precision", "dtype", "least", "most"),
    [
        ("float", torch.float32, 1e-8, 1e-5),
        ("float", torch.bfloat16, 1e-3, 0.02),
        ("float", torch.float16, 1e-4, 0.003),
        ("int8", torch.float32, 3e-3, 0.035),
        ("int8_full", torch.bfloat16, 3e-3, 0.05),
    ],
)
def test_a_layer_passes_with_the_error_of_its_precision(precision, dtype, least, most):
    layer = layer_of(precision=precision).to(dtype)
    errors = check_gradients(layer, tokens(2, 20, 64).to(dtype))
    assert errors.keys() == {"output", "inputs[0]", *dict(layer.named_parameters())}
    assert all(least < error < most for error in errors.values()), errors


@pytest.mark.parametrize(
    "options",
    [
        {"balance_scope": "sequence", "score": "sigmoid", "num_groups": 2, "bias_update_rate": 0.1},
        {"shared_expert_size": 16, "shared_expert_gate": True, "bias": True, "constant_experts": 1},
        {"activation": "relu", "capacity_factor": 0.8},
        {"batch_invariant": True, "clamp": 0.5},
    ],
)
def test_layers_of_every_kind_pass(options):
    check_gradients(layer_of(**options), tokens(2, 20, 64), mask=torch.rand(2, 20) < 0.8)


def test_frozen_and_released_experts_pass_with_their_adapters():
    layer = layer_of()
    moe_layer.freeze(layer, release=True)
    for factor in moe_layer.add_lora(layer, 4):
        nn.init.normal_(factor, std=0.1)
    errors = check_gradients(layer, tokens(40, 64))
    assert "experts.lora_down_b" in errors
    assert "experts.down_proj" not in errors


def test_it_passes_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        errors = check_gradients(layer_of(precision="float"), tokens(40, 64))
    assert errors["experts.down_proj"] > 1e-3


def test_the_module_and_the_generator_stay_as_they_were():
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(), layer_of(bias_update_rate=0.1))
    x = tokens(40, 64)
    before = {name: t.clone() for name, t in model.state_dict().items()}
    generator = torch.get_rng_state()
    check_gradients(model, x)
    assert_same_bits(model.state_dict(), before)
    assert torch.get_rng_state().equal(generator)
    assert torch.get_default_dtype() == torch.float32
    assert all(t.grad is None for t in (x, *model.parameters()))
    assert not model[2].load_statistics().per_expert.any()


@pytest.mark.parametrize("factor", [1.001, -1.0, 0.0, torch.nan])
def test_a_wrong_backward_in_the_users_code_names_the_parameters_before_it(factor):
    wrong = Applying(lambda _, x: Scaled.apply(x, factor))
    model = nn.Sequential(nn.Linear(64, 64), wrong, layer_of(), nn.Linear(64, 3))
    with pytest.raises(AssertionError, match=FINITE_DIFFERENCES) as failure:
        check_gradients(model, torch.randn(40, 64))
    assert named_in(failure) == ["0.weight", "0.bias"]


def test_a_parameter_that_is_detached_by_mistake_is_named_and_an_unused_one_passes():
    def forward(self, x):
        return self.layer(x * self.gain.detach())

    parts = {name: nn.Parameter(torch.ones(())) for name in ("gain", "unused")}
    with pytest.raises(AssertionError, match=FINITE_DIFFERENCES) as failure:
        check_gradients(Applying(forward, layer=layer_of(), **parts), torch.randn(40, 64))
    assert named_in(failure) == ["gain"]


def test_the_injected_losses_are_counted_with_their_scale():
    layer, x = layer_of(), torch.randn(40, 64)
    training.set_loss_scale(layer, 3.0)
    check_gradients(layer, x)
    without_loss = staticmethod(lambda ctx, gradient: (gradient, None, None))
    with (
        mock.patch.object(WithLoss, "backward", without_loss),
        pytest.raises(AssertionError, match=FINITE_DIFFERENCES) as failure,
    ):
        check_gradients(layer, x)
    assert named_in(failure) == ["router.weight"]


def test_a_backward_that_is_wrong_only_in_the_own_precision_is_named():
    def forward(self, x):
        return self.layer(x * Scaled.apply(self.gain, 1.0 if x.dtype == torch.float64 else 1.1))

    model = Applying(forward, layer=layer_of(), gain=nn.Parameter(torch.ones(64)))
    with pytest.raises(AssertionError, match="right in float64") as failure:
        check_gradients(model, torch.randn(40, 64))
    assert named_in(failure) == ["gain"]
    assert 0.08 < check_gradients(model, torch.randn(40, 64), tolerance=0.2)["gain"] < 0.13


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_own_router_is_held_through_checkpoints_and_casts(reentrant):
    """Int8 in the first block would change some of the second one's choices."""

    def block(self, x):
        probs, ids = self.gate(x).float().softmax(1).topk(2)
        return x + 8 * self.experts(x, ids, probs)

    def forward(self, x):
        for each in self.blocks:
            x = checkpoint(each, x, use_reentrant=reentrant)
        return {"y": x, "loss": x.square().mean(), "ids": x.argmax(1)}

    config = MoEConfig(64, 32, 8, 2)
    blocks = [Applying(block, gate=nn.Linear(64, 8), experts=MoEExperts(config)) for _ in range(2)]
    errors = check_gradients(Applying(forward, blocks=nn.ModuleList(blocks)), tokens(600, 64))
    assert max(errors.values()) < 0.03


def by_operators(self, x, group=None):
    probs, ids = self.gate(x).softmax(1).topk(2)
    got = functional.dispatch_v2(x, ids, probs, num_experts=4, group=group, wire="int8").wait()
    rows = functional.grouped_matmul(got.rows, self.up, got.tokens_per_expert) * got.probs[:, None]
    x = functional.combine_v2(rows, got.plan, wire="int8").wait()
    return functional.moe(x, ids, probs, self.up, self.down, group=group)


def operators_model(group=None):
    experts = 4 if group is None else 4 // group.size()
    up, down = (nn.Parameter(torch.randn(experts, 64, n) / 8) for n in (64, 32))
    return Applying(lambda m, x: by_operators(m, x, group), gate=nn.Linear(64, 4), up=up, down=down)


def test_a_model_of_int8_operators_passes():
    assert 0.005 < check_gradients(operators_model(), tokens(40, 64))["output"] < 0.05


def test_a_gradient_that_is_zero_by_symmetry_passes():
    def forward(self, x):
        return self.layer((x + self.shift).softmax(1) * 30)

    model = Applying(forward, layer=layer_of(), shift=nn.Parameter(torch.ones(1)))
    assert check_gradients(model, torch.randn(40, 64))["shift"] < 1e-5


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (len, {}, "module must be"),
        (nn.ReLU(), {}, "no parameter or input that requires"),
        (Applying(lambda m, x: m.a(x).argmax(), a=nn.Linear(4, 4)), {}, "returned no tensor"),
        (nn.Linear(4, 4), {"tolerance": -1}, "tolerance must be"),
    ],
)
def test_bad_input_is_named(module, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_gradients(module, torch.ones(4), **options)


@on_ranks(2)
def test_sharded_experts_pass_and_a_fault_on_one_rank_raises_on_all():
    rank = dist.get_rank()
    layer = layer_of(world(), balance_scope="global", precision="int8_full", **LENDS)
    errors = check_gradients(layer, tokens(30 * rank, 64))
    everyones = [None, None]
    dist.all_gather_object(everyones, errors)
    assert everyones[0] == everyones[1]

    as_dtensors = layer_of()
    training.shard_experts(as_dtensors, init_device_mesh("cpu", (2,)))
    check_gradients(as_dtensors, tokens(30, 64))

    wrong = Applying(lambda _, x: Scaled.apply(x, 1 + 0.01 * rank))
    with pytest.raises(AssertionError, match=FINITE_DIFFERENCES) as failure:
        check_gradients(
            nn.Sequential(nn.LayerNorm(64, bias=False), wrong, layer), torch.randn(9, 64)
        )
    assert named_in(failure) == ["0.weight"]


@on_ranks(2)
def test_hidden_groups_and_wrappers_are_refused_with_the_remedy():
    model, x = operators_model(world()), tokens(30, 64)
    with pytest.raises(ValueError, match="as group"):
        check_gradients(model, x)
    check_gradients(model, x, group=world())

    ranks = comm.init()
    for wrapper in ("ddp", "fsdp"):
        with pytest.raises(ValueError, match="before you wrap"):
            check_gradients(wrap(Model(ranks.expert_group), wrapper, ranks), torch.randn(4, 16))
