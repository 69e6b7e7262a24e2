"""The router: which experts a token goes to, with what weights, and the pressure to balance them.

Shapes: T tokens, H hidden size, E experts of all kinds, K experts per token.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import checks
from .autograd import invariant, operators
from .autograd.auxiliary_loss import WithLoss
from .autograd.grouped_matmul import GroupedMatmul, Product
from .autograd.routing_weights import RoutingWeights
from .comm.header import exchange_status
from .comm.transport import GroupTransport
from .config import MoEConfig, expert_counts
from .kernels import Kernels, routing, select, sum_dtype
from .kernels.routes import one_group
from .replay import may_replay, replayed
from .sharding.initialization import draw_seed, fill_like_linear_
from .sharding.load import counted_once
from .sharding.local_shard import local_shard, overwriting
from .torch_support import (
    always_recomputed,
    eager_only,
    is_plain_inference,
    is_recomputing,
    is_tracing,
)


class Counters:
    """A router's running counts of routes, and the scale of its balance losses.

    They are no buffers, so that no wrapper casts, saves or broadcasts them. They change only in
    place, since a CUDA graph keeps their addresses.
    """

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

    def add(self, counts_E: Tensor, dropped: Tensor | None, is_demand: bool) -> None:
        """A checkpoint's second pass adds nothing."""
        if not is_tracing() and is_recomputing():
            return
        load = counted_once(counts_E if dropped is None else torch.cat([counts_E, dropped]))
        self.follow(load.device)
        self.load[: len(load)].add_(load)
        if is_demand:
            self.demand.add_(load[: len(counts_E)])

    def set_loss_scale(self, scale: float | Tensor) -> None:
        """Unseen by autograd, since graphs that await backward hold the tensor."""
        if isinstance(scale, Tensor):
            self.loss_scale.data.copy_(scale.reshape(()))
        else:
            self.loss_scale.data.fill_(scale)


class Routing(NamedTuple):
    expert_ids: Tensor  # [T, K] int64; -1 for padding and for dropped routes
    probs: Tensor  # [T, K], float32 or wider


