"""What torch is doing around a call, and every use of its private attributes.

Kernels read and write tensors' memory behind the dispatcher's back. Tensor subclasses, tracers and
dispatch modes all assume that nothing does, so each is dealt with here before a kernel runs.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch, _pytree, checkpoint

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

P = ParamSpec("P")
T = TypeVar("T")

DispatchMode = _python_dispatch.TorchDispatchMode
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


def version_of(tensor: Tensor) -> int:
    """Rises with every write that torch records. A DTensor and the tensor inside it count apart."""
    version = 0 if tensor.is_inference() else tensor._version
    inner = getattr(tensor, "_local_tensor", None)
    return version if inner is None else version + version_of(inner)


def without_subclass_overrides() -> AbstractContextManager[object]:
    """Inside, no tensor subclass's `__torch_function__` is called."""
    return _C.DisableTorchFunctionSubclass()


def named_tensors(nested: object, name: str) -> dict[str, Tensor]:
    """The tensors in nested tuples, lists and dicts, under names such as `name[0]`."""
    leaves = _pytree.tree_leaves_with_path(nested)
    return {name + _pytree.keystr(path): t for path, t in leaves if isinstance(t, Tensor)}


def map_tensors(function: Callable[[Tensor], Tensor], nested: T) -> T:
    return _pytree.tree_map_only(Tensor, function, nested)


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Each tensor's L2 norm, in few launches. `get_total_norm` would round each to its tensor's
    own dtype, in which fp16 overflows."""
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def scale_all_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(list(tensors), factor)


# DTensors


def is_dtensor(value: object) -> "TypeGuard[DTensor]":
    """Without importing DTensor, which takes a second."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself. Gradients flow through it."""
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor  # type: ignore[attr-defined]


def storage_of(parameter: Tensor) -> Tensor:
    """The tensor that holds the values. A DTensor's `to_local` would give only a view of it."""
    return getattr(parameter, "_local_tensor", parameter)


def shard_offsets(tensor: "DTensor") -> tuple[int, ...]:
    """Where this rank's shard begins in the whole tensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets)


# Modules and their wrappers

# Under these names, torch.compile and activation checkpointing keep the module that they wrap.
WRAPPED_MODULE_NAMES = "_orig_mod", "_checkpoint_wrapped_module"
# Both versions of FSDP set this attribute on every module that they manage.
FSDP_MARK = "_is_fsdp_managed_module"


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, with those that are None. A write calls no hook."""
    return module._parameters


def child(module: nn.Module, name: str) -> Any:
    """A submodule or None, without the exception that `getattr` raises inside on a miss."""
    return module._modules.get(name)


def fsdp_shards(module: Any) -> dict[tuple[nn.Module, str], Callable[[], Tensor]]:
    """For each parameter that FSDP2 manages through this module, by owner and name: a function that
    gives its shard. The owner's attribute shows that only while it is not gathered."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return {}
    shards: dict[tuple[nn.Module, str], Callable[[], Tensor]] = {}
    for group in _fsdp_groups(module):
        for record in group.fsdp_params:
            place = record._module_info.module, record._module_info.param_name
            shards[place] = functools.partial(getattr, record, "sharded_param")
    return shards


def empty_fsdp_unit(module: Any) -> None:
    """Makes FSDP2 forget the parameters that it manages through this module."""
    for group in _fsdp_groups(module):
        for record in group.fsdp_params:
            record._post_load_hook_handle.remove()
        group.fsdp_params.clear()  # the module's state-dict hooks still hold the group
    vars(module._get_fsdp_state()).update(_fsdp_param_groups=[], _fsdp_param_group=None)


def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return list(filter(None, groups))


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Adds to the parameters and buffers that DistributedDataParallel will leave alone."""
    hidden = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names}
    # One of DDP's passes spells the root module's own parameters with a leading dot.
    hidden |= {f".{name}" for name in hidden if "." not in name}
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, sorted(hidden)
    )


# Which of torch's tools is calling. These offer no hook, so the call stack is the only witness.


def _caller(package: str, *functions: str) -> Mapping[str, Any] | None:
    """The variables of the innermost running call to one of these functions of a package."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in functions and module.startswith(package):
            return frame.f_locals
    return None


def running_fully_shard() -> "tuple[object, torch.distributed.DeviceMesh] | None":
    """The module and the mesh of the call to `fully_shard` that led here, if one did."""
    call = _caller("torch.distributed.fsdp", "fully_shard")
    return None if call is None else (call["module"], call["mesh"])


def state_dict_options() -> Any:
    """The `StateDictOptions` of the `get_model_state_dict` or relative that led here, or None."""
    kinds = "state_dict", "model_state_dict", "optimizer_state_dict"
    functions = [f"{verb}_{kind}" for verb in ("get", "set") for kind in kinds]
    call = _caller("torch.distributed.checkpoint.state_dict", *functions)
    return None if call is None else call["options"]


def is_planning_a_load() -> bool:
    """Whether torch.distributed.checkpoint is comparing a state dict with what it has stored."""
    return _caller("torch.distributed.checkpoint", "create_default_local_load_plan") is not None


def is_staging_a_save() -> bool:
    """Whether torch is copying a state dict to the host, as `async_save` does."""
    return _caller("torch.distributed", "_offload_tensor", "_copy_state_dict") is not None


def zero_group(optimizer: object) -> "torch.distributed.ProcessGroup | None":
    """The ranks over which a ZeroRedundancyOptimizer, even one that is still being built, splits
    its work. None for any other optimizer."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    if not isinstance(optimizer, getattr(sys.modules.get(module), "ZeroRedundancyOptimizer", ())):
        return None
    settings = _caller(module, "__init__") or vars(optimizer)
    return settings["process_group"] or torch.distributed.group.WORLD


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


def is_plain_inference(x: object, weight: object) -> bool:
    """Whether a product of the two may go straight to a kernel that checks its own arguments: they
    are ordinary CPU tensors of one dtype, no gradient is recorded, and no tool is watching."""
    return (
        not (torch.is_grad_enabled() or is_intercepted())
        and type(x) is Tensor
        and type(weight) is nn.Parameter
        and x.is_cpu
        and weight.is_cpu
        and x.dtype == weight.dtype
        and x.layout == torch.strided
        and not x.is_nested
        and x.untyped_storage().nbytes() > 0
        and weight.untyped_storage().nbytes() > 0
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
    if not hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):
        raise RuntimeError(f"RoutingReplay needs torch 2.11 or later, not {torch.__version__}")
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


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when this pass has accumulated all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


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
