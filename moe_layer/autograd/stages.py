"""Dispatch, experts and combine as nodes of the autograd graph.

                 forward                          backward
    dispatch     starts the dispatch of x         waits for the combine of dx
    wgrad                                         multiplies the weight gradients
    experts      runs the schedule                runs it again, for the dgrad
    combine      waits for the combine of y       starts the dispatch of dy

Backward meets them from the bottom up, so what ran between two stages in forward has its backward
overlapped in the same way, and the wgrad covers the last transfer. For a caller's own experts,
`receive` and `send` take the place of `experts`.

A scheduler that runs other micro-batches between the stages cuts the graph at each of them. It
takes `dispatch` in two halves, `prepare` and `start`, and gives `experts` an `Interleaving`.

Rows in flight may be int8, which cannot carry a gradient. So an *edge* between two stages is an
empty float tensor, whose storage holds the pass that is under way. That survives `detach`, and
lives just as long as someone holds the edge.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..comm.all_to_all import AllToAllPlan
from ..comm.counts import Call
from ..comm.exchange import Outgoing, Sums
from ..comm.header import on_host, owing_transfers
from ..comm.interleaved import interleaved
from ..engine.arithmetic import without_autocast
from ..engine.passes import (
    BackwardPass,
    ForwardPass,
    SavedBatches,
    Transfer,
    gradient_sums,
    opening_backward,
)
from ..engine.weights import ExpertWeights
from ..kernels import Int8Rows, Routes, sum_dtype
from ..torch_support import eager_only, retains_graph, will_execute
from .first_order import Gradients, Saved, first_order, refusing_second_derivatives

StartBackward = Callable[[Tensor], Transfer]


def _edge(payload: object, device: torch.device) -> Tensor:
    edge = torch.empty(0, dtype=torch.float32, device=device)
    vars(edge.untyped_storage())["payload"] = payload
    return edge


def _payload(edge: Tensor) -> Any:
    return vars(edge.untyped_storage())["payload"]


def _take(edge: Tensor) -> Any:
    """Forward's edges stay in the graph, where they must not keep the pass's tensors alive."""
    return vars(edge.untyped_storage()).pop("payload")


def anchor(device: torch.device) -> Tensor:
    """An input that brings a rank into backward when only other ranks need gradients."""
    return torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)


def dispatch(transfer: Transfer, x: Tensor, probs: Tensor | None) -> Tensor:
    """Starts sending the tokens, which `transfer` holds in their form for the wire."""
    transfer.start_dispatch()
    if not transfer.call.needs:
        return _edge(transfer, x.device)
    return _Dispatch.apply(transfer, anchor(x.device), x, probs)


def prepare(forward: ForwardPass, x: Tensor, probs: Tensor) -> Tensor:
    """Ties a pass to its inputs, and sends nothing. The scheduler may free the edge, but not x."""
    forward.exchange = interleaved(forward.plan.exchange, forward.exchange)
    if not forward.call.needs:
        return _edge(forward, x.device)
    return _Prepare.apply(forward, anchor(x.device), x, probs)


def start(prepared: Tensor, link: Tensor) -> Tensor:
    """Starts sending all the tokens. Backward waits for their gradients. `link` is as in `join`."""
    _payload(prepared).start_dispatch()
    return _Relay.apply(lambda backward: backward.wait_combine(), prepared, link)


def join(edge: Tensor, link: Tensor) -> Tensor:
    """The same edge, through which an `anchor` gets a gradient too: for a scheduler that passes two
    tensors between stages, and needs a gradient for both."""
    return _Relay.apply(lambda payload: payload, edge, link)


class Interleaving:
    """What one layer's experts leave to a scheduler. If `delays_wgrad`, backward computes only the
    input gradients, and each of its runs must be followed by one `run_wgrad`."""

    def __init__(self, delays_wgrad: bool) -> None:
        self.delays_wgrad = delays_wgrad
        self.delayed: deque[tuple[Tensor, Tensor]] = deque()  # a wgrad's edge, and its gradient

    def run_wgrad(self) -> None:
        """The oldest, if any weight is trained. It goes through autograd, so hooks run as usual."""
        if self.delayed:
            torch.autograd.backward(*self.delayed.popleft())


def experts(dispatched: Tensor, interleaving: Interleaving | None = None) -> Tensor:
    """Runs our experts on the tokens of a `ForwardPass`, and starts sending their outputs back."""
    forward: ForwardPass = _take(dispatched)
    plan, top_k, weights = forward.plan, forward.top_k, forward.weights.flatten()

    def start_backward(dy: Tensor) -> BackwardPass:
        backward = BackwardPass(plan, dy, top_k)
        if interleaving is not None:
            backward.exchange = interleaved(plan.exchange, backward.exchange)
        return backward

    payload = forward, start_backward
    if not forward.call.needs:
        with torch.no_grad():
            forward.run_experts(saves=False)
        return _edge(payload, dispatched.device)
    # Of two nodes that are ready, autograd runs the younger: so wgrad comes before dispatch's wait.
    wgrad = _Wgrad.apply(dispatched.device, *weights) if forward.trained else None
    if wgrad is not None and interleaving is not None and interleaving.delays_wgrad:
        wgrad = _Delay.apply(interleaving, [wgrad], anchor(wgrad.device))
    return _Experts.apply(payload, dispatched, wgrad)


def combine(computed: Tensor) -> Tensor:
    """Waits for the experts' outputs, and gives their sums."""
    transfer, start_backward = _take(computed)
    if computed.requires_grad and torch.is_grad_enabled():
        return _Combine.apply(transfer, start_backward, computed)
    with without_autocast(computed):
        return transfer.wait_combine().rows