class Router(nn.Module):
    """Scores every token against every expert, and chooses its `top_k` with their weights.

    Every rank holds the whole router. In training, the gradients of the balance losses join those
    of the weights in backward. `balance_loss` and `z_loss` show the last training batch's, before
    their coefficients.
    """

    expert_bias: Tensor | None
    # The ranks of a "global" balance loss, if they are more than those that shard the experts.
    across_batch: GroupTransport | None = None

    def __init__(
        self,
        config: MoEConfig,
        transport: GroupTransport,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        across_batch: GroupTransport | None = None,
    ) -> None:
        super().__init__()
        if config.top_k == 1 and config.renormalize:
            warnings.warn(
                "with top_k=1 and renormalize=True every routing weight is the same, so the task "
                "loss cannot train the router; set renormalize=False",
                stacklevel=3,
            )
        self.config, self._transport, self.across_batch = config, transport, across_batch
        experts = sum(expert_counts(config))
        self.weight = nn.Parameter(
            torch.empty(experts, config.hidden_size, device=device, dtype=dtype)
        )
        bias = torch.empty(experts, device=device, dtype=torch.float32)
        self.register_buffer("expert_bias", None if config.bias_update_rate is None else bias)
        self.balance_loss: Tensor | None = None
        self.z_loss: Tensor | None = None
        self._counters = Counters(experts)
        self._counters.follow(self.weight.device)
        self.reset_parameters()

    @property
    def counters(self) -> Counters:
        return self._counters

    @property
    def balance_transport(self) -> GroupTransport:
        """The ranks over whose tokens a "global" balance loss is taken."""
        return self.across_batch or self._transport

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            with overwriting(local_shard(self.weight)) as weight:
                fill_like_linear_(draw_seed(self._transport.following(weight)), (weight, None))
        if self.expert_bias is not None:
            self.expert_bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The bias moves with the module but stays fp32: its steps would vanish in 16 bits."""
        bias = self.expert_bias
        super()._apply(fn, recurse)
        moved = self.expert_bias
        if bias is not None and moved is not None and moved.dtype != torch.float32:
            self.expert_bias = bias.to(moved.device, torch.float32)
        self._counters.follow(self.weight.device)
        return self

    def forward(
        self,
        x_TH: Tensor,
        mask_T: Tensor | None = None,
        *,
        sequence_length: int | None = None,
        return_logits: bool = False,
    ) -> Any:
        """A `Routing`, or that and the logits [T, E]. Each sequence's tokens are consecutive."""
        if mask_T is None and not return_logits and (routed := self._infer(x_TH)) is not None:
            return routed
        check = checks.Tensors()
        check("the router's weight", self.weight, "experts hidden_size")
        check("x", x_TH, "tokens hidden_size")
        with always_recomputed():
            logits_TE = self._logits(x_TH)
            routed = self._route(logits_TE, mask_T, sequence_length)
        return (routed, logits_TE) if return_logits else routed

    def _infer(self, x_TH: Tensor) -> Routing | None:
        """The inference fast path, to the same bits as `_route`, or None for whatever is unusual.
        For a few tokens, that method would take about as long as frozen experts do."""
        config, weight = self.config, self.weight
        if (
            self.training
            or not is_plain_inference(x_TH, weight)
            or x_TH.dim() != 2
            or self.expert_bias is not None
            or config.num_groups > 1
            or config.zero_experts
            or config.capacity_factor is not None
            or config.batch_invariant
            or may_replay()
            or is_recomputing()
        ):
            return None
        kernels = select(config.backend, x_TH.device, x_TH.dtype)
        try:
            chosen = kernels.choose_experts(x_TH, weight, config.top_k, self._counters.load)
        except (TypeError, ValueError, BufferError):
            return None
        return None if chosen is None else Routing(chosen[1], self._weigh(kernels, *chosen))

    def _route(
        self, logits_TE: Tensor, mask_T: Tensor | None, sequence_length: int | None
    ) -> Routing:
        config, device = self.config, logits_TE.device
        # A tracer sees torch's operators, and fuses them itself.
        kernels = None if is_tracing() else select(config.backend, device, logits_TE.dtype)
        chosen_TK = replayed(self._choose(kernels, logits_TE.detach()), logits_TE.detach())
        # NaN and Inf must stay visible, so such a token goes to no zero expert and is not dropped.
        if config.zero_experts or config.capacity_factor is not None:
            finite_T1 = logits_TE.detach().isfinite().all(1, keepdim=True)
        if config.zero_experts:
            chosen_TK = chosen_TK.where(finite_T1, torch.arange(config.top_k, device=device))
        probs_TK = self._weigh(kernels, logits_TE, chosen_TK)

        ids_TK = chosen_TK if mask_T is None else chosen_TK.where(mask_T[:, None], -1)
        count = routing.count_routes if kernels is None else kernels.count_routes
        counts_E = count(ids_TK, len(self.weight))
        dropped = None
        if config.capacity_factor is not None:
            capacity = routing.capacity(counts_E.sum(), config.capacity_factor / len(counts_E))
            if kernels is None:
                late_TK = routing.over_capacity(ids_TK, capacity)
            else:
                late_TK = kernels.over_capacity(ids_TK, capacity, len(counts_E))
            late_TK &= (ids_TK < config.num_experts) & finite_T1
            ids_TK, dropped = ids_TK.where(~late_TK, -1), late_TK.sum()[None]

        self._counters.add(counts_E, dropped, self.training and self.expert_bias is not None)
        if self.training and (config.balance_loss_coeff or config.z_loss_coeff):
            loss = self._losses(logits_TE, chosen_TK, counts_E, mask_T, sequence_length)
            probs_TK = WithLoss.apply(probs_TK, loss, self._counters.loss_scale)
        return Routing(ids_TK, probs_TK)

    def _logits(self, x_TH: Tensor) -> Tensor:
        """Exact products summed in fp32 or wider, whatever autocast says."""
        dtype = torch.promote_types(x_TH.dtype, self.weight.dtype)
        rows, weights, backend = x_TH.to(dtype), self.weight[None], self.config.backend
        offsets = one_group(rows)
        if is_tracing():
            logits_TE = operators.run_grouped_matmul(
                rows, weights, offsets, backend, sum_dtype(dtype), "float", False
            )
        else:
            product = Product(select(backend, rows.device, dtype), sum_dtype(dtype))
            (logits_TE,) = GroupedMatmul.apply(product, rows, offsets, weights)
        if self.config.batch_invariant:
            return invariant.logits(logits_TE, rows, self.weight, backend)
        return logits_TE

    def _scores(self, logits_TE: Tensor) -> Tensor:
        scores = logits_TE.softmax(1) if self.config.score == "softmax" else logits_TE.sigmoid()
        return self._invariant_scores(scores, logits_TE, as_shares=False)

    def _invariant_scores(self, scores: Tensor, logits: Tensor, as_shares: bool) -> Tensor:
        if not self.config.batch_invariant:
            return scores
        return invariant.scores(scores, logits, self.config.score, as_shares)

    def _shares(self, logits: Tensor) -> Tensor:
        """Scores divided by their row's sum, safe from underflow."""
        return (logits if self.config.score == "softmax" else F.logsigmoid(logits)).softmax(1)

    def _choose(self, kernels: Kernels | None, logits_TE: Tensor) -> Tensor:
        config, top_k = self.config, routing.top_k if kernels is None else kernels.top_k
        if self.expert_bias is None and config.num_groups == 1:
            return top_k(logits_TE, config.top_k)
        scores_TE = self._scores(logits_TE)
        if self.expert_bias is not None:
            scores_TE += self.expert_bias
        if config.num_groups == 1:
            return top_k(scores_TE, config.top_k)
        return routing.top_k_in_groups(
            scores_TE, config.top_k, config.num_groups, config.top_groups, top_k
        )

    def _weigh(self, kernels: Kernels | None, logits_TE: Tensor, chosen_TK: Tensor) -> Tensor:
        config = self.config
        fused = None if kernels is None else kernels.routing_weights_kernel(logits_TE)
        if fused is not None and not config.batch_invariant:
            weighting = routing.Weighting(config.score, config.renormalize, config.routing_scale)
            return RoutingWeights.apply(fused, weighting, logits_TE, chosen_TK)
        if self.config.renormalize:
            logits_TK = routing.pick(logits_TE, chosen_TK)
            probs_TK = self._invariant_scores(self._shares(logits_TK), logits_TK, as_shares=True)
        else:
            probs_TK = routing.pick(self._scores(logits_TE), chosen_TK)
        return probs_TK if self.config.routing_scale == 1 else probs_TK * self.config.routing_scale

    def _losses(
        self,
        logits_TE: Tensor,
        chosen_TK: Tensor,
        counts_E: Tensor,
        mask_T: Tensor | None,
        sequence_length: int | None,
    ) -> Tensor:
        """The balance loss and the z-loss, each times its coefficient. Padding is in neither."""
        config = self.config
        log = is_tracing() or not is_recomputing()
        real_T1 = logits_TE.new_ones(()) if mask_T is None else mask_T[:, None]
        loss = logits_TE.new_zeros(())
        if config.balance_loss_coeff:
            shares_TE = self._shares(logits_TE) * real_T1
            if config.balance_scope == "sequence":
                balance = _sequence_balance(shares_TE, chosen_TK, mask_T, sequence_length)
            elif config.balance_scope == "global" and (ranks := self.balance_transport.size) > 1:
                # Averaging the ranks' gradients then gives that of the loss over all their tokens.
                all_counts_E = self._summed_over_ranks(counts_E)
                balance = ranks * _balance(shares_TE.sum(0), all_counts_E, config.top_k)
            else:
                balance = _balance(shares_TE.sum(0), counts_E, config.top_k)
            loss = loss + config.balance_loss_coeff * balance
            self.balance_loss = balance.detach() if log else self.balance_loss
        if config.z_loss_coeff:
            tokens = (counts_E.sum() // config.top_k).clamp(min=1).to(logits_TE.dtype)
            z = (logits_TE.logsumexp(1, keepdim=True).square() * real_T1).sum() / tokens
            loss = loss + config.z_loss_coeff * z
            self.z_loss = z.detach() if log else self.z_loss
        return loss

    @eager_only
    def _summed_over_ranks(self, counts_E: Tensor) -> Tensor:
        """A header goes first, since a rank that has failed would leave the others in the sum."""
        phase, transport = "balance counts", self.balance_transport.following(counts_E)
        if self._transport.size > 1:
            exchange_status(self._transport, "forward", phase).wait()
        return transport.sum_(counts_E.clone(), phase)


def _balance(shares_E: Tensor, counts_E: Tensor, top_k: int) -> Tensor:
    """E times the sum of (share of the routes) * (mean score), from sums over the tokens. Both
    tensors may have leading axes."""
    tokens = (counts_E.sum(-1) // top_k).clamp(min=1).to(shares_E.dtype)
    mean_shares_E = shares_E / tokens[..., None]
    return (mean_shares_E * counts_E).sum(-1) * counts_E.shape[-1] / (tokens * top_k)


def _sequence_balance(
    shares_TE: Tensor, chosen_TK: Tensor, mask_T: Tensor | None, length: int | None
) -> Tensor:
    """The mean of `_balance` over the sequences that have a real token."""
    if length is None:
        raise ValueError(
            'balance_scope="sequence" needs x as [batch, sequence, hidden_size], to tell the '
            "sequences apart; pass a single one as x[None]"
        )
    (tokens, experts), top_k = shares_TE.shape, chosen_TK.shape[1]
    shape = tokens // max(length, 1), length
    ids_TK = chosen_TK if mask_T is None else chosen_TK.where(mask_T[:, None], -1)
    counts_BE = _count_by_sequence(ids_TK.reshape(shape[0], length * top_k), experts)
    each_B = _balance(shares_TE.unflatten(0, shape).sum(1), counts_BE, top_k)
    return each_B.sum() / (counts_BE.sum(1) > 0).sum().clamp(min=1)


def _count_by_sequence(ids_BR: Tensor, experts: int) -> Tensor:
    """[B, E]: the routes of each row. Like `count_routes`, it does not scatter when traced."""
    if is_tracing():
        return (ids_BR[..., None] == torch.arange(experts, device=ids_BR.device)).sum(1)
    counts = ids_BR.new_zeros(len(ids_BR), experts + 1)
    return counts.scatter_add_(1, ids_BR + 1, torch.ones_like(ids_BR))[:, 1:]
