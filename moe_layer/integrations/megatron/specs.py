"""Putting our layer into Megatron's specs."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts
from megatron.core.transformer.moe.moe_layer import BaseMoELayer, MoELayer
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    get_transformer_layer_offset,
)

from ...comm.schedules import Strategy
from ...engine.options import DEFAULT_WORKSPACE_BYTES, Options
from ...kernels import Backend, Precision
from .layer import MegatronMoELayer, OptionsOfLayer

Spec = TypeVar("Spec")


def use_moe_layer(
    spec: Spec,
    *,
    precision: Precision | Callable[[int], Precision] = "int8",
    strategy: Strategy = "auto",
    backend: Backend = "auto",
    batch_invariant: bool = False,
    borrow_experts: int = 0,
    ranks_per_node: int | None = None,
    link_gbps: float | None = None,
    rotate: bool = True,
    recompute: bool = False,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
) -> Spec:
    """A copy of a block spec or a layer spec, with our layer in every MoE position.

    The options are those of `moe`. `precision` may be a function of Megatron's layer number, which
    counts from 1 over all pipeline stages. `batch_invariant` covers the routed experts and the
    router's logits.
    """
    fixed = "int8" if callable(precision) else precision  # each layer checks its own
    options = Options(
        fixed, strategy, backend, rotate, recompute, workspace_bytes, batch_invariant,
        borrow_experts, ranks_per_node, link_gbps,
    )  # fmt: skip
    options_of = partial(_options_of_layer, options.checked(), precision)
    if not (isinstance(spec, ModuleSpec | partial) or hasattr(spec, "layer_specs")):
        raise TypeError(f"spec must be a block spec or a layer spec, got {type(spec).__name__}")
    return _swapped(spec, options_of)


def _options_of_layer(
    options: Options, precision: Precision | Callable[[int], Precision], layer_number: int
) -> Options:
    return options._replace(precision=precision(layer_number)) if callable(precision) else options


def _swapped(spec: Any, options_of: OptionsOfLayer) -> Any:
    if isinstance(spec, list):
        return [_swapped(item, options_of) for item in spec]
    if isinstance(spec, partial) and _is_moe(spec.func):
        return partial(_Builder, **spec.keywords | {"options_of": options_of})
    if not dataclasses.is_dataclass(spec) or isinstance(spec, type):
        return spec
    result: Any = copy.copy(spec)
    if isinstance(spec, ModuleSpec) and (_is_moe(spec.module) or spec.module is _LayerByFrequency):
        result.module = spec.module if spec.module is _LayerByFrequency else _Builder
        result.params = spec.params | {"options_of": options_of}
    else:
        vars(result).update({name: _swapped(part, options_of) for name, part in vars(spec).items()})
    return result


def _is_moe(module: object) -> bool:
    if module is MoELayer or module is _Builder:
        return True
    if isinstance(module, type) and issubclass(module, BaseMoELayer):
        raise ValueError(f"moe_layer replaces only Megatron's own MoELayer, not {module.__name__}")
    return False


class _EqualToStock(type):
    """Megatron 0.16 gives a layer its process groups only if `spec.module in (MoELayer, ...)`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is MoELayer

    __hash__ = type.__hash__


class _Builder(metaclass=_EqualToStock):
    """A class, because Megatron does not call a function that it finds in a spec."""

    def __new__(cls, *, submodules: Any, **arguments: Any) -> Any:
        return MegatronMoELayer(submodules=_without_legacy_experts(submodules), **arguments)


def _without_legacy_experts(submodules: Any) -> Any:
    """Without Transformer Engine, 0.16 answers `moe_grouped_gemm` with a class that needs the
    `grouped_gemm` package. Where stock cannot build that, no optimizer state has its layout."""
    legacy = getattr(experts, "GroupedMLP", None)
    if not legacy or getattr(submodules.experts, "module", None) is not legacy:
        return submodules
    if find_spec("grouped_gemm") is not None:
        return submodules
    local = LocalSpecProvider()
    linears = MLPSubmodules(
        linear_fc1=local.column_parallel_linear(), linear_fc2=local.row_parallel_linear()
    )
    sequential = ModuleSpec(experts.SequentialMLP, submodules=linears)
    return dataclasses.replace(submodules, experts=sequential)


class _LayerByFrequency(TransformerLayer):  # type: ignore[misc]
    """`--spec` repeats one spec for all layers, so each decides for itself whether it is dense."""

    def __init__(
        self,
        config: TransformerConfig,
        options_of: OptionsOfLayer,
        layer_number: int = 1,
        **stock: Any,
    ) -> None:
        for name in ("experimental_attention_variant", "heterogeneous_block_specs"):
            if getattr(config, name):
                raise ValueError(f"moe_layer's --spec cannot honour {name}; call use_moe_layer")
        if not config.num_moe_experts:
            raise ValueError("moe_layer's --spec needs num_moe_experts")
        groups = stock.get("pg_collection")
        stage = groups.pp.rank() if groups else None
        index = (
            layer_number - 1 + get_transformer_layer_offset(config, stock.get("vp_stage"), stage)
        )
        wants_engine = config.transformer_impl == "transformer_engine"
        specs = get_gpt_decoder_layer_specs(
            config,
            use_transformer_engine=wants_engine and find_spec("transformer_engine") is not None,
            normalization=config.normalization,
            qk_l2_norm=config.qk_l2_norm,
        )
        super().__init__(
            config, _swapped(specs[index].submodules, options_of), layer_number, **stock
        )


layer_spec = use_moe_layer(ModuleSpec(_LayerByFrequency))
float_layer_spec = use_moe_layer(layer_spec, precision="float")
