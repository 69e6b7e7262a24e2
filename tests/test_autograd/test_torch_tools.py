"""Tensor subclasses, tracers and dispatch modes: the right result, or an error with a remedy."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    FP32_LIMIT,
    STRATEGIES,
    Problem,
    assert_same_bits,
    error,
    layer_results,
    small_config,
)
from support.ranks import on_ranks, world
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import moe_layer
from moe_layer import MoELayer
from moe_layer.functional import (
    combine_v2,
    dispatch_v2,
    grouped_matmul,
    merged_matmul,
    moe,
    token_permute,
    token_unpermute,
)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def frozen_layer(**options):
    layer = MoELayer(small_config(precision="int8")).requires_grad_(False)
    moe_layer.freeze(layer, **options)
    return layer


def entry_points(precision="float", **options):
    """Each public way to a kernel, as a function of [8, 16] tokens."""
    problem = Problem.make()
    ids, probs = problem.ids, problem.leaves["probs"]
    gate_up, down = (problem.leaves[name].requires_grad_() for name in ("gate_up", "down"))
    transposed = gate_up.mT
    chosen, order = {"precision": precision, **options}, torch.arange(8).flip(0)
    config = small_config(shared_expert_size=8, constant_experts=1, **chosen)

    def there_and_back(x):
        got = dispatch_v2(x, ids, probs, num_experts=4, **options).wait()
        return combine_v2(got.rows * got.probs[:, None], got.plan).wait()

    return {
        "layer": MoELayer(config),
        "frozen": frozen_layer(),
        "moe": lambda x: moe(x, ids, probs, gate_up, down, **chosen),
        "grouped_matmul": lambda x: grouped_matmul(x, gate_up, [2, 0, 5, 1], **chosen),
        "merged_matmul": lambda x: merged_matmul(x, transposed, ids[:, 0], **chosen),
        "token_permute": lambda x: token_permute(x, ids, **options)[0],
        "token_unpermute": lambda x: token_unpermute(x, order, probs[:4], **options),
        "dispatch_v2": there_and_back,
    }


ENTRY_POINTS = list(entry_points())
TRACEABLE = "layer", "frozen", "moe", "grouped_matmul"


def results(function, x, dy_form=lambda dy: dy):
    with torch.no_grad():
        inferred = function(x)
    x = x.detach().requires_grad_()
    y = function(x)
    dy = torch.linspace(-1, 1, y.numel()).view(y.shape)
    (dx,) = torch.autograd.grad(y, x, dy_form(dy))
    return {"inferred": inferred + 0, "y": y.detach() + 0, "dx": dx + 0}


class Tagged(torch.Tensor):
    """Like torchvision's images: ordinary memory, with a `__torch_function__`."""


FORMS = {
    "negated view": lambda t: torch._neg_view(-t),
    "tagged": lambda t: t.as_subclass(Tagged),
    "async": lambda t: AsyncCollectiveTensor(t.clone()),
}


@pytest.mark.parametrize("precision", ["float", "int8_full"])
@pytest.mark.parametrize("form", FORMS)
def test_tokens_and_gradients_in_other_forms_give_the_same_bits(backend, form, precision):
    x = torch.randn(8, 16)
    for name, function in entry_points(precision, backend=backend).items():
        if backend != "triton" or name in ("moe", "dispatch_v2"):
            got = results(function, FORMS[form](x), FORMS[form])
            assert_same_bits(got, results(function, x))


@pytest.mark.parametrize("form", FORMS)
def test_every_operand_of_moe_may_take_another_form(backend, form):
    problem = Problem.make(bias=True, backend=backend)
    wanted = problem.run()
    problem.leaves = {name: FORMS[form](leaf) for name, leaf in problem.leaves.items()}
    problem.ids = FORMS[form](problem.ids)
    assert_same_bits(problem.run(), wanted)


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_sparse_and_zero_gradients_are_read_as_their_values(name):
    function, x = entry_points()[name], torch.randn(8, 16)
    if name in ("moe", "grouped_matmul"):  # elsewhere a view comes last, and torch refuses
        assert_same_bits(results(function, x, torch.Tensor.to_sparse), results(function, x))
    assert not results(function, x, lambda dy: torch._efficientzerotensor(dy.shape))["dx"].any()


