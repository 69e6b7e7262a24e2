"""`gpu_tune.py`, in the interpreter. The compile tests take its asynchronous candidates."""

import re
import time

import pytest
import torch
from support.commands import PYTHON, run

pytestmark = pytest.mark.triton


def here(function, *arguments):
    return function(*arguments)


@pytest.fixture
def tune(monkeypatch, capsys):
    """Tunes int8_matmul among the given tiles. Returns the verdict, and the line of each tile."""
    from benchmarks import gpu_tune
    from moe_layer.kernels.triton.launch import Launcher

    def among(tiles, seconds=1000):
        monkeypatch.setattr(gpu_tune, "candidates", lambda *_: tiles)
        rest = gpu_tune.Shape(40, 64, 32, 1, 1), Launcher(torch.device("cpu"), "sm_90", 2), 1
        verdict = gpu_tune.tune(here, "int8_matmul", *rest, time.monotonic() + seconds)
        return verdict, capsys.readouterr().out.splitlines()[1:]

    if torch.get_default_device().type != "cpu":
        pytest.skip("it imitates a GPU in the interpreter")
    gpu_tune._prepared.cache_clear()
    return among


@pytest.mark.parametrize("fault", ["does not compile", "writes nothing", "one wrong value"])
def test_the_fastest_right_candidate_wins_and_a_faulty_one_is_reported(tune, monkeypatch, fault):
    from benchmarks import gpu
    from moe_layer.kernels.triton.launch import Launcher
    from moe_layer.kernels.triton.tiles import Tile

    def faulty(self, kernel, grid, *arguments, **options):
        is_faulty = options.get("num_stages") == 9
        if is_faulty and fault == "does not compile":
            raise MemoryError("out of shared memory")
        if not (is_faulty and fault == "writes nothing"):
            launch(self, kernel, grid, *arguments, **options)
        if is_faulty and fault == "one wrong value":
            arguments[-1].view(torch.int16)[-1, -1] ^= 1

    launch, times = Launcher.__call__, iter([1.0, 0.5, 1.0, 0.99])
    monkeypatch.setattr(Launcher, "__call__", faulty)
    monkeypatch.setattr(gpu, "seconds", lambda *_: next(times))
    own, broken, fast = (Tile(64, 32, 64, 4, stages, 1, 1) for stages in (2, 9, 3))
    verdict, lines = tune([own, broken, fast])
    assert verdict == (fast, True)
    assert ("out of shared memory" if "compile" in fault else "results are wrong") in lines[1]
    assert tune([own, fast])[0] == (own, True)  # a gain within the noise
    assert tune([broken])[0] == (broken, False)


def test_the_make_target_runs_the_sweep_in_the_users_environment_and_installs_nothing():
    words = "--dry-run", "--always-make", "gpu-tune", "PYTHON=own", "BENCH_ARGS=--rounds=3"
    output = run("make", "--no-print-directory", *words, MAKEFLAGS="").stdout
    assert output == "own -m benchmarks.gpu_tune --rounds=3\n"


def test_no_candidate_starts_after_the_deadline(tune):
    from moe_layer.kernels.triton.tiles import SMALL

    verdict, (line,) = tune([SMALL], seconds=-1)
    assert verdict == (SMALL, True)
    assert line.endswith("out of time")


def test_every_candidate_is_printed_as_source_that_makes_it():
    from benchmarks import gpu_tune
    from moe_layer.kernels.triton import tiles

    for architecture in (*tiles.LARGE, "sm_121"):
        for job in gpu_tune.JOBS:
            for tile in filter(None, gpu_tune.candidates(architecture, job)):
                assert eval(gpu_tune.as_source(tile), vars(tiles)) == tile


@pytest.mark.slow
def test_the_program_checks_every_candidate_of_its_jobs_and_prints_their_rows():
    """All jobs would take the interpreter several minutes."""
    from benchmarks import gpu_tune

    jobs = "quantizing_gate_up", "rows"
    words = "-m benchmarks.gpu_tune --device cpu --architecture sm_90 --shape tiny --rounds 1"
    output = run(*PYTHON, *words.split(), "--jobs", *jobs, TRITON_INTERPRET="1").stdout
    every = [tile for job in jobs for tile in gpu_tune.candidates("sm_90", job)]
    assert len(re.findall(r"[\d.]+ ms$", output, re.M)) == len(every), output
    rows = set(re.findall(r'^    "(\w+)": \w*Tile\(.*\),$', output, re.M))
    assert rows | {"quantizing_gate_up"} == set(jobs)  # which may do best without a row
