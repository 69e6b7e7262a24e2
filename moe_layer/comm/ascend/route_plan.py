"""Where each route lands when the vendor's operators move it.

They deliver a chunk's rows by local expert, then source rank, then token. They carry nothing but
rows, so each route's few other numbers take an ordinary all-to-all and are put in that order here.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import Routes
from ...kernels.ascend import routing
from ..transport import GroupTransport, Handle, then


def _places(received: Tensor, device: torch.device) -> Tensor:
    """Within a run of one rank's rows for one expert, each place is one more than the last. The
    host works out the jumps between runs, and the device sums the steps."""
    starts = received.flatten().cumsum(0).view(received.shape) - received
    counts, starts = (table.permute(1, 2, 0).flatten() for table in (received, starts))
    firsts = counts.cumsum(0) - counts
    jumps = (starts - firsts).diff(prepend=counts.new_ones(1))
    steps = torch.ones(int(counts.sum()) + 1, dtype=torch.int32, device=device)
    steps.index_add_(0, *torch.stack([firsts, jumps]).to(device, torch.int32))
    return steps[:-1].cumsum(0, dtype=torch.int32)


@dataclass(frozen=True)
class RoutePlan:
    transport: GroupTransport
    leaving: Routes  # this rank's, by rank, chunk, local expert and token
    sent: Tensor  # [W, chunks, L] counts, on the host
    received: Tensor
    offsets: Tensor  # [chunks, L + 1], of each expert's rows in a chunk
    places: Tensor  # for each delivered row, its place in an ordinary all-to-all

    @staticmethod
    def agree(
        transport: GroupTransport, expert_ids: Tensor, local_experts: int, chunk: int, chunks: int
    ) -> "RoutePlan":
        """Blocks for the other ranks' counts."""
        ids, size, device = expert_ids.int(), transport.size, expert_ids.device
        chunk_T1 = routing.counting(len(ids), device)[:, None] // chunk
        keys = (ids // local_experts * chunks + chunk_T1) * local_experts + ids % local_experts
        leaving = routing.sort_routes(keys.where(ids >= 0, -1), size * chunks * local_experts)
        sent, ones = leaving.offsets.diff().view(size, chunks, local_experts), [1] * size
        arriving = transport.all_to_all(sent, ones, ones, "count exchange")
        sent, received = torch.stack([sent, arriving.wait()]).cpu()
        offsets = F.pad(received.sum(0).cumsum(1), (1, 0)).to(device)
        leaving = leaving.without_spare_rows(int(sent.sum()))
        return RoutePlan(transport, leaving, sent, received, offsets, _places(received, device))

    @property
    def heights(self) -> list[int]:
        """The rows that each chunk brings."""
        return self.received.sum((0, 2)).tolist()

    def routes(self, chunk: int) -> Routes:
        """A chunk's rows, each as a token of one route."""
        height = int(self.received[:, chunk].sum())
        order = routing.counting(height, self.offsets.device)
        return Routes(order, self.offsets[chunk], height, 1)

    def _per_rank(self) -> list[list[int]]:
        return [counts.sum((1, 2)).tolist() for counts in (self.sent, self.received)]

    def send(self, numbers_RN: Tensor, phase: str) -> Handle[list[Tensor]]:
        """From the order of `leaving` to that of each chunk's rows."""
        sent, received = self._per_rank()
        arriving = self.transport.all_to_all(numbers_RN, sent, received, phase)
        return then(
            arriving, lambda rows: list(rows.index_select(0, self.places).split(self.heights))
        )

    def send_back(self, numbers: list[Tensor], phase: str) -> Handle[Tensor]:
        """The reverse of `send`."""
        sent, received = self._per_rank()
        delivered = torch.cat(numbers)
        rows = torch.empty_like(delivered).index_copy_(0, self.places.long(), delivered)
        return self.transport.all_to_all(rows, received, sent, phase)
