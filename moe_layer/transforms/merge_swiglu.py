"""Merging the gate and up projections of dense MLPs."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from .. import checks
from ..autograd.gated_linear import gated_linear, has_several_rows, merging_kernels
from ..kernels import Activation, Backend
from ..torch_support import is_intercepted
from .activation_lookup import curve_of, is_hooked

_PAIRS = ("gate_proj", "up_proj"), ("w1", "w3")


@dataclass(frozen=True)
class MergeReport:
    merged: list[str]  # modules, by name
    skipped: dict[str, str]  # those with a gate and an up projection that were not, and why


def merge_swiglu(model: nn.Module, *, backend: Backend = "auto") -> MergeReport:
    """Makes each down(act(gate(x)) * up(x)) in `model` run its gate and up projections as one
    matmul, with the activation fused in.

    Parameters, `state_dict` and optimizers are untouched. A projection that is wrapped or hooked,
    now or later, gets the module's own forward.
    """
    checks.module("model", model)
    checks.choice("backend", backend, Backend)
    report = MergeReport([], {})
    for name, module in model.named_modules():
        if not any(set(pair) <= module._modules.keys() for pair in _PAIRS):
            continue
        parts = _parts_of(module)
        if obstacle := parts if isinstance(parts, str) else _obstacle(module, parts):
            report.skipped[name] = obstacle
        else:
            assert isinstance(parts, _Parts)
            module.forward = _MergedForward(module, parts, backend)
            report.merged.append(name)
    return report


class _Parts(NamedTuple):
    """The names of an MLP's children."""

    gate: str
    up: str
    down: str
    activation: str | None  # None for a call of F.silu


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _parts_of(module: nn.Module) -> _Parts | str:
    """Found by tracing, since names do not show a clamp, a norm or a dropout in between."""
    if isinstance(module.forward, _MergedForward):
        return module.forward.parts
    if "forward" in vars(module):
        return "its forward has been replaced"
    found, training = set(), module.training
    try:
        for module.training in (True, False):
            found.add(_match(_ChildTracer().trace(module)))
    except Exception as error:  # a forward can fail on proxies in any way
        return f"its forward cannot be traced ({error})"
    finally:
        module.training = training
    parts = found.pop()
    return parts if parts and not found else "its forward is not down(act(gate(x)) * up(x))"


def _match(graph: fx.Graph) -> _Parts | None:
    nodes: list[Any] = list(graph.nodes)
    if len(nodes) != 7 or any(node.kwargs for node in nodes if node.op == "call_module"):
        return None
    x, *_, product, down, output = nodes
    if (output.args, down.args) != ((down,), (product,)) or product.target is not operator.mul:
        return None
    for act, up in (product.args, product.args[::-1]):
        gate: Any = act.args[0] if isinstance(act, fx.Node) and act.args else None
        if all(getattr(node, "args", None) == (x,) for node in (gate, up)) and all(
            node.op == "call_module" for node in (gate, up, down)
        ):
            if act.op == "call_module":
                return _Parts(gate.target, up.target, down.target, act.target)
            if act.target is nn.functional.silu:
                return _Parts(gate.target, up.target, down.target, None)
    return None


def _obstacle(module: nn.Module, parts: _Parts) -> str | None:
    """The down projection is called as a module, so it may be anything."""
    gate, up = (module.get_submodule(name) for name in parts[:2])
    for name, linear in zip(parts, (gate, up), strict=False):
        if type(linear) is not nn.Linear:
            kind = f"{type(linear).__module__}.{type(linear).__name__}"
            return f"{name} is a {kind}, not a plain nn.Linear"
        if is_hooked(linear):
            return f"{name} has hooks"
        if type(linear.weight) is not nn.Parameter or not linear.weight.is_floating_point():
            return f"{name}'s weight is a {type(linear.weight).__name__} of {linear.weight.dtype}"
    if (gate.weight.shape, gate.weight.dtype) != (up.weight.shape, up.weight.dtype):
        return f"{parts.gate} and {parts.up} differ in shape or dtype"
    if _curve(module, parts) is None:
        return f"{parts.activation} is hooked, or is not an activation that the kernels know"
    return None


def _curve(module: nn.Module, parts: _Parts) -> str | None:
    return "silu" if parts.activation is None else curve_of(module.get_submodule(parts.activation))


class _MergedForward:
    """Takes the place of an MLP's forward. The compiler fuses the activation by itself."""

    backend: Backend = "auto"  # for those that version 0.1.0 pickled

    def __init__(self, module: nn.Module, parts: _Parts, backend: Backend) -> None:
        self.module, self.parts, self.backend = module, parts, backend

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        module, parts = self.module, self.parts
        x, *others = *arguments, *keywords.values()
        suits = not is_intercepted() and not others and has_several_rows(x)
        if suits and not _obstacle(module, parts):
            gate, up, down = (module.get_submodule(name) for name in parts[:3])
            kernels = merging_kernels(x, gate, up, self.backend)
            if kernels is not None and (curve := _curve(module, parts)):
                return down(gated_linear(kernels, x, gate, up, Activation(curve, gated=True)))
        return type(module).forward(module, *arguments, **keywords)
