"""`gpu_check.py` and its benchmark, on a CPU: a GPU machine is a poor place to debug them."""

import os
import re
import subprocess
import time
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing

import pytest
import torch
from support.commands import PYTHON, ROOT, run
from support.oracle import (
    FP32_LIMIT,
    assert_within,
    layer_results,
    loop_layer_results,
    small_config,
)
from torch.profiler import profile

from benchmarks import gpu
from moe_layer import MoELayer

CPU, TINY = torch.device("cpu"), gpu.SHAPES["tiny"]
OPTIONAL = [
    *("transformers", "peft", "megatron", "matplotlib", "mpi4py", "psutil", "tqdm", "yaml"),
    *("safetensors", "moe_layer.kernels.cpu._native"),
]


def collected(missing):
    """With no plug-in of pytest's, either."""
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({missing})); import pytest; "
        "sys.exit(pytest.main(['tests', '--backend', 'triton', '--collect-only', '-q']))"
    )
    return run(*PYTHON, "-c", code, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout


@pytest.mark.parametrize(
    "missing",
    [OPTIONAL, ["transformers.distributed.expert_parallel"]],
    ids=["no optional package", "an old transformers"],
)
@pytest.mark.slow
def test_the_shared_tests_are_collected(missing):
    files = set(re.findall(r"^tests/[\w/]+/(\w+)\.py::", collected(missing), re.M))
    assert files >= {"test_merged", "test_moe", "test_triton", "test_triton_ranks"}


@pytest.mark.slow
def test_no_shared_test_is_lost_to_an_optional_import_at_the_top_of_its_file():
    everything = run(*PYTHON, "-m", "pytest", "--collect-only", "-q").stdout
    on_triton = set(re.findall(r"^\S+::\w+(?=\[(?:.*-)?triton[-\]])", everything, re.M))
    assert len(on_triton) > 50
    assert on_triton <= set(re.findall(r"^\S+::\w+", collected(OPTIONAL), re.M))


def test_the_grouped_mm_peer_is_right_and_scatters_no_rows():
    layer, (x, dy) = MoELayer(small_config()), torch.randn(2, 20, 16)
    wanted = loop_layer_results(layer, x, dy)
    layer.forward = lambda x: gpu.with_grouped_mm(layer, x)
    with profile() as profiler:
        assert_within(layer_results(layer, x, dy), wanted, FP32_LIMIT)
    names = {event.name for event in profiler.events()}
    assert "aten::index_select" in names
    assert not [name for name in names if re.search("index_(put|add)", name)]


@pytest.mark.slow
def test_a_worker_outlives_a_hang():
    with closing(gpu.Worker(1)) as worker:
        first = worker(os.getpid)
        assert worker(os.getpid) == first
        with pytest.raises(BrokenProcessPool):
            worker(time.sleep, 60)
        assert worker(os.getpid) != first


@pytest.mark.parametrize("fault", ["raises", "router", "experts"])
def test_a_failing_or_wrong_candidate_fails_the_benchmark_and_the_next_runs(
    fault, monkeypatch, capsys
):
    def faulty(layer):
        if fault == "raises":
            raise MemoryError("out of shared memory")
        twin = gpu.CANDIDATES["bf16"].build(layer)
        hooks.append(next(getattr(twin, fault).parameters()).register_hook(lambda grad: 1.1 * grad))
        return twin

    def here(function, *arguments):
        try:
            return function is gpu.measure and function(*arguments)
        finally:
            for hook in hooks:
                hook.remove()

    hooks = []
    monkeypatch.setattr(gpu, "seconds", lambda *_: 1)
    monkeypatch.setitem(gpu.CANDIDATES, "faulty", gpu.Candidate("faulty", faulty))
    assert not gpu.compare(here, ["faulty", "grouped_mm"], TINY, CPU, 1)
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith(
        "FAILED: MemoryError: out of shared memory" if fault == "raises" else "WRONG"
    )
    assert re.search(r"torch._grouped_mm .* error [\d.]+% $", second)


@pytest.mark.slow
def test_the_transformers_peer_is_right():
    assert gpu.measure("transformers", TINY, CPU, 1)


@pytest.mark.slow
def test_the_whole_check_prints_as_it_goes_and_survives_a_crash(tmp_path):
    """This transformers ends its process, but not until the line before it has been read."""
    seen = tmp_path / "seen"
    (tmp_path / "transformers.py").write_text(
        f"import os, time\nwhile not os.path.exists({str(seen)!r}): time.sleep(0.1)\nos._exit(1)"
    )
    words = "--device cpu --processes 1 --shapes tiny --rounds 1 -k test_offsets_past_32_bits"
    names = "grouped_mm transformers int8 int8_full bf16"
    command = [*PYTHON, "benchmarks/gpu_check.py", *words.split(), "--candidates", *names.split()]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment, output = os.environ | {"PYTHONPATH": str(tmp_path)}, ""
    with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as check:
        for line in check.stdout:
            output += line
            if "TFLOPS" in line:
                seen.touch()
    assert check.returncode == 0, output
    assert "Timeout" not in output
    in_order = [
        r"torch._grouped_mm +forward .* TFLOPS",
        r"transformers +did not run",
        *(rf"moe_layer {name} +forward .* TFLOPS" for name in ("int8", "int8_full", "bf16")),
        r"torch._grouped_mm, forward: [\d.]+ ms in \d+ launches",
        r"ms +2 x aten::_grouped_mm",
        r"moe_layer bf16, backward: [\d.]+ ms in \d+ launches",
        r"1 passed",
        r"benchmark passed, tests passed, two ranks not run",
    ]
    assert re.search(r"[\s\S]*".join(in_order), output), output
