"""Megatron's MoELayer with everything after the router replaced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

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
from ...functional.experts import checked_inputs
from ...kernels import Precision
from ...torch_support import eager_only
from . import gating, parameters, settings

# The options of the layer that has this number. Megatron counts from 1 over all pipeline stages.
OptionsOfLayer = Callable[[int], Options]


class Routing(NamedTuple):
    expert_ids: Tensor
    probs: Tensor


class _Returning(NamedTuple):
    """What Megatron passes from `routed_experts_compute` to `combine`, without looking at it."""

    computed: Tensor  # the experts' edge
    hidden_states: Tensor


_combine = eager_only(stages.combine)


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
        settings.refuse_unsupported(config, batch_invariant)
        groups = pg_collection or get_default_pg_collection()
        with _without_optional_libraries(config):
            super().__init__(config, pg_collection=groups, **stock)
        self._slices = groups.expt_tp.size()
        if groups.tp_ep.rank() != groups.ep.rank() * self._slices + groups.expt_tp.rank():
            raise ValueError("moe_layer needs a rank order with tp before ep")
        unlike_dense = groups.ep.size() > 1 or self._slices != groups.tp.size()
        parameters.take_over(self.experts, unlike_dense)
        if batch_invariant and not config.batch_invariant_mode:
            gating.make_invariant(self.router)
        self._options_of, self._transport = options_of, GroupTransport(groups.tp_ep, "MoE layer")
        self._choose_options(self.layer_number or 1)

    def set_layer_number(self, layer_number: int) -> None:
        super().set_layer_number(layer_number)
        self._transport.name = f"MoE layer {layer_number}"
        self._choose_options(layer_number)

    def _choose_options(self, layer_number: int) -> None:
        options, name = self._options_of(layer_number), f"the precision of layer {layer_number}"
        checks.choice(name, options.precision, Precision)
        if settings.keeps_full_precision(self.config, layer_number):
            options = options._replace(precision="float")
        checks.batch_invariant(options.batch_invariant, options.precision, name)
        self._options, self._activation = options, settings.activation_of(self.config)

    def extra_repr(self) -> str:
        return f"precision={self._options.precision}, strategy={self._options.strategy}"

    def shared_experts_compute(self, hidden_states: Tensor) -> None:
        """Left to `combine`, where it covers the last transfer."""

    def preprocess(
        self, hidden_states: Tensor, probs_TE: Tensor, routing_map: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Routing]:
        ids = routing_map.long() if routing_map.dtype != torch.bool else None
        if ids is None:
            # Padding to capacity flags further experts, of weight 0; the real ones come first.
            order = probs_TE.detach().abs().masked_fill_(~routing_map, -1)
            ids = order.topk(self.config.moe_router_topk, sorted=False).indices
            ids = ids.where(routing_map.gather(1, ids), -1)
        if self._options.batch_invariant:
            ids = ids.sort(dim=1).values  # they set the order of the sum, and topk promises none
        return hidden_states, self._sliced(Routing(ids, probs_TE.gather(1, ids.clamp(min=0))))

    def _sliced(self, routing: Routing) -> Routing:
        """Each tensor-parallel slice of an expert counts as an expert, since their outputs add."""
        if self._slices == 1:
            return routing
        ids, local = routing.expert_ids[:, :, None], self.num_local_experts
        ranks = ids // local * self._slices + torch.arange(self._slices, device=ids.device)
        sliced = (ranks * local + ids % local).where(ids >= 0, -1)
        return Routing(sliced.flatten(1), routing.probs.repeat_interleave(self._slices, dim=1))

    @eager_only
    def dispatch(self, hidden_states: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Gives the dispatch's edge, and passes the tokens on for the shared expert."""
        x, (ids, probs) = hidden_states.flatten(0, -2), routing
        with sharing_faults(self._transport.following(x)):
            if self.config.moe_apply_probs_on_input:
                x, probs = (x * probs[:, :1]).to(x.dtype), torch.ones_like(probs)
            weights = parameters.read(self.experts)
            buffers = partial(parameters.claim_main_grads, weights)
            options, activation = self._options, self._activation
            shard = ExpertShard(weights, activation, options, self._transport, None, buffers)
            x, probs = checked_inputs(shard, x, ids, probs)
            forward = ForwardPass(shard, x, ids, probs)
        return stages.dispatch(forward, x, probs), hidden_states

    @eager_only
    def routed_experts_compute(
        self, dispatched: Tensor, hidden_states: Tensor
    ) -> tuple[_Returning, None]:
        return _Returning(stages.experts(dispatched), hidden_states), None

    def combine(self, returning: _Returning) -> Tensor:
        computed, hidden_states = returning
        shared = super().shared_experts_compute(hidden_states) if self.use_shared_expert else None
        y = _combine(computed).view(hidden_states.shape)
        return y if shared is None else y + shared.to(y.dtype)

    def postprocess(self, output: Tensor, shared_expert_output: None) -> Tensor:
        return output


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
