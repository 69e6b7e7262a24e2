"""Adam for bf16 weights, without float32 copies of them.

bf16 has 8 significant bits, so rounding to nearest drops a change below about 0.3% of a value:
most of a fine-tune's steps, and the decay of Adam's second moment. Rounding up or down at random,
with odds by nearness, keeps every change on average.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adam import adam

CHUNK = 1 << 18  # values that are held in float32 at a time
DROPPED_BITS = 16


class StochasticAdam(torch.optim.Optimizer):
    """torch's Adam step in float32, with bf16 weights and moments rounded stochastically.

    The draws follow only from `seed`, the step and a parameter's position, so ranks that hold
    the same weights and gradients go on holding the same weights, and `state_dict` holds all
    that a resumed run needs.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, seed: int = 0) -> None:
        super().__init__(parameters, {"lr": lr, "seed": seed, "steps": 0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        first = self.param_groups[0]
        seeds = torch.Generator().manual_seed(hash((first["seed"], first["steps"])))
        first["steps"] += 1
        # A draw for each value would take longer than the step, so chunks share one table.
        noise = torch.randint(1 << DROPPED_BITS, [2 * CHUNK], generator=seeds, dtype=torch.int32)
        for group in self.param_groups:
            for parameter in group["params"]:
                seed = int(torch.randint(1 << 32, [], generator=seeds))
                if parameter.grad is not None:
                    noise = noise.to(parameter.device)
                    self._update(parameter, group["lr"], noise, torch.Generator().manual_seed(seed))

    def _update(self, parameter: Any, lr: float, noise: Tensor, offsets: torch.Generator) -> None:
        gradient = parameter.grad
        if isinstance(parameter, DTensor):
            gradient = gradient.redistribute(placements=parameter.placements).to_local()
        state = self.state[parameter]
        if not state:
            state.update(
                step=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter)
            )
        tensors = parameter, state["mean"], state["square"]
        own = (t.to_local() if isinstance(t, DTensor) else t for t in tensors)
        kept = (tensor.view(-1).split(CHUNK) for tensor in own)
        for part, *chunks in zip(gradient.reshape(-1).split(CHUNK), *kept, strict=True):
            wide = [chunk.float() for chunk in chunks]
            adam(
                params=wide[:1],
                grads=[part.float()],
                exp_avgs=wide[1:2],
                exp_avg_sqs=wide[2:],
                max_exp_avg_sqs=[],
                state_steps=[wide[0].new_full([], state["step"])],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )
            for chunk, exact in zip(chunks, wide, strict=True):
                if chunk.dtype == torch.bfloat16:
                    start = int(torch.randint(CHUNK, [], generator=offsets))
                    bits = exact.view(torch.int32).add_(noise[start : start + len(exact)])
                    bits.bitwise_and_(-1 << DROPPED_BITS)
                chunk.copy_(exact)
        state["step"] += 1
