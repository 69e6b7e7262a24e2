"""The experts' weights as kernels take them: one [L, N, D] tensor, a list, or an int8 pack."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class WeightList:
    """One [N, D] tensor per expert, as Megatron keeps them, indexed like an [L, N, D] stack."""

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

    Forward's int8 GEMM reads them as they are. Dgrad reads their `mT`, which is that of the
    floating `source` if that is still there. Otherwise the kernels dequantise the int8 values.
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
    def backend(self) -> str:
        """The `name` of the kernels that made the pack, and that can unpack it."""
        return self.layout.partition(" ")[0]

    @property
    def mT(self) -> "Tensor | PackedWeights":
        if self.source is not None:
            return self.source.mT
        experts, rows, columns = self.shape
        shape = torch.Size([experts, columns, rows])
        return replace(self, shape=shape, transposed=not self.transposed)


Weights = Stack | PackedWeights


def shape_proxy(weights: Weights) -> Tensor:
    """A tensor of the weights' shape, dtype and device, made without a copy. Ignore its values."""
    if isinstance(weights, PackedWeights):
        return weights.scales.new_empty((), dtype=weights.dtype).expand(weights.shape)
    return weights[0].expand(weights.shape) if isinstance(weights, WeightList) else weights


def stacked_view(matrices: Sequence[Tensor]) -> Tensor | None:
    """`torch.stack` without a copy, for contiguous tensors that follow each other in one buffer."""
    first = matrices[0]
    for index, matrix in enumerate(matrices):
        follows = (
            (matrix.shape, matrix.dtype) == (first.shape, first.dtype)
            and matrix.is_contiguous()
            and matrix.untyped_storage() is first.untyped_storage()
            and matrix.storage_offset() == first.storage_offset() + index * first.numel()
        )
        if not follows:
            return None
    return first.as_strided([len(matrices) * first.numel()], [1]).view(-1, *first.shape)


def store_sums(sums_LND: Tensor, out_LND: Stack, accumulate: bool) -> None:
    """Copies or adds stacked sums to weights' gradients, which may be separate tensors."""
    store = Tensor.add_ if accumulate else Tensor.copy_
    if isinstance(out_LND, WeightList):
        for out, sums in zip(out_LND, sums_LND, strict=True):
            store(out, sums)
    else:
        store(out_LND, sums_LND)
