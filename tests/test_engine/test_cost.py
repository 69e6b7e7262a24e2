"""The cost model behind strategy="auto"."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
from support.oracle import Problem
from support.ranks import WireTap, gather, on_ranks, world

from moe_layer.engine import cost
from moe_layer.engine.cost import cost_inputs

CPU = cost.MACHINES["cpu"]


def fine(tokens=1024, ranks=2):
    sizes = cost_inputs(1024, 512, 2, 32 // ranks, 8, torch.bfloat16, "int8")
    return sizes, cost.even_traffic(tokens, 32, 8, ranks)


@on_ranks(4)
def test_predicted_wire_bytes_are_those_sent():
    problem = Problem.make(4096, 256, 8, experts=16, top_k=3, dtype=torch.bfloat16)
    for precision in ("float", "int8", "int8_full"):
        with WireTap() as tap:
            own = problem.share(dist.get_rank(), [1024] * 4)
            own.run(group=world(), precision=precision)
        sizes = cost_inputs(256, 8, 2, 4, 3, torch.bfloat16, precision)
        predicted = cost.wire_bytes(sizes, cost.even_traffic(1024, 16, 3, 4))
        assert sum(gather(torch.tensor(sum(tap.sent)))) / 4 == pytest.approx(predicted, rel=0.02)


@on_ranks(2)
def test_ranks_with_very_different_batches_pick_alike_and_can_say_why():
    reasons, log = [], logging.getLogger("moe_layer")
    log.setLevel(logging.DEBUG)
    log.addFilter(lambda record: reasons.append(record.getMessage()))
    Problem.make(2049, 256, 512).share(dist.get_rank(), [2048, 1]).run(group=world())
    everyone = [None, None]
    dist.all_gather_object(everyone, reasons)
    assert everyone[0] == everyone[1]
    assert len(reasons) == 1
    assert ", because " in reasons[0]


def test_the_blocking_schedule_exposes_the_whole_wire_time():
    sizes, traffic = fine()
    exposed = cost.estimate(cost.Choice("alltoall"), sizes, traffic, CPU, 1e8).exposed
    assert exposed == pytest.approx(cost.wire_bytes(sizes, traffic) / 1e8)
    assert cost.estimate(cost.Choice("fused", 3), sizes, traffic, CPU, math.inf).exposed == 0


def test_auto_overlaps_a_training_batch_but_not_a_few_tokens():
    def pick(**load):
        return cost.choose("auto", *fine(**load), CPU, 1 << 32)[0].strategy

    assert pick(tokens=1024) != "alltoall"
    assert pick(tokens=16) == "alltoall"
    assert pick(tokens=4096, ranks=32) == "fused"


def test_overlap_on_a_gpu_pays_for_the_multiprocessors_that_it_leaves_free():
    gpu = cost.machine_for("cuda")
    sizes = cost_inputs(2048, 768, 2, 16, 8, torch.bfloat16, "int8", is_gpu=True)
    traffic, whole = cost.even_traffic(8192, 128, 8, 8), gpu._replace(library_share=0.0)

    def slowdown(*choice):
        ours, ideal = (
            cost.estimate(cost.Choice(*choice), sizes, traffic, machine, math.inf).compute
            for machine in (gpu, whole)
        )
        return ours / ideal

    assert 1 == slowdown("alltoall") < slowdown("mc2") < slowdown("fused", 4) < 132 / 116
    assert cost.machine_for("npu").library_share == 0


def test_auto_plans_for_a_link_that_it_is_told_of():
    def choice(gbps):
        network = cost.Network.of(gbps, 2, 2)
        return cost.choose("auto", *fine(), CPU, 1 << 32, network=network)[0].strategy

    assert (choice(1000), choice(0.01)) == ("alltoall", "fused")
