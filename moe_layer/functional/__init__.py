"""The public operators. All are differentiable."""

from ..comm.handle import Handle
from ._combine import combine_v2
from ._dispatch import Dispatched, DispatchPlan, dispatch_v2
from ._grouped_matmul import grouped_matmul
from ._merged_matmul import merged_matmul
from ._moe import moe
from ._permute import token_permute, token_unpermute

__all__ = [
    "DispatchPlan",
    "Dispatched",
    "Handle",
    "combine_v2",
    "dispatch_v2",
    "grouped_matmul",
    "merged_matmul",
    "moe",
    "token_permute",
    "token_unpermute",
]
