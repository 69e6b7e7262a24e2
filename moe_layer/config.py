"""The settings of a layer."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from . import checks
from .comm.schedules import Strategy
from .engine.options import DEFAULT_WORKSPACE_BYTES, Options, checked_activation
from .functional.special_experts import ExpertCounts
from .kernels import ActivationName, Backend, Precision

Score = Literal["softmax", "sigmoid"]
BalanceScope = Literal["batch", "sequence", "global"]


@dataclass(frozen=True)
class MoEConfig:
    """A layer of `num_experts` MLPs of width `expert_size`, of which each token visits `top_k`.

    The keywords fall into four groups: what an expert computes, how the router chooses, how the
    load is balanced, and how all this is executed. The last group changes results only by rounding,
    and `moe` describes it. A value that makes no sense raises here.
    """

    hidden_size: int
    expert_size: int
    num_experts: int
    top_k: int
    _: KW_ONLY

    # Experts
    activation: ActivationName = "swiglu"
    clamp: float | None = None
    bias: bool = False
    shared_expert_size: int = 0
    shared_expert_gate: bool = False
    zero_experts: int = 0
    copy_experts: int = 0
    constant_experts: int = 0

    # Routing
    score: Score = "softmax"
    renormalize: bool = True
    routing_scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    capacity_factor: float | None = None

    # Balancing
    balance_loss_coeff: float = 0.0
    balance_scope: BalanceScope = "batch"
    z_loss_coeff: float = 0.0
    bias_update_rate: float | None = None

    # Execution
    precision: Precision = "int8"
    strategy: Strategy = "auto"
    backend: Backend = "auto"
    rotate: bool = True
    recompute: bool = False
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES
    batch_invariant: bool = False
    borrow_experts: int = 0
    ranks_per_node: int | None = None
    link_gbps: float | None = None

    def __post_init__(self) -> None:
        self._check_each_field()
        choices = sum(expert_counts(self))
        if choices > self.num_experts and self.num_groups > 1:
            raise ValueError("num_groups must be 1 when there are zero, copy or constant experts")
        if self.num_experts % self.num_groups:
            raise ValueError(
                f"num_groups must divide num_experts, {self.num_experts}; got {self.num_groups}"
            )
        if self.top_groups > self.num_groups:
            raise ValueError(
                f"top_groups must be at most num_groups, {self.num_groups}; got {self.top_groups}"
            )
        reachable = choices // self.num_groups * self.top_groups
        if self.top_k > reachable:
            raise ValueError(
                f"top_k must be at most the {reachable} experts that a token can choose from, "
                f"got {self.top_k}"
            )
        if self.shared_expert_gate and not self.shared_expert_size:
            raise ValueError("shared_expert_gate needs a shared_expert_size")
        if self.batch_invariant and self.capacity_factor is not None:
            raise ValueError(
                "capacity_factor must be None under batch_invariant, since other tokens decide "
                f"which routes it drops; got {self.capacity_factor}"
            )

    def _check_each_field(self) -> None:
        for name in (
            "hidden_size",
            "expert_size",
            "num_experts",
            "top_k",
            "num_groups",
            "top_groups",
        ):
            checks.integer(name, getattr(self, name))
        for name in ("shared_expert_size", "zero_experts", "copy_experts", "constant_experts"):
            checks.integer(name, getattr(self, name), lowest=0)
        for name in ("bias", "shared_expert_gate", "renormalize"):
            checks.flag(name, getattr(self, name))
        checks.choice("score", self.score, Score)
        checks.number("routing_scale", self.routing_scale)
        checks.number("balance_loss_coeff", self.balance_loss_coeff, zero_allowed=True)
        checks.choice("balance_scope", self.balance_scope, BalanceScope)
        checks.number("z_loss_coeff", self.z_loss_coeff, zero_allowed=True)
        if self.capacity_factor is not None:
            checks.number("capacity_factor", self.capacity_factor)
        if self.bias_update_rate is not None:
            checks.number("bias_update_rate", self.bias_update_rate, zero_allowed=True)
        checked_activation(self.activation, self.clamp)
        options_of(self).checked()


def expert_counts(config: MoEConfig) -> ExpertCounts:
    return ExpertCounts(
        config.num_experts, config.zero_experts, config.copy_experts, config.constant_experts
    )


def check_same_tensors(built: MoEConfig, new: object) -> None:
    """Raises unless a module that was built from one config can go on under the other."""
    if not isinstance(new, MoEConfig):
        raise TypeError(f"config must be a MoEConfig, got {type(new).__name__}")
    fixed = (
        *("hidden_size", "expert_size", "num_experts", "activation", "bias"),
        *("shared_expert_size", "shared_expert_gate"),
        *("zero_experts", "copy_experts", "constant_experts"),
    )
    for name in fixed:
        if getattr(new, name) != getattr(built, name):
            raise ValueError(
                f"{name} must stay {getattr(built, name)!r}, since the parameters were made for "
                f"that; build a new layer for {getattr(new, name)!r}"
            )
    if (new.bias_update_rate is None) != (built.bias_update_rate is None):
        raise ValueError(
            "bias_update_rate cannot change to or from None, which decides whether the router has "
            "a bias; use 0 to hold the bias still"
        )


def layer_settings(config: MoEConfig) -> dict[str, object]:
    """Those that the experts do not see, but on which all ranks must agree."""
    exact = (
        *("score", "renormalize", "num_groups", "top_groups", "balance_scope"),
        *("shared_expert_size", "shared_expert_gate"),
        *("zero_experts", "copy_experts", "constant_experts"),
    )
    real = (
        "routing_scale",
        "capacity_factor",
        "bias_update_rate",
        "balance_loss_coeff",
        "z_loss_coeff",
    )
    settings = {name: getattr(config, name) for name in (*exact, *real)}
    for name in real:  # 1 and 1.0 are the same setting
        settings[name] = None if settings[name] is None else float(settings[name])
    return settings


def options_of(config: MoEConfig) -> Options:
    return Options(*[getattr(config, name) for name in Options._fields])
