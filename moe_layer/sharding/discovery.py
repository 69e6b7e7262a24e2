"""Reading experts' weights from the module that holds them, ours or another library's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import checks
from ..comm.transport import GroupTransport
from ..engine.options import Options
from ..engine.weights import ExpertShard, ExpertWeights
from ..kernels import Activation
from ..torch_support import always_recomputed, is_intercepted
from .local_shard import is_dtensor

# What `freeze` and `add_lora` put on a module.
PACK = "int8_pack"
ADAPTERS = "lora_gate_up_a", "lora_gate_up_b", "lora_down_a", "lora_down_b"
ADAPTER_SCALE = "lora_scale"


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


class ExpertsAccessor(NamedTuple):
    module: Any
    options: Options
    activation: Activation
    transport: GroupTransport  # over the ranks that share out the experts
    stacked: bool = True  # False for a single expert, whose tensors have no expert axis
    transposed: bool = False  # whether inputs come before outputs
    names: tuple[str, str] = ("gate_up_proj", "down_proj")
    bypassed: str = ""  # why moe_layer does not run this module, if it does not

    def upright(self, matrices: Tensor) -> Tensor:
        """A projection's parameter as [L, outputs, inputs]."""
        stack = self._stack(matrices)
        return stack.mT if self.transposed else stack

    def _stack(self, tensor: Tensor) -> Tensor:
        return local(tensor) if self.stacked else tensor[None]

    def weights(self) -> ExpertWeights:
        """Reads each attribute once, since a parametrization computes it anew each time."""
        module = self.module
        pack = module._modules.get(PACK)
        with always_recomputed():
            packs = [] if pack is None else pack.read(self)
        found: list[Any] = [*packs] or [self.upright(getattr(module, name)) for name in self.names]
        for name in self.names:
            bias = getattr(module, f"{name}_bias", None)
            found.append(None if bias is None else self._stack(bias))
        if hasattr(module, ADAPTER_SCALE):
            gate_up_a, gate_up_b, down_a, down_b = (local(getattr(module, n)) for n in ADAPTERS)
            scale = getattr(module, ADAPTER_SCALE)
            found += gate_up_a * scale, gate_up_b, down_a * scale, down_b
        return ExpertWeights(*found)

    def shard(self) -> ExpertShard:
        return ExpertShard(self.weights(), self.activation, self.options, self.transport)

    def infer(self, x: Tensor, expert_ids: Tensor, probs: Tensor) -> Tensor | None:
        """The experts' output, if a pack has a short way to it."""
        pack = self.module._modules.get(PACK)
        return None if pack is None or is_intercepted() else pack.infer(self, x, expert_ids, probs)

    @property
    def under_fsdp(self) -> bool:
        return "_is_fsdp_managed_module" in self.module.__dict__


# Integrations add the functions that recognise their libraries' modules.
finders: list[Callable[[nn.Module], ExpertsAccessor | None]] = []


def accessor_of(module: Any) -> ExpertsAccessor | None:
    if hasattr(type(module), "_accessor"):
        return module._accessor()
    for find in finders:
        if (accessor := find(module)) is not None:
            return accessor
    return None


def experts_in(model: nn.Module) -> Iterator[tuple[str, ExpertsAccessor]]:
    checks.module("model", model)
    for name, module in model.named_modules():
        if accessor := accessor_of(module):
            yield name or type(module).__name__, accessor


def refuse_bypass(module: nn.Module, arguments: object) -> None:
    """A forward pre-hook, for a module whose weights only moe_layer can read in full."""
    accessor = accessor_of(module)
    if accessor is None or accessor.bypassed:
        reason = accessor.bypassed if accessor else "moe_layer's integration is not imported"
        raise RuntimeError(
            f"{type(module).__name__} has adapters or released weights, but {reason}; "
            "call moe_layer.merge_lora and moe_layer.thaw first"
        )
