"""The experts' parameters, and their form as autograd's flat lists of tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..comm.header import Settings
from ..comm.transport import GroupTransport
from ..kernels import Activation, PackedWeights, WeightList, Weights, shape_proxy, sum_dtype
from .options import Options

# Called in backward. It names the weights whose gradients are to be added straight into buffers of
# the caller's. Autograd then gets placeholders for them, which the caller must discard.
GradientBuffers = Callable[[], Mapping[str, WeightList]]
# For each weight, how many separate matrices it has, or 0. A pack, which autograd never sees,
# stands for itself.
Layout = tuple[int | PackedWeights, ...]


class Factors(NamedTuple):
    """One adapter, which adds b @ a to one projection."""

    projection: int  # 0 for gate_up, and 1 for down
    a: Tensor  # [L, r, inputs]
    b: Tensor  # [L, outputs, r]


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

    def with_adapters(self, adapters: Sequence[Factors]) -> "ExpertWeights":
        """Adds these to its own. A projection's adapters lie side by side, as one of a higher rank,
        and zeros give both projections the same rank."""
        own = Factors(0, *self[4:6]), Factors(1, *self[6:8])  # type: ignore[arg-type]
        adapters = [*adapters, *(each for each in own if each.a is not None)]
        groups = [[each for each in adapters if each.projection == index] for index in (0, 1)]
        rank = max(sum(each.a.shape[1] for each in group) for group in groups)
        factors: list[Any] = []
        for weight, group in zip((self.gate_up, self.down), groups, strict=True):
            base = shape_proxy(weight)
            (experts, outputs, inputs), dtype = base.shape, sum_dtype(base.dtype)
            for each in group:
                if (*each.b.shape[:2], each.a.shape[2]) != base.shape:
                    raise ValueError(
                        f"an adapter is for weights of shape {[*each.b.shape[:2], each.a.shape[2]]}"
                        f", but this rank holds {list(base.shape)}; adapters need whole experts, "
                        'which transformers may only shard with ep_implementation="moe_layer"'
                    )
            a = torch.cat([base.new_zeros(experts, 0, inputs), *(each.a for each in group)], 1)
            b = torch.cat([base.new_zeros(experts, outputs, 0), *(each.b for each in group)], 2)
            missing = rank - a.shape[1]
            factors += F.pad(a.to(dtype), (0, 0, 0, missing)), F.pad(b.to(dtype), (0, missing))
        return ExpertWeights(*self[:4], *(factor.contiguous() for factor in factors))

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
