"""The shared tests and then the benchmark, on a GPU.

    python benchmarks/gpu_check.py [options of benchmarks.gpu]

It needs torch, triton, pytest and hypothesis, but no network, no installation of this package and
no CPU extension. Compiling kernels takes most of the time, so the tests run in several processes.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_NO_TESTS = 5  # pytest's status for a shard that got none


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
        "TRITON_INTERPRET": str(int(arguments.device == "cpu")),
    }

    def run(*words: str) -> int:
        command = [sys.executable, "-m", *words, "--device", arguments.device]
        done = subprocess.run(
            command, cwd=_ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        print(done.stdout.decode(errors="replace"), end="", flush=True)
        return done.returncode

    def test(shard: int) -> int:
        chosen = "--backend", "triton", "--shard", f"{shard}/{arguments.processes}"
        return run("pytest", "tests", "-q", "--tb=short", "-k", arguments.k, *chosen)

    started = time.monotonic()
    with ThreadPoolExecutor(arguments.processes) as pool:
        tests_passed = set(pool.map(test, range(arguments.processes))) - {_NO_TESTS} == {0}
    benchmark_passed = run("benchmarks.gpu", *for_benchmark) == 0
    verdicts = {"tests": tests_passed, "benchmark": benchmark_passed}
    summary = ", ".join(f"{name} {'passed' if ok else 'FAILED'}" for name, ok in verdicts.items())
    print(f"\n{summary}, in {time.monotonic() - started:.0f} s")
    raise SystemExit(0 if all(verdicts.values()) else 1)


if __name__ == "__main__":
    main()
