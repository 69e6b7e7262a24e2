"""Running programs as a user would."""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from .ranks import launch

ROOT = Path(__file__).parents[2]
PYTHON = [sys.executable]


def torchrun(ranks):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return [*PYTHON, "-m", "torch.distributed.run", *options]


def mpiexec(ranks):
    return [Path(sys.executable).with_name("mpiexec"), "-n", ranks, *PYTHON]


def forked(ranks=1):
    """For a script or `-m`, where starting up is not what is tested: torch is imported already,
    and the ranks are joined."""
    return [forked, ranks]


def _as_main(words, folder):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_APPEND), descriptor)
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        sys.stdout.flush()
        os._exit(end.code or 0)
    sys.stdout.flush()


def _run_forked(ranks, words):
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        for stream in streams:
            stream.touch()
        outcomes = launch(_as_main, ranks, {"words": words, "folder": folder})
        stdout, stderr = (stream.read_text() for stream in streams)
    statuses, tracebacks = zip(*outcomes, strict=True)
    status = max(statuses, key=abs)
    return subprocess.CompletedProcess(words, status, stdout, stderr + "".join(tracebacks))


def run(*command, status=0, cwd=ROOT, **environment):
    words = list(map(str, command))
    if command[0] is forked:
        assert (cwd, environment) == (ROOT, {})
        done = _run_forked(command[1], words[2:])
    else:
        done = subprocess.run(
            words,
            cwd=cwd,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=500,
        )
    assert done.returncode == status, done.stdout + done.stderr
    return done
