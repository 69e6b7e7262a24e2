"""The balance loss in each scope, the router's logits, and changing a layer's config."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.models import gradients
from support.oracle import assert_same_bits, assert_within, layer_results, small_config
from support.ranks import on_ranks, world
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoEExperts, MoELayer, comm, training

COEFF = 0.3


def layer_of(scope, group=None, balance_group=None, **options):
    torch.manual_seed(0)
    config = small_config(balance_loss_coeff=COEFF, balance_scope=scope, **options)
    return MoELayer(config, group, dtype=torch.float64, balance_group=balance_group)


def explicit_balance(x, weight, score="softmax"):
    logits = x @ weight.T
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    fractions = scores.topk(2).indices.flatten().bincount(minlength=4).double() / (2 * len(x))
    return 4 * ((scores / scores.sum(1, keepdim=True)).mean(0) * fractions).sum()


def batch():
    """Four sequences, of which one is all padding."""
    x = torch.randn(4, 8, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return x, torch.arange(8) < torch.tensor([8, 0, 4, 4])[:, None]


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("scope", ["batch", "sequence", "global"])
def test_each_scope_has_the_gradient_of_its_explicit_loss(scope, score):
    layer, (x, mask) = layer_of(scope, score=score, capacity_factor=0.7), batch()
    weight = layer.router.weight
    (layer(x.requires_grad_(), mask) * 0).sum().backward()
    parts = [x[i][mask[i]] for i in (0, 2, 3)] if scope == "sequence" else [x[mask]]
    loss = torch.stack([explicit_balance(part, weight, score) for part in parts]).mean()
    torch.testing.assert_close(layer.router.balance_loss, loss)
    torch.testing.assert_close(
        (x.grad, weight.grad), torch.autograd.grad(COEFF * loss, (x, weight))
    )


def test_sequences_compile_and_may_be_empty_but_must_be_told_apart():
    layer, (x, mask) = layer_of("sequence"), batch()
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    for model in (layer, compiled):
        model(x, mask).sum().backward()
    torch.testing.assert_close(compiled.router.weight.grad, layer.router.weight.grad)
    for empty in (x[:0], x[:, :0]):
        layer(empty).sum().backward()
        assert layer.router.balance_loss == 0
    with pytest.raises(ValueError, match=r"needs x as \[batch, sequence"):
        layer(x[0])
    layer.eval()(x[0])
    with pytest.raises(ValueError, match="balance_scope must be one of"):
        layer_of("micro")


@pytest.mark.parametrize("ep", [4, 2, 1])
@on_ranks(4)
def test_the_global_loss_is_that_of_one_process_with_all_the_tokens(ep):
    ranks, (x, mask) = comm.init(ep), batch()
    layer = layer_of("global", ranks.expert_group, world() if ep < 4 else None)
    own = slice(ranks.rank, ranks.rank + 1)
    (checkpoint(layer, x[own], mask[own], use_reentrant=False) * 0).sum().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        training.sync_gradients(layer, replica_group=ranks.replica_group)
    weight = layer.router.weight
    loss = explicit_balance(x[mask], weight)
    torch.testing.assert_close(weight.grad, torch.autograd.grad(COEFF * loss, weight)[0])
    dist.all_reduce(logged := layer.router.balance_loss / 4)
    torch.testing.assert_close(logged, loss)

    if ep == 2:
        narrow = layer_of("global", ranks.expert_group)
        with pytest.warns(UserWarning, match="as balance_group"):
            training.sync_gradients(narrow, replica_group=ranks.replica_group)
        with pytest.raises(ValueError, match="must include all the ranks"):
            layer_of("global", ranks.expert_group, ranks.replica_group)


@on_ranks(2)
def test_a_fault_before_the_global_counts_raises_on_all_ranks():
    layer, (x, _), rank = layer_of("global", world()), batch(), dist.get_rank()
    with pytest.raises(ValueError, match=r"on rank 1: x must"):
        layer(x[..., : 16 - rank])
    layer.config = replace(layer.config, balance_scope=["global", "batch"][rank])
    with pytest.raises(ValueError, match=r"same settings.*balance_scope=batch"):
        layer(x)
    layer.config = replace(layer.config, balance_scope="global")
    layer(x).sum().backward()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_loss_of_ones_own_on_the_logits_equals_the_built_in_one(reentrant):
    (x, mask), built_in = batch(), MoELayer(small_config(z_loss_coeff=0.2), dtype=torch.float64)
    layer = copy.deepcopy(built_in)
    layer.config = replace(layer.config, z_loss_coeff=0)

    def forward(x):
        return layer(x, mask, return_logits=True)

    x.requires_grad_()
    y, logits = forward(x) if reentrant is None else checkpoint(forward, x, use_reentrant=reentrant)
    (y.square().sum() + 0.2 * logits[mask].logsumexp(1).square().mean()).backward()
    built_in(x, mask).square().sum().backward()
    assert_within(gradients(layer), gradients(built_in), 1e-12)
    with torch.no_grad():
        torch.testing.assert_close(
            layer.eval()(x, return_logits=True)[1], x @ layer.router.weight.T
        )


def test_an_assigned_config_acts_as_if_the_layer_was_built_with_it():
    def built(**options):
        torch.manual_seed(0)
        return MoELayer(small_config(shared_expert_size=8, **options))

    changes = {"balance_loss_coeff": 0.5, "z_loss_coeff": 0.1, "precision": "int8", "top_k": 3}
    layer, wanted = built(bias_update_rate=0.1), built(bias_update_rate=0.02, **changes)
    x, dy = torch.randn(2, 20, 16)
    layer.config = wanted.config
    assert_same_bits(layer_results(layer, x, dy), layer_results(wanted, x, dy))
    training.update_balancing_bias(layer)
    assert layer.router.expert_bias.abs().max() == pytest.approx(0.02)


def test_a_scheduled_coefficient_is_not_compiled_anew_for_each_value():
    layer, (x, _) = layer_of("batch"), batch()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled, per_unit = torch.compile(layer, fullgraph=True, backend=backend), []
    for coefficient in (0.5, 0.4, 0.3, 0.2, 0.1):
        layer.config = replace(layer.config, balance_loss_coeff=coefficient)
        layer.zero_grad()
        (compiled(x) * 0).sum().backward()
        per_unit.append(layer.router.weight.grad / coefficient)
    torch.testing.assert_close(per_unit[1:], per_unit[:-1])
    assert len(graphs) <= 2


@pytest.mark.parametrize(
    "change", [{"num_experts": 8}, {"bias": True}, {"activation": "gelu"}, {"bias_update_rate": 0}]
)
def test_a_config_that_needs_other_tensors_is_refused(change):
    for module in (MoELayer(small_config()), MoEExperts(small_config())):
        before = module.config
        with pytest.raises(ValueError, match=next(iter(change))):
            module.config = replace(before, **change)
        assert all(getattr(part, "config", before) is before for part in module.modules())


@on_ranks(2)
def test_load_statistics_cover_layers_and_experts_with_a_router_of_ones_own():
    config, rank = small_config(), dist.get_rank()
    model = torch.nn.ModuleDict({"a": MoELayer(config, world()), "b": MoEExperts(config, world())})
    x, ids = torch.randn(3, 16, requires_grad=True), torch.tensor([[0, 3], [0, -1], [0, 1 + rank]])
    y = checkpoint(model.b, x, ids, torch.ones(3, 2), use_reentrant=False)
    model.a(y).sum().backward()
    wanted = model.a.load_statistics()
    found = moe_layer.load_statistics(model, reset=True)
    assert found.keys() == {"a", "b"}
    assert found["a"].per_expert.equal(wanted.per_expert)
    assert found["b"].per_expert.tolist() == [6, 1, 1, 2]
    assert found["b"].per_rank.tolist() == found["b"].computed_per_rank.tolist() == [7, 3]
    assert not any(load.per_expert.any() for load in moe_layer.load_statistics(model).values())
    with pytest.raises(ValueError, match="pass their MoELayer"):
        moe_layer.load_statistics(model.a.experts)
    with pytest.raises(ValueError, match="found no experts"):
        moe_layer.load_statistics(torch.nn.Linear(2, 2))
