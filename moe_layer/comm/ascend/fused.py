"""Each transfer inside its matmul: `npu_alltoallv_gmm` out, and `npu_gmm_alltoallv` back.

The experts' code runs unchanged, on kernels for which the first product has arrived with its rows
and the last is left to be made on the way back. In backward the same two serve with the weights
transposed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import Kernels, PackedWeights, Routes, Rows, TokenSums, Weights
from ...kernels.ascend import grouped, permutation, routing
from ...kernels.ascend.kernels import SortedRowKernels
from ...kernels.ascend.runtime import torch_npu
from ..exchange import Outgoing, Sums
from ..transport import Handle
from .route_exchange import RouteExchange
from .route_plan import RoutePlan


@dataclass(frozen=True)
class Fused:
    """An `ExchangePlan`."""

    schedule = "in_turn"
    carries_own_routes = True
    plan: RoutePlan  # of one chunk
    group_name: str

    def open(self, direction: str, outgoing: Outgoing | None, sums: Sums) -> RouteExchange:
        return _Exchange(self, direction, outgoing, sums)


class _Leaving(TokenSums):
    """The last product is made on its way back, so there is nothing to sum here."""

    def accumulators(self) -> Tensor:
        return torch.empty(0, self.shape[1], device=self.device)


class _Kernels(SortedRowKernels):
    def __init__(self, first_weights: Weights) -> None:
        super().__init__()
        self.first_weights = first_weights
        self.arrived: tuple[Tensor, Tensor] | None = None  # rows, and their first product
        self.leaving: list[tuple[Rows, Weights]] = []

    def token_sums(self, like: Tensor, tokens: int, width: int) -> TokenSums:
        return _Leaving(self, like, tokens, width)

    def _project(
        self, x_TD: Rows, weights_LND: Weights, routes: Routes, bias_LN: Tensor | None = None
    ) -> Tensor:
        if self.arrived is None or x_TD is not self.arrived[0]:  # as when z is recomputed
            return super()._project(x_TD, weights_LND, routes, bias_LN)
        (_, product), self.arrived = self.arrived, None
        if bias_LN is not None:
            product += grouped.per_row(bias_LN, routes.offsets, len(product))
        return product

    def matmul_sum(
        self, rows_RD: Rows, weights_LND: Weights, routes: Routes, sums_TN: Tensor
    ) -> None:
        self.leaving.append((rows_RD, weights_LND))


class _Exchange(RouteExchange):
    def __init__(
        self, exchange: Fused, direction: str, outgoing: Outgoing | None, sums: Sums
    ) -> None:
        super().__init__(exchange.plan, direction, outgoing, sums)
        self._group_name = exchange.group_name

    def kernels(self, usual: Kernels, first_weights: Weights) -> Kernels:
        self._kernels = _Kernels(first_weights)
        return self._kernels

    def _arguments(self, rows: Rows, weights_LND: Weights, back: bool) -> dict[str, object]:
        assert isinstance(rows, Tensor)
        assert not isinstance(weights_LND, PackedWeights)
        plan, weights = self._plan, grouped.dense(weights_LND, rows.dtype)
        sent, received = (plan.received, plan.sent) if back else (plan.sent, plan.received)
        return {
            "gmm_x": rows.contiguous(),
            "gmm_weight": weights if weights.is_contiguous() else weights.mT,
            "trans_gmm_weight": weights.is_contiguous(),
            "hcom": self._group_name,
            "ep_world_size": plan.transport.size,
            "send_counts": sent.flatten().tolist(),
            "recv_counts": received.flatten().tolist(),
        }

    def start_dispatch(self, wave: int) -> None:
        """The operator needs the weights, and runs on the caller's stream: it waits its turn."""

    def _delivered(self, wave: int) -> Tensor:
        rows = permutation.permute(self._values, self._plan.leaving)
        arguments = self._arguments(rows, self._kernels.first_weights, back=False)
        product, _, delivered = torch_npu().npu_alltoallv_gmm(**arguments, permute_out_flag=True)
        self._kernels.arrived = delivered, product
        return delivered

    def _send_back(self, wave: int, rows: Tensor | None) -> Handle[Tensor]:
        if rows is None:
            nothing = self._values[:0]
            return Handle(lambda: nothing)
        (operands,), self._kernels.leaving = self._kernels.leaving, []
        returned, _ = torch_npu().npu_gmm_alltoallv(**self._arguments(*operands, back=True))
        return Handle(lambda: returned)

    def _add(self, wave: int, returned: Tensor, row_sums: Tensor) -> None:
        row_sums += permutation.unpermute(returned, routing.places_of(self._plan.leaving))
