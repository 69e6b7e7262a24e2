"""Lets Megatron-FSDP, which names CUDA throughout, run on the CPU for the rest of the process."""

import sys
from unittest import mock

import torch
from torch.distributed import DeviceMesh

from . import FOLDER


class _AnyDeviceIsTheCpu(type):
    def __call__(cls, *_):
        return torch.device("cpu")

    def __instancecheck__(cls, value):
        return isinstance(value, torch.device)


class _TorchWithoutCuda:
    device = _AnyDeviceIsTheCpu("device", (), {})

    def __getattr__(self, name):
        return getattr(torch, name)


def enable():
    with mock.patch.object(sys, "path", [*sys.path, str(FOLDER)]):
        import einops
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core.distributed.fsdp") and "torch" in vars(module):
            vars(module).update(torch=_TorchWithoutCuda(), einops=einops, HAVE_EINOPS=True)
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda group, device_type, **options: from_group(
        group, "cpu", **options
    )
    torch.cuda.set_rng_state = torch.set_rng_state
