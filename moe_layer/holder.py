"""Reading experts' weights from the module that holds them, ours or another library's."""

from typing import NamedTuple

from torch import Tensor, nn

from .autograd.weights import ExpertWeights
from .comm.transport import GroupTransport
from .functional._moe import Options


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Holder(NamedTuple):
    module: nn.Module
    options: Options
    transport: GroupTransport  # over the ranks that share out the experts
    stacked: bool = True  # False for a single expert, whose tensors have no expert axis

    def weights(self) -> ExpertWeights:
        names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
        found = [getattr(self.module, name) for name in names]
        return ExpertWeights(
            *(t if t is None else local(t) if self.stacked else t[None] for t in found)
        )
