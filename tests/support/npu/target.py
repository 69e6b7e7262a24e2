"""What Ascend's own tests run on: the emulation, or real NPUs."""

import collections
import dataclasses
import importlib
import sys
from contextlib import contextmanager

import pytest
import torch

from moe_layer.kernels.ascend import runtime

from . import collectives, compute

REAL = False


def is_ready():
    """Whether this process has the plugin, without which those tests cannot run."""
    return "support.npu.plugin" in sys.modules


def device():
    return torch.device("npu" if REAL else "cpu")


def needs(chips=("A2", "A3", "950"), npus=1):
    """Marks a test for real machines that have what it takes. The emulation has everything."""
    lacking = REAL and (runtime.chip() not in chips or torch.accelerator.device_count() < npus)
    return pytest.mark.skipif(lacking, reason=f"needs {npus} NPUs of {chips}")


def emulated_only():
    return pytest.mark.skipif(REAL, reason="tests the emulation, or needs it to misbehave")


def use_chip(chip):
    if not REAL:
        importlib.import_module("support.npu.emulation").use_chip(chip)


def run(problem, frozen=(), **options):
    """`Problem.run` on the device, with the results back on the CPU."""
    leaves = {name: tensor.to(device()) for name, tensor in problem.leaves.items()}
    ids, dy = problem.ids.to(device()), problem.dy.to(device())
    moved = dataclasses.replace(problem, ids=ids, dy=dy, leaves=leaves)
    return {name: t.cpu() for name, t in moved.run(frozen, backend="ascend", **options).items()}


@contextmanager
def counting_calls():
    """Counts the calls of each operator, by its name without `npu_`."""
    package, calls = runtime.torch_npu(), collections.Counter()
    names = [operator.__name__ for operator in (*compute.OPERATORS, *collectives.OPERATORS)]
    real = {name: getattr(package, name) for name in names}

    def counted(name):
        def call(*arguments, **keywords):
            calls[name.removeprefix("npu_")] += 1
            return real[name](*arguments, **keywords)

        return call

    vars(package).update({name: counted(name) for name in real})
    try:
        yield calls
    finally:
        vars(package).update(real)
