"""Running a test on several real processes, joined by gloo on loopback."""

import contextlib
import faulthandler
import functools
import importlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_layer.comm import pairwise
from moe_layer.engine.loans import apply_loans
from moe_layer.kernels import wire

# Options under which a loan costs only one route, so that a small layer lends too.
LENDS = {"borrow_experts": 2, "link_gbps": 1e6}

# Forking from a server that has imported torch saves seconds per process.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("torch.testing", "torch._dynamo", "pytest", "moe_layer", "matplotlib.figure"),
        *("megatron.core.models.gpt.gpt_layer_specs", "megatron.core.optimizer"),
        *("transformers.modeling_utils", "transformers.models.auto.modeling_auto"),
    ]
)


def _main(rank, size, folder, timeout, module, name, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    faulthandler.register(signal.SIGTERM, file=2, chain=True)
    torch.manual_seed(0)
    try:
        store = dist.FileStore(f"{folder}/store", size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        function = getattr(importlib.import_module(module), name)
        getattr(function, "__wrapped__", function)(**arguments)
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        Path(folder, f"error{rank}").write_text(traceback.format_exc())
        _leave(1)
    _leave(0)


def _leave(status):
    for helper in multiprocessing.active_children():  # such as Megatron's checkpoint writer
        helper.kill()
    os._exit(status)


def launch(function, processes, arguments=None, timeout=timedelta(seconds=120), deadline=400):
    """Returns each rank's exit status and traceback. One that hangs says where, and is killed."""
    with tempfile.TemporaryDirectory() as folder:
        shared = processes, folder, timeout, function.__module__, function.__name__, arguments or {}
        workers = [_context.Process(target=_main, args=(r, *shared)) for r in range(processes)]
        for worker in workers:
            worker.start()
        end = time.monotonic() + deadline
        for worker in workers:
            worker.join(max(0, end - time.monotonic()))
        for worker in workers:
            worker.terminate()
            worker.join(1)
            worker.kill()
            worker.join()
        errors = [Path(folder, f"error{rank}") for rank in range(processes)]
        return [
            (worker.exitcode, error.read_text() if error.exists() else "")
            for worker, error in zip(workers, errors, strict=True)
        ]


def on_ranks(*sizes):
    """Runs the test's body on every rank. A test that takes `size` gets that many."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            outcomes = launch(test, arguments.get("size", sizes[0]), arguments)
            if any(status != 0 for status, _ in outcomes):
                report = [f"rank {r}: status {s}\n{text}" for r, (s, text) in enumerate(outcomes)]
                pytest.fail("\n".join(report), pytrace=False)

        return pytest.mark.parametrize("size", sizes)(run) if len(sizes) > 1 else run

    return decorate


def world():
    return dist.group.WORLD


def gather(tensor):
    """Every rank's tensor, as a list."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.detach())
    return parts


def whole(results):
    """A dict of tensors, each joined with the other ranks'."""
    return {name: torch.cat(gather(tensor)) for name, tensor in results.items()}


class WireTap:
    """While active, records the bytes that each all-to-all sends to other ranks."""

    def __enter__(self):
        self.sent = []
        self._real = pairwise.start

        def tapped(output, rows, receive_counts, send_counts, group, call):
            leaving = sum(send_counts) - send_counts[group.rank()]
            self.sent.append(leaving * rows.shape[1:].numel() * rows.itemsize)
            return self._real(output, rows, receive_counts, send_counts, group, call)

        pairwise.start = tapped
        return self

    def __exit__(self, *exception):
        pairwise.start = self._real


def padded_rows():
    """While active, the wire's rows are padded on every device as they are on a GPU."""
    row_bytes = wire.row_bytes
    return mock.patch.object(wire, "row_bytes", lambda fields, _: row_bytes(fields, for_gpu=True))


@contextlib.contextmanager
def lending_seen():
    """Lists this rank's view of the loans of each call that makes any."""
    seen = []

    def noted(*arguments):
        seen.append(apply_loans(*arguments))
        return seen[-1]

    with mock.patch("moe_layer.engine.plan.apply_loans", noted):
        yield seen
