"""moe_layer's experts and expert parallelism in transformers. Importing this registers them."""

try:
    from transformers.distributed.expert_parallel import EPImplementationInterface
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "transformers":
        raise
    raise ImportError(
        f"{__name__} needs transformers 5.27 or newer, which moe_layer's `transformers` extra "
        "installs"
    ) from None

from ...sharding import discovery
from . import adapters, coverage, llama4, quantizer  # noqa: F401  (it registers itself)
from .expert_parallel import DispatchAndCombine
from .experts import find_accessor, register_experts
from .trainer import MoELayerCallback

register_experts("moe_layer")
register_experts("moe_layer_int8_full", precision="int8_full")
register_experts("moe_layer_float", precision="float")
EPImplementationInterface.register("moe_layer", DispatchAndCombine)
discovery.finders.append(find_accessor)
llama4.install()
coverage.install()
adapters.install()  # last, since it wraps what others have installed

__all__ = ["MoELayerCallback", "register_experts"]
