"""Lets the real megatron-core run on a CPU, over gloo.

Megatron asks torch.cuda for devices, streams and generators. These stand-ins answer for the CPU,
and touch neither its arithmetic nor its collectives. They last as long as the process.
"""

import contextlib
import functools
import importlib
import logging
import sys
import warnings
from collections.abc import Callable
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


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*arguments: Any, **options: Any) -> Any:
        if "device" in options and "cuda" in str(options["device"]):
            options["device"] = _CPU
        return factory(*arguments, **options)

    return make


def _type_for_optimizers(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """Megatron's optimizers recognise a dtype by a name such as "torch.cuda.FloatTensor"."""
    if arguments or options or ".optimizer" not in sys._getframe(1).f_globals["__name__"]:
        return torch._C.TensorBase.type(tensor, *arguments, **options)
    return torch._C.TensorBase.type(tensor).replace("torch", "torch.cuda")


def _allow_sequence_parallel_norms() -> None:
    """Torch's norms work token by token, as apex's do. They only lack the mark that has their
    gradients summed over the tensor-parallel ranks."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    refusing = WrappedTorchNorm.__new__

    def build(cls: type, config: Any, *arguments: Any, **options: Any) -> Any:
        with mock.patch.object(config, "sequence_parallel", False):
            norm = refusing(cls, config, *arguments, **options)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    _replace(WrappedTorchNorm, __new__=build)


@functools.cache
def enable() -> None:
    if torch.cuda.is_available():
        raise RuntimeError("set CUDA_VISIBLE_DEVICES= to run Megatron on the CPU")
    noise = "Apex|Transformer Engine|absl|full scope|fp32 routing|_tensor` is deprecated"
    warnings.filterwarnings("ignore", message=f".*({noise})")
    importlib.import_module("megatron.core")
    torch.compiler.set_stance("force_eager")  # or each small fusion starts a C++ compiler
    _allow_sequence_parallel_norms()

    factories = "tensor", "zeros", "ones", "empty", "full", "arange"
    _replace(torch, **{name: _on_cpu(getattr(torch, name)) for name in factories})
    stream = _FinishedStream()
    _replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor, type=_type_for_optimizers)
    _replace(torch.Tensor, record_stream=_ignore)
    _replace(torch.cuda.nvtx, range_push=_ignore, range_pop=_ignore)
    _replace(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_ignore,
        is_current_stream_capturing=lambda: False,
        Stream=_FinishedStream,
        Event=_FinishedStream,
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
    # Two names that work only beside Transformer Engine.
    _replace("transformer.moe.moe_utils", te_general_gemm=None)
    _replace("transformer.multi_token_prediction", is_inference_column_parallel_linear=_ignore)


def initialize(seed: int = 0, **sizes: int | None) -> None:
    """Builds Megatron's groups in the default process group, and seeds its generators."""
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(**sizes)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
