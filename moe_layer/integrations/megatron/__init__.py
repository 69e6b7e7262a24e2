"""Our dispatch, experts and combine inside Megatron-Core's MoE layer."""

from importlib.util import find_spec

if find_spec("megatron") is None or find_spec("megatron.core") is None:
    raise ImportError(
        f"{__name__} needs megatron-core, which moe_layer's `megatron` extra installs"
    )

from .specs import float_layer_spec, layer_spec, use_moe_layer

__all__ = ["float_layer_spec", "layer_spec", "use_moe_layer"]
