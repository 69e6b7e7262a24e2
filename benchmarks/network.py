"""Ranks on two nodes, and a link between those whose speed can be set."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

# What the shaper lets through at once after a pause.
BURST_BYTES = 256 << 10
# At 1500, the kernel's work on packets would take the cores that the ranks compute on.
_MTU = 65000
_VETH = "moe0"
_STORE_VARIABLE = "MOE_BENCH_STORE"


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")


def _shaper(bytes_per_second: float) -> str:
    rate = f"rate {round(8 * bytes_per_second)}bit burst {BURST_BYTES} limit {64 << 20}"
    return f"tc qdisc replace dev {_VETH} root tbf {rate}"


@contextmanager
def _namespaces() -> Iterator[list[str]]:
    """Yields the command that enters each of two new namespaces, joined by a veth pair."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        raise OSError("it takes root, `ip` and `tc`")
    names = [f"moe-bench-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add {_VETH} netns {names[0]} type veth peer name {_VETH} netns {names[1]}")
        for rank, name in enumerate(names):
            _run(f"ip -netns {name} address add 10.0.0.{rank + 1}/24 dev {_VETH}")
            _run(f"ip -netns {name} link set {_VETH} mtu {_MTU} up")
            _run(f"ip -netns {name} link set lo up")
            _run(f"ip netns exec {name} {_shaper(1e9)}")
        yield [f"ip netns exec {name}" for name in names]


def _run_ranks(module: str, prefixes: Sequence[str], interface: str) -> int:
    with ExitStack() as cleanup:
        store = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "store"
        shared = {_STORE_VARIABLE: str(store), "GLOO_SOCKET_IFNAME": interface}
        ranks = []
        for rank, prefix in enumerate(prefixes):
            command = [*prefix.split(), sys.executable, "-m", module, *sys.argv[1:]]
            own = {"RANK": str(rank), "OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"}
            ranks.append(subprocess.Popen(command, env=os.environ | shared | own))
            cleanup.enter_context(ranks[-1])
            cleanup.callback(ranks[-1].kill)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.5)
    return int(any(codes))


class Link:
    """This rank's end. The ranks of a node share one."""

    def __init__(self, interface: str) -> None:
        self._interface = interface
        self.can_be_shaped = interface == _VETH

    def set_speed(self, bytes_per_second: float) -> None:
        """Of a whole node. All ranks call this together. Loopback stays as it is."""
        if self.can_be_shaped and dist.get_rank() % (dist.get_world_size() // 2) == 0:
            _run(_shaper(min(bytes_per_second, 1e11)))
        dist.barrier()

    def bytes_sent(self) -> float:
        """By one node so far, headers included. All ranks call this together."""
        dist.barrier()
        rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
        counters = {name.strip(): values.split() for name, _, values in rows}
        sent = torch.tensor(int(counters[self._interface][8]))
        dist.all_reduce(sent)
        # Loopback has one counter for both nodes.
        return int(sent) / dist.get_world_size() / (1 if self.can_be_shaped else 2)


def become_two_ranks(module: str, shaped: bool) -> Link:
    return become_two_nodes(module, shaped, ranks_per_node=1)


def become_two_nodes(module: str, shaped: bool, ranks_per_node: int) -> Link:
    """Runs `module` again in a process of one thread for each rank, and returns only in those."""
    if _STORE_VARIABLE in os.environ:
        store, rank = f"file://{os.environ[_STORE_VARIABLE]}", int(os.environ["RANK"])
        dist.init_process_group("gloo", store, rank=rank, world_size=2 * ranks_per_node)
        if rank:
            sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
        return Link(os.environ["GLOO_SOCKET_IFNAME"])

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with ExitStack() as cleanup:
        prefixes, interface = ["", ""], "lo0" if sys.platform == "darwin" else "lo"
        try:
            if shaped:
                prefixes, interface = cleanup.enter_context(_namespaces()), _VETH
        except OSError as error:
            print(f"Cannot shape a link ({error}). Running on loopback.", flush=True)
        prefixes = [prefix for prefix in prefixes for _ in range(ranks_per_node)]
        sys.exit(_run_ranks(module, prefixes, interface))
