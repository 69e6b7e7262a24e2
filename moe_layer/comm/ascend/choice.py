"""Whether a call takes one of the vendor's exchanges.

What only one rank knows goes into the count exchange, as a setting that must match or as an offer
that all must make. The verdict then rests on what all ranks know.
"""

import logging
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from ...kernels import Kernels
from ...kernels.ascend import AscendKernels, runtime
from ..counts import Plan
from ..header import Settings
from ..schedules import Strategy
from ..transport import GroupTransport, Transport
from . import communicator, limits
from .distribute import Distribute, has_repeats
from .fused import Fused
from .limits import Shape
from .route_plan import RoutePlan

Exchange = Distribute | Fused

# Where the vendor's inference engines use dispatch_v2, beside a batch that fits one call.
_AUTO_MAX_LOCAL_EXPERTS = 24
_AUTO_MIN_A2_RANKS = 16

_log = logging.getLogger("moe_layer")


def prefers_overlap(plan: Plan) -> bool:
    """Whether the batch has a training size, at which `auto` never blocks on a transfer."""
    return plan.most_tokens > max(limits.MAX_CHUNK.values()) and plan.traffic.remote_copies > 0


@dataclass(frozen=True)
class Candidate:
    """A call across ranks on Ascend's kernels, before its count exchange."""

    transport: Transport
    group: "dist.ProcessGroup"
    strategy: Strategy
    shape: Shape
    chip: runtime.Chip
    buffer_bytes: int
    expert_ids: Tensor
    has_plain_weights: bool  # no pack, adapter or output bias

    @staticmethod
    def of(
        transport: Transport,
        kernels: Kernels,
        strategy: Strategy,
        shape: Shape,
        expert_ids: Tensor,
        has_plain_weights: bool,
    ) -> "Candidate | None":
        if not isinstance(kernels, AscendKernels) or not isinstance(transport, GroupTransport):
            return None
        group, chip, opened = transport.group, runtime.chip(), communicator.existing()
        if group is None or chip is None or strategy == "alltoall":
            return None
        available = opened.buffer_bytes if opened else limits.buffer_bytes()
        return Candidate(
            transport, group, strategy, shape, chip, available, expert_ids, has_plain_weights
        )

    @property
    def settings(self) -> Settings:
        return {"chip": self.chip, limits.BUFFER_VARIABLE: self.buffer_bytes // limits.MB}

    def offer(self) -> bool:
        """Whether this rank's own inputs allow the strategy's exchange."""
        if self.strategy == "fused":
            return self.has_plain_weights
        return (
            limits.why_no_distribute(self.chip, self.shape) is None
            and communicator.can_serve(self.group)
            and not has_repeats(self.expert_ids)
        )

    def exchange(self, plan: Plan, fits_workspace: bool) -> Exchange | None:
        """None leaves the call to our own schedules."""
        fused, opened = self.strategy == "fused", communicator.existing()
        chunk = limits.largest_chunk(self.chip, self.shape, self.buffer_bytes)
        chunk = opened.chunk if opened else chunk
        obstacle = self._why_no_fused(plan) if fused else self._why_no_distribute(plan, chunk)
        if obstacle is None and self.strategy != "mc2" and not fits_workspace:
            obstacle = "they could outgrow workspace_bytes"
        if obstacle is not None:
            _log.debug("strategy %s: not the vendor's operators: %s", self.strategy, obstacle)
            return None
        _log.debug("strategy %s: the vendor's operators", self.strategy)

        ids, chunk = self.expert_ids, plan.most_tokens if fused else chunk
        chunks = -(-plan.most_tokens // chunk)
        routes = RoutePlan.agree(self.transport, ids, self.shape.local_experts, chunk, chunks)
        if fused:
            return Fused(routes, communicator.name_of(self.group, ids.device))
        opened = communicator.open_for(self.group, ids.device, chunk, self.buffer_bytes)
        return Distribute.of(routes, opened, self.shape.dtype, ids)

    def _why_no_fused(self, plan: Plan) -> str | None:
        if obstacle := limits.why_no_fused(self.chip, self.shape):
            return obstacle
        if not plan.offered_by_all:
            return "npu_gmm_alltoallv takes no adapter, down_bias or packed weights"
        row_bytes = self.shape.hidden_size * self.shape.dtype.itemsize
        if plan.fewest_remote_routes * row_bytes < limits.FUSED_MIN_BYTES:
            return "npu_alltoallv_gmm needs every rank to send and receive at least 2 MB"
        return None

    def _why_no_distribute(self, plan: Plan, chunk: int) -> str | None:
        chip, shape = self.chip, self.shape
        if obstacle := limits.why_no_distribute(chip, shape):
            return obstacle
        if not plan.offered_by_all:
            return "a token names an expert twice, or the communicator is otherwise in use"
        if not plan.most_tokens:
            return "there are no tokens"
        if obstacle := limits.why_no_room(chip, shape, chunk, self.buffer_bytes):
            if self.strategy == "mc2":
                raise ValueError(f"{self.transport.name}: {obstacle}")
            return obstacle
        if self.strategy == "mc2":
            return None
        if plan.most_tokens > chunk:
            return f"a rank has more than {chunk} tokens"
        if chip != "950" and shape.local_experts > _AUTO_MAX_LOCAL_EXPERTS:
            return f"a rank has more than {_AUTO_MAX_LOCAL_EXPERTS} experts"
        if chip == "A2" and shape.ranks < _AUTO_MIN_A2_RANKS:
            return f"an A2 group has fewer than {_AUTO_MIN_A2_RANKS} ranks"
        return None
