"""The modules that hold experts' weights."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import checks
from .autograd import invariant
from .comm.header import sharing_faults
from .comm.transport import GroupTransport
from .config import MoEConfig, check_same_tensors, layer_settings, options_of
from .functional.experts import Call, driver_for, observed, observers
from .kernels import Activation, sum_dtype
from .sharding.discovery import ExpertsAccessor
from .sharding.guards import ExpertParallelModule
from .sharding.initialization import draw_seed, fill_like_linear_
from .sharding.load import load_of
from .sharding.local_shard import LocalShard, local_shard, overwriting
from .torch_support import is_recomputing

_Linear = tuple[LocalShard, LocalShard | None]  # a weight and its bias


def _fill_(seed: int, linears: list[_Linear], expert: int | None = None) -> None:
    """Draws one whole expert, so that its values do not depend on how FSDP cuts it up."""
    with ExitStack() as stack:

        def whole(shard: LocalShard) -> Tensor:
            return stack.enter_context(overwriting(shard, expert))

        fill_like_linear_(seed, *((whole(w), None if b is None else whole(b)) for w, b in linears))


class _FeedForward(nn.Module):
    """The two projections of one expert, or of a stack of them."""

    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None
    _stacked = True  # whether the tensors have an expert axis
    routes_computed = 0  # by this rank of several, since the load statistics were reset
    counts_load = False  # a MoELayer's router counts for its experts

    def __init__(
        self,
        config: MoEConfig,
        transport: GroupTransport,
        stack: tuple[int, ...],
        width: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.config, self._transport = config, transport

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(*stack, *shape, device=device, dtype=dtype))

        hidden = config.hidden_size
        z_width = width * Activation.named(config.activation).projections
        self.gate_up_proj = parameter(z_width, hidden)
        self.down_proj = parameter(hidden, width)
        self.register_parameter("gate_up_proj_bias", parameter(z_width) if config.bias else None)
        self.register_parameter("down_proj_bias", parameter(hidden) if config.bias else None)

    def _linears(self, across_experts: GroupTransport | None = None) -> list[_Linear]:
        pairs = (self.gate_up_proj, self.gate_up_proj_bias), (self.down_proj, self.down_proj_bias)
        return [
            (local_shard(w, across_experts), None if b is None else local_shard(b, across_experts))
            for w, b in pairs
        ]

    def experts_accessor(self) -> ExpertsAccessor:
        """What `sharding.discovery` finds."""
        config, transport = self.config, self._transport
        if not self._stacked:
            transport = GroupTransport(None, transport.name)  # every rank has the whole expert
        activation = Activation.named(config.activation, config.clamp)
        return ExpertsAccessor(self, options_of(config), activation, transport, self._stacked)

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        shared: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """y[t] = sum over k of probs[t, k] * expert(expert_ids[t, k])(x[t]).

        Args:
            x: [T, H]. T may be 0, and may differ between ranks.
            expert_ids: [T, K]. Ids count all E experts; -1 marks an unused slot.
            probs: [T, K], the routing weights.
            shared: returns a [T, H] term to add. It overlaps the combine.
        """
        accessor = self.experts_accessor()
        if not observers and (y := accessor.infer(x, expert_ids, probs)) is not None:
            y = y if shared is None else y + shared().to(y.dtype)
        else:
            with sharing_faults(accessor.transport):
                shard = accessor.shard()
                self._check_whole(len(shard.weights.down))
            if shard.transport.size > 1:
                settings = layer_settings(self.config)
                shard = shard._replace(settings=settings, count_routes=self._count)
            y = driver_for(shard)(shard, x, expert_ids, probs, shared)
            if observers:
                observed(Call(self, shard, x, expert_ids, probs, y.dtype), y)
        if self.counts_load:
            load_of(self, self.config.num_experts).add(expert_ids)
        return y

    def _count(self, routes: int) -> None:
        if self.counts_load:
            load_of(self, self.config.num_experts).add_computed(routes)
        elif not is_recomputing():
            self.routes_computed += routes

    def _check_whole(self, experts: int) -> None:
        """Raises if the weights are only a shard of this rank's experts."""


