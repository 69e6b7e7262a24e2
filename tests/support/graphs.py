"""Capturing a step and replaying it: in a CUDA graph, or on the CPU in an imitation of one."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2"}


class HostAccess(AssertionError):
    pass


class _Tape(TorchDispatchMode):
    """Notes each operation with its very tensors, and refuses what a GPU's host would wait for."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        is_masked = name.startswith("index") and any(
            isinstance(t, torch.Tensor) and t.dtype == torch.bool for t in tree_leaves(args[1])
        )
        is_copy = function is _aten.lift_fresh.default and args[0].numel()
        if name in _READS or is_masked or is_copy or function is _aten.repeat_interleave.Tensor:
            raise HostAccess(f"{function} passes values between the host and the device")
        if function.namespace == "moe_layer":
            with self:  # look inside our own operators
                return function.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs
                )
        result = function(*args, **kwargs)

        def again():
            fresh = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

        self.steps.append(again)
        return result


def _imitate(step):
    from moe_layer.kernels.triton.launch import Launcher

    tape, launch = _Tape(), Launcher.__call__

    def noted(*arguments, **options):
        tape.steps.append(lambda: launch(*arguments, **options))
        with _disable_current_modes():
            tape.steps[-1]()

    def tolist(tensor):
        if tensor.numel():
            raise HostAccess("tolist passes values to the host")
        return []

    with (
        mock.patch.object(Launcher, "__call__", noted),
        mock.patch.object(torch.Tensor, "tolist", tolist),
        tape,
    ):
        result = step()

    @torch.no_grad()
    def replay():
        for again in tape.steps:
            again()

    return replay, result


def capture(step):
    """Warms up, then returns the function that replays, and the tensors that it overwrites."""
    if torch.get_default_device().type == "cpu":
        step()
        return _imitate(step)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        result = step()
    return graph.replay, result
