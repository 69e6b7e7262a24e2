"""dispatch_v2: the dispatch stage, for callers' own experts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .. import checks
from ..autograd import stages
from ..autograd.permute import Permute
from ..comm.all_to_all import AllToAllPlan
from ..comm.counts import Counts, GradNeeds, exchange_counts
from ..comm.exchange import Outgoing, Shape, Sums, vendor_offer
from ..comm.header import sharing_faults
from ..comm.transport import GroupTransport, Handle
from ..engine.arithmetic import without_autocast
from ..engine.options import is_unrounded
from ..engine.passes import Transfer
from ..kernels import Backend, Kernels, Routes, select
from ..torch_support import eager_only
from .special_experts import ExpertCounts

if TYPE_CHECKING:
    from ..comm.ascend.choice import Offer
    from ..comm.ascend.standalone import Standalone

Wire = Literal["float", "int8"]


@dataclass(frozen=True, repr=False)
class DispatchPlan:
    """What `combine_v2` needs to know of a dispatch. Its contents are private."""

    _exchange: AllToAllPlan
    _counts: Counts
    _experts: ExpertCounts
    _expert_ids: Tensor  # of this rank's tokens
    _x: Tensor  # with no rows, unless copy or constant experts need them
    _probs: Tensor | None
    _routes: Routes  # of the received tokens
    _link: Tensor
    _vendor: "Standalone | None"  # if the rows came by the device's own dispatch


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
        name: as for `moe`.
    """
    transport = GroupTransport(group, name).following(x)
    experts = ExpertCounts(num_experts, zero_experts, copy_experts, constant_experts)
    with sharing_faults(transport):
        checks.choice("wire", wire, Wire)
        checks.choice("backend", backend, Backend)
        checks.flag("rotate", rotate)
        expert_ids = _active_ids(x, expert_ids, probs, mask, experts)
        checks.divisible(num_experts, transport.size)
        widest = x.dtype if probs is None else torch.promote_types(x.dtype, probs.dtype)
        kernels, local_experts = select(backend, x.device, widest), num_experts // transport.size
        wire = "float" if wire == "int8" and is_unrounded(x.dtype) else wire
        with without_autocast(x):
            rows = kernels.quantize(x.detach(), rotate) if wire == "int8" else x.detach()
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
        needs, special = GradNeeds.of(x, probs), sum(experts) - num_experts
        offer = _vendor_offer(transport, kernels, x, experts.routed_ids(expert_ids), local_experts)
        counts = exchange_counts(
            transport,
            expert_ids,
            local_experts,
            needs,
            {**settings, **(offer.settings if offer else {})},
            special_experts=special,
            offer=offer is not None and not torch.is_grad_enabled() and offer.offer(),
        )

    waves = counts.waves(kernels)
    plan = AllToAllPlan(counts.call, kernels, x.dtype, local_experts, waves, rotate=rotate)
    vendor = None if offer is None else offer.standalone(counts, plan, rows)
    rows = rows if vendor is None else vendor.numbers
    outgoing = Outgoing(rows, expert_ids, None if probs is None else probs.detach())
    transfer = Transfer(counts.call, plan, "forward", outgoing, Sums(), x.dtype)
    dispatched = stages.dispatch(transfer, x, probs)
    own_x = x if copy_experts or constant_experts else x.new_empty(0, x.shape[1])

    def deliver() -> Dispatched:
        link, copies, arrived_probs, routes = stages.receive(dispatched, plan)
        if vendor is None:
            arrived = Permute.apply(kernels, copies, routes.tokens, routes.slots)
        else:
            with without_autocast(copies):
                arrived = vendor.wait_dispatch(copies, routes)
        return Dispatched(
            arrived,
            None if arrived_probs is None else routes.pick(arrived_probs),
            routes.offsets.diff(),
            DispatchPlan(plan, counts, experts, expert_ids, own_x, probs, routes, link, vendor),
        )

    return Handle(deliver)


def _vendor_offer(
    transport: GroupTransport, kernels: Kernels, x: Tensor, routed_ids: Tensor, local_experts: int
) -> "Offer | None":
    if transport.size == 1:
        return None
    shape = Shape(transport.size, local_experts, routed_ids.shape[1], x.shape[1], 0, x.dtype, False)
    return cast("Offer | None", vendor_offer(transport, kernels, "auto", shape, routed_ids, False))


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
    return expert_ids
