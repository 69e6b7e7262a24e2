"""What torch is doing around a call, and every question that takes its private parts to answer.

Kernels read and write tensors' memory behind the dispatcher's back. Tensor subclasses, tracers and
dispatch modes all assume that nothing does, so each is dealt with here before a kernel runs.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch, checkpoint

P = ParamSpec("P")
T = TypeVar("T")

_C: Any = torch._C
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_SELECTIVE_CHECKPOINTING = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode


# Tensors


def why_unreadable(tensor: Tensor) -> str | None:
    """Why no kernel can take this tensor, and the remedy: the rest of a sentence that names it."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not _PLAIN_DISPATCH and not _is_async_collective(tensor):
        if hasattr(tensor, "device_mesh"):
            return (
                "is a DTensor, and moe_layer computes on each rank's own tensors; pass its "
                "to_local() or full_tensor(), or set use_local_output=True on the module before"
            )
        return f"is a {kind.__name__}, whose values no kernel can read; pass a plain tensor"
    if not _C._has_storage(tensor):
        return "is batched by vmap, which moe_layer does not support; loop over the batch"
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return "has a forward-mode tangent, which moe_layer does not support; use backward"
    if kind is not Tensor and _is_async_collective(tensor):
        return None
    if not tensor.untyped_storage().nbytes() and tensor.numel() and not tensor._is_zerotensor():
        return "has had its memory freed, as FSDP does between passes; call the wrapped model"
    return None


def _is_async_collective(tensor: Tensor) -> bool:
    return hasattr(tensor, "trigger_wait")


def readable(tensor: Tensor) -> Tensor:
    """The same values, in memory that a kernel can read: waited for, negated or filled in."""
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        if not _is_async_collective(tensor):
            raise TypeError(f"an operand {why_unreadable(tensor)}")
        tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


# Tracers and modes


def is_tracing() -> bool:
    """Whether operators are being recorded or faked: by torch.compile, torch.export, make_fx or
    FakeTensorMode. Kernels must then be reached through `torch.library` operators."""
    return torch.compiler.is_compiling() or _has_tracing_mode()


def _has_tracing_mode() -> bool:
    if _C._len_torch_dispatch_stack() and any(mode.is_infra_mode() for mode in _modes()):
        return True
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)


def is_intercepted() -> bool:
    """Whether any tracer, dispatch mode or transform is active. Shortcuts then stand aside."""
    return (
        is_tracing()
        or _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def refuse_transforms() -> None:
    """Raises under the tracers that see no kernel, and so would record a wrong program."""
    if _C._is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record moe_layer's kernels; use torch.export or torch.compile"
        )
    if _C._are_functorch_transforms_active():
        raise RuntimeError(
            "moe_layer does not support torch.func transforms such as vmap, grad and jvp; "
            "use torch.autograd.grad, in a loop if there is a batch"
        )


def eager_only(function: Callable[P, T]) -> Callable[P, T]:
    """For code that calls kernels, talks to other ranks or sizes tensors by their values.
    torch.compile breaks its graph around it, and any other tracer is refused."""

    @functools.wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
        refuse_transforms()
        if _has_tracing_mode():
            raise RuntimeError(
                "moe_layer needs real values here, which torch.export, make_fx and FakeTensorMode "
                "do not give. They can trace MoELayer, moe and grouped_matmul on one rank; "
                "for the rest use torch.compile"
            )
        with always_recomputed():
            return function(*arguments, **keywords)

    return torch._disable_dynamo(guarded)  # which does not import the compiler until it is called


def _modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextmanager
def _without_modes(kinds: type | tuple[type, ...]) -> Iterator[None]:
    def replace_stack(modes: list[Any]) -> None:
        for _ in _modes():
            _python_dispatch._pop_mode()
        for mode in modes:
            _python_dispatch._push_mode(mode)

    before = _modes()
    replace_stack([mode for mode in before if not isinstance(mode, kinds)])
    try:
        yield
    finally:
        replace_stack(before)


