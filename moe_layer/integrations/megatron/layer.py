"""Megatron's MoELayer with everything after the router replaced.

Its overlap schedule runs the stages as separate autograd graphs, with another micro-batch's in
between. On a rank, the host then goes through these in turn, and each transfer has work beside it:

    combine, backward      dy sets out
    attention, forward     ... and travels. `preprocess` then exchanges the counts
    experts, backward      dx sets out
    dispatch, forward      x sets out
    weight gradients       ... and both travel
    dispatch, backward     waits for dx
    experts, forward       each wave of y sets out as soon as it is computed
    combine, forward       waits for y
    attention, backward
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from torch import Tensor

from ... import checks
from ...autograd import stages
from ...comm.header import sharing_faults
from ...comm.transport import GroupTransport
from ...engine.options import Options
from ...engine.passes import ForwardPass
from ...engine.weights import ExpertShard
from ...functional.experts import Call, checked_inputs, observed, observers
from ...kernels import Precision
from ...torch_support import eager_only
from . import adapters, gating, parameters, reports, settings
from .dispatcher import Dispatcher

# The options of the layer that has this number. Megatron counts from 1 over all pipeline stages.
OptionsOfLayer = Callable[[int], Options]


class MegatronMoELayer(MoELayer):  # type: ignore[misc]
    """Overrides the stages and not `forward`, so that the router's arguments and recompute follow
    the installed Megatron. Each of its three stages runs ours of the same name."""

    def __init__(
        self,
        config: TransformerConfig,
        options_of: OptionsOfLayer,
        pg_collection: Any = None,
        **stock: Any,
    ) -> None:
        batch_invariant = options_of(stock.get("layer_number") or 1).batch_invariant
        # A subclass may give the shared expert another input, or treat its output.
        is_plain = type(self) is MegatronMoELayer
        settings.refuse_unsupported(config, batch_invariant, is_plain)
        groups = pg_collection or get_default_pg_collection()
        with _without_optional_libraries(config):
            super().__init__(config=config, pg_collection=groups, **stock)
        slices = groups.expt_tp.size()
        if groups.tp_ep.rank() != groups.ep.rank() * slices + groups.expt_tp.rank():
            raise ValueError("moe_layer needs a rank order with tp before ep")
        unlike_dense = groups.ep.size() > 1 or slices != groups.tp.size()
        parameters.take_over(self.experts, unlike_dense)
        self.adapters = adapters.OwnAdapters(groups, unlike_dense)
        if batch_invariant and not config.batch_invariant_mode:
            gating.make_invariant(self.router)
        self.token_dispatcher = Dispatcher(config, groups, sorts_ids=batch_invariant)
        self._options_of = options_of
        self._transport = GroupTransport(groups.ep if slices == 1 else groups.tp_ep, "MoE layer")
        self._shared_covers_combine = settings.shared_expert_covers_combine(config, is_plain)
        self._interleaving = None
        if config.overlap_moe_expert_parallel_comm:
            self._interleaving = stages.Interleaving(config.delay_wgrad_compute)
            self.experts.backward_dw = self._interleaving.run_wgrad
        # Of the forward pass under way. Megatron never interleaves two of these in one layer.
        self._shape = torch.Size()
        self._compute_stream: Any = None
        self._observed: Call | None = None
        self._choose_options(self.layer_number or 1)
        if groups.tp_ep.rank() == groups.expt_dp.rank() == 0:
            reports.unannounced[self] = None

    def set_layer_number(self, layer_number: int) -> None:
        super().set_layer_number(layer_number)
        self._transport.name = f"MoE layer {layer_number}"
        self._choose_options(layer_number)

    def _choose_options(self, layer_number: int) -> None:
        options, name = self._options_of(layer_number), f"the precision of layer {layer_number}"
        checks.choice(name, options.precision, Precision)
        if settings.keeps_full_precision(self.config, layer_number):
            options = options._replace(precision="float")
        if self._interleaving is not None and options.strategy == "auto":
            options = options._replace(strategy="fused")  # "auto" may choose to block
        checks.batch_invariant(options.batch_invariant, options.precision, name)
        self._options, self._activation = options, settings.activation_of(self.config)

    def extra_repr(self) -> str:
        return f"precision={self._options.precision}, strategy={self._options.strategy}"

    def shared_experts_compute(self, hidden_states: Tensor) -> Tensor | None:
        if self._shared_covers_combine:
            return None
        return super().shared_experts_compute(hidden_states)

    def preprocess(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        """Under the overlap schedule the counts are exchanged here, where they need not queue
        behind another micro-batch's dx. Its stages then get only edges, which it may free."""
        tokens, routes = super().preprocess(*arguments, **keywords)
        if self._interleaving is None:
            return tokens, routes
        self._compute_stream = torch.cuda.current_stream()
        return self._prepare(tokens, routes), stages.anchor(tokens.device)

    @eager_only
    def _prepare(self, tokens: Tensor, routes: Tensor) -> Tensor:
        return stages.prepare(*self._plan(tokens, routes))

    def _plan(self, tokens: Tensor, routes: Tensor) -> tuple[ForwardPass, Tensor, Tensor]:
        """The pass, after its count exchange, with its x and its probs."""
        reports.announce()
        self._shape, x = tokens.shape, tokens.flatten(0, -2)
        with sharing_faults(self._transport.following(x)):
            ids, probs = self.token_dispatcher.read_routes(routes)
            if self.config.moe_apply_probs_on_input:
                x, probs = (x * probs[:, :1]).to(x.dtype), torch.ones_like(probs)
            elif self.config.cuda_graph_impl == "local" and not self._options.int8.forward:
                x = x.clone()  # backward reads it, and by then another graph may have its memory
            counts = reports.TokensPerExpert(self, ids)
            weights = parameters.MegatronAccessor.of(self).weights(counts)
            buffers = partial(parameters.claim_main_grads, weights)
            options, activation = self._options, self._activation
            shard = ExpertShard(weights, activation, options, self._transport, None, buffers)
            ids, probs = self.token_dispatcher.sliced(ids, probs)
            x, probs = checked_inputs(shard, x, ids, probs)
            if observers and self._interleaving is not None:
                raise ValueError(
                    "int8_errors cannot repeat a call while another micro-batch's transfers are "
                    "under way; measure without overlap_moe_expert_parallel_comm"
                )
            self._observed = Call(self, shard, x, ids, probs, x.dtype) if observers else None
            return ForwardPass(shard, x, ids, probs), x, probs

    @eager_only
    def dispatch(self, tokens: Tensor, routes: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._interleaving is not None:
            with torch.cuda.stream(self._compute_stream):
                return stages.start(tokens, routes), stages.anchor(tokens.device)
        dispatched = stages.dispatch(*self._plan(tokens, routes))
        return dispatched, tokens if self._shared_covers_combine else None

    @eager_only
    def routed_experts_compute(self, dispatched: Tensor, second: Any) -> tuple[Any, None]:
        """`second` is the other result of `dispatch`."""
        if self._interleaving is not None:
            dispatched = stages.join(dispatched, second)
        computed = stages.experts(dispatched, self._interleaving)
        if parameters.MegatronAccessor.of(self).under_fsdp:
            computed = parameters.as_output_of_modules(self.experts, computed)
        return (computed, second) if self._shared_covers_combine else computed, None

    def combine(self, computed: Any) -> Tensor:
        if not self._shared_covers_combine:
            return self._combine(computed)
        computed, tokens = computed
        shared = super().shared_experts_compute(tokens)
        y = self._combine(computed)
        return y + shared.to(y.dtype)

    @eager_only
    def _combine(self, computed: Tensor) -> Tensor:
        if self._interleaving is None:
            y, call, self._observed = stages.combine(computed), self._observed, None
            if call is not None:
                observed(call, y)
            return y.view(self._shape)
        # The schedule calls `dispatch` and `combine` on a stream of their own. Our buffers live
        # across stages, and the allocator keeps memory safe only within one stream. So all our
        # kernels stay on the compute stream; the collective library has its own for the transfers.
        with torch.cuda.stream(self._compute_stream):
            y = stages.combine(computed).view(self._shape)
        torch.cuda.current_stream().wait_stream(self._compute_stream)
        y.record_stream(torch.cuda.current_stream())
        return y


@contextmanager
def _without_optional_libraries(config: TransformerConfig) -> Iterator[None]:
    """The stock constructor would ask for DeepEP or apex, for parts that will never run, and
    would leave the shared expert to its own dispatcher."""
    changes = {"moe_token_dispatcher_type": "allgather", "moe_shared_expert_overlap": False}
    if find_spec("fused_weight_gradient_mlp_cuda") is None:
        changes["gradient_accumulation_fusion"] = False
    before = {name: getattr(config, name) for name in changes}
    vars(config).update(changes)
    try:
        yield
    finally:
        vars(config).update(before)
