"""dispatch_v2: the way out of `moe`'s exchange, for callers' own experts."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from .. import checks
from ..autograd import split
from ..autograd.exchange import Exchange
from ..autograd.permute import Permute
from ..comm.counts import GradNeeds, Plan, agree
from ..comm.header import sharing_faults
from ..comm.transport import GroupTransport, Handle, then
from ..kernels import Backend, Kernels, Routes, select
from ..torch_support import eager_only
from .special_experts import ExpertCounts

Wire = Literal["float", "int8"]


@dataclass(frozen=True, repr=False)
class DispatchPlan:
    """What `combine_v2` needs to know of a dispatch. Its contents are private."""

    _transport: GroupTransport
    _kernels: Kernels
    _plan: Plan
    _counts: ExpertCounts
    _rotate: bool
    _expert_ids: Tensor  # of this rank's tokens
    _x: Tensor  # with no rows, unless copy or constant experts need them
    _probs: Tensor | None
    _routes: Routes  # of the received tokens
    _link: Tensor


@dataclass(frozen=True)
class Dispatched:
    """The rows for this rank's experts, ordered by expert, source rank and token."""

    rows: Tensor  # [R, H]
    probs: Tensor | None  # [R], if probs were dispatched
    tokens_per_expert: Tensor  # [L], int64
    plan: DispatchPlan


@eager_only
def dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor | None = None,
    *,
    num_experts: int,
    group: "dist.ProcessGroup | None" = None,
    wire: Wire = "float",
    mask: Tensor | None = None,
    zero_experts: int = 0,
    copy_experts: int = 0,
    constant_experts: int = 0,
    rotate: bool = True,
    backend: Backend = "auto",
    name: str = "dispatch_v2",
) -> Handle[Dispatched]:
    """Agrees on counts with the other ranks, then starts sending tokens to their experts.

    Args:
        x: [T, H].
        expert_ids: [T, K], global; -1 marks an unused slot. After the `num_experts` routed experts
            come the ids of the zero, copy and constant experts, whose routes do not travel.
        probs: [T, K], to be delivered with the rows.
        wire: "int8" rounds tokens on the way; rows arrive in x's dtype, and gradients pass through.
        mask: [T] or [T, K], True where a token or a route is active. The others are never sent.
        rotate: spreads outliers before rounding to int8, on this way and on the way back.
        name: begins the messages of errors that involve other ranks.
    """
    transport = GroupTransport(group, name).following(x)
    counts = ExpertCounts(num_experts, zero_experts, copy_experts, constant_experts)
    with sharing_faults(transport):
        checks.choice("wire", wire, Wire)
        checks.choice("backend", backend, Backend)
        checks.flag("rotate", rotate)
        expert_ids = _active_ids(x, expert_ids, probs, mask, counts)
        checks.divisible(num_experts, transport.size)
        kernels = select(backend, x.device, x.dtype)

    settings = {
        "operator": "dispatch_v2",
        "hidden_size": x.shape[1],
        "top_k": expert_ids.shape[1],
        "num_experts": num_experts,
        "dtype": x.dtype,
        "probs": None if probs is None else probs.dtype,
        "wire": wire,
        "rotate": rotate,
    }
    needs = GradNeeds.of(rows=x, probs=probs)
    local_experts, routed_ids = num_experts // transport.size, counts.routed_ids(expert_ids)
    plan = agree(transport, routed_ids, local_experts, needs, settings)

    wave = plan.everything
    tokens, slots = wave.copies.tokens, wave.copies.slots
    columns = [Permute.apply(kernels, x, tokens, slots), routed_ids[tokens].int()]
    returned = [GradNeeds.ROWS in plan.needs, False]
    if probs is not None:
        columns.append(Permute.apply(select(backend, x.device, probs.dtype), probs, tokens, slots))
        returned.append(GradNeeds.PROBS in plan.needs)
    exchange = Exchange(
        transport,
        kernels,
        wave.send_counts,
        wave.receive_counts,
        plan.fingerprints,
        ("forward dispatch", "backward combine"),
        wire == "int8",
        rotate,
        returned,
    )
    own_x = x if copy_experts or constant_experts else x.new_empty(0, x.shape[1])

    def deliver(arrived: tuple[Tensor, ...]) -> Dispatched:
        link, copies, ids, *arrived_probs = arrived
        routes = Routes.sort(ids - transport.rank * local_experts, local_experts)
        return Dispatched(
            Permute.apply(kernels, copies, routes.tokens, routes.slots),
            routes.pick(arrived_probs[0]) if arrived_probs else None,
            routes.offsets.diff(),
            DispatchPlan(
                transport, kernels, plan, counts, rotate, expert_ids, own_x, probs, routes, link
            ),
        )

    return then(split.start(exchange, split.anchor(x.device, bool(plan.needs)), columns), deliver)


def _active_ids(
    x: Tensor, expert_ids: Tensor, probs: Tensor | None, mask: Tensor | None, counts: ExpertCounts
) -> Tensor:
    """Checks dispatch's tensors, and returns its ids with -1 wherever the mask is off."""
    checks.integer("num_experts", counts.routed)
    for kind in ("zero", "copy", "constant"):
        checks.integer(f"{kind}_experts", getattr(counts, kind), lowest=0)
    check = checks.Tensors()
    check("x", x, "tokens hidden_size")
    check("expert_ids", expert_ids, "tokens top_k", checks.INTEGERS)
    if probs is not None:
        check("probs", probs, "tokens top_k")
    if mask is None:
        expert_ids = expert_ids.clone()  # the caller may reuse its own before combine
    else:
        per_token = isinstance(mask, Tensor) and mask.dim() == 1
        check("mask", mask, "tokens" if per_token else "tokens top_k", [torch.bool])
        expert_ids = expert_ids.where(mask[:, None] if per_token else mask, -1)
    checks.ids_in_range("expert_ids", expert_ids, sum(counts))
    return expert_ids
