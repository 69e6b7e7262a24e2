"""Our dispatch, experts and combine inside Megatron-Core's MoE layer."""

from importlib.util import find_spec

if find_spec("megatron") is None or find_spec("megatron.core") is None:
    raise ImportError(
        f"{__name__} needs megatron-core, which moe_layer's `megatron` extra installs"
    )

from ...sharding import discovery
from .layer import MegatronMoELayer
from .parameters import MegatronAccessor
from .specs import float_layer_spec, layer_spec, use_moe_layer

discovery.finders.append(
    lambda module: MegatronAccessor.of(module) if isinstance(module, MegatronMoELayer) else None
)

__all__ = ["float_layer_spec", "layer_spec", "use_moe_layer"]
