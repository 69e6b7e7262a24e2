"""How often the host waits for the device, and what a small workspace costs."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import interpreter
from support.commands import PYTHON, run
from support.oracle import (
    INT8_LIMIT,
    STRATEGIES,
    Problem,
    assert_within,
    share_of,
    small_config,
    transparent_layer,
)
from support.ranks import LENDS, WireTap, on_ranks, world
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from moe_layer import MoELayer
from moe_layer.comm.transport import GroupTransport
from moe_layer.functional import moe

READS = {"_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "_unique2"}


class HostWaits(TorchDispatchMode):
    """Takes every CPU tensor to lie on a GPU, but for those that came from `.cpu()` or from a
    buffer, or from such tensors alone. Lists each read of the others, and each blocking upload."""

    def __init__(self):
        super().__init__()
        self.waits, self._on_host = [], WeakIdKeyDictionary()

    def _host(self, tensor):
        self._on_host[tensor.untyped_storage()] = True
        return tensor

    def _is_on_device(self, tensor):
        return tensor.numel() > 0 and tensor.untyped_storage() not in self._on_host

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, inputs = function.overloadpacket.__name__, tree_leaves((args, kwargs))
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        on_device = any(map(self._is_on_device, tensors))
        is_masked = name.startswith("index") and any(t.dtype == torch.bool for t in tensors[1:])
        if on_device and (name in READS or name == "lift_fresh" or is_masked):
            self.waits.append(name)
        result = function(*args, **kwargs or {})
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and on_device and name == "copy_":
                self._on_host.pop(output.untyped_storage(), None)
            elif (
                isinstance(output, torch.Tensor)
                and any(t.numel() for t in tensors)
                and not on_device
            ):
                self._host(output)
        return result

    @contextlib.contextmanager
    def counting(self):
        from moe_layer.kernels.triton.launch import Launcher

        tolist, frombuffer, launch = torch.Tensor.tolist, torch.frombuffer, Launcher.__call__

        def read(name, convert):
            def call(tensor):
                self.waits += [name] * self._is_on_device(tensor)
                return convert(tensor)

            return call

        def unseen(*arguments, **options):
            with _disable_current_modes():
                launch(*arguments, **options)

        self.waits = []
        with (
            mock.patch.object(torch.Tensor, "tolist", read("tolist", tolist)),
            mock.patch.object(torch.Tensor, "cpu", read("cpu", lambda t: self._host(t.clone()))),
            mock.patch.object(torch, "frombuffer", lambda *a, **k: self._host(frombuffer(*a, **k))),
            mock.patch.object(Launcher, "__call__", unseen),
            self,
        ):
            yield self.waits


@pytest.mark.parametrize("headers_on_host", [False, True], ids=["nccl", "gloo beside nccl"])
@on_ranks(2)
def test_across_ranks_forward_waits_for_the_device_once_and_backward_never(headers_on_host):
    interpreter.speed_up()
    GroupTransport.has_headers_on_host = headers_on_host
    x = torch.randn(2, 64, 16)[dist.get_rank()].requires_grad_()
    choices = [{"strategy": strategy} for strategy in STRATEGIES]
    choices += [{"workspace_bytes": 100_000}, {"strategy": "fused", "batch_invariant": True}]
    for options in choices:
        config = small_config(precision="int8", backend="triton", balance_loss_coeff=0.1, **options)
        layer, mode = MoELayer(config, world()), HostWaits()
        layer(x[:4]).sum().backward()  # which makes the rotation's constants
        with mode.counting() as forward, WireTap() as tap:
            y = layer(x)
        with mode.counting() as backward:
            y.backward(torch.ones_like(y))
        assert (forward, backward) == (["cpu"], []), options
        assert "workspace_bytes" not in options or len(tap.sent) > 8  # in several waves


@on_ranks(4)
def test_lending_and_two_levels_wait_only_for_their_counts():
    interpreter.speed_up()
    GroupTransport.has_headers_on_host = False
    x = torch.randn(4, 16, 16)[dist.get_rank()]
    x[:, :1] += 9
    x.requires_grad_()
    for options, waits in (({"ranks_per_node": 2}, 2), (LENDS | {"ranks_per_node": 2}, 3)):
        layer = transparent_layer(world(), backend="triton", strategy="mc2", **options)
        mode = HostWaits()
        with mode.counting() as forward:
            y = layer(x)
        with mode.counting() as backward:
            y.backward(torch.ones_like(y))
        assert (forward, backward) == (["cpu"] * waits, []), options


def test_the_count_of_waits_notices_each_kind():
    x, mode = torch.ones(3), HostWaits()
    with mode.counting() as waits:
        x.tolist(), int(x.sum()), x[x > 0], x.new_tensor([1]), x.cpu().sum().item()
    assert waits == ["tolist", "_local_scalar_dense", "index", "lift_fresh", "cpu"]


@on_ranks(2)
def test_a_workspace_too_small_for_the_headers_ranges_is_kept_by_counting_again():
    problem, rank = Problem.make(1200, experts=2, top_k=1), dist.get_rank()
    problem.ids[:] = (torch.arange(1200) // 100 % 2)[:, None]
    own = problem.share(rank, [600, 600])
    with WireTap() as tap, torch.no_grad():
        moe(expert_ids=own.ids, **own.leaves, group=world(), workspace_bytes=12_000)
    assert len(tap.sent) > 2 * 64
    got = own.run(group=world(), workspace_bytes=12_000)
    assert_within(got, share_of(problem.wanted(), rank, [600, 600]), INT8_LIMIT)


# With fewer tokens, an unbounded call in 16 bits would need little more than the middle workspace.
PEAKS = """
import os, sys, torch, torch._dynamo
from moe_layer import MoEConfig, MoELayer

def mib(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) // 1024

for workspace in (4096, 16, 1):
    if not os.fork():
        recompute = sys.argv[1] == "True"
        config = MoEConfig(256, 256, 8, 4, workspace_bytes=workspace << 20, recompute=recompute)
        layer, (x, dy) = MoELayer(config), torch.randn(2, 16384, 256)
        layer(x[:2]).sum().backward()
        before = mib("VmRSS")
        layer(x).backward(dy)
        print(mib("VmHWM") - before, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("recompute", [False, True])
def test_a_smaller_workspace_lowers_the_resident_peak(recompute):
    unbounded, *bounded = map(int, run(*PYTHON, "-c", PEAKS, recompute).stdout.split())
    assert len(bounded) == 2
    assert max(bounded) < 0.75 * unbounded
