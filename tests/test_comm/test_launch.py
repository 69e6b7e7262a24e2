"""comm.init under each launcher."""

import json
import os

import pytest
import torch.distributed as dist
from support.commands import PYTHON, mpiexec, run, torchrun
from support.ranks import on_ranks

from moe_layer import comm

PROGRAM = """
import json, pathlib, sys, torch, torch.distributed as dist
from moe_layer import MoEConfig, MoELayer, comm

world = comm.init(int(sys.argv[1]), device="cpu")
outputs = []
for group in (world.expert_group, None):
    torch.manual_seed(0)
    layer = MoELayer(MoEConfig(16, 24, 4, 2, precision="float"), group)
    outputs.append(layer(torch.full((3, 16), world.rank + 1.0)))
torch.testing.assert_close(*outputs)
groups = [dist.get_process_group_ranks(g) for g in (world.expert_group, world.replica_group)]
pathlib.Path(sys.argv[2], f"{world.rank}.json").write_text(json.dumps([world.size, *groups]))
assert world.ranks_per_node == world.size
dist.destroy_process_group()
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


@pytest.mark.parametrize(
    ("launcher", "ep", "places"),
    [
        pytest.param(PYTHON, 1, [[1, [0], [0]]], id="alone"),
        pytest.param(mpiexec(2), 2, [[2, [0, 1], [0]], [2, [0, 1], [1]]], id="mpiexec"),
        pytest.param(
            torchrun(4),
            2,
            [[4, [0, 1], [0, 2]], [4, [0, 1], [1, 3]], [4, [2, 3], [0, 2]], [4, [2, 3], [1, 3]]],
            id="torchrun",
        ),
    ],
)
def test_ranks_find_their_groups_and_run_a_layer(program, tmp_path, launcher, ep, places):
    run(*launcher, program, ep, tmp_path)
    assert [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))] == places


@on_ranks(4)
def test_the_node_size_is_reported_only_for_equal_runs_of_ranks():
    rank = dist.get_rank()
    assert comm.init(device="cpu").ranks_per_node is None
    for places, sizes, wanted in (
        ([0, 1, 0, 1], [2] * 4, 2),
        ([0, 0, 1, 1], [2] * 4, None),  # dealt out to the nodes in turn
        ([0, 1, 0, 0], [2, 2, 1, 1], None),
    ):
        os.environ.update(SLURM_LOCALID=str(places[rank]), SLURM_NTASKS_PER_NODE=str(sizes[rank]))
        assert comm.init(device="cpu").ranks_per_node == wanted


def test_ep_must_divide_the_processes(program, tmp_path):
    done = run(*PYTHON, program, 2, tmp_path, status=1)
    assert "ep must divide the number of processes, 1; got 2" in done.stderr


def test_a_launcher_that_mpi_cannot_see_is_an_error_not_a_lone_run(program, tmp_path):
    done = run(*PYTHON, program, 1, tmp_path, status=1, SLURM_STEP_NUM_TASKS="2")
    assert "the launcher started 2 processes but mpi4py sees 1" in done.stderr


def test_a_missing_mpi4py_names_the_extra():
    code = "import sys, moe_layer; sys.modules['mpi4py'] = None; moe_layer.comm.init()"
    assert "`mpi` extra" in run(*PYTHON, "-c", code, status=1, PMI_SIZE="2").stderr
