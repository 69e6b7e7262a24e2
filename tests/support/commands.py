"""Running programs as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = [sys.executable]


def torchrun(ranks):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return [*PYTHON, "-m", "torch.distributed.run", *options]


def mpiexec(ranks):
    return [Path(sys.executable).with_name("mpiexec"), "-n", ranks, *PYTHON]


def run(*command, status=0, cwd=ROOT, **environment):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