class MoEExperts(_FeedForward, ExpertParallelModule):
    """The routed experts without a router: `experts(x, expert_ids, probs)` dispatches each token
    to the ranks that hold its experts, runs them, and combines the weighted results.

    Rank r of `group` holds experts r * L to (r + 1) * L - 1, as `gate_up_proj` [L, 2I, H] and
    `down_proj` [L, H, I]. All its ranks build the module together, call it together and run
    backward together; `group=None` is this process alone. What `config` says of routing and of
    shared, zero, copy and constant experts is for `MoELayer`, and has no effect here.
    """

    def __init__(
        self,
        config: MoEConfig,
        group: "dist.ProcessGroup | GroupTransport | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(config, MoEConfig):
            raise TypeError(f"config must be a MoEConfig, got {type(config).__name__}")
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be one of {checks.FLOATS}, got {dtype!r}")
        if isinstance(group, GroupTransport):
            transport = group  # a MoELayer's, which its router has too
        else:
            transport = GroupTransport.for_layer(group, "MoEExperts")
        checks.divisible(config.num_experts, transport.size)
        stack = (config.num_experts // transport.size,)
        super().__init__(config, transport, stack, config.expert_size, device, dtype)
        if not isinstance(group, GroupTransport):
            self.counts_load = True
            load_of(self, config.num_experts)
        self.start_guarding()
        self.reset_parameters()

    def __setattr__(self, name: str, value: object) -> None:
        if name == "config" and "config" in vars(self):
            check_same_tensors(self.config, value)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Each expert has a seed of its own, so its values are the same at every group size."""
        if self.down_proj.is_meta:
            return
        transport = self._transport.following(self.down_proj)
        seed, linears = draw_seed(transport), self._linears(transport)
        for expert in set().union(*self.experts_accessor().experts_held().values()):
            _fill_(seed + expert, linears, expert)

    def _check_whole(self, experts: int) -> None:
        if experts != (wanted := self.config.num_experts // self._transport.size):
            raise ValueError(
                f"this rank's weights must hold {wanted} experts, got {experts}; if FSDP shards "
                "them, call the module that fully_shard was given"
            )


class SharedExpert(_FeedForward):
    """The expert that every token visits and every rank holds. `gate` [1, H] may weigh it."""

    gate: nn.Parameter | None
    _stacked = False

    def __init__(
        self,
        config: MoEConfig,
        transport: GroupTransport,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(config, transport, (), config.shared_expert_size, device, dtype)
        gate = nn.Parameter(torch.empty(1, config.hidden_size, device=device, dtype=dtype))
        self.register_parameter("gate", gate if config.shared_expert_gate else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.down_proj.is_meta:
            gate = [] if self.gate is None else [(local_shard(self.gate), None)]
            _fill_(draw_seed(self._transport.following(self.down_proj)), [*self._linears(), *gate])

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        ids = x.new_zeros(len(x), 1, dtype=torch.int64)
        if mask is not None:
            ids = ids.where(mask[:, None], -1)
        if self.gate is None:
            probs = x.new_ones(len(x), 1)
        else:
            logits = nn.functional.linear(x, self.gate).to(sum_dtype(x.dtype))
            probs = logits.sigmoid()
            if self.config.batch_invariant:
                logits = invariant.linear(logits, x, self.gate, None)
                probs = invariant.scores(probs, logits, "sigmoid", False)
        return super().forward(x, ids, probs)


class ConstantExperts(nn.Module):
    """Expert c gives alpha_1[c] * x + alpha_2[c] * v[c]. It starts as half a copy."""

    def __init__(
        self, config: MoEConfig, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        shape = config.constant_experts, config.hidden_size
        self.alpha_1 = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.alpha_2 = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.v = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha_1, 0.5)
        nn.init.constant_(self.alpha_2, 0.5)
        nn.init.zeros_(self.v)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.alpha_1, self.alpha_2, self.v
