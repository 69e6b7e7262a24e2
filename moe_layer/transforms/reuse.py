"""Packing experts' weights once for all the micro-batches of a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import checks
from ..engine.pack_cache import Projection, keeping
from ..sharding.discovery import accessor_of
from ..torch_support import fsdp_shards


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
    shards = {place: read for module in modules for place, read in fsdp_shards(module).items()}
    for accessor in filter(None, map(accessor_of, modules)):
        for name in accessor.names:
            key, current = (id(accessor.module), name), partial(accessor.matrices, name)
            if read_shard := shards.get((accessor.module, name)):
                yield key, Projection(current, partial(_as_list, read_shard))
            elif not accessor.under_fsdp:
                yield key, Projection(current)


def _as_list(read: Callable[[], Tensor]) -> list[Tensor]:
    return [read()]
