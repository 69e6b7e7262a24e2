"""The benchmark, and then the shared tests and two ranks, on one GPU.

    python benchmarks/gpu_check.py [options of benchmarks.gpu]

It needs torch, triton, pytest and hypothesis, but no network, no installation of this package and
no CPU extension. Compiling kernels takes most of the time, so the tests run in several processes.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]
_NO_TESTS = 5  # pytest's status for a shard that got none


def _verdict(statuses: list[int]) -> str:
    ran = set(statuses) - {_NO_TESTS}
    return "not run" if not ran else "passed" if ran == {0} else "FAILED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", default="cuda", help="cpu tries this script in the interpreter")
    parser.add_argument("--processes", type=int, default=min(16, len(os.sched_getaffinity(0))))
    parser.add_argument("-k", default="", help="only the tests that match, as for pytest")
    arguments, for_benchmark = parser.parse_known_args()
    if arguments.processes < 1:
        parser.error("--processes must be at least 1")
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": str(int(arguments.device == "cpu")),
    }

    def run(*words: str, **streams: Any) -> "subprocess.CompletedProcess[bytes]":
        command = [sys.executable, "-m", *words, "--device", arguments.device]
        return subprocess.run(command, cwd=_ROOT, env=environment, **streams)

    def test(which: Sequence[str]) -> int:
        """The report is held until it is whole, since other processes print too."""
        options = "-q", "--tb=short", "--continue-on-collection-errors", "--backend", "triton"
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = run("pytest", "tests", *which, *options, "-k", arguments.k, **streams)
        print(done.stdout.decode(errors="replace"), end="", flush=True)
        return done.returncode

    started, count = time.monotonic(), arguments.processes
    # Alone on the GPU, and straight to our output, so that a time limit loses no finished figure.
    benchmark = run("benchmarks.gpu", *for_benchmark).returncode
    shards = [("-m", "not gpu_ranks", "--shard", f"{i}/{count}") for i in range(count)]
    with ThreadPoolExecutor(count + 1) as pool:
        two_ranks, *tests = pool.map(test, [("-m", "gpu_ranks"), *shards])
    statuses = {"benchmark": [benchmark], "tests": tests, "two ranks": [two_ranks]}
    summary = ", ".join(f"{name} {_verdict(each)}" for name, each in statuses.items())
    print(f"\n{summary}, in {time.monotonic() - started:.0f} s")
    passed = benchmark == 0 and _verdict([*tests, two_ranks]) == "passed"
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
