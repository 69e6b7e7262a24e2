"""Starting torch.distributed, however the program was launched."""

import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..torch_support import job_store
from .transport import GroupTransport, publish_expert_group

# Where MPICH and Intel MPI, Open MPI, and srun give the number of processes.
_MPI_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# Where they give a process's place on its node. Slurm's comes last, since mpiexec inside an
# allocation passes on the batch script's.
_LOCAL_RANK_VARIABLES = (
    *("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    *("PALS_LOCAL_RANKID", "SLURM_LOCALID"),
)
# Where torchrun, and then the launchers above, give the number of processes on a node.
_NODE_SIZE_VARIABLES = (
    *("LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    *("MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"),
)
_SECOND = timedelta(seconds=1)
_votes = itertools.count()


@dataclass(frozen=True)
class World:
    """This process's place. The experts are sharded over neighbouring ranks, the likeliest
    to share a fast link; ranks that hold the same experts form a replica group."""

    rank: int
    size: int
    device: torch.device
    expert_group: "dist.ProcessGroup"
    replica_group: "dist.ProcessGroup"
    # For the option of that name. None if the launcher did not say, or if the nodes do not each
    # hold an equal run of consecutive ranks.
    ranks_per_node: int | None = None


class _Launch(NamedTuple):
    local_rank: int | None  # None leaves it to the environment
    arguments: dict[str, Any]  # for init_process_group
    hosts: Sequence[str] = ()  # of each rank, if the launcher knows them


def init(
    ep: int | None = None, *, device: str | None = None, timeout: timedelta = timedelta(minutes=10)
) -> World:
    """Joins the processes started by torchrun, mpiexec or srun, or runs alone.

    One set of experts is sharded over `ep` ranks (default: all). `device` is a type such as "cpu"
    or "cuda" (default: the accelerator, if there is one). No rank waits for another for longer than
    `timeout`. A default group that already exists is kept, and so is the device chosen for it.
    """
    launch = _Launch(None, {}) if dist.is_initialized() else _detect_launch(timeout)
    chosen = _choose_device(device, launch.local_rank)
    if not dist.is_initialized():
        if chosen.type == "npu":  # HCCL must give up before torch does, or it writes no log
            os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(max(1, timeout * 0.9 // _SECOND)))
        backend = dist.get_default_backend_for_device(chosen)
        dist.init_process_group(backend, timeout=timeout, **launch.arguments)

    size = dist.get_world_size()
    ep = size if ep is None else ep
    if not isinstance(ep, int) or ep < 1 or size % ep:
        raise ValueError(f"ep must divide the number of processes, {size}; got {ep!r}")
    ranks = torch.arange(size, device="cpu").view(-1, ep)
    groups = [
        dist.new_subgroups_by_enumeration(members.tolist(), timeout=timeout)[0]
        for members in (ranks, ranks.T)
    ]
    # Collective libraries connect on first use, which could come when memory is nearly full.
    for group in groups:
        transport = GroupTransport(group, "moe_layer.comm.init")
        probe, ones = torch.zeros(transport.size, device=chosen), [1] * transport.size
        transport.sum_(transport.all_to_all(probe, ones, ones, "start-up").wait(), "start-up")
    if ep > 1:
        publish_expert_group(groups[0])
    expert_group, replica_group = groups
    node_size = _ranks_per_node(launch, chosen)
    return World(dist.get_rank(), size, chosen, expert_group, replica_group, node_size)


def _ranks_per_node(launch: _Launch, device: torch.device) -> int | None:
    """All ranks give the same answer."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if launch.hosts:
        neighbours = launch.hosts.count(launch.hosts[rank])
    else:
        given = (os.environ[name] for name in _NODE_SIZE_VARIABLES if name in os.environ)
        neighbours = 1 if size == 1 else int(next(given, 0))
    is_in_place = size == 1 or (neighbours and _local_rank(launch.local_rank) == rank % neighbours)
    known = neighbours if is_in_place and size % neighbours == 0 else 0
    extremes = torch.tensor([known, -known], dtype=torch.int32, device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    most, fewest = extremes.abs().tolist()
    return most if most == fewest > 0 else None


def _local_rank(from_mpi: int | None) -> int:
    launchers = (os.environ.get(name) for name in _LOCAL_RANK_VARIABLES)
    places = os.environ.get("LOCAL_RANK"), from_mpi, *launchers, 0
    return int(next(place for place in places if place is not None))


def _detect_launch(timeout: timedelta) -> _Launch:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _Launch(None, {"init_method": "env://"})
    sizes = [int(os.environ[name]) for name in _MPI_SIZE_VARIABLES if name in os.environ]
    if max(sizes, default=1) > 1 or (not sizes and "PMIX_RANK" in os.environ):
        return _meet_through_mpi(sizes[0] if sizes else None, timeout)
    return _Launch(None, {"store": dist.HashStore(), "rank": 0, "world_size": 1})


def _meet_through_mpi(expected_size: int | None, timeout: timedelta) -> _Launch:
    """MPI only tells the ranks where rank 0 listens."""
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "launching with mpiexec or srun needs mpi4py, which moe_layer's `mpi` extra installs"
        ) from error
    everyone = MPI.COMM_WORLD
    rank, size = everyone.Get_rank(), everyone.Get_size()
    if expected_size not in (None, size):
        raise RuntimeError(
            f"the launcher started {expected_size} processes but mpi4py sees {size}; "
            "launch with the MPI that mpi4py loads"
        )
    hosts = everyone.allgather(socket.gethostname())
    neighbours = hosts.count(hosts[rank])
    if "OMP_NUM_THREADS" not in os.environ:
        cores = max(1, (os.cpu_count() or 1) // neighbours)
        torch.set_num_threads(min(cores, torch.get_num_threads()))

    address = os.environ.get("MASTER_ADDR", "127.0.0.1" if neighbours == size else hosts[0])
    if rank == 0:
        port = int(os.environ.get("MASTER_PORT", 0))
        store = dist.TCPStore(address, port, size, True, timeout, wait_for_workers=False)
        everyone.bcast(store.port)
    else:
        store = dist.TCPStore(address, everyone.bcast(None), size, False, timeout)
    local_rank = hosts[:rank].count(hosts[rank])
    return _Launch(local_rank, {"store": store, "rank": rank, "world_size": size}, hosts)


def _choose_device(wanted: str | None, local_rank: int | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if accelerator is not None and accelerator.type != "mps":  # which has no collectives
        available.append(accelerator.type)
    kind = wanted or available[-1]
    if kind not in available:
        raise ValueError(f"device must be one of {available} on this machine, got {wanted!r}")
    if kind == "cpu":
        return torch.device("cpu")
    index = _callers_device_index(kind) if dist.is_initialized() else None
    if index is None:
        index = _local_rank(local_rank) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _callers_device_index(kind: str) -> int | None:
    """The device that the maker of the default group chose, if it chose one.

    Device 0 is current whether it was chosen or not, so the ranks vote: if any has left it, all
    have chosen. They vote in the store, since a collective would need the device.
    """
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None and bound.type == kind:
        return bound.index
    current, store = torch.accelerator.current_device_index(), job_store()
    key = f"moe_layer/device_vote/{next(_votes)}"
    store.add(f"{key}/moved", int(current != 0))
    if store.add(f"{key}/voters", 1) == dist.get_world_size():
        store.set(f"{key}/closed", "")
    store.wait([f"{key}/closed"])
    return current if store.add(f"{key}/moved", 0) else None
