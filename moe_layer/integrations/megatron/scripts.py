"""Putting our layer into a training script that knows nothing of it."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core import pipeline_parallel
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import get_model_config

from ...engine.options import Options
from ...transforms.reuse import reuse_packed_weights
from .layer import MegatronMoELayer
from .specs import swapped


def take_over_process(options: Options) -> None:
    """From here on, every MoE layer that Megatron builds is ours, and weights are packed once for
    each run of a pipeline schedule. Call it before `megatron.training` is imported.

    Specs come from many functions, which differ by release and by model. But GPT's layers,
    multi-token prediction's and a hybrid stack's all pass through one constructor.
    """
    build_layer = TransformerLayer.__init__
    get_schedule = pipeline_parallel.get_forward_backward_func

    @functools.wraps(build_layer)
    def build_ours(layer: Any, config: Any, submodules: Any, *rest: Any, **keywords: Any) -> None:
        build_layer(layer, config, swapped(submodules, lambda _: options, []), *rest, **keywords)

    @functools.wraps(get_schedule)
    def get_packing_schedule(*arguments: Any, **keywords: Any) -> Callable[..., Any]:
        return _packing_once(get_schedule(*arguments, **keywords))

    TransformerLayer.__init__ = build_ours
    for module in (pipeline_parallel, pipeline_parallel.schedules):
        module.get_forward_backward_func = get_packing_schedule


def _packing_once(schedule: Callable[..., Any]) -> Callable[..., Any]:
    """The optimizer's step and the loading of checkpoints lie outside a schedule."""

    @functools.wraps(schedule)
    def run(*, model: Any, **arguments: Any) -> Any:
        for chunk in model if isinstance(model, list) else [model]:
            _refuse_stock(chunk)
        with reuse_packed_weights(model):
            return schedule(model=model, **arguments)

    return run


def _refuse_stock(chunk: Any) -> None:
    if not get_model_config(chunk).num_moe_experts:
        raise ValueError("moe_layer has nothing to replace in this model; give --num-experts")
    for name, module in chunk.named_modules():
        if isinstance(module, BaseMoELayer) and not isinstance(module, MegatronMoELayer):
            raise ValueError(
                f"{name} was built outside a TransformerLayer, and is still stock; give its spec "
                "to use_moe_layer"
            )
