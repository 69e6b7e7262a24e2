"""Warnings, given once each, of calls that int8 probably makes slower."""

import warnings
from functools import cache

from ..matrices import PackedWeights, Weights
from .cards import CARDS, rows_to_repay_packing
from .tiles import WITH_SLOW_INT8


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"moe_layer: {message}", stacklevel=1)


def check_int8(architecture: str) -> None:
    """For any product in int8."""
    if architecture in WITH_SLOW_INT8:
        _warn_once(WITH_SLOW_INT8[architecture])


def check_packing(architecture: str, weights: Weights, routes: int) -> None:
    """For a call of the experts in int8. Wider weights than 16 bits always repay packing,
    since a floating product would have to cast them."""
    if architecture not in CARDS or architecture in WITH_SLOW_INT8:
        return
    if isinstance(weights, PackedWeights) or weights[0].itemsize > 2:
        return
    needed = rows_to_repay_packing(CARDS[architecture])
    if 0 < routes < needed * len(weights):
        _warn_once(
            f"below about {round(needed, -1):.0f} rows per expert in a call, this GPU "
            f"({architecture}) is estimated to spend longer on packing the weights than int8 "
            'saves; keep packs with `reuse_packed_weights` or `freeze`, or use precision="float"'
        )
