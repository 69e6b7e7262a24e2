"""MoELayer and `moe_layer.training` on several processes."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    FP32_LIMIT,
    INT8_LIMIT,
    STRATEGIES,
    assert_same_bits,
    assert_within,
    error,
    layer_results,
    loop_layer,
    small_config,
    transparent_layer,
)
from support.ranks import gather, on_ranks, world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from moe_layer import MoELayer, comm, training

EVERYTHING = {
    "shared_expert_size": 8, "shared_expert_gate": True, "bias": True,
    "zero_experts": 1, "copy_experts": 1, "constant_experts": 1,
}  # fmt: skip


def build(config, group=None):
    torch.manual_seed(0)
    return MoELayer(config, group)


def own_part(name, tensor, group):
    is_shared_out = name.startswith("experts.") and group is not None
    return tensor.chunk(group.size())[group.rank()] if is_shared_out else tensor


def gradients(layer):
    return {name: parameter.grad for name, parameter in layer.named_parameters()}


@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 1), (2, 2), (4, 2), (4, 4)])
@on_ranks(1)
def test_every_layout_gives_the_gradients_of_one_process(size, ep):
    ranks = comm.init(ep, device="cpu")
    sizes = {"hidden_size": 128, "expert_size": 64}
    x, target = torch.randn(2, 32, 128)
    for (precision, limit), strategy in itertools.product(
        [("float", FP32_LIMIT), ("int8", INT8_LIMIT)], STRATEGIES
    ):
        config = small_config(precision=precision, strategy=strategy, **sizes, **EVERYTHING)
        state = {n: p.double().requires_grad_() for n, p in build(config).state_dict().items()}
        state["x"] = x.double().requires_grad_()
        (loop_layer(config, state, state["x"]) * target).mean().backward()
        wanted = {n: own_part(n, p.grad, ranks.expert_group) for n, p in state.items()}

        layer, own_x = build(config, ranks.expert_group), x.chunk(size)[ranks.rank].requires_grad_()
        (layer(own_x) * target.chunk(size)[ranks.rank]).mean().backward()
        training.sync_gradients(layer, replica_group=ranks.replica_group)
        got = gradients(layer) | {"x": torch.cat(gather(own_x.grad)) / size}
        assert_within(got, wanted, limit)
        norm = sum(p.grad.square().sum() for name, p in state.items() if name != "x").sqrt()
        assert error(training.clip_grad_norm_(layer, torch.inf), norm) < limit


@on_ranks(2)
def test_the_router_learns_from_remote_experts_alone():
    x, dy = torch.randn(2, 8, 16)
    remote = 2 - 2 * dist.get_rank()
    x[:, remote : remote + 2] += 10
    layers = []
    for group in (world(), None):
        torch.manual_seed(0)
        layers.append(transparent_layer(group))
    got, wanted = (
        {n: layer_results(la, x, dy)[n] for n in ("x", "router.weight")} for la in layers
    )
    assert wanted["router.weight"].any()
    assert_within(got, wanted, FP32_LIMIT)


@on_ranks(2)
def test_ddp_needs_no_option_for_unused_experts():
    layer = transparent_layer(**EVERYTHING)
    model, x = DistributedDataParallel(layer), torch.zeros(8, 16)
    x[:, 2 * dist.get_rank() : 2 * dist.get_rank() + 2] = 5
    for _ in range(2):
        model(x).sum().backward()
    assert layer.experts.down_proj.grad.flatten(1).any(1).all()
    assert all(torch.equal(*gather(gradient)) for gradient in gradients(layer).values())


@pytest.mark.parametrize("capacity_factor", [None, 1.0])
@on_ranks(2)
def test_uneven_batches_give_each_rank_what_it_would_get_alone(capacity_factor):
    config = small_config(capacity_factor=capacity_factor)
    layer, alone = build(config, world()), build(config)
    x = torch.randn(21, 16).split([16, 5])[dist.get_rank()]
    assert error(layer(x), alone(x)) < FP32_LIMIT
    load, own = layer.load_statistics(), alone.load_statistics()
    assert torch.equal(load.per_expert, sum(gather(own.per_expert)))
    assert torch.equal(load.per_rank, load.per_expert.view(2, 2).sum(1))
    assert load.dropped == sum(gather(torch.tensor(own.dropped)))
    assert (load.dropped > 0) == (capacity_factor is not None)


@on_ranks(2, 4)
def test_the_balance_gradient_does_not_depend_on_the_group_size(size):
    config, x = small_config(balance_loss_coeff=0.01), torch.randn(8, 16)
    layers = build(config, world()), build(config)
    for layer in layers:
        (layer(x).sum() * 0).backward()
        training.sync_gradients(layer)
    got, wanted = (layer.router.weight.grad for layer in layers)
    assert wanted.any()
    assert error(got, wanted) < 1e-6


@on_ranks(2)
def test_a_rank_of_padding_adds_zero():
    config, x = small_config(balance_loss_coeff=0.1, z_loss_coeff=0.1), torch.randn(8, 16)
    layer, alone = build(config, world()), build(config)
    layer(x, torch.full((8,), dist.get_rank() == 0)).sum().backward()
    training.sync_gradients(layer)
    alone(x).sum().backward()
    wanted = {name: own_part(name, g / 2, world()) for name, g in gradients(alone).items()}
    assert_within(gradients(layer), wanted, FP32_LIMIT)


@on_ranks(2, 4)
def test_the_clipping_norm_counts_each_expert_and_each_replica_once(size):
    """With four ranks, pairs of replicas also split a weight between them, tensor-parallel."""
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("tensor", "expert"))
    model = nn.ModuleList([MoELayer(small_config(), mesh.get_group("expert"))])
    # Each rank's part of a gradient has a whole number as its norm, so that nothing is rounded.
    model[0].router.weight.grad = torch.full((4, 16), 0.5)
    split = {"first": torch.tensor([8.0, 0]), "second": torch.tensor([0, 8.0])}
    for name, values in split.items():
        parameter = nn.Parameter(distribute_tensor(values, mesh["tensor"], [Shard(0)]))
        parameter.grad = parameter.detach().clone()
        model.register_parameter(name, parameter)
    down, own_norm = model[0].experts.down_proj, 3 + dist.get_rank() % 2
    down.grad = torch.zeros_like(down)
    down.grad[1, 0, 0] = own_norm
    assert training.clip_grad_norm_(model, 1.0) == 13
    torch.testing.assert_close(down.grad.sum().item(), own_norm / 13)
    for name, values in split.items():
        torch.testing.assert_close(model.get_parameter(name).grad.full_tensor(), values / 13)


@on_ranks(4)
def test_the_bias_follows_the_counts_of_all_ranks():
    ranks = comm.init(2, device="cpu")
    layer = transparent_layer(ranks.expert_group, bias_update_rate=0.5, top_k=1, renormalize=False)
    layer(5 * torch.eye(16)[[ranks.rank] * [9, 1, 4, 2][ranks.rank]])
    training.sync_gradients(layer, replica_group=ranks.replica_group)
    assert layer.router.expert_bias.tolist() == [-0.5, 0.5, 0, 0.5]


@on_ranks(4)
def test_experts_differ_and_replicas_agree_from_the_start():
    config = small_config(**EVERYTHING)
    for ep, same_seed in itertools.product([1, 2, 4], [True, False]):
        ranks = comm.init(ep, device="cpu")
        wanted = build(config).state_dict()
        assert len(wanted["experts.down_proj"].unique(dim=0)) == 4
        torch.manual_seed(0 if same_seed else ranks.rank)
        layer = MoELayer(config, ranks.expert_group)
        if ep < 4 and not same_seed:
            training.sync_parameters(layer, replica_group=ranks.replica_group)
        wanted = {name: own_part(name, t, ranks.expert_group) for name, t in wanted.items()}
        assert_same_bits(layer.state_dict(), wanted)


@on_ranks(2)
def test_sixteen_bit_gradients_are_summed_in_fp32():
    layer = MoELayer(small_config(), world(), dtype=torch.float16)
    layer.router.weight.grad = torch.full_like(layer.router.weight, 60_000)
    training.sync_gradients(layer)
    assert (layer.router.weight.grad == 60_000).all()


@on_ranks(2)
def test_a_gradient_that_one_rank_lacks_is_still_averaged():
    model = nn.ModuleList([MoELayer(small_config(), world()), nn.Linear(1, 1)])
    if dist.get_rank() == 1:
        model[1].weight.grad = torch.full((1, 1), 4.0)
    training.sync_gradients(model)
    assert (model[1].weight.grad.item(), model[1].bias.grad) == (2, None)


@on_ranks(2)
def test_the_expert_group_is_refused_as_replica_group():
    with pytest.raises(ValueError, match="replica_group must join ranks that hold the same"):
        training.sync_gradients(MoELayer(small_config(), world()), replica_group=world())


@on_ranks(2)
def test_copies_and_checkpoints_keep_every_bit_across_ranks():
    for strategy, reentrant in itertools.product(STRATEGIES, [True, False]):
        layer = build(small_config(precision="int8", strategy=strategy, **EVERYTHING), world())
        x, dy = torch.randn(2, 2, 8, 16)[dist.get_rank()]
        wanted = layer_results(layer, x, dy)
        twin, leaf = copy.deepcopy(layer), x.clone().requires_grad_()
        y = checkpoint(twin, leaf, use_reentrant=reentrant)
        y.backward(dy)
        assert_same_bits(gradients(twin) | {"x": leaf.grad, "y": y}, wanted)
