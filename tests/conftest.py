"""Options and fixtures of all tests.

`--backend NAME [--device DEVICE]` runs only the tests that all back ends share, on that one.
`--suite MARKER` runs only the tests with that marker. pyproject.toml lists the markers.
"""

import importlib
import os
import zlib
from collections import defaultdict
from typing import get_args

import pytest
import torch
from hypothesis import HealthCheck, settings

from moe_layer.kernels.backends import ISA_VARIABLE, Backend, why_no_cpu_kernels, why_not

pytest.register_assert_rewrite("support")
selection = importlib.import_module("support.selection")  # only now, so that `support` is rewritten
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def instruction_sets():
    if why_no_cpu_kernels():
        return []
    return importlib.import_module("moe_layer.kernels.cpu.kernels").instruction_sets()


def pytest_addoption(parser):
    parser.addoption("--backend", help="run only the shared tests, and only on this back end")
    parser.addoption("--device", default="cpu", help="with --backend: where tensors are made")
    parser.addoption(
        "--suite", default="", help="A,B: run only the tests with one of these markers"
    )
    parser.addoption("--shard", default="0/1", help="I/N: run one of N disjoint parts of the tests")
    parser.addoption("--fuzz-seconds", type=float, help="fuzz with new cases for so long")


def pytest_configure(config):
    backend, device = config.getoption("backend"), config.getoption("device")
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
    elif not backend:
        raise pytest.UsageError("--device needs --backend")
    if backend == "auto" or backend not in (None, *get_args(Backend)):
        raise pytest.UsageError(f"there is no back end {backend!r}")
    if backend not in (None, "reference") and (obstacle := why_not(backend, torch.device(device))):
        raise pytest.UsageError(f"--backend {backend} cannot run: {obstacle}")
    if not backend and why_no_cpu_kernels():
        raise pytest.UsageError(f"{why_no_cpu_kernels()}, or choose another --backend")
    markers = {line.partition(":")[0] for line in config.getini("markers")}
    if unknown := selection.suites(config) - markers:
        raise pytest.UsageError(f"--suite: there is no marker {min(unknown)!r}")


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("backend") or selection.suites(parent.config):
        return selection.ModuleWithoutExtras.from_parent(parent, path=module_path)
    return None


def pytest_report_collectionfinish(config):
    left_out = config.stash.get(selection.LEFT_OUT, [])
    return (
        [f"left out, since they import optional packages: {' '.join(left_out)}"] if left_out else []
    )


def pytest_generate_tests(metafunc):
    """A test that parametrizes `backend` itself, indirectly, is for those back ends alone."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and all(mark.args[0] != "backend" for mark in marks):
        chosen = metafunc.config.getoption("backend")
        names = [chosen] if chosen else ["reference", "cpu", "triton"]
        cases = [c for name in names for c in (instruction_sets() if name == "cpu" else [name])]
        metafunc.parametrize("backend", cases, indirect=True)


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def left_to_the_full_run(items):
    """Triton's interpreter is slow, so without `--backend triton` a shared test of ten or more
    cases runs every fifth of them there."""
    cases = defaultdict(list)
    for item in items:
        if backend_of(item) == "triton" and not item.get_closest_marker("triton"):
            cases[item.function].append(item)
    long = (each for each in cases.values() if len(each) >= 10)
    return {item for each in long for index, item in enumerate(each) if index % 5}


def is_in_suite(item, suite):
    if suite == "sanitize" and (
        backend_of(item) == "triton" or item.get_closest_marker("not_sanitized")
    ):
        return False
    return item.get_closest_marker(suite) is not None


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("backend")
    shard, shards = map(int, config.getoption("shard").split("/"))
    cases = instruction_sets() if chosen == "cpu" else [chosen]
    suites = selection.suites(config)
    left_out = left_to_the_full_run(items)
    for item in items:
        if backend_of(item) == "triton" and item.get_closest_marker("slow_in_triton"):
            item.add_marker("slow")

    def is_wanted(item):
        if suites and not any(is_in_suite(item, suite) for suite in suites):
            return False
        fits = backend_of(item) in cases if chosen else item not in left_out
        return fits and zlib.crc32(item.nodeid.encode()) % shards == shard

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    """Forces each instruction set that this CPU runs."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param


@pytest.fixture
def backend(request, monkeypatch):
    """Each back end, the native one with each instruction set. `--device` is the default device."""
    name, device = request.param, request.config.getoption("device")
    if name in instruction_sets():
        monkeypatch.setenv(ISA_VARIABLE, name)
        name = "cpu"
    if device == "cpu":
        if name == "triton":
            importlib.import_module("support.interpreter").speed_up()
        yield name
    else:
        torch.set_default_device(device)
        yield name
        torch.set_default_device(None)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
