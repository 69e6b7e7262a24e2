"""The experts' parameters, and their form as autograd's flat lists of tensors."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.header import Settings
from ..comm.transport import GroupTransport
from ..kernels import Activation, PackedWeights, WeightList, Weights
from .options import Options

# Called in backward. It names the weights whose gradients are to be added straight into buffers of
# the caller's. Autograd then gets placeholders for them, which the caller must discard.
GradientBuffers = Callable[[], Mapping[str, WeightList]]
# For each weight, how many separate matrices it has, or 0. A pack, which autograd never sees,
# stands for itself.
Layout = tuple[int | PackedWeights, ...]


class ExpertWeights(NamedTuple):
    """An adapter of rank r adds b @ a to its projection. All four factors are given, or none."""

    gate_up: Weights  # [L, Z, H]
    down: Weights  # [L, H, I]
    gate_up_bias: Tensor | None  # [L, Z]
    down_bias: Tensor | None  # [L, H]
    gate_up_a: Tensor | None = None  # [L, r, H]
    gate_up_b: Tensor | None = None  # [L, Z, r]
    down_a: Tensor | None = None  # [L, r, I]
    down_b: Tensor | None = None  # [L, H, r]

    @property
    def layout(self) -> Layout:
        return tuple(
            w if isinstance(w, PackedWeights) else len(w) if isinstance(w, WeightList) else 0
            for w in self
        )

    @property
    def trained(self) -> tuple[str, ...]:
        pairs = zip(self._fields, self, strict=True)
        return tuple(name for name, w in pairs if w is not None and w.requires_grad)

    def fingerprint(self) -> Tensor | None:
        """An int64 on the weights' device, from a few of their values. Two ranks have the same one
        only if their experts are copies of each other, or if it is 0, as it is for experts that
        start alike on purpose: as constants, or upcycled from one dense layer."""
        down = self.down
        if isinstance(down, PackedWeights):
            down = down.scales.flatten(1)[:, None, : down.shape[1]]  # without any padding
        count = min(16, down.shape[-1] // 8 * 4)  # values that fill whole int64 words
        if not count:
            return None
        with torch.no_grad():
            first = down[0][-1]
            other = down[-1][-1, :count] if len(down) > 1 else first[-count:]
            return (first[:count] - other).nan_to_num_(0, 0, 0).view(torch.int64).sum()

    def without_stale_packs(self, layout: str) -> "ExpertWeights":
        """Packs that compiled code has read are only as good as their `fresh` says."""
        stale = {
            name: weight.source
            for name, weight in (("gate_up", self.gate_up), ("down", self.down))
            if isinstance(weight, PackedWeights)
            and weight.fresh is not None
            and not (weight.fresh and weight.layout == layout)
        }
        return self._replace(**stale) if stale else self  # type: ignore[arg-type]

    def flatten(self) -> list[Tensor | None]:
        unpacked = (w for w in self if not isinstance(w, PackedWeights))
        return [t for w in unpacked for t in (w.tensors if isinstance(w, WeightList) else [w])]

    @staticmethod
    def unflatten(tensors: Iterator[Any], layout: Layout) -> "ExpertWeights":
        def take(entry: int | PackedWeights) -> Any:
            if isinstance(entry, PackedWeights):
                return entry
            return WeightList(tuple(islice(tensors, entry))) if entry else next(tensors)

        return ExpertWeights(*map(take, layout))

    def flat_gradients(
        self, gradients: Mapping[str, Tensor], buffers: Mapping[str, WeightList]
    ) -> Iterator[Tensor | None]:
        """In the order of `flatten`."""
        for name, weight in self._asdict().items():
            if isinstance(weight, PackedWeights):
                continue
            if not isinstance(weight, WeightList):
                yield gradients.get(name)
            elif name in buffers:
                # Aliases, since autograd copies a gradient that anything else holds.
                placeholder = weight[0].new_empty(weight[0].shape)
                yield from (placeholder.detach() for _ in weight.tensors)
            else:
                yield from gradients[name].unbind() if name in gradients else [None] * len(weight)


class ExpertShard(NamedTuple):
    """This rank's experts and how to run them: what every entry point hands to the engine."""

    weights: ExpertWeights
    activation: Activation
    options: Options
    transport: GroupTransport  # over the ranks that hold the other shards
    settings: Settings | None = None  # the caller's own, on which all ranks must agree too
    gradient_buffers: GradientBuffers | None = None
    # Across ranks, it is told how many routes this rank computes in the call.
    count_routes: Callable[[int], None] | None = None
