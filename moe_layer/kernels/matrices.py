"""The forms that experts' weights take, beside one [L, N, D] tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class WeightList:
    """Separate tensors of one shape and dtype, such as a framework's own parameters."""

    tensors: tuple[Tensor, ...]
    transposed: bool = False

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, expert: int) -> Tensor:
        return self.tensors[expert].T if self.transposed else self.tensors[expert]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[expert] for expert in range(len(self)))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self[0].shape])

    @property
    def mT(self) -> "WeightList":
        return WeightList(self.tensors, not self.transposed)

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors)


Stack = Tensor | WeightList


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """Weights in int8, laid out for the kernels whose description is `layout`.

    Int8 rows multiply them as they are. Backward multiplies their `mT`: that of the `source` if it
    is still there, and else that of the int8 values.
    """

    values: Tensor
    scales: Tensor
    shape: torch.Size
    dtype: torch.dtype  # of the weights that were packed
    layout: str
    rotated: bool
    gated: bool
    source: Tensor | None = None
    transposed: bool = False
    # In compiled code, which cannot pack anew: whether the source is still what was packed.
    fresh: Tensor | None = None
    requires_grad = False

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def mT(self) -> "Tensor | PackedWeights":
        if self.source is not None:
            return self.source.mT
        experts, rows, columns = self.shape
        shape = torch.Size([experts, columns, rows])
        return replace(self, shape=shape, transposed=not self.transposed)


Weights = Stack | PackedWeights


def shape_proxy(weights: Weights) -> Tensor:
    """A tensor of the weights' shape, dtype and device."""
    if isinstance(weights, PackedWeights):
        return weights.scales.new_empty((), dtype=weights.dtype).expand(weights.shape)
    return weights[0].expand(weights.shape) if isinstance(weights, WeightList) else weights


def store_sums(sums_LND: Tensor, out_LND: Stack, accumulate: bool) -> None:
    """Copies or adds stacked sums to weights' gradients, which may be separate tensors."""
    separate = isinstance(out_LND, WeightList)
    for out, sums in zip(out_LND, sums_LND, strict=True) if separate else [(out_LND, sums_LND)]:
        assert isinstance(out, Tensor)
        (out.add_ if accumulate else out.copy_)(sums)
