"""Lets the real megatron-core run on a CPU, over gloo.

Megatron asks torch.cuda for devices, streams and generators. These stand-ins answer for the CPU,
and touch neither its arithmetic nor its collectives. They last as long as the process.
"""

import contextlib
import importlib
import logging
import warnings
from typing import Any
from unittest import mock

import torch

_CPU = torch.device("cpu")


def _ignore(*_: Any, **__: Any) -> None:
    return None


class _FinishedStream:
    """Also serves as an event: on a CPU, work is done by the time that it has been issued."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _ignore

    def record_event(self, event: Any = None) -> Any:
        return event or self


def _replace(owner: Any, **values: Any) -> None:
    owner = importlib.import_module(f"megatron.core.{owner}") if isinstance(owner, str) else owner
    for name, value in values.items():
        setattr(owner, name, value)


def enable(compiled: bool = False) -> None:
    """Call this before anything imports megatron. `compiled` keeps its torch.compile fusions."""
    if torch.cuda.is_available():
        raise RuntimeError("set CUDA_VISIBLE_DEVICES= to run Megatron on the CPU")
    noise = "Apex|Transformer Engine|absl|full scope|fp32 routing|_tensor` is deprecated"
    warnings.filterwarnings("ignore", message=f".*({noise})")
    eager = mock.patch("torch.compile", lambda function=None, **_: function or (lambda f: f))
    with contextlib.nullcontext() if compiled else eager:
        importlib.import_module("megatron.core")

    stream = _FinishedStream()
    _replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor)
    _replace(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_ignore,
        Stream=_FinishedStream,
        current_stream=lambda *_: stream,
        default_stream=lambda *_: stream,
        stream=contextlib.nullcontext,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_: torch.get_rng_state(),
    )
    _replace(
        "tensor_parallel.random",
        _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )
    logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)
    # Split sizes must be arrays, which they otherwise become only on leaving a GPU.
    _replace(
        "transformer.moe.token_dispatcher",
        maybe_move_tensor_to_cpu=lambda value, as_numpy=False, **_: (
            value.numpy() if as_numpy and torch.is_tensor(value) else value
        ),
    )
    # The router reads this name, which exists only beside Transformer Engine.
    _replace("transformer.moe.moe_utils", te_general_gemm=None)


def initialize(seed: int = 0, **sizes: int | None) -> None:
    """Builds Megatron's groups in the default process group, and seeds its generators."""
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(**sizes)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
