"""What becomes of each setting in a TransformerConfig. docs/megatron.md has the same table."""

import dataclasses
from collections.abc import Iterator
from fnmatch import fnmatch

import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer import TransformerConfig

from ...kernels import Activation

# Any other `moe_` setting is refused unless it has its default, so that those of later releases
# are not silently ignored.
HONOURED = (
    "moe_router_*",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_input_jitter_eps",
    "moe_grad_scale_func",
    "moe_per_layer_logging",
    "moe_enable_routing_replay",
    "moe_num_hash_layers",
    "moe_expert_capacity_factor",
    "moe_pad_expert_input_to_capacity",
    "moe_token_drop*",
    "moe_ffn_hidden_size",
    "moe_layer_freq",
    "moe_layer_recompute",
    "moe_apply_probs_on_input",
    "moe_shared_expert_*",
)
# These choose among implementations of the same mathematics, and ours takes their place.
SUPERSEDED = (
    "moe_token_dispatcher_type",
    "moe_flex_dispatcher_*",
    "moe_enable_deepep",
    "moe_deepep_*",
    "moe_hybridep_*",
    "moe_ncclep_*",
    "moe_permute_fusion*",
    "moe_grouped_gemm",
)

_OWN_PRECISION = "the experts have a precision of their own"
_OWN_OVERLAP = "the layer overlaps its transfers and weight gradients by itself"
_NO_KERNEL = "there is no kernel for it"
REFUSED = {
    "fp8": _OWN_PRECISION,
    "fp4": _OWN_PRECISION,
    "use_kitchen": _OWN_PRECISION,
    "quant_recipe": _OWN_PRECISION,
    "activation_func_fp8_input_store": _OWN_PRECISION,
    "overlap_moe_expert_parallel_comm": _OWN_OVERLAP,
    "overlap_dispatch_backward_with_experts_wgrad": _OWN_OVERLAP,
    "delay_wgrad_compute": _OWN_OVERLAP,
    "cuda_graph_impl": "the layer reads its token counts on the host",
    "cpu_offloading": "the experts' activations are not offloaded",
    "batch_invariant_mode": "it needs use_moe_layer's batch_invariant=True",
    "activation_func_tanh_clamp_scale": _NO_KERNEL,
    "activation_func_tanh_clamp_scale_linear": _NO_KERNEL,
    "use_transformer_engine_op_fuser": "the experts do not run on Transformer Engine",
    "expert_gtp_weight_remat_size": "the experts' weights must be whole",
}

# Under each of these, a token's routes depend on other tokens or on chance.
_BATCH_DEPENDENT = (
    "moe_expert_capacity_factor",
    "moe_input_jitter_eps",
    "moe_router_force_load_balancing",
    "moe_router_force_biased",
)

_CURVES = {
    F.silu: "silu",
    F.gelu: "gelu",
    F.relu: "relu",
    torch.relu: "relu",
    activations.squared_relu: "relu2",
    activations.fast_gelu: "tanh_gelu",
    activations.quick_gelu: "quick_gelu",
    fused_bias_geglu.quick_gelu: "quick_gelu",
}


def refuse_unsupported(config: TransformerConfig, batch_invariant: bool) -> None:
    """One error names every setting that cannot be honoured."""
    reasons = dict(_unsupported(config))
    if batch_invariant:
        reasons.pop("batch_invariant_mode", None)
        reasons |= dict.fromkeys(_batch_dependent(config), "batch_invariant rules it out")
    if found := [f"{name}={getattr(config, name)!r} ({why})" for name, why in reasons.items()]:
        raise ValueError(f"moe_layer cannot honour {'; '.join(found)}")


def _unsupported(config: TransformerConfig) -> Iterator[tuple[str, str]]:
    for field in dataclasses.fields(TransformerConfig):
        name = field.name
        if name not in REFUSED and not name.startswith("moe_"):
            continue
        known = any(fnmatch(name, pattern) for pattern in HONOURED + SUPERSEDED)
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if not known and getattr(config, name) != default:
            yield name, REFUSED.get(name, "the layer does not implement it")
    if config.activation_func not in _CURVES:
        yield "activation_func", _NO_KERNEL
    if config.transformer_impl == "inference_optimized":
        yield "transformer_impl", "it brings its own dispatcher and experts"
    offloaded = set(config.offload_modules or ())
    if config.fine_grained_activation_offloading and offloaded & {"expert_fc1", "moe_act"}:
        yield "offload_modules", REFUSED["cpu_offloading"]
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        yield "moe_apply_probs_on_input", "it needs moe_router_topk=1"


def _batch_dependent(config: TransformerConfig) -> Iterator[str]:
    yield from (name for name in _BATCH_DEPENDENT if getattr(config, name, None))
    if "sinkhorn" in config.moe_router_load_balancing_type:
        yield "moe_router_load_balancing_type"


def activation_of(config: TransformerConfig) -> Activation:
    curve = _CURVES[config.activation_func]
    if not config.gated_linear_unit:
        return Activation(curve, gated=False)
    return Activation(curve, True, config.activation_func_clamp_value, config.glu_linear_offset)


def keeps_full_precision(config: TransformerConfig, layer_number: int) -> bool:
    first, last = config.num_layers_at_start_in_bf16, config.num_layers_at_end_in_bf16
    return config.first_last_layers_bf16 and not first < layer_number <= config.num_layers - last
