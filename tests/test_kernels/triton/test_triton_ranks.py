"""Two ranks that share the device under test. They talk over gloo, since NCCL refuses to share."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import interpreter
from support.oracle import (
    FP32_LIMIT,
    INT8_FULL_LIMIT,
    INT8_LIMIT,
    STRATEGIES,
    Problem,
    assert_within,
    share_of,
)

pytestmark = [pytest.mark.triton, pytest.mark.gpu_ranks]
LIMITS = {"float": FP32_LIMIT, "int8": INT8_LIMIT, "int8_full": INT8_FULL_LIMIT}
COUNTS = [13, 7]


def every_strategy(rank, device, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = {"store": dist.FileStore(store, 2), "timeout": timedelta(seconds=180)}
    dist.init_process_group("gloo", rank=rank, world_size=2, **meeting)
    if device.type == "cpu":
        interpreter.speed_up()
    for precision, limit in LIMITS.items():
        with device:
            problem = Problem.make(sum(COUNTS), 48, 32, bias=True)
        wanted = share_of(problem.wanted(), rank, COUNTS)
        for strategy in STRATEGIES if precision == "int8" else ["fused"]:
            options = {"strategy": strategy, "precision": precision, "backend": "triton"}
            got = problem.share(rank, COUNTS).run(group=dist.group.WORLD, **options)
            assert_within(got, wanted, limit)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_every_strategy_on_two_ranks(backend, tmp_path):
    """Spawned, since `on_ranks` forks, which CUDA does not survive."""
    arguments = torch.get_default_device(), str(tmp_path / "store")
    torch.multiprocessing.spawn(every_strategy, arguments, nprocs=2)
