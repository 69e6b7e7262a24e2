"""`PYTHONPATH=tests pytest -p support.npu.plugin` runs Ascend's tests and the shared ones on the
emulation. It changes what "cpu" means, so it needs a process of its own.

With `--npu real`, Ascend's tests run on the NPUs of this machine instead.
"""

import functools
import importlib

import pytest
import torch
import torch.distributed as dist

from support import ranks

from . import target

_EMULATION = "support.npu.emulation"
_rank_main = ranks._main


def _enter(real):
    target.REAL = real
    importlib.import_module("torch_npu" if real else _EMULATION)


def _main_on_npu(real, rank, *arguments):
    _enter(real)
    if real:
        torch.accelerator.set_device_index(rank)
        dist.init_process_group = functools.partial(_with_hccl, dist.init_process_group)
    _rank_main(rank, *arguments)


def _with_hccl(init_process_group, backend, **options):
    init_process_group("cpu:gloo,npu:hccl", **options)


def pytest_addoption(parser):
    parser.addoption("--npu", choices=["emulated", "real"], default="emulated")


def pytest_configure(config):
    real = config.getoption("npu") == "real"
    _enter(real)
    ranks._context.set_forkserver_preload(["torch._dynamo", __name__, *[_EMULATION] * (not real)])
    ranks._main = functools.partial(_main_on_npu, real)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and all(mark.args[0] != "backend" for mark in marks):
        metafunc.definition.add_marker(pytest.mark.parametrize("backend", ["ascend"]))


def _is_wanted(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if item.get_closest_marker("ascend"):
        return True
    if target.REAL or item.get_closest_marker("not_on_npu") or parameters.get("size", 2) > 2:
        return False
    spawns = item.get_closest_marker("emulated_npu_ranks") and hasattr(item.function, "__wrapped__")
    return parameters.get("backend", "ascend" if spawns else None) == "ascend"


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)
