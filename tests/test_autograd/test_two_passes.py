"""Input gradients and weight gradients in separate backward passes."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.memory import Allocations
from support.models import gradients, whole
from support.oracle import FP32_LIMIT, STRATEGIES, assert_within, layer_results, small_config
from support.ranks import WireTap, on_ranks, world
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoELayer, training
from moe_layer.kernels import select

OPTIONS = {"shared_expert_size": 8, "bias": True}
SCHEDULES = [{"strategy": s} for s in STRATEGIES] + [{"workspace_bytes": 20_000}]


def counting_wgrads():
    kind = type(select("auto", torch.device("cpu"), torch.float32))
    return mock.patch.object(
        kind, "weight_gradient", autospec=True, side_effect=kind.weight_gradient
    )


@on_ranks(1, 2)
def test_a_gradient_of_the_input_alone_computes_no_weight_gradient(size):
    x, dy = torch.randn(2, size, 32, 16)[:, dist.get_rank()]
    for schedule in SCHEDULES:
        layer = MoELayer(small_config(**OPTIONS, **schedule), world())
        wanted = layer_results(layer, x, dy)
        y = layer(leaf := x.clone().requires_grad_())
        weights = dict(layer.named_parameters())
        with counting_wgrads() as wgrad:
            for retain_graph in (True, False):
                if not retain_graph:
                    found = torch.autograd.grad(y, list(weights.values()), dy, retain_graph=True)
                    assert wgrad.call_count
                    wgrad.reset_mock()
                (dx,) = torch.autograd.grad(y, leaf, dy, retain_graph=retain_graph)
                assert not wgrad.call_count
        got = {"y": y, "x": dx} | dict(zip(weights, found, strict=True))
        assert_within(got, wanted, FP32_LIMIT)


def in_two_passes(function, layer, x, dy, retain_graph=False):
    layer.zero_grad()
    x = x.clone().requires_grad_()
    y = function(x)
    (dx,), rest = stage_backward_input([y], [dy], [x], layer.parameters())
    assert all(parameter.grad is None for parameter in layer.parameters())
    with WireTap() as tap:
        stage_backward_weight(layer.parameters(), rest, retain_graph)
    return {"y": y, "x": dx} | gradients(layer), tap.sent


@on_ranks(1, 2)
def test_the_weights_pass_finishes_what_the_inputs_pass_left_and_sends_nothing(size):
    x, dy = torch.randn(2, size, 32, 16)[:, dist.get_rank()]
    for schedule, precision in zip(
        SCHEDULES, ["float", "int8", "int8_full", "float", "float"], strict=True
    ):
        layer = MoELayer(small_config(precision=precision, **OPTIONS, **schedule), world())
        for factor in moe_layer.add_lora(layer, 2):
            nn.init.normal_(factor, std=0.1)
        wanted = layer_results(layer, x, dy)
        got, sent = in_two_passes(layer, layer, x, dy)
        assert_within(got, wanted, FP32_LIMIT)
        assert not sent
        got, _ = in_two_passes(
            lambda x, f=layer: checkpoint(f, x, use_reentrant=False), layer, x, dy
        )
        assert_within(got, wanted, FP32_LIMIT)

        twice = nn.Sequential(layer, layer)  # for which torch needs to retain the graph
        assert_within(
            in_two_passes(twice, twice, x, dy, True)[0], layer_results(twice, x, dy), FP32_LIMIT
        )


def test_what_waits_for_a_weights_pass_is_freed_if_none_comes():
    gc.disable()
    layer, x = MoELayer(small_config()), torch.randn(256, 16, requires_grad=True)
    y = layer(x)
    with Allocations() as allocations:
        torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
        live = allocations.live
    gc.enable()
    assert live < x.nbytes < allocations.peak


class Block(nn.Module):
    def __init__(self, seed, group=None):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = MoELayer(small_config(**OPTIONS), group)

    def forward(self, x):
        return x + self.layer(x)


@pytest.mark.parametrize("schedule", ["ScheduleInterleavedZeroBubble", "ScheduleZBVZeroBubble"])
@on_ranks(4)
def test_zero_bubble_pipelines_give_the_gradients_of_one_process(schedule):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "expert"))
    pipeline, experts = mesh.get_group("pipeline"), mesh.get_group("expert")
    (x, target), loss = torch.randn(2, 32, 16), nn.functional.mse_loss
    alone = nn.Sequential(*map(Block, range(4)))
    loss(alone(x), target).backward()

    rank = pipeline.rank()
    indices = rank, 3 - rank if "ZBV" in schedule else rank + 2
    blocks = {index: Block(index, experts) for index in indices}
    cpu = torch.device("cpu")
    stages = [pipelining.PipelineStage(b, i, 4, cpu, group=pipeline) for i, b in blocks.items()]
    x, target = (tensor.chunk(2)[experts.rank()] for tensor in (x, target))
    getattr(pipelining, schedule)(stages, 4, loss_fn=loss).step(
        *([x] if 0 in indices else []), target=target if 3 in indices else None
    )
    for index, block in blocks.items():
        training.sync_gradients(block)
        assert_within(whole(gradients(block), experts), gradients(alone[index]), FP32_LIMIT)
