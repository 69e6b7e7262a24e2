"""Activation checkpointing in all its forms, with and without a replayed routing."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.models import gradients
from support.oracle import FP32_LIMIT, STRATEGIES, assert_same_bits, assert_within, small_config
from support.ranks import on_ranks, world
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moe_layer
from moe_layer import MoELayer, RoutingReplay

aten = torch.ops.aten
POLICIES = {
    "matmuls and top-k": [aten.mm.default, aten.addmm.default, aten.topk.default],
    "everything": lambda *_, **__: True,
    "nothing": [],
}


def selective(policy):
    contexts = partial(create_selective_checkpoint_contexts, POLICIES[policy])
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


reentrant, non_reentrant = (partial(checkpoint, use_reentrant=flag) for flag in (True, False))


def nested(outer, inner):
    return lambda function, x: outer(lambda x: inner(function, x.sin()).sin(), x)


def plain(function, x):
    return function(x)


def offloading(function, x):
    def block(x):
        with torch.autograd.graph.save_on_cpu():
            return function(x)

    return non_reentrant(lambda x: block(x.sin()).sin(), x)


def build(group=None, **options):
    torch.manual_seed(0)
    config = small_config(**{"shared_expert_size": 8, "balance_loss_coeff": 0.1} | options)
    return nn.ModuleList(MoELayer(config, group) for _ in range(2))


def loss_of(layers, wrap, x):
    """The first block calls one layer twice, and that layer returns in the second."""
    first, second = layers
    x = wrap(lambda x: x + first(x + second(x + first(x))), x.clone().requires_grad_())
    return wrap(lambda x: x + first(x), x).square().mean()


def step(layers, wrap, x, scope=contextlib.nullcontext):
    layers.zero_grad()
    with scope():
        loss_of(layers, wrap, x).backward()
    return gradients(layers)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("precision", ["float", "int8_full"])
@pytest.mark.slow_in_triton
def test_selective_checkpointing_keeps_every_bit(backend, precision, policy):
    options = {"precision": precision, "backend": backend, "capacity_factor": 1.2}
    layers, x = build(**options), torch.randn(8, 16)
    wanted = step(layers, plain, x)
    load = layers[0].load_statistics(reset=True).per_expert
    assert_same_bits(step(layers, selective(policy), x), wanted)
    assert torch.equal(layers[0].load_statistics().per_expert, load)
    reusing = partial(moe_layer.reuse_packed_weights, layers)
    assert_same_bits(step(layers, selective(policy), x, reusing), wanted)


@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpointing_takes_adapters_and_a_pack_that_is_renewed(policy):
    layers, x = build(precision="int8", batch_invariant=True), torch.randn(8, 16)
    moe_layer.freeze(layers)
    for factor in moe_layer.add_lora(layers, 2):
        nn.init.normal_(factor, std=0.1)
    layers[0].experts.down_proj.mul_(2)
    assert_same_bits(step(layers, selective(policy), x), step(layers, plain, x))


def routing(seed):
    """For the four calls of `loss_of`. Hardly any token gets what its router would choose."""
    drawn = torch.rand(4, 8, 4, generator=torch.Generator().manual_seed(seed))
    return list(drawn.topk(2).indices)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


def replayed_step(layers, wrap, x, when="after"):
    """Three micro-batches of the same tokens are in flight, the middle one not replayed."""
    layers.zero_grad()
    losses = []
    for seed in (1, None, 2):
        with RoutingReplay(routing(seed)) if seed else contextlib.nullcontext():
            losses.append(loss_of(layers, wrap, x))
    with RoutingReplay(routing(3)) if when == "inside another" else contextlib.nullcontext():
        for index, loss in enumerate(losses):
            backward = partial(loss.backward, retain_graph=index == 0)
            on_another_thread(backward) if when == "on a thread" else backward()
        losses[0].backward()
    return gradients(layers)


WRAPS = {
    "reentrant": (reentrant, plain),
    "non-reentrant": (non_reentrant, plain),
    "offloading": (offloading, nested(plain, plain)),
    **{
        f"nested {index}": (nested(*pair), nested(plain, plain))
        for index, pair in enumerate(itertools.product([reentrant, non_reentrant], repeat=2))
    },
}


@pytest.mark.parametrize("when", ["after", "inside another", "on a thread"])
@pytest.mark.parametrize("kind", WRAPS)
def test_a_replay_around_checkpoints_gives_exact_gradients(kind, when):
    layers, x, (wrap, control) = build(), torch.randn(8, 16), WRAPS[kind]
    assert_within(replayed_step(layers, wrap, x, when), replayed_step(layers, control, x), 1e-6)


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant, selective("everything")])
def test_backward_inside_a_replay_neither_advances_nor_records(wrap):
    layers, x = build(), torch.randn(8, 16)
    replaying = partial(RoutingReplay, routing(1))
    assert_within(step(layers, wrap, x, replaying), step(layers, plain, x, replaying), 1e-6)
    recording = RoutingReplay()
    step(layers, wrap, x, lambda: recording)
    assert len(recording.expert_ids) == 4


@on_ranks(2, pytest.param(4, marks=pytest.mark.slow))
def test_all_of_it_holds_across_ranks(size):
    x = torch.randn(size, 8, 16)[dist.get_rank()]
    for strategy in STRATEGIES:
        layers = build(world(), precision="int8", strategy=strategy)
        wanted = step(layers, plain, x)
        reusing = partial(moe_layer.reuse_packed_weights, layers)
        for policy in POLICIES:
            assert_same_bits(step(layers, selective(policy), x, reusing), wanted)
        wanted = replayed_step(layers, plain, x)
        for wrap in (reentrant, non_reentrant):
            assert_within(replayed_step(layers, wrap, x, "on a thread"), wanted, 1e-6)


@pytest.mark.parametrize("compiled", ["around", "inside"])
@pytest.mark.parametrize("wrap", [non_reentrant, selective("matmuls and top-k")])
def test_a_replay_reaches_recomputation_in_compiled_code(wrap, compiled):
    layers, x = build(balance_loss_coeff=0.0), torch.randn(8, 16)
    replaying = partial(RoutingReplay, routing(1))
    wanted = step(layers, plain, x, replaying)
    layers.zero_grad()
    torch.compiler.reset()
    compile_ = partial(torch.compile, backend="aot_eager")
    with replaying():
        if compiled == "around":
            loss = loss_of(layers, lambda block, x: compile_(partial(wrap, block))(x), x)
        else:
            loss = loss_of([compile_(layer) for layer in layers], wrap, x)
    loss.backward()
    assert_within(gradients(layers), wanted, FP32_LIMIT)


def test_a_recomputation_of_an_unknown_kind_is_refused_rather_than_rerouted():
    layer, x = build()[0], torch.randn(8, 16, requires_grad=True)
    with RoutingReplay(routing(1)), torch.no_grad():
        layer(x)
    y = x.sin()
    y.register_hook(lambda gradient: gradient + layer(x))
    with pytest.raises(RuntimeError, match="enter the replay inside the checkpointed function"):
        y.sum().backward()
