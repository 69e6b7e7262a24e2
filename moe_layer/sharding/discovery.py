"""Finding the experts of any model, ours or another library's, and reading their weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from threading import get_ident
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import checks
from ..comm.transport import GroupTransport
from ..engine.options import Options
from ..engine.weights import ExpertShard, ExpertWeights, Factors
from ..kernels import Activation
from ..torch_support import (
    FSDP_MARK,
    always_recomputed,
    child,
    is_intercepted,
    local,
    parameter_slots,
)
from .local_shard import local_shard

# What `freeze` and `add_lora` put on a module.
PACK = "int8_pack"
ADAPTERS = "lora_gate_up_a", "lora_gate_up_b", "lora_down_a", "lora_down_b"
ADAPTER_SCALE = "lora_scale"
# For each thread, the adapters that wrappers around the module apply to the running call.
_OUTER_ADAPTERS = "outer_adapters"


class ExpertsAccessor(NamedTuple):
    """One module's experts, seen the same way whichever library built the module: where their
    parameters are, which experts those hold, and how moe_layer runs them."""

    module: Any
    options: Options
    activation: Activation
    transport: GroupTransport  # over the ranks that hold the other shards
    stacked: bool = True  # False for a single expert, whose tensors have no expert axis
    transposed: bool = False  # whether inputs come before outputs
    names: tuple[str, str] = ("gate_up_proj", "down_proj")
    bypassed: str = ""  # why moe_layer does not run this module, if it does not
    library: str = "moe_layer"  # or "transformers" or "Megatron": whose module it is
    slices: int = 1  # into which Megatron's tensor parallelism cuts each expert

    # Ownership

    @property
    def is_sharded(self) -> bool:
        """Whether the module is one rank's part of a layer, so that no tool may take its tensors
        for copies of other ranks'. transformers' DTensors say that themselves."""
        return self.transport.size > 1 or getattr(self.module, "is_distributed", False)

    @property
    def under_fsdp(self) -> bool:
        return FSDP_MARK in self.module.__dict__

    def experts_held(self) -> dict[Tensor, range]:
        """For each parameter: which of the E experts this rank has in it, whole or in part."""
        held = {}
        for parameter in self.module.parameters():
            if self.stacked and parameter.dim():
                rows = local_shard(parameter, self.transport).slices[0]
                held[parameter] = range(rows.start, rows.stop)
            else:
                held[parameter] = range(0)
        return held

    def matrices(self, name: str) -> list[Tensor]:
        """The parameters that hold a projection: none if it is released or parametrized."""
        parameter = parameter_slots(self.module).get(name)
        return [] if parameter is None else [parameter]

    def base_parameter(self) -> Any:
        """The first projection's parameter, which a release has only put aside."""
        if held := self.matrices(self.names[0]):
            return held[0]
        base = getattr(self.module, self.names[0])
        return getattr(self.module, PACK).released_parameters[0] if base is None else base

    @property
    def adapter_holder(self) -> Any:
        """The module on which `add_lora` registers its parameters."""
        return self.module

    # Running

    def upright(self, matrices: Tensor) -> Tensor:
        """A projection's parameter as [L, outputs, inputs]."""
        stack = local(matrices) if self.stacked else matrices[None]
        return stack.mT if self.transposed else stack

    def weights(self) -> ExpertWeights:
        """Reads each attribute once, since a parametrization computes it anew each time."""
        module = self.module
        found: list[Any] = []
        if (pack := child(module, PACK)) is not None:
            with always_recomputed():
                found += pack.read(self)
        if not found:
            found = [self.upright(getattr(module, name)) for name in self.names]
        for name in self.names:
            bias = getattr(module, f"{name}_bias", None)
            if bias is not None:
                bias = local(bias) if self.stacked else bias[None]
            found.append(bias)
        weights = ExpertWeights(*found, *self.scaled_adapters())
        outer = self._outer_adapters()
        return weights.with_adapters(outer) if outer else weights

    @contextmanager
    def adapted_by(self, adapters: list[Factors]) -> Iterator[None]:
        """Inside, this thread's calls of the module add these adapters too."""
        by_thread, before = (
            vars(self.module).setdefault(_OUTER_ADAPTERS, {}),
            self._outer_adapters(),
        )
        by_thread[get_ident()] = before + adapters
        try:
            yield
        finally:
            by_thread.pop(get_ident(), None)
            if before:
                by_thread[get_ident()] = before

    def _outer_adapters(self) -> list[Factors]:
        if _OUTER_ADAPTERS not in self.module.__dict__:
            return []
        return getattr(self.module, _OUTER_ADAPTERS).get(get_ident(), [])

    def expert_matrices(self, name: str) -> Iterable[Tensor]:
        """Each local expert's [outputs, inputs] of a projection, to be written in place."""
        return self.upright(getattr(self.module, name))

    def adapters(self) -> list[Tensor]:
        """The four factors of `add_lora`, which must be there."""
        return [local(getattr(self.adapter_holder, name)) for name in ADAPTERS]

    def scaled_adapters(self) -> tuple[Tensor, ...]:
        """As `ExpertWeights` takes them, or none."""
        if not hasattr(self.module, ADAPTER_SCALE):
            return ()
        gate_up_a, gate_up_b, down_a, down_b = self.adapters()
        scale = getattr(self.module, ADAPTER_SCALE)
        return gate_up_a * scale, gate_up_b, down_a * scale, down_b

    def shard(self) -> ExpertShard:
        return ExpertShard(self.weights(), self.activation, self.options, self.transport)

    def infer(self, x: Tensor, expert_ids: Tensor, probs: Tensor) -> Tensor | None:
        """The output by frozen experts' inference fast path, or None if that does not apply."""
        pack = child(self.module, PACK)
        if pack is None or is_intercepted() or self._outer_adapters():
            return None
        is_parametrized = child(self.module, "parametrizations") is not None
        return None if is_parametrized else pack.infer(self, x, expert_ids, probs)


