"""The experts' parameters, and their form as autograd's flat lists of tensors."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels import Matrices, Stack

# Called in backward. It names the weights whose gradients are to be added straight into buffers of
# the caller's. Autograd then gets placeholders for them, which the caller must discard.
GradientBuffers = Callable[[], Mapping[str, Matrices]]
Layout = tuple[int, ...]  # for each weight, how many separate matrices it has, or 0


class ExpertWeights(NamedTuple):
    gate_up: Stack  # [L, Z, H]
    down: Stack  # [L, H, I]
    gate_up_bias: Tensor | None  # [L, Z]
    down_bias: Tensor | None  # [L, H]

    @property
    def layout(self) -> Layout:
        return tuple(len(weight) if isinstance(weight, Matrices) else 0 for weight in self)

    def flatten(self) -> list[Tensor | None]:
        return [t for w in self for t in (w.tensors if isinstance(w, Matrices) else [w])]

    @staticmethod
    def unflatten(tensors: Iterator[Any], layout: Layout) -> "ExpertWeights":
        weights: list[Any] = [
            Matrices(tuple(islice(tensors, count))) if count else next(tensors) for count in layout
        ]
        return ExpertWeights(*weights)

    def flat_gradients(
        self, gradients: Mapping[str, Tensor], buffers: Mapping[str, Matrices]
    ) -> Iterator[Tensor | None]:
        """In the order of `flatten`."""
        for name, weight in self._asdict().items():
            if not isinstance(weight, Matrices):
                yield gradients.get(name)
            elif name in buffers:
                # Aliases, since autograd copies a gradient that anything else holds.
                placeholder = weight[0].new_empty(weight[0].shape)
                yield from (placeholder.detach() for _ in weight.tensors)
            else:
                yield from gradients[name].unbind() if name in gradients else [None] * len(weight)
