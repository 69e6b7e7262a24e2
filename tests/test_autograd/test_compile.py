"""torch.compile, and the operators that it sees."""

import copy

import pytest
import torch
from support.oracle import (
    FP32_LIMIT,
    Problem,
    assert_same_bits,
    assert_within,
    error,
    layer_results,
    small_config,
    transparent_layer,
)
from support.ranks import on_ranks, world
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoELayer, RoutingReplay, training
from moe_layer.functional import (
    combine_v2,
    dispatch_v2,
    grouped_matmul,
    merged_matmul,
    moe,
    token_permute,
    token_unpermute,
)

EVERYTHING = {
    "bias": True,
    "clamp": 1.5,
    "shared_expert_size": 12,
    "shared_expert_gate": True,
    "copy_experts": 1,
    "constant_experts": 1,
    "capacity_factor": 1.1,
    "balance_loss_coeff": 0.1,
    "z_loss_coeff": 0.01,
    "bias_update_rate": 0.01,
    "score": "sigmoid",
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled_twin(layer, backend="aot_eager", **options):
    twin, counter = copy.deepcopy(layer), CompileCounterWithBackend(backend)
    twin.compile(backend=counter, **options)
    return twin, counter


def results(layer, x, dy, **arguments):
    return {n: t for n, t in layer_results(layer, x, dy, **arguments).items() if t is not None}


@pytest.mark.parametrize(
    ("options", "compiler"),
    [
        (EVERYTHING, "aot_eager"),
        pytest.param(EVERYTHING, "inductor", marks=pytest.mark.slow),
        (EVERYTHING | {"precision": "int8"}, "aot_eager"),
        ({"precision": "int8", "recompute": True, "backend": "reference"}, "aot_eager"),
        ({"strategy": "fused", "workspace_bytes": 20_000, "num_groups": 2}, "aot_eager"),
    ],
)
def test_one_graph_matches_eager_as_routing_changes(options, compiler):
    layer = MoELayer(small_config(**options))
    twin, counter = compiled_twin(layer, compiler, fullgraph=True)
    for real in (24, 3, 0, 17):
        (x, dy), mask = torch.randn(2, 24, 16), torch.arange(24) < real
        got, wanted = (results(each, x, dy, mask=mask) for each in (twin, layer))
        assert_within(got, wanted, FP32_LIMIT)
    assert counter.frame_count == 1
    assert torch.equal(twin.load_statistics().per_expert, layer.load_statistics().per_expert)
    assert torch.equal(twin.router._counters.demand, layer.router._counters.demand)


def test_the_number_of_tokens_can_be_dynamic():
    layer = MoELayer(small_config(precision="int8", **EVERYTHING))
    twin, counter = compiled_twin(layer, fullgraph=True, dynamic=True)
    for tokens in (9, 33, 5):
        x, dy = torch.randn(2, tokens, 16)
        with torch.compiler.set_stance("fail_on_recompile" if counter.frame_count else "default"):
            assert_within(results(twin, x, dy), results(layer, x, dy), FP32_LIMIT)


def test_layers_share_one_graph_under_autocast():
    counter = CompileCounterWithBackend("aot_eager")
    for _ in range(3):
        layer, (x, dy) = MoELayer(small_config(precision="int8")), torch.randn(2, 8, 16)
        with torch.autocast("cpu", torch.bfloat16):
            wanted = results(layer, x, dy)
            layer.compile(backend=counter, fullgraph=True)
            assert_same_bits(results(layer, x, dy), wanted)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_the_loss_scale_is_read_in_backward(compiler):
    layer, x = MoELayer(small_config(balance_loss_coeff=1.0)), torch.randn(8, 16)
    twin, counter = compiled_twin(layer, compiler, fullgraph=True)
    for scale in (1024.0, 0.25):
        for each in (layer, twin):
            each.zero_grad()
            y = each(x)
            training.set_loss_scale(each, scale)
            (y.sum() * 0).backward()
        assert layer.router.weight.grad.any()
        assert error(twin.router.weight.grad, layer.router.weight.grad) < FP32_LIMIT
    assert counter.frame_count == 1


@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_counts_once(inside):
    layer, x = MoELayer(small_config(balance_loss_coeff=0.1)), torch.randn(8, 16)
    wanted = results(copy.deepcopy(layer), x, x)["router.weight"]
    if inside:
        y = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="aot_eager")(
            x
        )
    else:
        y = checkpoint(torch.compile(layer, backend="aot_eager"), x, use_reentrant=False)
    y.backward(x)
    assert layer.load_statistics().per_expert.sum() == 16
    assert error(layer.router.weight.grad, wanted) < FP32_LIMIT


def test_compiled_code_records_and_replays():
    layer, (x, other) = MoELayer(small_config()), torch.randn(2, 8, 16)
    twin, counter = compiled_twin(layer, fullgraph=True)
    free = twin(other)
    with RoutingReplay() as replay:
        twin(x)
    with replay:
        got = twin(other)
    with replay:
        wanted = layer(other)
    assert error(got, wanted) < FP32_LIMIT < 0.1 < error(got, free)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("release", [False, True])
