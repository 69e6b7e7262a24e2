"""The ways in which state dicts name and arrange experts' weights."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from .. import checks

GateUp = Literal["separate", "concatenated", "interleaved"]


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """How a state dict names and arranges experts' weights. No shape tells, so it is stated.

    stacked: `experts.NAME` and `experts.NAME_bias` hold all experts. Otherwise expert 3 has
        `experts.3.NAME.weight` and `experts.3.NAME.bias`.
    gate_up: "separate" tensors; or one, "concatenated" with the gate's outputs first, or
        "interleaved" as gate, up, gate, up.
    transposed: matrices are [inputs, outputs], and not [outputs, inputs] as in nn.Linear.
    names: in the order gate, up, down. The default is "gate_proj", "up_proj", "down_proj", or else
        "gate_up_proj", "down_proj". Ungated experts have no name for a gate.
    """

    stacked: bool
    gate_up: GateUp
    transposed: bool
    names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        checks.flag("stacked", self.stacked)
        checks.choice("gate_up", self.gate_up, GateUp)
        checks.flag("transposed", self.transposed)
        names = self.names
        if names is not None and not (
            isinstance(names, tuple | list)
            and all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names)
        ):
            raise TypeError(f"names must be a tuple of different strings, got {names!r}")


class Part(NamedTuple):
    """Some of the output rows of one of our tensors, and their place in a state dict."""

    key: str  # within the experts' module; "{}" stands for an expert's number
    ours: slice
    theirs: slice
    rows: int  # that the state dict's tensor has for an expert
    transposed: bool

    def view(self, tensor: Tensor) -> Tensor:
        """The state dict's tensor for one expert, as our rows."""
        return (tensor.mT if self.transposed else tensor)[self.theirs]

    def shape(self, our_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of the state dict's tensor for one expert."""
        shape = self.rows, *our_shape[2:]
        return shape[::-1] if self.transposed else shape


def parts_of(layout: ExpertLayout, attribute: str, rows: int, gated: bool) -> list[Part]:
    """For one of the experts' tensors, with `rows` outputs; none if it is no weight or bias."""
    projection, is_bias = attribute.removesuffix("_bias"), attribute.endswith("_bias")
    if projection not in ("gate_up_proj", "down_proj"):
        return []
    default: tuple[str, ...] = "gate_up_proj", "down_proj"
    if layout.gate_up == "separate":
        default = ("gate_proj", "up_proj", "down_proj") if gated else ("up_proj", "down_proj")
    names = default if layout.names is None else layout.names
    if len(names) != len(default):
        raise ValueError(f"names must stand for {', '.join(default)}; got {names!r}")

    def part(name: str, ours: slice, theirs: slice, rows: int) -> Part:
        if layout.stacked:
            key = f"{name}_bias" if is_bias else name
        else:
            key = f"{{}}.{name}.{'bias' if is_bias else 'weight'}"
        return Part(key, ours, theirs, rows, layout.transposed and not is_bias)

    every, gate, up = slice(None), slice(rows // 2), slice(rows // 2, None)
    if projection == "down_proj":
        return [part(names[-1], every, every, rows)]
    if not gated or layout.gate_up == "concatenated":
        return [part(names[0], every, every, rows)]
    if layout.gate_up == "separate":
        return [part(names[0], gate, every, rows // 2), part(names[1], up, every, rows // 2)]
    return [part(names[0], half, slice(i, None, 2), rows) for i, half in enumerate((gate, up))]
