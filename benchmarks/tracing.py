"""A full-size step on the meta device: what a GPU would launch for it, with no arithmetic.

A launch's bytes are the least that it can move: it reads or writes each of its tensors once. So a
gathered token counts once, however many routes it has. Routing is even, and no slot is unused.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_layer import MoEConfig, MoELayer, checks
from moe_layer.comm.counts import Counts, exchange_counts
from moe_layer.comm.transport import GroupTransport, Handle
from moe_layer.engine import cost, plan
from moe_layer.kernels import OuterProduct
from moe_layer.kernels import triton as package
from moe_layer.kernels.triton import int8_wgrad, wgrad
from moe_layer.kernels.triton.kernels import TritonKernels
from moe_layer.kernels.triton.launch import Launcher
from moe_layer.sharding import guards

from .workload import Shape

META = torch.device("meta")
_NO_KERNEL = "empty", "new_empty", "detach", "_unsafe_view", "lift_fresh"  # prefixes of operators


@dataclass
class Launch:
    direction: str
    name: str
    bytes: int
    operations: int = 0
    is_int8: bool = False
    multiprocessors: int = 0  # that a Triton kernel was launched for


def _size(tensor: Tensor) -> int:
    """In bytes. An expanded axis counts once."""
    size = tensor.itemsize
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride or not length else 1
    return size


def _gathered_size(rows: Tensor, gather: Tensor | None) -> int:
    height = len(rows) if gather is None else min(len(rows), len(gather))
    return height * rows.shape[1] * rows.itemsize


@dataclass
class Trace(TorchDispatchMode):
    """The launches of Triton's kernels and of torch's operators, in order."""

    launches: list[Launch] = field(default_factory=list)
    direction: str = "forward"
    wire_bytes: int = 0
    counts_host_tensors: bool = False  # while real ones stand in for the device's
    terms: Sequence[OuterProduct] = ()  # of the wgrad that is under way
    sides_quantized: int = 0

    def __post_init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        read, written = (
            [each for each in tree_leaves(values) if isinstance(each, Tensor)]
            for values in ((args, kwargs), result)
        )
        on_device = self.counts_host_tensors or any(each.is_meta for each in read + written)
        if on_device and not function.is_view and not name.startswith(_NO_KERNEL):
            if name.startswith("new_") or name.endswith("_like") or name in ("copy_", "zero_"):
                read = read[1:]
            if size := sum(map(_size, read + written)):
                is_cast = name == "_to_copy" and read[0].dtype != written[0].dtype
                name = f"cast from {read[0].dtype}" if is_cast else f"torch.{name}"
                self.launches.append(Launch(self.direction, name, size))
        return result

    def add_kernel(self, name: str, arguments: dict[str, Any], multiprocessors: int) -> None:
        # A tensor descriptor has its tensor as `base`. A tensor given in both ways counts once.
        tensors = {key: getattr(value, "base", value) for key, value in arguments.items()}
        tensors = {key: value for key, value in tensors.items() if isinstance(value, Tensor)}
        sizes = {key: _size(tensor) for key, tensor in tensors.items()}
        launch = Launch(self.direction, name, 0, multiprocessors=multiprocessors)
        if "weights" in tensors:
            rows, gather, weights = tensors["rows"], tensors.get("gather"), tensors["weights"]
            sizes["rows"] = _gathered_size(rows, gather)
            height, experts = len(rows if gather is None else gather), arguments["experts"]
            launch.operations = 2 * height * weights.numel() // experts
            launch.is_int8 = rows.dtype == torch.int8
            launch.name += f" {weights.numel() // experts // rows.shape[1]}x{rows.shape[1]}"
        elif name == "add_rows":  # which reads the rows of only its own run of tokens
            for term in "012":
                if (slots := tensors.get(f"slots_{term}")) is not None:
                    share = slots.nbytes / slots.untyped_storage().nbytes()
                    sizes[f"rows_{term}"] = round(sizes[f"rows_{term}"] * share)
        elif name == "quantize_columns":
            sizes["source"] = self._side_size(self.sides_quantized)
            self.sides_quantized += 1
        elif name.endswith("outer_products"):
            height, width = arguments["height"], arguments["width"]
            launch.operations = 2 * wgrad.most_rows(self.terms) * height * width
            launch.is_int8 = self.sides_quantized > 0
            launch.name += f" {height}x{width}"
            sizes["terms"] = 0 if launch.is_int8 else self._side_size(0) + self._side_size(1)
            sizes["out"] *= 1 + arguments["accumulates"]
        launch.bytes = sum(sizes.values())
        self.launches.append(launch)

    def _side_size(self, side: int) -> int:
        sides = (((t.left, t.left_gather), (t.right, t.right_gather)) for t in self.terms)
        return sum(_gathered_size(*both[side]) for both in sides)

    def noting_terms(self, weight_gradient: Callable[..., None]) -> Callable[..., None]:
        """The wgrad's kernels reach their operands by address, so their arguments show no size."""

        def call(launch: Launcher, terms: Sequence[OuterProduct], *rest: Any) -> None:
            self.terms, self.sides_quantized = terms, 0
            weight_gradient(launch, terms, *rest)

        return call


