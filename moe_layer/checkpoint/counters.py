"""The routers' counters, which are in no state dict. Each rank has its own, stored as one row."""

from collections.abc import Mapping
from typing import Any

import torch

from ..router import Router
from ..sharding.local_shard import LocalShard
from .errors import CheckpointError, check_shape
from .model import ModelState
from .ranks import Ranks


class StoredCounters:
    """Turns all routers' counters into shards to store, and stored rows back into counters."""

    def __init__(self, model: ModelState, ranks: Ranks) -> None:
        self._ranks = ranks
        self._counters = {
            f"counters/{name}/{counter}": getattr(router.counters, counter)
            for name, router in model.modules(Router).items()
            for counter in ("demand", "load")
        }

    def to_store(self) -> dict[str, LocalShard]:
        rows = {name: counter[None] for name, counter in self._counters.items()}
        rank, size = self._ranks.rank, self._ranks.size
        return {
            name: LocalShard(row, (size, row.shape[1]), (rank, 0)) for name, row in rows.items()
        }

    def to_fill(self, index: Mapping[str, Any]) -> dict[str, LocalShard]:
        """Each stored row goes to one rank, so that the sum over all ranks stays the same."""
        shards = {}
        for name, counter in self._counters.items():
            if name not in index:
                raise CheckpointError(f"it lacks {name}")
            rows, width = index[name]["shape"]
            check_shape(name, [width], counter.shape)
            first, last = ((self._ranks.rank + i) * rows // self._ranks.size for i in (0, 1))
            own = torch.empty(last - first, width, dtype=torch.int64, device="cpu")
            shards[name] = LocalShard(own, (rows, width), (first, 0))
        return shards

    def load(self, shards: Mapping[str, LocalShard]) -> None:
        for name, counter in self._counters.items():
            counter.copy_(shards[name].local.sum(0))
