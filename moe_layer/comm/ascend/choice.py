"""Whether a call takes one of the vendor's exchanges.

What only one rank knows goes into the count exchange, as a setting that must match or as an offer
that all must make. The verdict then rests on what all ranks know.
"""

import logging
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from ...kernels import Rows
from ...kernels.ascend import assertions, runtime
from ..all_to_all import AllToAllPlan
from ..counts import Counts
from ..exchange import ExchangePlan, Shape
from ..header import Settings
from ..schedules import Strategy
from ..transport import GroupTransport
from . import communicator, limits
from .distribute import Chunk, Distribute, has_repeats
from .fused import Fused
from .route_plan import RoutePlan
from .standalone import Standalone

# Where the vendor's inference engines use dispatch_v2, beside a batch that fits one call.
_AUTO_MAX_LOCAL_EXPERTS = 24
_AUTO_MIN_A2_RANKS = 16

_log = logging.getLogger("moe_layer")


def offer_for(
    transport: GroupTransport,
    strategy: Strategy,
    shape: Shape,
    expert_ids: Tensor,
    has_plain_weights: bool,
) -> "Offer | None":
    group, chip, opened = transport.group, runtime.chip(), communicator.existing()
    assertions.raise_failures(wait=True)  # the count exchange is about to wait anyway
    if group is None or chip is None or strategy == "alltoall":
        return None
    available = opened.window.bytes if opened else limits.buffer_bytes(chip)
    return Offer(transport, group, strategy, shape, chip, available, expert_ids, has_plain_weights)


def _needs_no_mask(counts: Counts, chunk: int) -> bool:
    """Whether all slots are used, and every rank has a token in the last chunk."""
    return counts.fewest_full_tokens > max(0, counts.most_tokens - 1) // chunk * chunk


@dataclass(frozen=True)
class Offer:
    """The `VendorOffer` for a call across ranks on Ascend's kernels."""

    transport: GroupTransport
    group: "dist.ProcessGroup"
    strategy: Strategy
    shape: Shape
    chip: runtime.Chip
    buffer_bytes: int
    expert_ids: Tensor
    has_plain_weights: bool  # no pack, adapter or output bias

    def prefers_overlap(self, counts: Counts) -> bool:
        """At a training size, `auto` never blocks on a transfer."""
        is_large = counts.most_tokens > limits.MOST_TOKENS
        return is_large and counts.traffic.remote_copies > 0

    @property
    def settings(self) -> Settings:
        return {
            "chip": self.chip,
            limits.buffer_variable(self.chip): self.buffer_bytes // limits.MB,
        }

    def offer(self) -> bool:
        """Whether this rank's own inputs allow the strategy's exchange."""
        if self.strategy == "fused":
            return self.has_plain_weights
        return (
            limits.why_no_distribute(self.chip, self.shape) is None
            and (self.strategy == "mc2" or len(self.expert_ids) <= limits.MOST_TOKENS)
            and communicator.can_serve(self.group)
            and not has_repeats(self.expert_ids)
        )

    def plan(self, counts: Counts, fits_workspace: bool) -> ExchangePlan | None:
        """None leaves the call to our own schedules."""
        fused, window = self.strategy == "fused", self._window(counts)
        obstacle = self._why_no_fused(counts) if fused else self._why_no_distribute(counts, window)
        if obstacle is None and self.strategy == "auto":
            obstacle = self._why_not_advised()
        if obstacle is None and self.strategy != "mc2" and not fits_workspace:
            obstacle = "they could outgrow workspace_bytes"
        if obstacle is not None:
            _log.debug("strategy %s: not the vendor's operators: %s", self.strategy, obstacle)
            return None
        _log.debug("strategy %s: the vendor's operators", self.strategy)

        ids, chunk = self.expert_ids, counts.most_tokens if fused else window.chunk
        chunks = -(-counts.most_tokens // chunk)
        routes = RoutePlan.agree(self.transport, ids, self.shape.local_experts, chunk, chunks)
        if fused:
            return Fused(routes, communicator.name_of(self.group, ids.device))
        opened = communicator.open_for(self.group, ids.device, window)
        return Distribute(routes, opened, self.shape.dtype, Chunk.all_of(ids, window, chunks))

    def standalone(self, counts: Counts, plan: AllToAllPlan, rows: Rows) -> Standalone | None:
        """For the public `dispatch_v2`: starts sending the rows, unless it is to send them."""
        window = self._window(counts)
        if obstacle := self._why_no_distribute(counts, window):
            _log.debug("dispatch_v2: not the vendor's operators: %s", obstacle)
            return None
        opened = communicator.open_for(self.group, self.expert_ids.device, window)
        return Standalone(opened, plan, self.expert_ids, rows)

    def _window(self, counts: Counts) -> limits.Window:
        """That of the open communicator, or the one to open it with."""
        if opened := communicator.existing():
            return opened.window
        chip, shape, available = self.chip, self.shape, self.buffer_bytes
        if limits.allows_hierarchy(chip, shape):
            window = limits.Window(
                available, limits.largest_chunk(chip, shape, available, True), True
            )
            if _needs_no_mask(counts, window.chunk) and not limits.why_no_room(chip, shape, window):
                return window
        return limits.Window(available, limits.largest_chunk(chip, shape, available))

    def _why_no_fused(self, counts: Counts) -> str | None:
        if obstacle := limits.why_no_fused(self.chip, self.shape):
            return obstacle
        if not counts.offered_by_all:
            return "npu_gmm_alltoallv takes no adapter, down_bias or packed weights"
        row_bytes = self.shape.hidden_size * self.shape.dtype.itemsize
        if any(n * row_bytes not in limits.FUSED_BYTES_PER_PAIR for n in counts.routes_per_pair):
            return "npu_alltoallv_gmm needs 2 MB to 100 MB of rows for every pair of ranks"
        return None

    def _why_no_distribute(self, counts: Counts, window: limits.Window) -> str | None:
        chip, shape = self.chip, self.shape
        if obstacle := limits.why_no_distribute(chip, shape):
            return obstacle
        if self.strategy != "mc2" and counts.most_tokens > window.chunk:
            return f"a rank has more than {window.chunk} tokens"
        if not counts.offered_by_all:
            return (
                "a token names an expert twice, the communicator is otherwise in use, "
                "or dispatch_v2 may need gradients"
            )
        if not counts.most_tokens:
            return "there are no tokens"
        if window.hierarchical and not limits.allows_hierarchy(chip, shape):
            return "the communicator is hierarchical, which allows at most 512 experts"
        if window.hierarchical and not _needs_no_mask(counts, window.chunk):
            return "the communicator is hierarchical, which allows no unused slot and no idle rank"
        if obstacle := limits.why_no_room(chip, shape, window):
            if self.strategy == "mc2":
                raise ValueError(f"{self.transport.name}: {obstacle}")
            return obstacle
        return None

    def _why_not_advised(self) -> str | None:
        chip, shape = self.chip, self.shape
        if chip != "950" and shape.local_experts > _AUTO_MAX_LOCAL_EXPERTS:
            return f"a rank has more than {_AUTO_MAX_LOCAL_EXPERTS} experts"
        if chip == "A2" and shape.ranks < _AUTO_MIN_A2_RANKS:
            return f"an A2 group has fewer than {_AUTO_MIN_A2_RANKS} ranks"
        return None
