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
from .comm.transport import GroupTransport
from .config import MoEConfig, expert_counts
from .kernels import Kernels, routing, select, sum_dtype
from .kernels.routes import one_group
from .replay import may_replay, replayed
from .sharding.initialization import draw_seed, fill_like_linear_
from .sharding.local_shard import local_shard, overwriting
from .torch_support import (
    always_recomputed,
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
        """A checkpoint's second pass adds nothing. Compiled code asks each time that it runs."""
        load = counts_E if dropped is None else torch.cat([counts_E, dropped])
        if is_tracing():
            load = _zero_if_recomputing(load)
        elif is_recomputing():
            return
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


@torch.library.custom_op("moe_layer::zero_if_recomputing", mutates_args=())
def _zero_if_recomputing(counts: Tensor) -> Tensor:
    return torch.zeros_like(counts) if is_recomputing() else counts.clone()


_zero_if_recomputing.register_fake(torch.empty_like)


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

    def __init__(
        self,
        config: MoEConfig,
        transport: GroupTransport,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if config.top_k == 1 and config.renormalize:
            warnings.warn(
                "with top_k=1 and renormalize=True every routing weight is the same, so the task "
                "loss cannot train the router; set renormalize=False",
                stacklevel=3,
            )
        self.config, self._transport = config, transport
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

    def forward(self, x_TH: Tensor, mask_T: Tensor | None = None) -> Routing:
        if mask_T is None and (routed := self._infer(x_TH)) is not None:
            return routed
        check = checks.Tensors()
        check("the router's weight", self.weight, "experts hidden_size")
        check("x", x_TH, "tokens hidden_size")
        with always_recomputed():
            return self._route(x_TH, mask_T)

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

    def _route(self, x_TH: Tensor, mask_T: Tensor | None) -> Routing:
        config = self.config
        logits_TE = self._logits(x_TH)
        # A tracer sees torch's operators, and fuses them itself.
        kernels = None if is_tracing() else select(config.backend, x_TH.device, logits_TE.dtype)
        chosen_TK = replayed(self._choose(kernels, logits_TE.detach()), logits_TE.detach())
        # NaN and Inf must stay visible, so such a token goes to no zero expert and is not dropped.
        if config.zero_experts or config.capacity_factor is not None:
            finite_T1 = logits_TE.detach().isfinite().all(1, keepdim=True)
        if config.zero_experts:
            chosen_TK = chosen_TK.where(finite_T1, torch.arange(config.top_k, device=x_TH.device))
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
        if self.training:
            probs_TK = self._with_losses(probs_TK, logits_TE, counts_E, mask_T)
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

    def _with_losses(
        self,
        probs_TK: Tensor,
        logits_TE: Tensor,
        counts_E: Tensor,
        mask_T: Tensor | None,
    ) -> Tensor:
        """Both losses are means over the real tokens of this rank's batch."""
        config = self.config
        if not (config.balance_loss_coeff or config.z_loss_coeff):
            return probs_TK
        log = is_tracing() or not is_recomputing()
        real_TE = logits_TE.new_ones(()) if mask_T is None else mask_T[:, None]
        tokens = (counts_E.sum() // config.top_k).clamp(min=1).to(logits_TE.dtype)
        loss = logits_TE.new_zeros(())
        if config.balance_loss_coeff:
            mean_shares_E = (self._shares(logits_TE) * real_TE).sum(0) / tokens
            balance = (mean_shares_E * counts_E).sum() * len(counts_E) / (tokens * config.top_k)
            loss = loss + config.balance_loss_coeff * balance
            self.balance_loss = balance.detach() if log else self.balance_loss
        if config.z_loss_coeff:
            z = (logits_TE.logsumexp(1, keepdim=True).square() * real_TE).sum() / tokens
            loss = loss + config.z_loss_coeff * z
            self.z_loss = z.detach() if log else self.z_loss
        return WithLoss.apply(probs_TK, loss, self._counters.loss_scale)
