"""The Mixture-of-Experts layer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import checks
from .comm.header import sharing_faults
from .comm.transport import GroupTransport
from .config import MoEConfig, check_same_tensors, expert_counts
from .experts import ConstantExperts, MoEExperts, SharedExpert
from .router import Router, Routing
from .sharding.guards import ranks_of
from .sharding.load import LoadStatistics, summed_over_ranks
from .torch_support import is_plain_inference


class MoELayer(nn.Module):
    """Routes each token to `top_k` experts, which are sharded over the ranks of `group`.

    All ranks of the group build the layer together, call it together and run backward together.
    `group=None` is this process alone. `name` begins the messages of errors that involve other
    ranks; by default layers are numbered within their group as they are built. `balance_group`
    widens a "global" balance loss from `group` to all the ranks that share the batch.

    Assigning `config` changes any setting that leaves the parameters as they are.
    """

    config: MoEConfig

    def __init__(
        self,
        config: MoEConfig,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
        balance_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, MoEConfig):
            raise TypeError(f"config must be a MoEConfig, got {type(config).__name__}")
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be one of {checks.FLOATS}, got {dtype!r}")
        self.config = config
        self._transport = transport = GroupTransport.for_layer(group, "MoELayer", name)
        checks.divisible(config.num_experts, transport.size)
        across_batch = None
        if balance_group is not None:
            across_batch = GroupTransport(balance_group, transport.name)
            if not set(ranks_of(group)) <= set(ranks_of(balance_group)):
                raise ValueError("balance_group must include all the ranks of group")
        self.router = Router(config, transport, device, dtype, across_batch)
        self.experts = MoEExperts(config, transport, device, dtype)
        self.shared_expert = (
            SharedExpert(config, transport, device, dtype) if config.shared_expert_size else None
        )
        self.constant_experts = (
            ConstantExperts(config, device, dtype) if config.constant_experts else None
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and "config" in vars(self):
            check_same_tensors(self.config, value)
            for part in self.modules():
                if isinstance(part, (Router, MoEExperts, SharedExpert)):
                    part.config = value
        super().__setattr__(name, value)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, return_logits: bool = False) -> Any:
        """x is [..., H]. Where `mask` [...] is False, a token is padding: it is never read, counts
        nowhere, and gives zeros. With `return_logits`, the result is the output and the router's
        logits [..., E], which carry gradients."""
        if mask is None and not return_logits and self._is_plain_inference(x):
            if x.dim() == 2:
                return self.experts(x, *self.router(x, None), None)
            x_TH = x.flatten(0, -2)
            return self.experts(x_TH, *self.router(x_TH, None), None).view(x.shape)

        with sharing_faults(self._transport):
            x_TH, mask_T = self._as_tokens(x, mask)
            (expert_ids, probs), logits = self._route(x.shape, x_TH, mask_T, return_logits)

        # Dispatch, both matmuls and combine. The local terms overlap the combine.
        with sharing_faults(self._transport):
            routed_ids = expert_counts(self.config).routed_ids(expert_ids)
            local_terms = self._local_terms(x_TH, mask_T, expert_ids, probs)
            y_TH = self.experts(x_TH, routed_ids, probs, local_terms)

        # No view, as with a linear layer: FSDP's hook would not survive a write to one.
        y = torch.ops.aten._unsafe_view(y_TH, x.shape)
        return y if logits is None else (y, logits.reshape(*x.shape[:-1], logits.shape[1]))

    def _route(
        self, shape: torch.Size, x_TH: Tensor, mask_T: Tensor | None, return_logits: bool
    ) -> tuple[Routing, Tensor | None]:
        """Passes only the keywords that act, so that a replaced router need not know the others."""
        by_sequence = self.config.balance_scope == "sequence" and len(shape) > 2
        keywords = {"sequence_length": shape[-2]} if by_sequence else {}
        if return_logits:
            return self.router(x_TH, mask_T, return_logits=True, **keywords)
        return self.router(x_TH, mask_T, **keywords), None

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
        own, experts = self.router.counters.load, self.experts
        statistics = summed_over_ranks(
            own.to(self.router.weight.device),
            experts.routes_computed,
            self.config.num_experts,
            self._transport,
        )
        if reset:
            own.zero_()
            experts.routes_computed = 0
        return statistics

    def extra_repr(self) -> str:
        config = self.config
        return (
            f"hidden_size={config.hidden_size}, expert_size={config.expert_size}, "
            f"num_experts={config.num_experts}, top_k={config.top_k}, "
            f"precision={config.precision!r}, ranks={self._transport.size}"
        )