def always_recomputed() -> AbstractContextManager[object]:
    """Hides a block from selective checkpointing, which then recomputes all of it.

    That needs both passes to run the same operators, and nothing to write to a result that it
    keeps. But we fill caches in the first pass only, and kernels write into `empty` tensors.
    """
    if torch.compiler.is_compiling() or not _C._len_torch_dispatch_stack():
        return nullcontext()
    return _without_modes(_SELECTIVE_CHECKPOINTING)


def _flop_counting_mode() -> Any:
    """Its module imports triton, so it is looked up only if the user has imported it."""
    return getattr(sys.modules.get("torch.utils.flop_counter"), "_FlopCounterMode", ())


def is_counting_flops() -> bool:
    if torch.compiler.is_compiling() or not _C._len_torch_dispatch_stack():
        return False
    return any(isinstance(mode, _flop_counting_mode()) for mode in _modes())


def without_flop_counting() -> AbstractContextManager[object]:
    return _without_modes(_flop_counting_mode())


# Activation checkpointing


def is_recomputing() -> bool:
    """A checkpoint's second pass runs inside backward."""
    return _C._current_graph_task_id() != -1


class Recomputation(NamedTuple):
    """The second pass of a checkpoint, as seen from inside it."""

    region: object | None  # what `open_regions` gave in the first pass; None if that is unknown
    run: object  # differs each time that the region is recomputed
    in_order: bool = True  # a compiled backward recomputes what it needs, when it needs it


def open_regions() -> list[object]:
    """An object for each enclosing block that backward may run again. It lives as long as the
    block's part of the graph.

    A non-reentrant checkpoint is known by its saved-tensor hooks. A reentrant one, from any
    library, is an autograd Function whose forward is on the stack; so is a compiled graph.
    """
    regions = [held["frame"] for _, held in _saved_tensor_hooks() if "frame" in held]
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, BackwardCFunction):
                regions.append(context)
    return regions


def recomputation() -> Recomputation | None:
    """The second pass that is running on this thread, if there is one."""
    for hook, held in _saved_tensor_hooks():
        if "target_frame_ref" in held:
            return Recomputation(held["target_frame_ref"](), hook)
    if not is_recomputing():
        return None
    node, run = _C._current_autograd_node(), _C._current_graph_task_id()
    function = getattr(node, "_forward_cls", None)
    # With `setup_context`, forward gets no context by which to know it.
    if function is None or function.setup_context is not torch.autograd.Function.setup_context:
        return Recomputation(None, run)
    return Recomputation(node, run, in_order=not hasattr(function, "_lazy_backward_info"))


def _saved_tensor_hooks() -> list[tuple[object, dict[str, Any]]]:
    """torch.utils.checkpoint's active pack hooks, innermost first, with what each closes over."""
    stack = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _C._autograd._push_saved_tensors_default_hooks(*hooks)
    functions = (inspect.unwrap(pack) for pack, _ in stack)
    return [
        (function, dict(inspect.getclosurevars(function).nonlocals))
        for function in functions
        if getattr(function, "__module__", None) == checkpoint.__name__
    ]


# The backward pass that is running


def will_execute(node: object) -> bool:
    """Whether this pass needs a node's gradient: `autograd.grad` skips those that lead nowhere."""
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # as for a leaf whose gradient `autograd.grad` returns
        return True


def retains_graph() -> bool:
    return _C._autograd._get_current_graph_task_keep_graph()


# torch.distributed


def job_store() -> "torch.distributed.Store":
    """The key-value store that all processes of the job share."""
    return torch.distributed.distributed_c10d._get_default_store()


def span(name: str) -> AbstractContextManager[object]:
    """`record_function`, but free while no profiler is running."""
    if profiler._is_profiler_enabled:
        return profiler.record_function(f"moe_layer: {name}")
    return nullcontext()
