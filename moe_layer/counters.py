"""What a router keeps between calls, outside its state dict."""

import torch
from torch import Tensor

from .torch_support import is_recomputing, is_tracing


class Counters:
    """No buffers, so that no wrapper casts, saves or broadcasts them. They change only in place,
    since a CUDA graph keeps their addresses."""

    def __init__(self, experts: int) -> None:
        with torch.inference_mode(False):
            self.loss_scale = torch.ones((), dtype=torch.float32, device="cpu")
            # Routes per expert since the bias last moved.
            self.demand = torch.zeros(experts, dtype=torch.int64, device="cpu")
            # Routes per expert since the statistics were reset, followed by the number dropped.
            self.load = torch.zeros(experts + 1, dtype=torch.int64, device="cpu")

    def follow(self, device: torch.device) -> None:
        """Moves them, unless that would lose their values."""
        if device != self.load.device and device.type != "meta":
            with torch.inference_mode(False):
                self.loss_scale = self.loss_scale.to(device)
                self.demand = self.demand.to(device)
                self.load = self.load.to(device)

    def add(self, counts_E: Tensor, dropped: Tensor, is_demand: bool) -> None:
        """A checkpoint's second pass adds nothing. Compiled code asks each time that it runs."""
        once = _zero_if_recomputing_op if is_tracing() else _zero_if_recomputing
        load = once(torch.cat([counts_E, dropped]))
        self.follow(load.device)
        self.load.add_(load)
        if is_demand:
            self.demand.add_(load[:-1])

    def set_loss_scale(self, scale: float | Tensor) -> None:
        """Unseen by autograd, since graphs that await backward hold the tensor."""
        if isinstance(scale, Tensor):
            self.loss_scale.data.copy_(scale.reshape(()))
        else:
            self.loss_scale.data.fill_(scale)


def _zero_if_recomputing(counts: Tensor) -> Tensor:
    return torch.zeros_like(counts) if is_recomputing() else counts.clone()


_zero_if_recomputing_op = torch.library.custom_op(
    "moe_layer::zero_if_recomputing", _zero_if_recomputing, mutates_args=()
)
_zero_if_recomputing_op.register_fake(torch.empty_like)
