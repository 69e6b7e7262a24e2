"""Packing experts' weights once for all the micro-batches of a step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import checks
from ..engine.pack_cache import Projection, keeping
from ..sharding.discovery import accessor_of


@contextmanager
def reuse_packed_weights(model: nn.Module | Sequence[nn.Module]) -> Iterator[None]:
    """Inside, each int8 expert's weights are quantised at their first use and then kept, for later
    micro-batches, recomputation and backward. They stay trainable, and no result changes.

    Leave the scope before the weights change. A change that torch records is followed, but a write
    through `.data` may not be. `model` may be a list, such as Megatron's model chunks.
    """
    chunks: Any = model if isinstance(model, list | tuple) else [model]
    for chunk in chunks:
        checks.module("model", chunk)
    modules = [module for chunk in chunks for module in chunk.modules()]
    with ExitStack() as stack:
        kept = [stack.enter_context(keeping(*each)) for each in _projections(modules)]

        def forget(*_: object) -> None:
            for projection in kept:
                projection.forget()

        # Fused optimizers, and those that step a master copy, may raise no version.
        stack.enter_context(register_optimizer_step_post_hook(forget))
        yield


def _projections(modules: list[nn.Module]) -> Iterator[tuple[tuple[int, str], Projection]]:
    sharded = {
        (id(each._module_info.module), each._module_info.param_name): each
        for module in modules
        for each in _fsdp_parameters(module)
    }
    for module in modules:
        if accessor := accessor_of(module):
            for name in accessor.names:
                key, current = (id(module), name), partial(_parameter, module, name)
                if key in sharded:
                    yield key, Projection(current, partial(_shard, sharded[key]))
                elif not accessor.under_fsdp:
                    yield key, Projection(current)
        elif read := getattr(type(module), "_expert_matrices", None):
            for name, matrices in read(module).items():
                yield (id(module), name), Projection(matrices)


def _parameter(module: nn.Module, name: str) -> list[Tensor]:
    """None, if it has been released or is computed by a parametrization."""
    parameter = module._parameters.get(name)
    return [] if parameter is None else [parameter]


def _shard(fsdp_parameter: Any) -> list[Tensor]:
    return [fsdp_parameter.sharded_param]


def _fsdp_parameters(module: Any) -> list[Any]:
    """FSDP2's records of what it manages through this module. A module's own attributes show the
    shards only while it is not gathered."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each for group in groups if group is not None for each in group.fsdp_params]