def receive(dispatched: Tensor, plan: AllToAllPlan) -> tuple[Tensor, Tensor, Tensor | None, Routes]:
    """Waits for a dispatch of one wave. Gives a link for `send`; the copies that came, as floats;
    their probs, if any came; and their routes to this rank's experts."""
    transfer: Transfer = _take(dispatched)
    assert transfer.exchange is not None
    with without_autocast(dispatched):
        rows, probs, routes = transfer.exchange.wait_dispatch(0)
        copies = plan.kernels.dequantize(rows, plan.dtype) if isinstance(rows, Int8Rows) else rows
    assert routes is not None
    link, copies, probs = _Receive.apply(plan, (copies, probs), dispatched)
    return link, copies, probs, routes


def send(plan: AllToAllPlan, link: Tensor, rows: Tensor, sums: Tensor) -> Tensor:
    """Starts the combine of one wave's `rows` into `sums`. Through `link`, the dispatch's backward
    runs whenever this one's does, even if no data joins the two."""
    return _Send.apply(plan, sums, link if link.requires_grad else anchor(rows.device), rows)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, anchor: Tensor, *_: Tensor | None) -> Tensor:
        return _edge(transfer, anchor.device)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, edge: Tensor) -> Gradients:
        with without_autocast(edge):
            return None, None, *_payload(edge).wait_combine()


class _Prepare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: ForwardPass, anchor: Tensor, *_: Tensor) -> Tensor:
        return _edge(forward, anchor.device)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, edge: Tensor) -> Gradients:
        return None, None, *_payload(edge)


class _Relay(torch.autograd.Function):
    """Hands a payload on. In backward, what it hands on is `step` of what came."""

    @staticmethod
    def forward(ctx: Any, step: Callable[[Any], object], edge: Tensor, link: Tensor) -> Tensor:
        ctx.step = step
        return _edge(_take(edge), edge.device)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, edge: Tensor) -> Gradients:
        with without_autocast(edge):
            return None, _edge(ctx.step(_payload(edge)), edge.device), edge.new_empty(0)


class _Delay(torch.autograd.Function):
    """Stands in for the wgrad's edge, which comes in a list so that autograd does not follow it."""

    @staticmethod
    def forward(ctx: Any, interleaving: Interleaving, wgrad: list[Tensor], anchor: Tensor) -> Any:
        ctx.delayed, (ctx.wgrad,) = interleaving.delayed, wgrad
        return _edge(None, anchor.device)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, edge: Tensor) -> Gradients:
        ctx.delayed.append((ctx.wgrad, edge))
        return None, None, None


