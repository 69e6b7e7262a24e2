"""Sharded experts under DDP and FSDP2, against one process."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Model, backward, gradients, number_experts, whole, wrap
from support.oracle import FP32_LIMIT, assert_same_bits, assert_within, error
from support.ranks import gather, on_ranks, world
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from moe_layer import comm, training


def assert_trains_like_one_process(alone, model, ranks, wrapper, defer=False, limit=FP32_LIMIT):
    """Two clipped steps of SGD, of three micro-batches each."""
    optimizers = [torch.optim.SGD(m.parameters(), 0.5) for m in (alone, model)]
    for micro_batches in torch.randn(2, 3, 16, 16, dtype=alone.head.weight.dtype):
        backward(alone, micro_batches)
        backward(model, micro_batches, ranks, wrapper, defer)
        assert_within(whole(gradients(model), ranks.expert_group), gradients(alone), limit)
        norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
        assert norm > 0.1
        assert error(training.clip_grad_norm_(model, 0.1), norm) < limit
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    got = whole([*model.named_parameters(), *model.named_buffers()], ranks.expert_group)
    assert_within(got, dict([*alone.named_parameters(), *alone.named_buffers()]), limit)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(4)
def test_gradients_and_their_norm_equal_one_processes_with_accumulation(wrapper):
    for ep in (1, 2, 4):
        ranks = comm.init(ep, device="cpu")
        for defer, strategy in (False, "mc2"), (True, "fused"):
            options = {"strategy": strategy, "bias_update_rate": 0.01}
            model = wrap(Model(ranks.expert_group, **options), wrapper, ranks)
            assert_trains_like_one_process(Model(**options), model, ranks, wrapper, defer)


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
@on_ranks(4)
def test_odd_models_get_the_gradients_of_one_process(wrapper):
    ranks = comm.init(2, device="cpu")

    def frozen_in_part(model):
        model.layers[0].requires_grad_(False).experts.down_proj.requires_grad_()

    def recomputed(reentrant):
        kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
        return lambda model: model.layers.add_module("1", checkpoint_wrapper(model.layers[1], kind))

    for change, options in [
        (frozen_in_part, {}),
        (recomputed(True), {"precision": "int8"}),
        (recomputed(False), {}),
        (Model.double, {"num_experts": 2}),  # fewer local experts than replicas
        (Model.double, {"num_experts": 6, "expert_size": 5, "activation": "gelu"}),  # uneven shards
    ]:
        alone, model = Model(**options), Model(ranks.expert_group, **options)
        change(alone), change(model)
        limit = 1e-4 if "precision" in options else FP32_LIMIT
        assert_trains_like_one_process(
            alone, wrap(model, wrapper, ranks), ranks, wrapper, limit=limit
        )


@on_ranks(2)
def test_ddp_follows_copies_and_late_unfreezing():
    ranks = comm.init(device="cpu")
    model = Model(world())
    model.layers[0].experts.requires_grad_(False)
    training.prepare_for_ddp(model)
    model(torch.randn(4, 16)).sum().backward()
    model.requires_grad_().zero_grad()
    twin = copy.deepcopy(model)
    assert_trains_like_one_process(Model(), wrap(model, "ddp", ranks), ranks, "ddp")
    assert_trains_like_one_process(Model(), DistributedDataParallel(twin), ranks, "ddp")


@on_ranks(4)
def test_ddp_aligns_replicas_and_reduces_nothing_under_no_sync():
    ranks = comm.init(2, device="cpu")
    model = wrap(Model(ranks.expert_group, seed=ranks.rank), "ddp", ranks)
    assert_same_bits(whole(model.state_dict(), ranks.expert_group), Model().state_dict())
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError), model.no_sync():
        model(torch.randn(4, 16)).sum().backward()


@on_ranks(2)
def test_fsdp_keeps_its_divide_factor_and_mixed_precision():
    ranks, x = comm.init(device="cpu"), torch.randn(1, 8, 16)
    assert_trains_like_one_process(
        Model().double(), wrap(Model(world()).double(), "fsdp", ranks), ranks, "fsdp"
    )
    for dtype in (torch.bfloat16, torch.float16):
        plain = Model(world()).to(dtype)
        backward(plain, x.to(dtype), ranks)
        model = wrap(Model(world()), "fsdp", ranks, mp_policy=MixedPrecisionPolicy(dtype))
        backward(model, x, ranks, "fsdp")
        got, wanted = (whole(gradients(m), world()) for m in (model, plain))
        assert all(gradient.dtype == torch.float32 for gradient in got.values())
        assert_within(got, wanted, torch.finfo(dtype).eps)

    alone, model = Model(), wrap(Model(world()), "fsdp", ranks)
    for layer in model.layers:
        layer.experts.set_gradient_divide_factor(1.0)
    backward(alone, x), backward(model, x, ranks, "fsdp")
    name = "layers.0.experts.down_proj"
    assert error(whole(gradients(model))[name], 2 * gradients(alone)[name]) < FP32_LIMIT


@on_ranks(2)
def test_no_wrapper_needs_an_option_for_experts_that_a_rank_leaves_unused():
    for wrapper, ep in itertools.product(["ddp", "fsdp"], [1, 2]):
        ranks = comm.init(ep, device="cpu")
        models = Model(), Model(ranks.expert_group)
        for layer in (layer for model in models for layer in model.layers):
            nn.init.eye_(layer.router.weight)
        x = torch.randn(2, 8, 16)
        x[0, :4, :2] += 20
        x[0, 4:, 2:4] += 20
        x[1, :, :2] += 20  # the second rank's experts get nothing at all
        alone, model = models[0], wrap(models[1], wrapper, ranks)
        for batch in x.split(1):
            alone.zero_grad(), model.zero_grad()
            backward(alone, batch), backward(model, batch, ranks, wrapper)
            assert_within(whole(gradients(model), ranks.expert_group), gradients(alone), FP32_LIMIT)
        assert not alone.layers[0].experts.down_proj.grad[2:].any()


@on_ranks(4)
def test_experts_keep_their_values_under_wrapping_and_rank_0_loading():
    for ep, experts in (2, 4), (2, 2), (4, 4):
        ranks = comm.init(ep, device="cpu")
        group, wanted = ranks.expert_group, number_experts(Model(num_experts=experts)).state_dict()
        for wrapper in ("ddp", "fsdp"):
            model = wrap(number_experts(Model(group, num_experts=experts), group), wrapper, ranks)
            assert_same_bits(whole(model.state_dict(), group), wanted)

        with torch.device("meta"):
            model = wrap(Model(group, num_experts=experts), "fsdp", ranks)
        model.to_empty(device="cpu")
        alone = Model(num_experts=experts)
        for layer in (alone.layers[0], model.layers[0]):
            torch.manual_seed(1)
            for module in (layer.router, layer.experts, layer.shared_expert):
                module.reset_parameters()
        got, drawn = whole(model.state_dict()), alone.state_dict()
        names = [name for name in drawn if "layers.0" in name]
        assert_same_bits({name: got[name] for name in names}, {name: drawn[name] for name in names})

        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, dict(drawn) if ranks.rank == 0 else {}, options=options)
        assert_same_bits(whole(model.state_dict()), drawn)
        assert_trains_like_one_process(alone, model, ranks, "fsdp")


@on_ranks(4)
def test_an_unsafe_wrapping_is_refused_before_experts_are_lost():
    ranks, mesh = comm.init(2, device="cpu"), init_device_mesh("cpu", (4,))
    group, replicas = ranks.expert_group, {"replica_group": ranks.replica_group}
    crossed, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])

    def ddp_without_replicas(model):
        training.prepare_for_ddp(model)
        DistributedDataParallel(model)

    def ddp_around_more(model):
        training.prepare_for_ddp(model, **replicas)
        DistributedDataParallel(nn.Sequential(model))

    def fsdp_1(model):
        FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    for unsafe, message in [
        (DistributedDataParallel, "would overwrite layers.0.experts.gate_up_proj.*prepare_for_ddp"),
        (ddp_without_replicas, "give prepare_for_ddp the replica_group"),
        (ddp_around_more, "prepare_for_ddp on the finished model"),
        (lambda model: fully_shard(model, mesh=mesh), "prepare_for_fsdp"),
        (lambda model: fully_shard(model.layers[0].experts, mesh=mesh), "prepare_for_fsdp"),
        (training.prepare_for_fsdp, "needs a replica_group"),
        (lambda model: training.prepare_for_fsdp(model, replica_group=crossed), "same place"),
        (lambda model: training.prepare_for_ddp(model, replica_group=crossed), "same place"),
        (fsdp_1, "prepare_for_fsdp"),
    ]:
        model = number_experts(Model(group), group)
        before = copy.deepcopy(model.layers[0].experts.state_dict())
        with pytest.raises(ValueError, match=message):
            unsafe(model)
        assert_same_bits(model.layers[0].experts.state_dict(), before)

    for wrapper in ("ddp", "fsdp"):
        model = wrap(Model(group), wrapper, ranks)
        with pytest.raises(ValueError, match="Call update_balancing_bias instead"):
            training.sync_gradients(model, **replicas)
    with pytest.raises(ValueError, match="would not reduce the gradient of adapter"):
        model.layers[0].experts.adapter = nn.Parameter(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="already prepared"):
        training.prepare_for_ddp(model, **replicas)
    with pytest.raises(TypeError, match="got mesh"):
        training.prepare_for_fsdp(Model(group), mesh=mesh, **replicas)

    among_replicas = DistributedDataParallel(Model(group), process_group=ranks.replica_group)
    assert_trains_like_one_process(Model(), among_replicas, ranks, None)


@on_ranks(4)
def test_clipping_takes_any_mix_of_meshes_with_one_reduction_for_each_split():
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "expert"))
    places = [
        (line, [Shard(0)]),
        (grid["expert"], [Shard(0)]),
        (grid, [Replicate(), Shard(1)]),
        (grid, [Shard(1), Shard(0)]),
        (grid, [Replicate(), Replicate()]),
        None,
    ] * 3
    wanted, model = torch.randn(len(places), 3, 5), nn.ParameterList()
    for gradient, place in zip(wanted, places, strict=True):
        spread = distribute_tensor(gradient.clone(), *place) if place else gradient.clone()
        model.append(torch.zeros_like(spread))
        model[-1].grad = spread
    model[4].grad = DTensor.from_local(wanted[4] / 2, grid, [Partial(), Replicate()])
    model.append(distribute_tensor(torch.zeros(4), line, [Shard(0)]))  # without a gradient

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions:
        norm = training.clip_grad_norm_(model, 1.0)
    assert reductions.call_count == 4
    assert error(norm, wanted.norm()) < 1e-6
    assert len(set(map(float, gather(norm)))) == 1
    got = whole((str(i), model[i].grad) for i in range(len(places)))
    assert error(torch.stack(list(got.values())), wanted / wanted.norm()) < 1e-6


@on_ranks(2)
def test_aligning_replicas_leaves_the_experts_buffers_alone():
    model = Model(world())
    early, late = (layer.experts for layer in model.layers)
    early.register_buffer("scales", torch.full((2,), dist.get_rank()))
    training.sync_parameters(model)
    wrapped = wrap(model, "ddp", comm.init(device="cpu"))
    late.register_buffer("scales", torch.full((2,), dist.get_rank()))
    wrapped(torch.randn(4, 16))
    assert early.scales.tolist() == late.scales.tolist() == [dist.get_rank()] * 2
