"""The load on all of a model's experts, whichever library routes to them."""

from torch import nn

from .. import checks
from ..comm.transport import GroupTransport
from ..layer import MoELayer
from ..sharding.discovery import ExpertsAccessor, experts_in
from ..sharding.load import LOAD, ExpertLoad, LoadStatistics
from ..torch_support import is_dtensor


def load_statistics(model: nn.Module, *, reset: bool = False) -> dict[str, LoadStatistics]:
    """The load since the last reset, by module name: of each `MoELayer`, each `MoEExperts` outside
    one, and each of transformers' experts that moe_layer runs. All ranks call this together."""
    checks.module("model", model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, MoELayer)}
    inside = {part for layer in layers.values() for part in layer.modules()}
    names = {module: name for name, module in model.named_modules()}
    found = {name: layer.load_statistics(reset=reset) for name, layer in layers.items()}
    for _, accessor in experts_in(model):
        if accessor.module in inside or accessor.bypassed or accessor.library == "Megatron":
            continue
        if accessor.library == "moe_layer" and not accessor.module.counts_load:
            raise ValueError("these experts' router counts their load; pass their MoELayer")
        transport, experts = _expert_group(accessor)
        load = getattr(accessor.module, LOAD, None) or ExpertLoad(experts)
        found[names[accessor.module]] = load.statistics(transport, experts, reset)
    if not found:
        raise ValueError(
            "load_statistics found no experts: it needs a MoELayer, MoEExperts, or a transformers "
            'model with experts_implementation="moe_layer". Megatron logs its own'
        )
    return found


def _expert_group(accessor: ExpertsAccessor) -> tuple[GroupTransport, int]:
    """The ranks that shard the experts, and how many experts they hold in all."""
    module = accessor.module
    if accessor.library == "moe_layer":
        return accessor.transport, module.config.num_experts
    weight = accessor.base_parameter()
    if not is_dtensor(weight) or len(weight) == module.num_experts:
        return accessor.transport, module.num_experts
    mesh = weight.device_mesh  # FSDP puts its own axis before that of the expert group
    return GroupTransport(mesh.get_group(mesh.ndim - 1), "load_statistics"), len(weight)