@on_ranks(2)
def test_the_result_of_an_unfinished_collective_is_waited_for():
    x, dy = torch.randn(2, 8, 16)
    for strategy in STRATEGIES:
        layer = MoELayer(small_config(strategy=strategy), world())
        wanted = layer_results(layer, 2 * x, 2 * dy)
        pending = [all_reduce(tensor, "sum", world()) for tensor in (x, dy)]
        assert all(isinstance(tensor, AsyncCollectiveTensor) for tensor in pending)
        assert_same_bits(layer_results(layer, *pending), wanted)


@on_ranks(2)
def test_dtensors_are_refused_on_all_ranks_with_the_remedy():
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(8, 16)
    spread = DTensor.from_local(x, mesh, [Replicate()])
    for function in entry_points().values():
        with pytest.raises(TypeError, match=r"is a DTensor.*to_local"):
            function(spread)
    with pytest.raises(TypeError, match=r"on rank 1: x is a DTensor"):
        MoELayer(small_config(), world())(spread if dist.get_rank() else x)

    sharded = fully_shard(MoELayer(small_config()), mesh=mesh)
    with pytest.raises(TypeError, match="weight is a DTensor"):
        sharded.router(x)
    with pytest.raises(ValueError, match="call the module that fully_shard was given"):
        sharded.experts(x, torch.zeros(8, 2, dtype=torch.int64), torch.ones(8, 2))


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_what_no_kernel_can_take_is_refused_with_the_remedy(name):
    function, x = entry_points()[name], torch.randn(8, 16)
    with pytest.raises(TypeError, match=r"is a TwoTensor.*pass a plain tensor"):
        function(TwoTensor(x, x))
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="memory freed"):
        function(freed)
    with pytest.raises(RuntimeError, match=r"use torch\.export or torch\.compile"):
        torch.jit.trace(function, x)
    for transform in (torch.vmap, torch.func.jacrev, torch.func.functionalize):
        with pytest.raises(RuntimeError, match=r"torch\.func transforms"):
            transform(function)(x[None] if transform is torch.vmap else x)
    for mode in (torch.no_grad, torch.enable_grad):
        with forward_ad.dual_level(), mode(), pytest.raises(TypeError, match="forward-mode"):
            function(forward_ad.make_dual(x, x))
    y = function(x.requires_grad_())
    with pytest.raises((TypeError, RuntimeError), match="vmap"):
        torch.autograd.grad(y, x, torch.ones(2, *y.shape), is_grads_batched=True)


def test_weights_that_are_freed_before_backward_are_refused():
    layer = MoELayer(small_config())
    y = layer(torch.randn(8, 16))
    layer.experts.down_proj.untyped_storage().resize_(0)
    with pytest.raises((TypeError, RuntimeError), match=r"memory freed|storage"):
        y.sum().backward()


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_make_fx_records_the_kernels_or_is_refused(name, pre_dispatch):
    function, (x, other) = entry_points("int8")[name], torch.randn(2, 8, 16)
    trace = make_fx(function, pre_dispatch=pre_dispatch)
    if name in TRACEABLE:
        assert error(trace(x)(other), function(other)) < FP32_LIMIT
    else:
        with pytest.raises(RuntimeError, match="needs real values"):
            trace(x)


@pytest.mark.parametrize("name", ["layer", "frozen"])
def test_export_records_the_kernels(name):
    layer, (x, other) = entry_points("int8")[name].eval(), torch.randn(2, 8, 16)
    exported = torch.export.export(layer, (x,)).module()
    assert error(exported(other), layer(other)) < FP32_LIMIT


def test_a_merged_mlp_runs_its_own_forward_under_tracers_and_transforms():
    mlp, (x, other) = Mlp(), torch.randn(2, 8, 16)
    wanted = mlp(other)
    assert moe_layer.merge_swiglu(mlp).merged
    for function in (torch.jit.trace(mlp.requires_grad_(False), x), make_fx(mlp)(x)):
        assert error(function(other), wanted) < FP32_LIMIT
    assert error(torch.vmap(mlp)(other[None])[0], wanted) < FP32_LIMIT


