"""What becomes of each setting in a TransformerConfig. docs/megatron.md has the same table."""

import dataclasses
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.package_info import MAJOR, MINOR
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
    "moe_latent_size",
    "moe_use_norm_before_up_proj",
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
_NO_KERNEL = "there is no kernel for it"
REFUSED = {
    "use_kitchen": _OWN_PRECISION,
    "quant_recipe": _OWN_PRECISION,
    "activation_func_fp8_input_store": _OWN_PRECISION,
    "cpu_offloading": "the experts' activations are not offloaded",
    "batch_invariant_mode": "it needs use_moe_layer's batch_invariant=True",
    "activation_func_tanh_clamp_scale": _NO_KERNEL,
    "activation_func_tanh_clamp_scale_linear": _NO_KERNEL,
    "use_transformer_engine_op_fuser": "it asks for Transformer Engine's own expert kernels",
    "expert_gtp_weight_remat_size": "the experts' weights must be whole",
}

# CUDA graphs of these never hold the experts.
_GRAPH_SCOPES = {"attn", "mamba", "mlp", "moe_router", "moe_preprocess"}
# Megatron-LM's flags that would store the inputs and outputs of the experts' linear layers.
_REFUSED_FLAGS = "save_activations_interval", "save_dgrads_interval"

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


def refuse_unsupported(config: TransformerConfig, batch_invariant: bool, is_plain: bool) -> None:
    """One error names every setting that cannot be honoured. A subclass is not `is_plain`."""
    reasons = dict(_unsupported(config)) | dict(_unsupported_schedules(config, is_plain))
    if batch_invariant:
        reasons.pop("batch_invariant_mode", None)
        reasons |= dict.fromkeys(_batch_dependent(config), "batch_invariant rules it out")
    found = [f"{name}={getattr(config, name)!r} ({why})" for name, why in reasons.items()]
    found += [
        f"--{name.replace('_', '-')} (the experts' inputs and outputs never leave our kernels)"
        for name in _REFUSED_FLAGS
        if getattr(megatron_lm_arguments(), name, None)
    ]
    if found:
        raise ValueError(f"moe_layer cannot honour {'; '.join(found)}")


def _unsupported(config: TransformerConfig) -> Iterator[tuple[str, str]]:
    for field in dataclasses.fields(TransformerConfig):
        name = field.name
        if name not in REFUSED and not name.startswith("moe_"):
            continue
        known = any(fnmatch(name, pattern) for pattern in HONOURED + SUPERSEDED)
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        value = getattr(config, name)
        if not known and value != default and (value or default):  # False is as good as None
            yield name, REFUSED.get(name, "the layer does not implement it")
    if config.activation_func not in _CURVES:
        yield "activation_func", _NO_KERNEL
    if config.transformer_impl == "inference_optimized":
        yield "transformer_impl", "it brings its own dispatcher and experts"
    offloaded = set(config.offload_modules or ())
    experts = {"expert_fc1", "moe_act", "fused_group_mlp"}
    if config.fine_grained_activation_offloading and offloaded & experts:
        yield "offload_modules", REFUSED["cpu_offloading"]
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        yield "moe_apply_probs_on_input", "it needs moe_router_topk=1"


def _unsupported_schedules(config: TransformerConfig, is_plain: bool) -> Iterator[tuple[str, str]]:
    if config.cuda_graph_impl != "none":
        scopes = getattr(config, "cuda_graph_modules", None) or config.cuda_graph_scope or ()
        names = {getattr(scope, "name", scope) for scope in scopes}
        inference = getattr(getattr(config, "inference_cuda_graph_scope", None), "name", None)
        is_whole = config.cuda_graph_impl == "full_iteration" or inference == "block"
        if is_whole or not names or names - _GRAPH_SCOPES:
            yield (
                "cuda_graph_impl",
                "the experts read their token counts on the host, so the graphs' scope must be "
                f"some of {', '.join(sorted(_GRAPH_SCOPES))}",
            )
        elif config.cuda_graph_impl == "local" and config.overlap_moe_expert_parallel_comm:
            yield "cuda_graph_impl", "the overlap schedule needs transformer_engine's graphs"
        overlaps = config.moe_shared_expert_overlap and config.moe_shared_expert_intermediate_size
        if overlaps and not shared_expert_covers_combine(config, is_plain):
            yield (
                "moe_shared_expert_overlap",
                "with CUDA graphs it rules out a latent size, the overlap schedule and subclasses",
            )
    if config.delay_wgrad_compute and config.moe_latent_size and (MAJOR, MINOR) < (0, 17):
        yield (
            "delay_wgrad_compute",
            "before 0.17, Megatron then never trains the latent projections",
        )


def shared_expert_covers_combine(config: TransformerConfig, is_plain: bool) -> bool:
    """Whether it runs on the dispatched tokens, while the experts' outputs travel back. Otherwise
    it runs where stock's does, as the overlap schedule and CUDA graphs expect."""
    if not (is_plain and config.moe_shared_expert_intermediate_size):
        return False
    if config.moe_latent_size or config.overlap_moe_expert_parallel_comm:
        return False
    return config.moe_shared_expert_overlap or config.cuda_graph_impl == "none"


def megatron_lm_arguments() -> Any:
    """Its parsed command line, or None outside Megatron-LM's scripts."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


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
