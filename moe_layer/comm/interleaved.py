"""An exchange under a scheduler that runs other micro-batches before and after the experts."""

from typing import Any, cast

from .exchange import Exchange, ExchangePlan


def interleaved(plan: ExchangePlan | None, exchange: Exchange | None) -> Exchange | None:
    """Only "fused" both has several waves and lets them all be in flight at once."""
    if plan is None or exchange is None or plan.schedule != "fused":
        return exchange
    return cast(Exchange, _AllWavesInFlight(exchange))


class _AllWavesInFlight:
    """The whole dispatch starts at once, and no wave waits for an earlier one's combine."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exchange, name)

    def start_dispatch(self, wave: int) -> None:
        for each in range(self._exchange.waves if wave == 0 else 0):
            self._exchange.start_dispatch(each)

    def wait_combine(self, leave: int = 0) -> None:
        if not leave:
            self._exchange.wait_combine()
