"""Weight gradients, put off so that they can cover the last transfer of backward."""

from collections.abc import Mapping

from torch import Tensor

from ..kernels import OuterProduct, Stack, WeightList, shape_proxy, sum_dtype
from ..torch_support import span
from .compute_config import ComputeConfig


class WeightGradients:
    """Collects terms for the `wanted` weights, [L, N, D] or a bias [L, D], and sums them in one go.

    Once the terms hold more than `max_bytes`, they are summed early into fp32 or wider. Either way
    a gradient is rounded to its weight's dtype only once. A weight that has `buffers` gets its
    terms added to those instead.
    """

    def __init__(
        self,
        compute: ComputeConfig,
        wanted: Mapping[str, Stack],
        buffers: Mapping[str, WeightList],
        max_bytes: int | None,
    ) -> None:
        self._compute, self._buffers, self._max_bytes = compute.counted(), buffers, max_bytes
        self._wanted = {name: shape_proxy(weight) for name, weight in wanted.items()}
        self._terms: dict[str, list[OuterProduct]] = {name: [] for name in wanted}
        self._held_bytes: dict[int, int] = {}  # by address, since terms share operands
        self._sums: dict[str, Tensor] = {}

    def wants(self, *names: str) -> bool:
        return any(name in self._wanted for name in names)

    def defer(self, terms: Mapping[str, OuterProduct]) -> None:
        for name, pending in self._terms.items():
            term = terms[name]
            pending.append(term)
            self._held_bytes |= {t.data_ptr(): t.nbytes for t in (term.left, term.right)}
        if self._max_bytes is not None and sum(self._held_bytes.values()) > self._max_bytes:
            self._flush(last=False)

    def finish(self) -> dict[str, Tensor]:
        """An expert without routes gets zeros."""
        self._flush(last=True)
        return {
            name: self._sums.pop(name).to(like.dtype)
            if name in self._sums
            else like.new_zeros(like.shape)
            for name, like in self._wanted.items()
            if name not in self._buffers
        }

    def _flush(self, last: bool) -> None:
        for name, terms in self._terms.items():
            if terms:
                with span("backward weight gradients"):
                    self._multiply(name, terms, *self._destination(name, last))
                terms.clear()
        self._held_bytes.clear()

    def _multiply(self, name: str, terms: list[OuterProduct], out: Stack, accumulate: bool) -> None:
        compute = self._compute
        if compute.int8_backward and name in ("gate_up", "down"):
            compute.kernels.int8_weight_gradient(terms, out, accumulate, compute.rotate)
        else:
            compute.kernels.weight_gradient(terms, out, accumulate)

    def _destination(self, name: str, last: bool) -> tuple[Stack, bool]:
        """Where the next sum goes, and whether it adds to what is there."""
        if name in self._buffers:
            return self._buffers[name], True
        like, started = self._wanted[name], name in self._sums
        if not started:
            dtype = like.dtype if last else sum_dtype(like.dtype)
            self._sums[name] = like.new_empty(like.shape, dtype=dtype)
        return self._sums[name].view(len(like), -1, like.shape[-1]), started
