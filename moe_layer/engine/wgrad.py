"""The weight gradients (wgrad) of one backward pass: when they are multiplied, and into what."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from torch import Tensor

from ..kernels import Kernels, OuterProduct, Stack, WeightList, shape_proxy, sum_dtype
from ..torch_support import span
from .options import Options
from .weights import ExpertWeights, GradientBuffers

# Terms of gradients, each with the name of its weight and its local expert.
Returned = Sequence[tuple[str, int, Tensor]]


class WeightGradients:
    """The wgrad of the weights named in `wanted`, put off so that it can cover a transfer, or wait
    for a later pass. It collects the operands of each part, and multiplies them in one go.

    Before the operands would hold more than `max_bytes`, they are summed early into fp32 or wider,
    unless those sums would take more memory than they save. Either way a gradient is rounded to
    its weight's dtype only once. A weight for which `buffers` gives any gets its sums added to
    those instead. `routes` is the number of them in all parts together.
    """

    def __init__(
        self,
        kernels: Kernels,
        options: Options,
        weights: ExpertWeights,
        wanted: Sequence[str],
        buffers: GradientBuffers | None,
        max_bytes: int | None,
        routes: int,
    ) -> None:
        self._kernels, self._options = kernels, options
        self._weights, self._max_bytes = weights, max_bytes
        self._claim_buffers, self._routes, self._routes_seen = buffers, routes, 0
        self._wanted = {name: shape_proxy(getattr(weights, name)) for name in wanted}
        self._terms: dict[str, list[OuterProduct]] = {name: [] for name in wanted}
        self._held_bytes: dict[int, int] = {}  # by address, since terms share operands
        self._sums: dict[str, Tensor] = {}

    @cached_property
    def _buffers(self) -> Mapping[str, WeightList]:
        return self._claim_buffers() if self._claim_buffers else {}

    def wants(self, *names: str) -> bool:
        return any(name in self._wanted for name in names)

    def defer(
        self, terms: Mapping[str, OuterProduct], routes: int, free: Sequence[Tensor | None]
    ) -> None:
        """Holding the operands in `free` costs nothing. Room is made before terms are added, so
        that a lone part, however large, is multiplied straight into the gradient's dtype."""
        wanted = [terms[name] for name in self._terms]
        sizes = {t.data_ptr(): t.nbytes for term in wanted for t in (term.left, term.right)}
        sizes |= {t.data_ptr(): 0 for t in free if t is not None}
        self._routes_seen += routes
        if self._must_flush(sum((self._held_bytes | sizes).values())):
            self._flush(last=False)
        self._held_bytes |= sizes
        for pending, term in zip(self._terms.values(), wanted, strict=True):
            pending.append(term)

    def sums(self) -> dict[str, Tensor]:
        """Of the wanted weights that have no buffers. An expert without routes gets zeros."""
        self._flush(last=True)
        return {
            name: self._sums.pop(name).to(like.dtype)
            if name in self._sums
            else like.new_zeros(like.shape)
            for name, like in self._wanted.items()
            if name not in self._buffers
        }

    def finish(self, returned: Callable[[], Returned] = tuple) -> list[Tensor | None]:
        """In the order of `ExpertWeights.flatten`. `returned` is called after the multiplications,
        and gives the terms that other ranks have made."""
        gradients = self.sums()
        for name, expert, term in returned():
            if name in self._wanted:
                self._buffers.get(name, gradients.get(name))[expert].add_(term)  # type: ignore[index]
        return list(self._weights.flat_gradients(gradients, self._buffers))

    def _must_flush(self, held_bytes: int) -> bool:
        if self._max_bytes is None or held_bytes <= self._max_bytes:
            return False
        if self._sums:
            return True
        wide_bytes = sum(
            like.numel() * sum_dtype(like.dtype).itemsize
            for name, like in self._wanted.items()
            if like.dtype != sum_dtype(like.dtype) and name not in self._buffers
        )
        return held_bytes * self._routes / self._routes_seen > self._max_bytes + wide_bytes

    def _flush(self, last: bool) -> None:
        for name, terms in self._terms.items():
            if terms:
                with span("backward weight gradients"):
                    self._multiply(name, terms, last)
                terms.clear()
        self._held_bytes.clear()

    def _multiply(self, name: str, terms: list[OuterProduct], last: bool) -> None:
        kernels, options = self._kernels, self._options
        is_main = name in ("gate_up", "down")
        if is_main and options.int8.wgrad:
            kernels.int8_weight_gradient(terms, *self._destination(name, last), options.rotate)
        elif is_main and last and name not in self._sums and name not in self._buffers:
            self._sums[name] = kernels.new_weight_gradient(terms, self._wanted[name])
        else:
            kernels.weight_gradient(terms, *self._destination(name, last))

    def _destination(self, name: str, last: bool) -> tuple[Stack, bool]:
        """Where the next sum goes, and whether it adds to what is there."""
        if name in self._buffers:
            return self._buffers[name], True
        like, started = self._wanted[name], name in self._sums
        if not started:
            dtype = like.dtype if last else sum_dtype(like.dtype)
            self._sums[name] = like.new_empty(like.shape, dtype=dtype)
        return self._sums[name].view(len(like), -1, like.shape[-1]), started
