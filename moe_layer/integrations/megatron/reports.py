"""What a run is told: which layers are ours, and how many tokens each expert got."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_log = logging.getLogger(__package__)
# The layers that have been built since the last announcement, on a pipeline stage's first rank.
unannounced: WeakKeyDictionary[Any, None] = WeakKeyDictionary()


def announce() -> None:
    """One line for a model. Only at its first forward pass is it known to be complete."""
    if not unannounced:
        return
    names = defaultdict(list)
    for layer in unannounced:
        names[layer._options.precision].append(_name(layer))
    unannounced.clear()
    parts = (f"{', '.join(each)} in {precision}" for precision, each in names.items())
    _log.info("moe_layer runs the experts of layers %s", "; ".join(parts))


def _name(layer: Any) -> str:
    number, last = layer.layer_number, layer.config.num_layers
    if getattr(layer, "is_mtp_layer", False):
        return f"MTP {number}"
    return f"MTP {number - last}" if number and number > last else str(number)  # 0.16 counts on


class TokensPerExpert:
    """The second argument of `linear_fc1`, where Megatron's statistics look for it.

    It is counted only if a hook reads it, which all ranks of the group must then do.
    """

    def __init__(self, layer: Any, expert_ids: Tensor) -> None:
        self._layer, self._expert_ids = layer, expert_ids

    def __iter__(self) -> Iterator[int]:
        layer, ids = self._layer, self._expert_ids
        counts = torch.bincount(ids[ids >= 0], minlength=layer.config.num_moe_experts)
        layer._transport.sum_(counts, "counting tokens per expert")
        return iter(counts[layer.local_expert_indices].tolist())
