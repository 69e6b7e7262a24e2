"""The public operators. All are differentiable."""

from ..comm.transport import Handle
from .combine import combine_v2
from .dispatch import Dispatched, DispatchPlan, dispatch_v2
from .experts import moe
from .matmul import grouped_matmul, merged_matmul
from .permute import token_permute, token_unpermute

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