# Integrations add the functions that recognise their libraries' modules.
finders: list[Callable[[nn.Module], ExpertsAccessor | None]] = []


def accessor_of(module: Any) -> ExpertsAccessor | None:
    if hasattr(type(module), "experts_accessor"):
        return module.experts_accessor()
    for find in finders:
        if (accessor := find(module)) is not None:
            return accessor
    return None


def find_experts(model: nn.Module) -> dict[str, ExpertsAccessor]:
    """Every module with routed or shared experts, under each path that it has. The root's is ""."""
    checks.module("model", model)
    modules = model.named_modules(remove_duplicate=False)
    return {path: found for path, module in modules if (found := accessor_of(module))}


def experts_in(model: nn.Module) -> Iterator[tuple[str, ExpertsAccessor]]:
    """Each of `find_experts`' modules once, with a name for messages."""
    seen = set()
    for path, accessor in find_experts(model).items():
        if accessor.module not in seen:
            seen.add(accessor.module)
            yield path or type(accessor.module).__name__, accessor


def sharded_tensors(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The name of each parameter and buffer of a sharded `MoEExperts`, with that module."""
    for path, accessor in find_experts(model).items():
        if accessor.library == "moe_layer" and accessor.is_sharded:
            module = accessor.module
            for name, _ in chain(module.named_parameters(path), module.named_buffers(path)):
                yield name, module


def refuse_megatrons_wrappers(model: nn.Module, caller: str) -> None:
    """For transforms that change which parameters are trained."""
    for name, accessor in experts_in(model):
        if accessor.library == "Megatron" and (
            accessor.under_fsdp or any(hasattr(p, "main_grad") for p in model.parameters())
        ):
            raise ValueError(
                f"Megatron has laid out the gradient buffers of {name} already; call {caller} "
                "before its DistributedDataParallel or FSDP takes the model"
            )


def refuse_bypass(module: nn.Module, arguments: object) -> None:
    """A forward pre-hook, for a module whose weights only moe_layer can read in full."""
    accessor = accessor_of(module)
    if accessor is None or accessor.bypassed:
        reason = accessor.bypassed if accessor else "moe_layer's integration is not imported"
        raise RuntimeError(
            f"{type(module).__name__} has adapters or released weights, but {reason}; "
            "call moe_layer.merge_lora and moe_layer.thaw first"
        )
