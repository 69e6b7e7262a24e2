"""Llama-4, whose experts transformers keeps outside its experts interface.

Its own block sends every token to every expert, scaled by a score that is zero off the routes.
Under an implementation of ours only the routes are sent. Under any other, its own code runs.
"""

from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama4.modeling_llama4 import (
    Llama4PreTrainedModel,
    Llama4TextExperts,
    Llama4TextModel,
    Llama4TextMoe,
)

from .experts import forward, is_ours

_their_init = Llama4TextExperts.__init__
_their_experts = Llama4TextExperts.forward
_their_block = Llama4TextMoe.forward


def install() -> None:
    # `is_transposed` is left out, since PEFT would then give its adapters other shapes.
    Llama4TextExperts.has_gate = Llama4TextExperts.is_concatenated = True
    Llama4TextExperts.has_post_expert_norm = False
    Llama4TextExperts._apply_gate = _default_apply_gate
    Llama4TextExperts.__init__ = _init
    Llama4TextExperts.forward = _experts
    Llama4TextMoe.forward = _block
    Llama4PreTrainedModel._can_set_experts_implementation = classmethod(lambda _: True)
    Llama4PreTrainedModel._grouped_mm_can_dispatch = _refuse_grouped_mm


def adopt(model: nn.Module) -> None:
    """Gives their config to experts that were built before the integration was imported."""
    for decoder in model.modules():
        if isinstance(decoder, Llama4TextModel):
            for module in decoder.modules():
                if isinstance(module, Llama4TextExperts):
                    vars(module).setdefault("config", decoder.config)


def _refuse_grouped_mm(model: nn.Module) -> NoReturn:
    """transformers takes a model that can switch for one that has its own implementations."""
    raise ValueError(f"{type(model).__name__} has no grouped_mm experts; use eager or moe_layer")


def _runs_ours(module: Any) -> bool:
    return (
        isinstance(module, Llama4TextExperts)
        and hasattr(module, "config")
        and is_ours(module.config._experts_implementation)
    )


@wraps(_their_init)
def _init(self: Any, config: Any) -> None:
    _their_init(self, config)
    self.config = config


def _experts(self: Any, hidden_states: Tensor, *routing: Tensor) -> Tensor:
    """Takes ids and weights as other models' experts do, or else as many rows for each expert."""
    if not _runs_ours(self):
        return _their_experts(self, hidden_states, *routing)
    rows = hidden_states.reshape(-1, self.hidden_size)
    if not routing:
        ids = torch.arange(self.num_experts, device=rows.device)
        ids = ids.repeat_interleave(len(rows) // self.num_experts)
        routing = ids[:, None], rows.new_ones(len(rows), 1)
    return forward(self, rows, *routing)


def _block(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    # PEFT wraps the experts, and quantizers replace them.
    if not any(_runs_ours(module) for module in self.experts.modules()):
        return _their_block(self, hidden_states)
    x = hidden_states.reshape(-1, self.hidden_dim)
    scores, logits = self.router(x)
    weights, ids = scores.topk(self.top_k)
    # The weight scales the expert's input, so each route is a token of its own.
    rows = (x[:, None] * weights[:, :, None]).flatten(0, 1)
    routed = self.experts(rows, ids.reshape(-1, 1), rows.new_ones(len(rows), 1))
    shared = self.shared_expert(x)
    return (shared + routed.unflatten(0, ids.shape).sum(1)).to(shared.dtype), logits
