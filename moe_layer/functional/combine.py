"""combine_v2: the combine stage, for callers' own experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .. import checks
from ..autograd import stages
from ..autograd.permute import Unpermute
from ..comm.all_to_all import per_route
from ..comm.counts import GradNeeds
from ..comm.header import OutOfStepError, Table, exchange_headers, exchange_status, on_host
from ..comm.transport import Handle, TransferError, then
from ..engine.options import is_unrounded
from ..kernels import sum_dtype
from ..torch_support import eager_only
from .dispatch import DispatchPlan, Wire
from .special_experts import Constants


class _Form(NamedTuple):
    """What decides the size of the returning messages. A transfer whose ends disagree on it would
    abort or hang, so only the form that all ranks expect may be sent before the headers are in."""

    per_route: bool
    wire: Wire
    # After a vendor's dispatch: whether gradients are enabled, which its combine cannot give.
    tracked: bool = False


_PHASE = "forward combine"
# The form last agreed in each group, by the dispatch's name and whether it carried probs.
_agreed: "WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, bool], _Form]]" = WeakKeyDictionary()


@eager_only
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

    A fault on any rank is raised on all, at the latest by `wait()`. The call blocks only when
    `wire`, or whether there are `probs`, changes from the last time: the ranks then first agree.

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
    transport, experts, x = plan._counts.call.transport, plan._experts, plan._x
    with failing_combine(plan):
        _check_combine(rows, plan, probs, wire, shared_output, constants)
    wire = "float" if wire == "int8" and is_unrounded(rows.dtype) else wire
    form = _Form(probs is not None, wire, plan._vendor is not None and torch.is_grad_enabled())
    settings = {"operator": "combine_v2", "probs": form.per_route, "wire": wire}
    settings |= {"gradients": "enabled"} if form.tracked else {}
    needs_W1 = on_host([GradNeeds.of(rows).encode()]).expand(transport.size, 1)
    header = exchange_headers(transport, _step(plan), _PHASE, settings, needs_W1)
    _confirm(form, plan, header)
    returning, slots = _send_back(rows, plan, form, probs)

    def finish(announced: tuple[Table, Table]) -> Tensor:
        needs = GradNeeds.of_any_rank(transport.name, [row[0] for row in announced[1]])
        with torch.set_grad_enabled(
            bool(needs | plan._counts.call.needs) and torch.is_grad_enabled()
        ):
            y = returning.wait()
        wide = sum_dtype(x.dtype)
        weights = None if probs is None else probs.to(wide)
        if slots is not None:
            y = Unpermute.apply(plan._exchange.kernels, y, slots, weights)
        if experts.copy or experts.constant:
            ids = plan._expert_ids
            if weights is None:
                weights = (torch.ones_like(ids) if plan._probs is None else plan._probs).to(wide)
            y = y + experts.special_output(x, ids, weights, constants)
        return (y if shared_output is None else y + shared_output).to(x.dtype)

    return then(header, finish)


@contextmanager
def failing_combine(plan: DispatchPlan) -> Iterator[None]:
    """For code between a dispatch and its combine: an error in it is raised by the other ranks'
    `combine_v2` too."""
    try:
        yield
    except Exception as fault:
        if (transport := plan._counts.call.transport).size > 1:
            _confirm(None, plan, exchange_status(transport, _step(plan), _PHASE, fault))
        raise


def _step(plan: DispatchPlan) -> str:
    return f"call {plan._counts.call.number}'s combine"


def _confirm(form: _Form | None, plan: DispatchPlan, header: Handle[Any]) -> None:
    """Returns once `form` is safe to send. A rank that failed has none."""
    transport = plan._counts.call.transport
    if transport.group is None:
        return
    agreed, key = _agreed.setdefault(transport.group, {}), (transport.name, plan._probs is None)
    expected = agreed.get(key, _Form(per_route=plan._probs is None, wire="float"))
    if form == expected:
        return
    try:
        header.wait()
    except (OutOfStepError, TransferError):
        raise
    except Exception:
        # Other ranks may have sent the expected form already, and need this rank's part of it.
        zeros = plan._x.new_zeros(len(plan._routes), plan._x.shape[1])
        probs = zeros.new_zeros(plan._expert_ids.shape) if expected.per_route else None
        _send_back(zeros, plan, expected, probs)[0].wait()
        raise
    agreed[key] = form or expected


def _send_back(
    rows: Tensor, plan: DispatchPlan, form: _Form, probs: Tensor | None
) -> tuple[Handle[Tensor], Tensor | None]:
    """Starts the combine. If a row returns for each route, also gives each slot's row, or -1."""
    vendor = plan._vendor
    if vendor is not None and vendor.can_combine and form.wire == "float" and not form.tracked:
        return vendor.start_combine(rows, plan._routes, probs), None
    exchange = replace(plan._exchange, int8_combine=form.wire == "int8")
    (wave,), kernels, width = exchange.waves, exchange.kernels, rows.shape[1]
    if form.per_route:
        wave = per_route(kernels, plan._counts, wave)
        assert wave.copies is not None
        as_they_come = replace(wave, tokens=slice(None), copies=None)
        exchange, slots = replace(exchange, waves=[as_they_come]), wave.copies.slots
        order = plan._routes.order
        is_small = plan._routes.num_tokens * plan._routes.top_k <= 1 << 24
        leaving = (order.float() if is_small else order).argsort()[:, None]  # as `sorted_ids` does
        sums = rows.new_empty(len(wave.copies), width)
    else:
        leaving, slots = plan._routes.slots, None
        sums = rows.new_zeros(len(plan._expert_ids), width, dtype=sum_dtype(rows.dtype))
    results = Unpermute.apply(kernels, rows, leaving, None)
    sent = stages.send(exchange, plan._link, results, sums)
    return Handle(lambda: stages.combine(sent)), slots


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
        rows=len(plan._routes),
        hidden_size=plan._x.shape[1],
        constant_experts=plan._experts.constant,
    )
    check("expert_ids", plan._expert_ids, "tokens top_k", checks.INTEGERS)
    check("rows", rows, "rows hidden_size", [plan._x.dtype])
    if probs is not None:
        check("probs", probs, "tokens top_k")
    if shared_output is not None:
        check("shared_output", shared_output, "tokens hidden_size")
    if plan._experts.constant or constants is not None:
        if not isinstance(constants, tuple | list) or len(constants) != 3:
            raise TypeError("constants must be (alpha_1, alpha_2, v) for the constant experts")
        for name, tensor in zip(("alpha_1", "alpha_2", "v"), constants, strict=True):
            check(f"constants' {name}", tensor, "constant_experts hidden_size")
