"""Which accelerator a rank uses. There is none here, so torch's answers about them are stubbed."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import small_config
from support.ranks import on_ranks, world

from moe_layer import MoELayer
from moe_layer.comm import launch
from moe_layer.comm.transport import GroupTransport


def chosen_index(current=0, **environment):
    accelerator = {
        "current_accelerator": lambda check_available: torch.device("cuda"),
        "device_count": lambda: 8,
        "current_device_index": lambda: current,
        "set_device_index": mock.Mock(),
    }
    with (
        mock.patch.multiple(torch.accelerator, **accelerator),
        mock.patch.dict(os.environ, environment),
    ):
        device = launch._choose_device(None, None)
    accelerator["set_device_index"].assert_called_once_with(device.index)
    return device.index


@pytest.mark.parametrize(
    "variable", ["LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]
)
def test_each_launchers_local_rank_picks_the_device(variable):
    assert chosen_index(**{"SLURM_LOCALID": "0", variable: "11"}) == 3


@on_ranks(2)
def test_an_existing_group_keeps_the_devices_that_its_maker_chose():
    rank = dist.get_rank()
    assert chosen_index(current=1 - rank, LOCAL_RANK=str(rank)) == 1 - rank
    assert chosen_index(current=4 + rank) == 4 + rank
    assert chosen_index(current=0, SLURM_LOCALID=str(rank)) == rank  # none had chosen
    world().bound_device_id = torch.device("cuda", 6 + rank)
    assert chosen_index(LOCAL_RANK=str(rank)) == 6 + rank
    world().bound_device_id = None


class OnDevice(torch.Tensor):
    device = torch.device("cuda", 5)


@on_ranks(2)
def test_headers_leave_from_the_tensors_device_or_else_the_groups():
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        transport = GroupTransport(world(), "layer")
        assert transport.header_device == torch.device("cuda")
        world().bound_device_id = torch.device("cuda", 2)
        assert transport.following(torch.ones(1), None).header_device == torch.device("cuda", 2)
        transport.following(torch.ones(1).as_subclass(OnDevice))
        assert transport.header_device == OnDevice.device
    world().bound_device_id = None


@on_ranks(2)
def test_counts_on_the_host_are_reduced_on_a_device_that_the_group_serves():
    layer = MoELayer(small_config(), world())
    with (
        mock.patch.object(dist, "get_backend_config", return_value="meta:only"),
        mock.patch.object(dist, "all_reduce", side_effect=EOFError) as all_reduce,
        contextlib.suppress(EOFError),
    ):
        layer.load_statistics()
    assert all_reduce.call_args.args[0].is_meta
