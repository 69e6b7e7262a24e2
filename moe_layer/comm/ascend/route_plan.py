"""Where each route lands when the vendor's operators move it.

They deliver a chunk's rows by local expert, then source rank, then token. They carry nothing but
rows, so each route's few other numbers take an ordinary all-to-all and are put in that order here.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import Routes
from ..transport import GroupTransport, Handle, then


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
        ids, size = expert_ids.long(), transport.size
        chunk_T1 = torch.arange(len(ids), device=ids.device)[:, None] // chunk
        keys = (ids // local_experts * chunks + chunk_T1) * local_experts + ids % local_experts
        leaving = Routes.sort(keys.where(ids >= 0, -1), size * chunks * local_experts)
        sent, ones = leaving.offsets.diff().view(size, chunks, local_experts), [1] * size
        received = transport.all_to_all(sent, ones, ones, "count exchange").wait().cpu()

        starts = received.flatten().cumsum(0).view(received.shape) - received
        counts, starts = (table.permute(1, 2, 0).flatten() for table in (received, starts))
        shifts = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
        places = shifts + torch.arange(len(shifts), device="cpu")
        offsets = F.pad(received.sum(0).cumsum(1), (1, 0))
        return RoutePlan(
            transport, leaving, sent.cpu(), received, offsets.to(ids.device), places.to(ids.device)
        )

    @property
    def heights(self) -> list[int]:
        """The rows that each chunk brings."""
        return self.received.sum((0, 2)).tolist()

    def routes(self, chunk: int) -> Routes:
        """A chunk's rows, each as a token of one route."""
        height = int(self.received[:, chunk].sum())
        order = torch.arange(height, device=self.offsets.device)
        return Routes(order, self.offsets[chunk], height, 1)

    def _per_rank(self) -> list[list[int]]:
        return [counts.sum((1, 2)).tolist() for counts in (self.sent, self.received)]

    def send(self, numbers_RN: Tensor, phase: str) -> Handle[list[Tensor]]:
        """From the order of `leaving` to that of each chunk's rows."""
        sent, received = self._per_rank()
        arriving = self.transport.all_to_all(numbers_RN, sent, received, phase)
        return then(arriving, lambda rows: list(rows[self.places].split(self.heights)))

    def send_back(self, numbers: list[Tensor], phase: str) -> Handle[Tensor]:
        """The reverse of `send`."""
        sent, received = self._per_rank()
        delivered = torch.cat(numbers)
        rows = torch.empty_like(delivered).index_copy_(0, self.places, delivered)
        return self.transport.all_to_all(rows, received, sent, phase)
