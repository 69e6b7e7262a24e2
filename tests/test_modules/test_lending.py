"""A layer that lends its experts, with the features and the tools around it."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.models import Model, backward, gradients, whole, wrap
from support.oracle import FP32_LIMIT, assert_within, layer_results, small_config
from support.ranks import LENDS, gather, lending_seen, on_ranks, world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils import checkpoint

import moe_layer
from moe_layer import MoELayer, comm, training


def twins(**options):
    """A layer that lends and one that does not, with a rank's tokens, which favour rank 0."""
    layers = []
    for more in (LENDS, {}):
        torch.manual_seed(0)
        layers.append(MoELayer(small_config(num_experts=8, bias=True, **options, **more), world()))
        nn.init.eye_(layers[-1].router.weight)
    x, dy = torch.randn(2, dist.get_world_size(), 40, 16)[:, dist.get_rank()]
    x[:, :2] += 2
    return *layers, x, dy


def results(layer, x, dy):
    return {name: t for name, t in layer_results(layer, x, dy).items() if t is not None}


def with_adapters(layer):
    for factor in moe_layer.add_lora(layer, 2):
        nn.init.normal_(factor, std=0.1)


@on_ranks(2)
def test_adapters_and_frozen_experts_are_lent():
    def frozen(release):
        return lambda layer: moe_layer.freeze(layer, release=release)

    for precision, changes in (
        ("float", [with_adapters]),
        ("int8", [with_adapters]),
        ("int8", [frozen(False)]),
        ("int8", [frozen(True), with_adapters]),
        ("int8_full", [frozen(False)]),
        ("int8_full", [frozen(True)]),
    ):
        for options in ({"strategy": "mc2"}, {"strategy": "fused", "recompute": True}):
            *layers, x, dy = twins(precision=precision, **options)
            for layer in layers:
                torch.manual_seed(1)
                for change in changes:
                    change(layer)
            with lending_seen() as loans, torch.no_grad():
                assert_within({"y": layers[0](x)}, {"y": layers[1](x)}, FP32_LIMIT)
            assert loans
            assert_within(*(results(layer, x, dy) for layer in layers), FP32_LIMIT)


@on_ranks(2)
def test_reused_packs_are_lent_without_packing_again():
    layer, _, x, dy = twins(precision="int8_full")
    wanted = results(layer, x, dy)
    with moe_layer.reuse_packed_weights(layer):
        results(layer, x, dy)
        type(layer.experts.experts_accessor().options.kernels(x.device, x.dtype)).pack = None
        assert_within(results(layer, x, dy), wanted, 0)


@on_ranks(4)
def test_a_recomputed_layer_makes_the_same_loans_and_counts_them_once():
    layer, _, x, dy = twins(precision="int8", ranks_per_node=2, strategy="fused")
    wanted, once = results(layer, x, dy), layer.load_statistics(reset=True).computed_per_rank
    selective = [torch.ops.aten.mm.default]
    for options in (
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": lambda: checkpoint.create_selective_checkpoint_contexts(selective),
        },
    ):
        layer.zero_grad()
        with lending_seen() as loans:
            y = checkpoint.checkpoint(layer, leaf := x.clone().requires_grad_(), **options)
            y.backward(dy)
        assert_within({"y": y, "x": leaf.grad} | gradients(layer), wanted, 0)
        assert torch.equal(*(each.expert_ids for each in loans))
        assert torch.equal(layer.load_statistics(reset=True).computed_per_rank, once)


@on_ranks(2)
def test_backward_in_two_passes():
    layer, plain, x, dy = twins(strategy="mc2")
    y = layer(leaf := x.clone().requires_grad_())
    (dx,), rest = stage_backward_input([y], [dy], [leaf], layer.parameters())
    stage_backward_weight(layer.parameters(), rest)
    assert_within({"y": y, "x": dx} | gradients(layer), results(plain, x, dy), FP32_LIMIT)


@on_ranks(1, 2)
def test_the_statistics_give_what_each_rank_computed(size):
    layer, plain, x, _ = twins(capacity_factor=3.0)
    layer(x), plain(x)
    lent, load = layer.load_statistics(reset=True), plain.load_statistics()
    assert torch.equal(lent.per_rank, load.per_rank)
    assert load.dropped > 0
    assert lent.computed_per_rank.sum() == load.computed_per_rank.sum() == 80 * size - load.dropped
    kept = plain.router(x).expert_ids
    own = kept[kept >= 0].bincount(minlength=8).view(size, -1).sum(1)
    assert torch.equal(load.computed_per_rank, sum(gather(own)))
    assert lent.computed_per_rank.max() <= 1.05 * lent.computed_per_rank.min()
    assert not layer.load_statistics().computed_per_rank.any()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "shard_experts"])
@on_ranks(4)
def test_wrappers_see_an_ordinary_gradient(wrapper):
    options, alone = LENDS | {"num_experts": 8}, Model(num_experts=8)
    ranks = comm.init(2 if wrapper == "fsdp" else 4, device="cpu")
    if wrapper == "shard_experts":
        model, wrapper = Model(**options), None
        training.shard_experts(model, init_device_mesh("cpu", (4,)))
    else:
        model = wrap(Model(ranks.expert_group, ranks_per_node=2, **options), wrapper, ranks)
    before = copy.deepcopy(whole(model.named_parameters(), ranks.expert_group))
    micro_batches = torch.randn(2, 64, 16) + 2 * torch.randn(16)
    backward(alone, micro_batches)
    with lending_seen() as loans:
        backward(model, micro_batches, ranks, wrapper)
    assert loans
    assert_within(whole(gradients(model), ranks.expert_group), gradients(alone), FP32_LIMIT)
    assert_within(whole(model.named_parameters(), ranks.expert_group), before, 0)


def test_one_rank_ignores_the_options_also_when_compiled():
    x, options = torch.randn(8, 16), LENDS | {"ranks_per_node": 8}
    plain, layer = MoELayer(small_config()), MoELayer(small_config(**options))
    layer.load_state_dict(plain.state_dict())
    assert torch.equal(layer(x), plain(x))
    layer.compile(backend="aot_eager", fullgraph=True)
    assert_within(results(layer, x, x), results(plain, x, x), FP32_LIMIT)
