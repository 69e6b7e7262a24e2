"""The training helpers on each stage of a pipeline, of which some have no experts."""

import pytest
import torch
import torch.distributed as dist
from support.models import gradients, whole
from support.oracle import FP32_LIMIT, assert_same_bits, assert_within, error, small_config
from support.ranks import gather, on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

from moe_layer import MoELayer, training


def stages(group=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), MoELayer(small_config(), group))


@on_ranks(4)
def test_a_pipeline_gives_the_gradients_and_the_norm_of_one_process():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "expert"))
    pipeline, experts = mesh.get_group("pipeline"), mesh.get_group("expert")
    alone, index = stages(), pipeline.rank()
    stage, (x, target) = stages(experts)[index], torch.randn(2, 16, 16)
    nn.functional.mse_loss(alone(x), target).backward()

    runner = pipelining.PipelineStage(stage, index, 2, torch.device("cpu"), group=pipeline)
    schedule = pipelining.Schedule1F1B(runner, 2, loss_fn=nn.functional.mse_loss)
    x, target = (tensor.chunk(2)[experts.rank()] for tensor in (x, target))
    schedule.step(target=target) if index else schedule.step(x)
    training.sync_gradients(stage, expert_group=experts)
    assert_within(whole(gradients(stage), experts), gradients(alone[index]), FP32_LIMIT)

    norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.01)
    assert error(training.clip_grad_norm_(stage, 0.01, pipeline_group=pipeline), norm) < FP32_LIMIT
    assert_within(whole(gradients(stage), experts), gradients(alone[index]), FP32_LIMIT)


@pytest.mark.parametrize("order", [("pipeline", "expert"), ("expert", "pipeline")])
@on_ranks(4)
def test_a_stage_without_experts_must_be_told_who_else_holds_it(order):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=order)
    experts, dense = mesh.get_group("expert"), nn.Linear(1, 1, bias=False)
    if mesh.get_local_rank("pipeline"):
        MoELayer(small_config(), experts)
    dist.barrier()
    for helper in (training.sync_gradients, training.sync_parameters):
        with pytest.raises(ValueError, match="pass this rank's as expert_group"):
            helper(dense)
    training.update_balancing_bias(dense)
    for groups in ({"expert_group": experts}, {"replica_group": experts}):
        nn.init.constant_(dense.weight, experts.rank() + 1)
        dense.weight.grad = dense.weight.detach().clone()
        training.sync_parameters(dense, **groups), training.sync_gradients(dense, **groups)
        assert (dense.weight.item(), dense.weight.grad.item()) == (1, 1.5)
    with pytest.raises(ValueError, match="the same expert group"):
        training.sync_gradients(stages(experts), expert_group=mesh.get_group("pipeline"))


@on_ranks(2)
def test_stages_of_a_job_without_sharded_experts_need_no_expert_group():
    stage = stages()[dist.get_rank()]
    stage(torch.randn(8, 16)).sum().backward()
    before = {name: gradient.clone() for name, gradient in gradients(stage).items()}
    training.sync_gradients(stage)
    assert_same_bits(gradients(stage), before)


@on_ranks(3)
def test_stages_of_any_dtype_or_without_parameters_share_one_norm():
    stage = [nn.Linear(1, 1, False), nn.Linear(1, 1, False).double(), nn.ReLU()][dist.get_rank()]
    for parameter in stage.parameters():
        parameter.grad = torch.full_like(parameter, 3 + dist.get_rank())
    norm = training.clip_grad_norm_(stage, 10.0, pipeline_group=dist.group.WORLD)
    assert gather(norm) == [5] * 3