class _Mirror(GroupTransport):
    """Rank 0 of a group in which each rank sends it what it sends to that rank."""

    def __init__(self, ranks: int, trace: Trace) -> None:
        super().__init__(None, "MoELayer")
        self.size, self._trace = ranks, trace

    def all_to_all(self, rows: Tensor, send_counts: Sequence[int], *_: Any, **__: Any) -> Any:
        if rows.is_meta:
            self._trace.wire_bytes += sum(send_counts[1:]) * rows.shape[1]
        return Handle(lambda: torch.empty_like(rows) if rows.is_meta else rows)


@contextmanager
def meta_as_a_gpu(launcher: Launcher) -> Iterator[None]:
    """Sends meta tensors to the Triton kernels, and plans for them as for a GPU's."""
    kernels, address = TritonKernels(launcher), Tensor.data_ptr

    def distinct_address(tensor: Tensor) -> int:
        """All meta tensors lie at 0, which would hide from backward how much it holds."""
        return address(tensor) + tensor.is_meta * (tensor.untyped_storage()._cdata << 8)

    with (
        mock.patch.multiple(package, why_not=lambda _: None, kernels_for=lambda _: kernels),
        mock.patch.object(cost, "machine_for", return_value=cost.MACHINES["accelerator"]),
        mock.patch.object(Tensor, "data_ptr", distinct_address),
        mock.patch.object(torch, "is_autocast_enabled", return_value=False),  # it refuses meta
    ):
        yield


def step(
    shape: Shape,
    ranks: int = 1,
    weights_dtype: torch.dtype = torch.bfloat16,
    trace: Trace | None = None,
    **options: Any,
) -> None:
    """Forward and backward of a layer in bf16, inside `meta_as_a_gpu`. Weights of another dtype
    are treated as under autocast."""
    trace = trace or Trace()
    draws = torch.rand(shape.tokens, shape.num_experts, generator=torch.Generator().manual_seed(0))
    real_ids = draws.topk(shape.top_k).indices

    def count(transport: GroupTransport, _: Tensor, *rest: Any, **__: Any) -> Counts:
        """The host reads these counts, so they are made from real ids."""
        trace.counts_host_tensors = True
        counts = exchange_counts(transport, real_ids, *rest)
        trace.counts_host_tensors = False
        table = torch.empty(real_ids.shape, dtype=torch.int64, device=META)
        return replace(counts, ranks_TK=table, _copies_TK=table)

    with ExitStack() as stack:
        for owner, name, value in (
            (GroupTransport, "for_layer", lambda *_: _Mirror(ranks, trace)),
            (guards, "publish_expert_group", lambda _: None),
            (plan, "exchange_counts", count),
            (checks, "compute_dtype", lambda *_, **__: torch.bfloat16),
            *(
                (m, "weight_gradient", trace.noting_terms(m.weight_gradient))
                for m in (wgrad, int8_wgrad)
            ),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        config = MoEConfig(*shape[1:], backend="triton", **options)
        layer = MoELayer(config, None, META, weights_dtype)
        x, dy = (torch.empty(shape[:2], dtype=torch.bfloat16, device=META) for _ in range(2))
        with trace:
            trace.direction = "forward"
            y = layer(x.requires_grad_())
            trace.direction = "backward"
            torch.autograd.grad(y, [x, *layer.parameters()], dy)


def traced(architecture: str, multiprocessors: int, shape: Shape, **settings: Any) -> Trace:
    """A warm `step`. A small one comes first, and makes the constants that are kept."""
    trace = Trace()

    class Recorder(Launcher):
        def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **_: Any) -> None:
            if all(grid):
                named = dict(zip(kernel.arg_names, arguments, strict=False))
                trace.add_kernel(kernel.__name__, named, self.multiprocessors)

    with meta_as_a_gpu(Recorder(META, architecture, multiprocessors)):
        alone: dict[str, Any] = settings | {"ranks": 1}
        step(shape._replace(tokens=16), **alone)
        trace.launches.clear()
        step(shape, trace=trace, **settings)
    return trace
