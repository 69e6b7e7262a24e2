"""Routes, the (token, expert) pairs, sorted by expert."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..torch_support import is_tracing


def one_group(rows: Tensor) -> Tensor:
    """The offsets [0, R] that give all rows to one expert, made without a copy from the host."""
    height = rows.shape[0]
    if is_tracing() or not height:  # neither a symbol nor 0 can be a step
        return torch.arange(2, device=rows.device) * height
    return torch.arange(0, 2 * height, height, device=rows.device)


@dataclass(frozen=True)
class Routes:
    """The permutation that sorts tokens by expert, as the rows of a grouped GEMM.

    A *slot* is a place in the router's [num_tokens, top_k] table. Row r is flat slot order[r].
    Rows go by expert, then by slot. Expert e owns rows offsets[e] to offsets[e + 1]. Any rows
    from offsets[-1] on are *spare*: padding that stands for the unused slots.
    """

    order: Tensor  # [R] int64, or int32 if the kernels sort so
    offsets: Tensor  # [L + 1] int64
    num_tokens: int
    top_k: int
    known_slots: Tensor | None = None  # `slots`, if the sort has given them

    @staticmethod
    def sort(expert_ids: Tensor, num_experts: int, spare: bool = False) -> "Routes":
        """Slots whose id is outside [0, num_experts) get no row, or with `spare` a spare one."""
        ids = expert_ids.flatten()
        sorted_ids, order = ids.where(ids >= 0, num_experts).sort(stable=True)
        experts = torch.arange(num_experts + 1, dtype=ids.dtype, device=ids.device)
        offsets = torch.searchsorted(sorted_ids, experts)
        num_tokens, top_k = expert_ids.shape
        return Routes(
            order if spare else order[: int(offsets[-1])].clone(), offsets, num_tokens, top_k
        )

    def __len__(self) -> int:
        return len(self.order)

    def without_spare_rows(self, rows: int) -> "Routes":
        """Given offsets[-1], so that the host need not read it."""
        return self if len(self) == rows else replace(self, order=self.order[:rows].clone())

    def between(self, first: int, last: int) -> "Routes":
        """The routes of rows [first, last), numbered from 0."""
        order = self.order[first:last]
        offsets = (self.offsets - first).clamp(0, len(order))
        return Routes(order, offsets, self.num_tokens, self.top_k)

    def split(self, max_rows: int | None) -> list["Routes"]:
        """Equal parts of at most `max_rows` rows; none if there are no rows."""
        if max_rows is None or len(self) <= max_rows:
            return [self] if len(self) else []
        parts = -(-len(self) // max_rows)
        cuts = [len(self) * part // parts for part in range(parts + 1)]
        return [self.between(cuts[part], cuts[part + 1]) for part in range(parts)]

    @cached_property
    def tokens(self) -> Tensor:
        """[R]: each row's token."""
        return self.order // self.top_k

    @property
    def slots(self) -> Tensor:
        """[num_tokens, top_k]: the inverse permutation, which is each slot's row, or -1."""
        if self.known_slots is not None:
            return self.known_slots
        rows = self._unless_spare(torch.arange(len(self), device=self.order.device), -1)
        slots = rows.new_full((self.num_tokens * self.top_k,), -1).scatter_(
            0, self.order.long(), rows
        )
        return slots.view(self.num_tokens, self.top_k)

    def _unless_spare(self, values_R: Tensor, otherwise: int) -> Tensor:
        rows = torch.arange(len(self), device=self.order.device)
        return values_R.where(rows < self.offsets[-1], otherwise)

    def put(self, table: Tensor, values_R: Tensor) -> None:
        """Scatters each row's value to its slot of a [num_tokens, top_k] table; 0 if spare."""
        table.view(-1).scatter_(0, self.order.long(), self._unless_spare(values_R, 0))

    def pick(self, table: Tensor) -> Tensor:
        """[R]: each row's entry of a [num_tokens, top_k] table."""
        return table.flatten()[self.order]
