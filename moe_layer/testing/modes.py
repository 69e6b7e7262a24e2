"""Dispatch modes that make any model smooth enough to compare gradients, with no edit to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.options import unrounded
from ..torch_support import DispatchMode

aten = torch.ops.aten
_NARROW_FLOATS = torch.float32, torch.bfloat16, torch.float16
_KINKED = {"relu", "leaky_relu", "hardtanh", "threshold", "abs", "clamp", "clamp_min", "clamp_max"}


class InFloat64(DispatchMode):
    """Gives float64 where a model asks for a narrower float, as norms and routers often do, since
    that rounding would drown a finite difference. It also notes what else the model does."""

    has_kinks = False  # whether some values lay on the flat or turned side of a ReLU or its like
    communicates = False
    uses_int8 = False  # outside this mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") in _NARROW_FLOATS:
            kwargs = kwargs | {"dtype": torch.float64}
        self.communicates |= "c10d" in func.namespace
        name = func.overloadpacket.__name__.removesuffix("_")
        if self.has_kinks or name not in _KINKED or not args[0].is_floating_point():
            return func(*args, **kwargs)
        before, after = args[0].clone(), func(*args, **kwargs)
        self.has_kinks = bool((before != after).any())
        return after

    @contextmanager
    def throughout(self, device: torch.device) -> Iterator[None]:
        """The mode, and no rounding of any other kind."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with self, unrounded() as scope, torch.autocast(device.type, enabled=False):
                yield
            self.uses_int8 |= scope.would_have_rounded
        finally:
            torch.set_default_dtype(default)


class _Choice(NamedTuple):
    scores: Tensor
    indices: Tensor


class HeldTopK(DispatchMode):
    """Holds the routing of routers that are not ours. While it records, it notes what each
    `torch.topk` chooses. Later, a call repeats the choice that was made on the most similar scores:
    the order of the calls would not tell, since checkpoints repeat some of them."""

    def __init__(self) -> None:
        super().__init__()
        self.is_recording = True
        self.choices: list[_Choice] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not aten.topk.default or not args[0].is_floating_point():
            return result
        scores, indices = args[0].double().nan_to_num(0, 0, 0), result[1]
        if self.is_recording:
            self.choices.append(_Choice(scores, indices.clone()))
            return result
        shapes = scores.shape, indices.shape
        alike = [c for c in self.choices if (c.scores.shape, c.indices.shape) == shapes]
        if not alike:
            return result
        held = min(alike, key=lambda choice: float((choice.scores - scores).norm())).indices
        axis = args[2] if len(args) > 2 else -1
        return args[0].gather(axis, held), held.clone()
