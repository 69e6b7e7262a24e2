"""The real Python of Transformer Engine and of Megatron-Bridge, on the CPU.

`make test` puts both into a folder of their own. Megatron looks for Transformer Engine once, as it
is imported, so ranks that are to have it are forked from a second server.
"""

import functools
import os
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from support.commands import ROOT

FOLDER = Path(os.environ.get("NVIDIA_PACKAGES", ROOT / "build" / "nvidia")).resolve()


@functools.cache
def fork_server():
    if not (FOLDER / "transformer_engine").is_dir():
        raise FileNotFoundError(f"Transformer Engine is not in {FOLDER}; `make test` puts it there")
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["pytest", "torch.testing", f"{__name__}.on_cpu", "support.gpt"])
    # The server does not inherit sys.path.
    path = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "examples"))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        server.ensure_running()
    return server