def flops_of_a_step(layer):
    x = torch.randn(8, 16, requires_grad=True)
    with FlopCounterMode(display=False) as forward:
        y = layer(x)
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


ROUTER_FLOPS, EXPERT_FLOPS = 2 * 8 * 16 * 4, 2 * 8 * 2 * 3 * 16 * 24


@pytest.mark.parametrize("precision", ["float", "int8", "int8_full"])
def test_flop_counter_counts_every_product_once(backend, precision):
    layer = MoELayer(small_config(precision=precision, backend=backend))
    forward = ROUTER_FLOPS + EXPERT_FLOPS
    assert flops_of_a_step(layer) == (forward, 2 * forward)


def test_flop_counter_counts_frozen_experts_and_adapters_and_needs_no_values():
    layer = frozen_layer()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        layer(torch.randn(8, 16))
    assert counter.get_total_flops() == ROUTER_FLOPS + EXPERT_FLOPS
    moe_layer.add_lora(layer, 2)
    adapters = 2 * 8 * 2 * 2 * (16 + 48 + 24 + 16)
    assert flops_of_a_step(layer)[0] == ROUTER_FLOPS + EXPERT_FLOPS + adapters

    for recompute in (False, True):
        config = small_config(precision="int8", recompute=recompute)
        wanted = flops_of_a_step(MoELayer(config))
        with torch.device("meta"):
            layer = MoELayer(config)
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert flops_of_a_step(layer.to_empty(device="cpu")) == wanted


@on_ranks(2)
def test_the_ranks_flops_add_up_to_the_groups():
    for strategy in STRATEGIES:
        flops = torch.tensor(flops_of_a_step(MoELayer(small_config(strategy=strategy), world())))
        dist.all_reduce(flops)
        assert flops.tolist() == [passes * 2 * (ROUTER_FLOPS + EXPERT_FLOPS) for passes in (1, 2)]


def assert_second_derivatives_raise(function):
    x = torch.randn(8, 16, requires_grad=True)
    wanted = torch.autograd.grad(function(x).square().sum(), x)[0]
    y = function(x)
    (dx,) = torch.autograd.grad(y.square().sum() + 0 * x.square().sum(), x, create_graph=True)
    assert torch.equal(dx, wanted)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(dx.sum(), x)


@pytest.mark.parametrize(
    ("name", "precision"), list(itertools.product(ENTRY_POINTS, ["float", "int8"]))
)
def test_a_second_derivative_raises_and_a_first_with_a_graph_does_not(name, precision):
    assert_second_derivatives_raise(entry_points(precision)[name])


def test_a_merged_mlp_has_no_second_derivative():
    mlp = Mlp()
    moe_layer.merge_swiglu(mlp)
    assert_second_derivatives_raise(mlp)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("precision", ["float", "int8"])
def test_a_mixed_derivative_raises_even_if_the_incoming_gradient_is_constant(precision, compiled):
    """As a gradient penalty and gradient matching need them. Under int8, x is not even kept."""
    problem = Problem.make()
    x, probs, gate_up, down = problem.leaves.values()
    x.requires_grad_(), gate_up.requires_grad_()
    for function in (
        lambda: moe(x, problem.ids, probs, gate_up, down, precision=precision),
        lambda: grouped_matmul(x, gate_up, [2] * 4, precision=precision),
    ):
        function = torch.compile(function, backend="eager") if compiled else function
        for first, second in ((x, gate_up), (gate_up, x)):
            (gradient,) = torch.autograd.grad(function().sum(), first, create_graph=True)
            with pytest.raises(RuntimeError, match="no second derivatives"):
                torch.autograd.grad(gradient.square().sum() + second.sum(), second)


@on_ranks(2)
def test_a_second_derivative_raises_on_all_ranks():
    assert_second_derivatives_raise(MoELayer(small_config(precision="int8"), world()))
