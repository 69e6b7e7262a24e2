"""dispatch_v2 and combine_v2: the two halves of `moe`'s exchange, for callers' own experts."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from .. import checks
from ..autograd import split
from ..autograd.exchange import Exchange
from ..autograd.permute import Permute, Unpermute
from ..comm.handle import Handle, then
from ..comm.header import exchange_fault, exchange_headers, sharing_faults
from ..comm.plan import Needs, Plan, agree, announce, joint_needs, way_back
from ..comm.transport import GroupTransport
from ..kernels import Backend, Kernels, Routes, select, sum_dtype
from ._special_experts import Constants, ExpertCounts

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
    transport = GroupTransport(group, name)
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
    needs = Needs.of(rows=x, probs=probs)
    local_experts, routed_ids = num_experts // transport.size, counts.routed_ids(expert_ids)
    plan = agree(transport, routed_ids, local_experts, needs, settings)

    wave = plan.everything
    tokens, slots = wave.copies.tokens, wave.copies.slots
    columns = [Permute.apply(kernels, x, tokens, slots), routed_ids[tokens].int()]
    returned = [Needs.ROWS in plan.needs, False]
    if probs is not None:
        columns.append(Permute.apply(select(backend, x.device, probs.dtype), probs, tokens, slots))
        returned.append(Needs.PROBS in plan.needs)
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


def combine_v2(
    rows: Tensor,
    plan: DispatchPlan,
    probs: Tensor | None = None,
    *,
    wire: Wire = "float",
    shared_output: Tensor | None = None,
    constants: Constants | None = None,
) -> Handle[Tensor]:
    """Starts sending the experts' outputs back to their tokens. Waiting gives [T, H].

    It blocks nowhere, so a fault on any rank is raised by `wait()` on the others.

    Args:
        rows: [R, H], in the order and dtype of the dispatched rows.
        probs: [T, K] weights. Rows then return one per route, and are summed in k order on the
            token's rank. Without them a token's rows are simply summed, first on the experts' rank;
            special experts are then weighted by the dispatched probs, if there were any.
        wire: "int8" rounds the returning rows; gradients pass through.
        shared_output: [T, H], added unweighted.
        constants: (alpha_1, alpha_2, v), each [constant_experts, H]. Constant expert c gives
            alpha_1[c] * x + alpha_2[c] * v[c].
    """
    if not isinstance(plan, DispatchPlan):
        raise TypeError(f"plan must be the `.plan` of a finished dispatch, got {type(plan)}")
    transport, kernels, counts, x = plan._transport, plan._kernels, plan._counts, plan._x
    per_route, wide = probs is not None, sum_dtype(x.dtype)
    settings = {"operator": "combine_v2", "probs": per_route, "wire": wire}
    try:
        _check_combine(rows, plan, probs, wire, shared_output, constants)
        failed = False
        numbers = [[announce(Needs.of(rows=rows))]] * transport.size
        header = exchange_headers(transport, settings, numbers, "forward combine")
    except (TypeError, ValueError) as fault:
        if transport.size == 1:
            raise
        # The other ranks do not wait for headers before they send, and expect rows in any case.
        failed, header = True, exchange_fault(transport, fault, "forward combine")
        rows = x.new_zeros(len(plan._routes), x.shape[1])

    way = way_back(plan._plan, plan._routes, counts.routed_ids(plan._expert_ids), per_route)
    exchange = Exchange(
        transport,
        kernels,
        way.send_counts,
        way.receive_counts,
        plan._plan.fingerprints,
        ("forward combine", "backward dispatch"),
        wire == "int8",
        plan._rotate,
        returned=[True],
    )
    after = plan._link if plan._link.requires_grad else split.anchor(x.device, True)
    returning = split.start(exchange, after, [Unpermute.apply(kernels, rows, way.leaving, None)])

    def finish() -> Tensor:
        needs = joint_needs(transport.name, [row[0] for row in header.wait()]) | plan._plan.needs
        with torch.set_grad_enabled(bool(needs) and torch.is_grad_enabled()):
            _, answers = returning.wait()
        weights = None if probs is None else probs.to(wide)
        y = Unpermute.apply(kernels, answers, way.arriving, weights)
        if counts.copy or counts.constant:
            ids = plan._expert_ids
            if weights is None:
                weights = (torch.ones_like(ids) if plan._probs is None else plan._probs).to(wide)
            y = y + counts.special_output(x, ids, weights, constants)
        return (y if shared_output is None else y + shared_output).to(x.dtype)

    handle = Handle(finish)
    if failed:
        handle.wait()
    return handle


def _check_combine(
    rows: Tensor,
    plan: DispatchPlan,
    probs: Tensor | None,
    wire: Wire,
    shared_output: Tensor | None,
    constants: Constants | None,
) -> None:
    checks.choice("wire", wire, Wire)
    check = checks.Tensors(
        rows=len(plan._routes), hidden_size=plan._x.shape[1], constant_experts=plan._counts.constant
    )
    check("expert_ids", plan._expert_ids, "tokens top_k", checks.INTEGERS)
    check("rows", rows, "rows hidden_size", [plan._x.dtype])
    if probs is not None:
        check("probs", probs, "tokens top_k")
    if shared_output is not None:
        check("shared_output", shared_output, "tokens hidden_size")
    if plan._counts.constant or constants is not None:
        if not isinstance(constants, tuple | list) or len(constants) != 3:
            raise TypeError("constants must be (alpha_1, alpha_2, v) for the constant experts")
        for name, tensor in zip(("alpha_1", "alpha_2", "v"), constants, strict=True):
            check(f"constants' {name}", tensor, "constant_experts hidden_size")