class _Wgrad(torch.autograd.Function):
    """A node of its own, so that a pass that wants only input gradients never reaches it."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *weights: Tensor | None) -> Tensor:
        return _edge(None, device)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, edge: Tensor) -> Gradients:
        return None, *_payload(edge).finish_weight_gradients()


class _Experts(torch.autograd.Function):
    """A zero-bubble pipeline runs this backward twice on one edge: first for the inputs' gradients,
    and later for the weights'. The second run only hands on the operands of the wgrad."""

    @staticmethod
    def forward(
        ctx: Any, payload: tuple[ForwardPass, StartBackward], edge: Tensor, wgrad: Tensor | None
    ) -> Tensor:
        forward, computed = payload[0], _edge(payload, edge.device)
        tensors, ctx.batch_layout = forward.run_experts(saves=True).flatten()
        ctx.trained, ctx.buffers = forward.trained, forward.gradient_buffers
        ctx.weight_layout = forward.weights.layout
        ctx.save_for_backward(computed, *forward.weights.flatten(), *tensors)
        return computed

    @staticmethod
    @eager_only
    def backward(ctx: Any, edge: Tensor) -> Gradients:
        backward: BackwardPass = _payload(edge)
        dispatch_node, *wgrad_node = (node for node, _ in ctx.next_functions)
        sources = [edge]

        def load() -> tuple[ExpertWeights, SavedBatches]:
            computed, *saved = ctx.saved_tensors
            checks.saved_for_backward(saved)
            sources.append(computed)
            weights = ExpertWeights.unflatten(tensors := iter(saved), ctx.weight_layout)
            return weights, ctx.batch_layout.unflatten(tensors, backward.plan.config.options.rotate)

        if not backward.has_run:
            wgrad_is_next = any(map(will_execute, wgrad_node))
            trained = ctx.trained if wgrad_is_next or retains_graph() else ()
            with torch.no_grad():
                backward.run_experts(load, trained, ctx.buffers, may_flush=wgrad_is_next)
                if not will_execute(dispatch_node):
                    backward.wait_combine()
        edges = None, edge.detach(), edge.detach() if ctx.trained else None
        return refusing_second_derivatives(edges, sources)


def _save_routing(ctx: Any, call: Call) -> None:
    ctx.call = call
    ctx.save_for_backward(on_host(call.routing_hashes) if call.routing_hashes else None)


def _check_routing(call: Call, saved: Sequence[Tensor | None]) -> None:
    """Under a checkpoint, what was saved comes from the second pass, and `call` from the first."""
    for rank, recomputed in enumerate([] if saved[0] is None else saved[0].tolist()):
        if recomputed != call.routing_hashes[rank]:
            raise RuntimeError(
                f"{call.transport.name}: rank {rank} chose other experts when its forward pass was "
                "recomputed; moe_layer.RoutingReplay makes a checkpoint reuse the first choice"
            )


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, start_backward: StartBackward, edge: Tensor) -> Any:
        ctx.start_backward = start_backward
        _save_routing(ctx, transfer.call)
        with without_autocast(edge):
            return transfer.wait_combine().rows

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, dy: Tensor) -> Gradients:
        _check_routing(ctx.call, saved)
        transfer = ctx.start_backward(dy)
        transfer.start_dispatch()
        return None, None, _edge(transfer, dy.device)


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: AllToAllPlan, arrived: tuple[Tensor, Tensor | None], edge: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.plan = plan
        _save_routing(ctx, plan.call)
        return edge.new_empty(0), *arrived

    @staticmethod
    @eager_only
    @first_order
    def backward(
        ctx: Any, saved: Saved, link: Tensor, drows: Tensor, dprobs: Tensor | None
    ) -> Gradients:
        plan, call = ctx.plan, ctx.call
        _check_routing(call, saved)
        table, dtype = plan.waves[0].copies, drows.dtype
        wide = sum_dtype(dtype if dprobs is None else torch.promote_types(dtype, dprobs.dtype))
        with opening_backward(call, "combine"):
            shape = table.num_tokens, table.top_k
            sums = gradient_sums(plan.kernels, drows, *shape, call.needs, wide)
        transfer = Transfer(call, plan, "backward", None, sums, dtype)
        wanted = [] if sums.rows is None else [drows]
        wanted += [] if sums.probs is None or dprobs is None else [dprobs]
        _start_combine(transfer, wanted, link)
        return None, None, _edge(transfer, link.device)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: AllToAllPlan, sums: Tensor, link: Tensor, rows: Tensor) -> Tensor:
        transfer = Transfer(plan.call, plan, "forward", None, Sums(sums), rows.dtype)
        _start_combine(transfer, [rows], rows)

        def start_backward(dy: Tensor) -> Transfer:
            with opening_backward(plan.call, "dispatch"):
                outgoing = Outgoing(dy)
            return Transfer(plan.call, plan, "backward", outgoing, Sums(), dy.dtype)

        return _edge((transfer, start_backward), rows.device)

    @staticmethod
    @eager_only
    @first_order
    def backward(ctx: Any, saved: Saved, edge: Tensor) -> Gradients:
        return None, None, edge.new_empty(0), _payload(edge).exchange.wait_dispatch(0).rows


def _start_combine(transfer: Transfer, results: Sequence[Tensor], like: Tensor) -> None:
    assert transfer.exchange is not None
    with without_autocast(like), owing_transfers(transfer.call.transport):
        transfer.exchange.start_combine(0, results)
