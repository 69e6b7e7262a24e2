"""What stands in the place of Megatron's token dispatcher.

Megatron's own `preprocess` and `postprocess` call it, so their latent projections, their CUDA
graphs and a subclass's versions of them work unchanged. The transfers are the layer's.
"""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from ...kernels import sum_dtype


class Dispatcher(MoETokenDispatcher):  # type: ignore[misc]
    """It keeps nothing of a call: a replayed graph would not renew that."""

    def __init__(self, config: TransformerConfig, groups: Any, sorts_ids: bool) -> None:
        super().__init__(config, groups)
        self._sorts_ids = sorts_ids
        # The overlap schedule writes to this, and asks it, if the config names the flex dispatcher.
        self._comm_manager = SimpleNamespace(get_number_of_tokens_per_expert=list)

    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs_TE: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The tokens, and a [T, 2K] table for `read_routes`. Only two tensors of fixed shape can
        leave a graph here, so the ids lie beside the probs, as floats that hold them exactly."""
        ids = routing_map.long() if routing_map.dtype != torch.bool else None
        if ids is None:
            # Padding to capacity flags further experts, of weight 0; the real ones come first.
            order = probs_TE.detach().abs().masked_fill_(~routing_map, -1)
            ids = order.topk(self.config.moe_router_topk, sorted=False).indices
            ids = ids.where(routing_map.gather(1, ids), -1)
        if self._sorts_ids:
            ids = ids.sort(dim=1).values  # they set the order of the sum, and topk promises none
        probs = probs_TE.gather(1, ids.clamp(min=0)).to(sum_dtype(probs_TE.dtype))
        if self.config.cuda_graph_impl != "none":
            tokens = tokens.clone()  # a graph that recomputes the norm before us frees its output
        return tokens, torch.cat([probs, ids.to(probs.dtype)], dim=1)

    def read_routes(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The expert ids and the probs."""
        probs, ids = table.chunk(2, dim=1)
        return ids.long(), probs.contiguous()

    def sliced(self, ids: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Each tensor-parallel slice of an expert counts as an expert, since their outputs add."""
        if (slices := self.tp_size) == 1:
            return ids, probs
        ids, local = ids[:, :, None], self.config.num_moe_experts // self.ep_size
        ranks = ids // local * slices + torch.arange(slices, device=ids.device)
        sliced = (ranks * local + ids % local).where(ids >= 0, -1)
        return sliced.flatten(1), probs.repeat_interleave(slices, dim=1)

    def combine_postprocess(self, hidden_states: Tensor) -> Tensor:
        return hidden_states
