"""combine_v2: the way back from a dispatch."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .. import checks
from ..autograd import split
from ..autograd.exchange import Exchange
from ..autograd.permute import Unpermute
from ..comm.counts import GradNeeds, announce, joint_needs, way_back
from ..comm.header import exchange_fault, exchange_headers
from ..comm.transport import Handle, then
from ..kernels import sum_dtype
from ..torch_support import eager_only
from .dispatch import DispatchPlan, Wire
from .special_experts import Constants


class _Form(NamedTuple):
    """What decides the size of the returning messages. A transfer whose ends disagree on it would
    abort or hang, so only the form that all ranks expect may be sent before the headers are in."""

    per_route: bool
    wire: Wire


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
    transport, counts, x = plan._transport, plan._counts, plan._x
    try:
        _check_combine(rows, plan, probs, wire, shared_output, constants)
    except (TypeError, ValueError) as fault:
        if transport.size > 1:
            _confirm(None, plan, exchange_fault(transport, fault, "forward combine"))
        raise
    form = _Form(probs is not None, wire)
    settings = {"operator": "combine_v2", "probs": form.per_route, "wire": wire}
    numbers = [[announce(GradNeeds.of(rows=rows))]] * transport.size
    header = exchange_headers(transport, settings, numbers, "forward combine")
    _confirm(form, plan, header)
    returning, arriving = _send_back(rows, plan, form)

    def finish(announced: list[list[int]]) -> Tensor:
        needs = joint_needs(transport.name, [row[0] for row in announced]) | plan._plan.needs
        with torch.set_grad_enabled(bool(needs) and torch.is_grad_enabled()):
            _, answers = returning.wait()
        wide = sum_dtype(x.dtype)
        weights = None if probs is None else probs.to(wide)
        y = Unpermute.apply(plan._kernels, answers, arriving, weights)
        if counts.copy or counts.constant:
            ids = plan._expert_ids
            if weights is None:
                weights = (torch.ones_like(ids) if plan._probs is None else plan._probs).to(wide)
            y = y + counts.special_output(x, ids, weights, constants)
        return (y if shared_output is None else y + shared_output).to(x.dtype)

    return then(header, finish)


def _confirm(form: _Form | None, plan: DispatchPlan, header: Handle[list[list[int]]]) -> None:
    """Returns once `form` is safe to send. A rank that failed has none."""
    group = plan._transport.group
    if group is None:
        return
    agreed, key = _agreed.setdefault(group, {}), (plan._transport.name, plan._probs is None)
    expected = agreed.get(key, _Form(per_route=plan._probs is None, wire="float"))
    if form == expected:
        return
    try:
        header.wait()
    except (TypeError, ValueError):
        # Other ranks may have sent the expected form already, and need this rank's part of it.
        _send_back(plan._x.new_zeros(len(plan._routes), plan._x.shape[1]), plan, expected)[0].wait()
        raise
    agreed[key] = form or expected


def _send_back(
    rows: Tensor, plan: DispatchPlan, form: _Form
) -> tuple[Handle[tuple[Tensor, ...]], Tensor]:
    """The transfer, and for each token the rows of it to add up."""
    routed_ids = plan._counts.routed_ids(plan._expert_ids)
    way = way_back(plan._plan, plan._routes, routed_ids, form.per_route)
    exchange = Exchange(
        plan._transport,
        plan._kernels,
        way.send_counts,
        way.receive_counts,
        plan._plan.fingerprints,
        ("forward combine", "backward dispatch"),
        form.wire == "int8",
        plan._rotate,
        returned=[True],
    )
    after = plan._link if plan._link.requires_grad else split.anchor(rows.device, True)
    leaving = Unpermute.apply(plan._kernels, rows, way.leaving, None)
    return split.start(exchange, after, [leaving]), way.arriving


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
