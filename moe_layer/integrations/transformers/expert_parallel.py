"""`ep_implementation="moe_layer"`: tokens reach their experts by our dispatch and combine."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import EPImplementation

from ...comm.header import sharing_faults
from ...comm.transport import GroupTransport
from ...sharding.outside_fsdp import RANKS_PER_BATCH
from ...torch_support import eager_only
from ...training.fsdp import divide_sum_by
from .experts import accessor_of_experts, run
from .unfused import through_rows


class DispatchAndCombine(EPImplementation):  # type: ignore[misc]
    """An expert's gradient is the sum over the group's tokens, which is what transformers expects:
    it divides by the number of batches itself."""

    def __init__(self, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts: Any = experts
        self._transport = GroupTransport.for_layer(ep_mesh.get_group(), type(experts).__name__)
        vars(experts)["_call_impl"] = self._call_with_hooks
        vars(experts)[RANKS_PER_BATCH] = tp_mesh.size()
        # If transformers goes on to apply FSDP, it sets a divide factor that torch misapplies.
        if any(p.dtype in (torch.float16, torch.float64) for p in experts.parameters()):
            vars(experts)["set_gradient_divide_factor"] = self._average_over_batches

    def _average_over_batches(self, batches: float) -> None:
        replicas = round(batches) * self.tp_mesh.size() // self.ep_mesh.size()
        divide_sum_by(self._experts, replicas, batches)

    @eager_only
    def _call_with_hooks(self, *arguments: Any, **options: Any) -> Any:
        """A pre-hook's error keeps this rank from the count exchange, where the others wait.
        A forward hook with `always_call` could tell them, but compiled code does not call it."""
        with sharing_faults(self._transport):
            return type(self._experts)._call_impl(self._experts, *arguments, **options)

    @eager_only
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        y = self._run(hidden_states, top_k_index, top_k_weights)
        if self.tp_mesh.size() == 1:
            return y
        shape, stride = hidden_states.shape, (hidden_states.shape[1], 1)
        return DTensor.from_local(
            y, self.tp_mesh, [Shard(0)], shape=shape, stride=stride
        ).full_tensor()

    def _own_part(self, tensor: Tensor) -> Tensor:
        copies = DTensor.from_local(tensor, self.tp_mesh, [Replicate()])
        return copies.redistribute(placements=[Shard(0)]).to_local()

    def _run(self, x: Tensor, expert_ids: Tensor, probs: Tensor) -> Tensor:
        local_experts = self.num_local_experts
        with sharing_faults(self._transport):
            if self.tp_mesh.size() > 1:
                # Tensor-parallel ranks hold the same batch, so each sends a part of it.
                x, expert_ids, probs = map(self._own_part, (x, expert_ids, probs))
            accessor = accessor_of_experts(self._experts, self._transport)
            # Some models mark an unused slot with an id past the last.
            expert_ids = expert_ids.where(expert_ids < local_experts * self._transport.size, -1)
        if accessor.bypassed:
            return through_rows(
                accessor, local_experts, x, expert_ids, probs, self._run_their_experts
            )
        return run(accessor, x, expert_ids, probs)

    def _run_their_experts(self, rows: Tensor, ids: Tensor) -> Tensor:
        """With one row more, since other implementations give no gradients if they get none."""
        rows, ids = F.pad(rows, (0, 0, 0, 1)), F.pad(ids, (0, 1))
        return self.experts_forward(rows, ids[:, None], rows.new_ones(len(rows), 1))[:-1]