def test_frozen_experts_with_adapters_compile_and_are_never_stale(release):
    config = small_config(precision="int8", shared_expert_size=8)
    layer, (x, dy) = MoELayer(config), torch.randn(2, 8, 16)
    moe_layer.freeze(layer, release=release)
    for factor in moe_layer.add_lora(layer, 2):
        torch.nn.init.normal_(factor)
    wanted, counter = results(layer, x, dy), CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    assert_within(
        results(compiled, x, dy),
        {
            k.replace("experts", "_orig_mod.experts").replace("router", "_orig_mod.router"): v
            for k, v in wanted.items()
        },
        1e-4,
    )

    layer.load_state_dict(MoELayer(config).state_dict(), strict=False)
    assert error(compiled(x.requires_grad_()), layer(x)) < 1e-4 < 0.1 < error(layer(x), wanted["y"])
    assert counter.frame_count == 1
    if not release:
        layer.experts.down_proj[0, 0].fill_(1)
        assert error(compiled(x), layer(x)) < 1e-4


def test_a_bad_id_is_refused_in_compiled_code():
    problem = Problem.make()
    with pytest.raises(ValueError, match=r"expert_ids must be in \[0, 4\)"):
        torch.compile(moe, backend="aot_eager", fullgraph=True)(
            expert_ids=problem.ids + 3, **problem.leaves
        )


def test_the_other_operators_give_eagers_gradients():
    def chain(x, weights, ids, probs):
        rows, indices = token_permute(x, ids)
        rows = grouped_matmul(rows, weights, torch.bincount(ids.flatten(), minlength=4))
        got = dispatch_v2(token_unpermute(rows, indices, probs), ids, num_experts=4).wait()
        return merged_matmul(combine_v2(got.rows, got.plan, probs).wait(), weights, ids[:, 0])

    leaves = [
        t.requires_grad_() for t in (torch.randn(8, 16), torch.randn(4, 16, 16), torch.rand(8, 2))
    ]
    arguments = *leaves[:2], torch.randint(4, (8, 2)), leaves[2]
    got, wanted = (
        torch.autograd.grad(f(*arguments).square().sum(), leaves)
        for f in (torch.compile(chain, backend="aot_eager"), chain)
    )
    assert all(map(torch.equal, got, wanted))


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "moe_layer":
            self.seen.append((function, args))
        return function(*args, **kwargs or {})


@pytest.mark.slow
def test_every_operator_passes_opcheck(monkeypatch):
    """With the arguments that a layer gives it when it is told that it is being compiled."""
    layers = [MoELayer(small_config(precision=p, **EVERYTHING)) for p in ("float", "int8")]
    invariant = {"precision": "int8", "batch_invariant": True, "capacity_factor": None}
    layers.append(MoELayer(small_config(**EVERYTHING | invariant)))
    moe_layer.freeze(layers[1])
    moe_layer.add_lora(layers[1], 2)
    with monkeypatch.context() as patch, _Calls() as calls:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        for layer in layers:
            layer_results(layer, *torch.randn(2, 8, 16), mask=torch.arange(8) < 6)
        rows = torch.randn(9, 16, requires_grad=True)
        grouped_matmul(rows, torch.randn(2, 16, 5, requires_grad=True).mT, [3, 4]).sum().backward()

    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("moe_layer::")}
    assert {function.name() for function, _ in calls.seen} == registered
    for function, arguments in calls.seen:
        differentiable = function.name().split("::")[1] in ("experts", "grouped_matmul")
        arguments = [
            a.detach().requires_grad_(differentiable and a.requires_grad)
            if torch.is_tensor(a)
            else a
            for a in arguments
        ]
        torch.library.opcheck(function, tuple(arguments))


@on_ranks(2)
def test_across_ranks_gradients_flow_and_new_counts_compile_nothing():
    """With no residual path and a frozen router, the linear layer learns only through the wire."""
    for strategy in ("alltoall", "fused"):
        torch.compiler.reset()
        linear, layer = torch.nn.Linear(16, 16), transparent_layer(world(), strategy=strategy)
        torch.nn.init.eye_(linear.weight)
        layer.router.requires_grad_(False)
        model = torch.nn.Sequential(linear, layer)
        twin, counter = compiled_twin(model)
        graphs = []
        for remote in (16, 3, 0):
            x, dy = torch.randn(2, 16, 16)
            x[:remote, 2:4] += 20
            x[remote:, :2] += 20
            got = results(twin, x, dy)
            assert got["0.weight"].any()
            assert_within(got, results(model, x, dy), FP32_LIMIT)
            graphs.append(counter.frame_count)
        assert graphs[0] == graphs[-1] > 0
