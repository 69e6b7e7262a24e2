"""Putting our layer into Megatron's specs."""

import argparse
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, TypeGuard, TypeVar

from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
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
from . import settings
from .layer import MegatronMoELayer, OptionsOfLayer

Spec = TypeVar("Spec")
_LAUNCHER = "`torchrun -m moe_layer.integrations.megatron_lm`"
_STAGES = "dispatch", "routed_experts_compute", "combine"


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
    """A copy of a spec, with our layer in every MoE position. It may be a block's, a layer's or a
    hybrid stack's. A function that returns one gives a function with the same signature.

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
    if _is_spec_function(spec):
        # A partial of a module's function, with plain values: Bridge can write that as YAML.
        function: Any = partial(
            call_spec_function, spec, options._asdict() | {"precision": precision}
        )
        function.__signature__ = inspect.signature(spec)
        return function
    if not (isinstance(spec, ModuleSpec | partial) or hasattr(spec, "layer_specs")):
        raise TypeError(
            "spec must be a block spec, a layer spec, a stack spec or a function that returns one, "
            f"got {type(spec).__name__}"
        )
    found: list[object] = []
    result = swapped(spec, options_of, found)
    if not found:
        warnings.warn(
            "use_moe_layer found no MoELayer in this spec, so it stays stock. That is right only "
            "for dense layers; otherwise make the spec with num_experts",
            stacklevel=2,
        )
    return result


def _is_spec_function(spec: object) -> TypeGuard[Callable[..., Any]]:
    """A partial may also be the builder of a module."""
    if isinstance(spec, partial):
        return not isinstance(spec.func, type) and "submodules" not in spec.keywords
    return inspect.isroutine(spec)


def call_spec_function(
    make_spec: Callable[..., Any],
    options: dict[str, Any],
    /,
    *arguments: Any,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
    **keywords: Any,
) -> Any:
    """Stored run configs name this function, so it must keep its name and its module.

    Bridge passes a function only what its signature asks for. Read back from a run config, this one
    shows its own signature, so it takes all of that and passes on what `make_spec` asks for.
    """
    wanted = inspect.signature(make_spec).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
    for name, value in (("vp_stage", vp_stage), ("pp_rank", pp_rank)):
        if value is not None and (name in wanted or takes_any):
            keywords[name] = value
    return use_moe_layer(make_spec(*(arguments if wanted else ()), **keywords), **options)


def _options_of_layer(
    options: Options, precision: Precision | Callable[[int], Precision], layer_number: int
) -> Options:
    return options._replace(precision=precision(layer_number)) if callable(precision) else options


def swapped(spec: Any, options_of: OptionsOfLayer, found: list[object]) -> Any:
    """A copy of any part of a spec. Each MoE position in it is added to `found`."""
    if type(spec) in (list, tuple):
        return type(spec)(swapped(item, options_of, found) for item in spec)
    if isinstance(spec, partial):
        if (ours := _our_arguments(spec.func, options_of)) is not None:
            found.append(spec)
            return partial(_Builder, *spec.args, **spec.keywords | ours)
        if "submodules" not in spec.keywords:
            return spec
        return partial(spec, submodules=swapped(spec.keywords["submodules"], options_of, found))
    if not dataclasses.is_dataclass(spec) or isinstance(spec, type):
        return spec
    result: Any = copy.copy(spec)
    if isinstance(spec, ModuleSpec) and (ours := _our_arguments(spec.module, options_of)):
        found.append(spec)
        result.module = spec.module if spec.module is _LayerByFrequency else _Builder
        result.params = spec.params | ours
    else:
        vars(result).update({n: swapped(part, options_of, found) for n, part in vars(spec).items()})
    return result


def _our_arguments(module: Any, options_of: OptionsOfLayer) -> dict[str, Any] | None:
    """What to add to those of a module that we replace, or have replaced already."""
    if any(module is known for known in (MoELayer, _Builder, _LayerByFrequency)):
        return {"options_of": options_of}
    if not (isinstance(module, type) and issubclass(module, BaseMoELayer)):
        return None
    own = [n for n in _STAGES if getattr(module, n, None) is not getattr(MoELayer, n)]
    if own:
        raise ValueError(
            f"moe_layer replaces a subclass of MoELayer only if it inherits {', '.join(_STAGES)}; "
            f"{module.__name__} does not inherit {', '.join(own)}"
        )
    return {"options_of": options_of, "subclass": module}


class _EqualToStock(type):
    """Megatron 0.16 gives a layer its process groups only if `spec.module in (MoELayer, ...)`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is MoELayer

    __hash__ = type.__hash__


class _Builder(metaclass=_EqualToStock):
    """A class, because Megatron does not call a function that it finds in a spec."""

    def __new__(
        cls, config: TransformerConfig, *, submodules: Any, subclass: Any = None, **arguments: Any
    ) -> Any:
        submodules = _without_legacy_experts(submodules)
        if config.fp8_param or config.fp4_param:
            submodules = dataclasses.replace(submodules, experts=_unquantised(submodules.experts))
        kind = MegatronMoELayer if subclass is None else _with_our_stages(subclass)
        return kind(config, submodules=submodules, **arguments)


@cache
def _with_our_stages(subclass: type) -> type:
    return type(subclass.__name__, (MegatronMoELayer, subclass), {})


def _unquantised(experts_spec: Any) -> type:
    """Builds the experts outside Transformer Engine's context for quantised parameters."""
    from transformer_engine.pytorch import fp8_model_init

    class Builder:
        def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
            is_spec = isinstance(experts_spec, ModuleSpec)
            build = partial(build_module, experts_spec) if is_spec else experts_spec
            with fp8_model_init(enabled=False):
                return build(*arguments, **keywords)

    return Builder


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
        _refuse_overridden_flag()
        if config.mtp_num_layers:
            warnings.warn(
                "--spec does not reach the layers of multi-token prediction, which stay stock; "
                f"drop it, and start the script with {_LAUNCHER}",
                stacklevel=1,
            )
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
        submodules = swapped(specs[index].submodules, options_of, [])
        super().__init__(config, submodules, layer_number, **stock)


def _refuse_overridden_flag() -> None:
    """A user who falls back to float would otherwise go on in int8."""
    arguments = settings.megatron_lm_arguments()
    if getattr(arguments, "use_checkpoint_args", False):
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--spec", nargs="*")
        typed = parser.parse_known_args()[0].spec
        if typed and typed != list(arguments.spec):
            raise ValueError(
                f"--use-checkpoint-args has replaced --spec {' '.join(typed)} with the "
                f"checkpoint's {' '.join(arguments.spec)}; drop --spec, and choose the precision "
                f"with {_LAUNCHER}"
            )


layer_spec = use_moe_layer(ModuleSpec(_LayerByFrequency))
float_layer_spec = use_moe_layer(layer_spec, precision="float")
