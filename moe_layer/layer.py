"""The Mixture-of-Experts layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import checks
from .comm.header import sharing_faults
from .comm.transport import GroupTransport
from .config import MoEConfig, expert_counts
from .experts import ConstantExperts, MoEExperts, SharedExpert
from .router import Router
from .torch_support import is_plain_inference


@dataclass(frozen=True)
class LoadStatistics:
    """Routes chosen by all the ranks of a group, the dropped ones included."""

    per_expert: Tensor  # [E] int64, followed by the zero, copy and constant experts
    per_rank: Tensor  # [W] int64
    dropped: int
    # [W] int64: the routes that each rank computed, after drops and loans. No checkpoint stores it.
    computed_per_rank: Tensor | None = None


class MoELayer(nn.Module):
    """Routes each token to `top_k` experts, which are sharded over the ranks of `group`.

    All ranks of the group build the layer together, call it together and run backward together.
    `group=None` is this process alone. `name` begins the messages of errors that involve other
    ranks; by default layers are numbered within their group as they are built.
    """

    def __init__(
        self,
        config: MoEConfig,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, MoEConfig):
            raise TypeError(f"config must be a MoEConfig, got {type(config).__name__}")
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be one of {checks.FLOATS}, got {dtype!r}")
        self.config = config
        self._transport = transport = GroupTransport.for_layer(group, "MoELayer", name)
        checks.divisible(config.num_experts, transport.size)
        self.router = Router(config, transport, device, dtype)
        self.experts = MoEExperts(config, transport, device, dtype)
        self.shared_expert = (
            SharedExpert(config, transport, device, dtype) if config.shared_expert_size else None
        )
        self.constant_experts = (
            ConstantExperts(config, device, dtype) if config.constant_experts else None
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x is [..., H]. Where `mask` [...] is False, a token is padding: it is never read, counts
        nowhere, and gives zeros."""
        if mask is None and self._is_plain_inference(x):
            if x.dim() == 2:
                return self.experts(x, *self.router(x, None), None)
            x_TH = x.flatten(0, -2)
            return self.experts(x_TH, *self.router(x_TH, None), None).view(x.shape)

        with sharing_faults(self._transport):
            x_TH, mask_T = self._as_tokens(x, mask)
            expert_ids, probs = self.router(x_TH, mask_T)

            # Dispatch, both matmuls and combine. The local terms overlap the combine.
            routed_ids = expert_counts(self.config).routed_ids(expert_ids)
            local_terms = self._local_terms(x_TH, mask_T, expert_ids, probs)
            y_TH = self.experts(x_TH, routed_ids, probs, local_terms)

        # No view, as with a linear layer: FSDP's hook would not survive a write to one.
        return torch.ops.aten._unsafe_view(y_TH, x.shape)

    def _is_plain_inference(self, x: Tensor) -> bool:
        """Whether `forward` has nothing to add to the router and the routed experts, which check
        their own arguments. For a few tokens, its other steps would take a noticeable time."""
        config = self.config
        return (
            self._transport.size == 1
            and self.shared_expert is None
            and not any(expert_counts(config)[1:])
            and is_plain_inference(x, self.router.weight)
            and x.dim() >= 2
            and x.shape[-1] == config.hidden_size
        )

    def _local_terms(
        self, x_TH: Tensor, mask_T: Tensor | None, expert_ids: Tensor, probs: Tensor
    ) -> Callable[[], Tensor] | None:
        """Gives the sum of the shared, copy and constant experts, if there are any."""
        counts = expert_counts(self.config)
        has_special = counts.copy > 0 or counts.constant > 0

        def work() -> Tensor:
            terms = [] if self.shared_expert is None else [self.shared_expert(x_TH, mask_T)]
            if has_special:
                constants = None if self.constant_experts is None else self.constant_experts()
                invariant = self.config.batch_invariant
                terms.append(counts.special_output(x_TH, expert_ids, probs, constants, invariant))
            return sum(terms[1:], terms[0])

        return work if has_special or self.shared_expert is not None else None

    def _as_tokens(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        weight = self.router.weight
        self._transport.following(weight)
        check = checks.Tensors(hidden_size=self.config.hidden_size)
        check("the layer", weight, "experts hidden_size")
        batch = check.batch_axes(x)
        check("x", x, f"{batch} hidden_size")
        checks.compute_dtype("x", x, **{"the layer": weight})
        x_TH = x.reshape(-1, x.shape[-1])
        if mask is None:
            return x_TH, None
        check("mask", mask, batch, [torch.bool])
        return x_TH.where(mask.reshape(-1, 1), 0), mask.reshape(-1)

    def load_statistics(self, *, reset: bool = False) -> LoadStatistics:
        """The load since the last reset. All ranks of the group call this together."""
        own, transport = self.router._counters.load, self._transport
        computed = own.new_zeros(transport.size)
        computed[transport.rank] = self.experts.routes_computed
        both = torch.cat([own, computed]).to(self.router.weight.device)
        total, computed = transport.sum_(both, "load statistics").split([len(own), transport.size])
        if reset:
            own.zero_()
            self.experts.routes_computed = 0
        per_rank = total[: self.config.num_experts].view(transport.size, -1).sum(1)
        computed = computed if transport.size > 1 else per_rank - total[-1]
        return LoadStatistics(total[:-1], per_rank, int(total[-1]), computed)

    def extra_repr(self) -> str:
        config = self.config
        return (
            f"hidden_size={config.hidden_size}, expert_size={config.expert_size}, "
            f"num_experts={config.num_experts}, top_k={config.top_k}, "
            f"precision={config.precision!r}, ranks={self._transport.size}"
        )
