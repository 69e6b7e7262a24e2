"""The bytes and operations behind one copy or route of `moe`, for the cost model."""

from functools import lru_cache

import torch

from ..comm.cost import Sizes
from ..comm.wire import Field, row_bytes
from ..kernels import Precision, sum_dtype


@lru_cache(maxsize=256)
def sizes_of(
    hidden_size: int,
    expert_size: int,
    projections: int,
    local_experts: int,
    top_k: int,
    dtype: torch.dtype,
    precision: Precision,
    batch_invariant: bool = False,
) -> Sizes:
    wide, z_size = sum_dtype(dtype), projections * expert_size
    token, probs = Field(dtype, hidden_size), Field(wide, top_k)
    int8, int8_backward = precision != "float", precision == "int8_full"
    rounded = [Field(torch.int8, hidden_size), Field(torch.float32, 1)]
    out = row_bytes([Field(torch.int32, top_k), probs, *(rounded if int8 else [token])])
    gradient = row_bytes(rounded if int8_backward else [token])
    legs = out, row_bytes([token]), gradient, row_bytes([token, probs])
    # A route's output, a term of it, and its rounded form.
    output = 3 * wide.itemsize * hidden_size if batch_invariant else 0
    return Sizes(
        legs,
        int8,
        int8_backward,
        weights_per_expert=hidden_size * (z_size + expert_size),
        local_experts=local_experts,
        # Backward is the larger: two waves each way, as sent and as received; then dy, x and dx
        # in the kernels' own forms, and the sorting of the ids.
        transient_per_copy=4 * (legs[2] + legs[3]) + 4 * wide.itemsize * hidden_size + 32 * top_k,
        # z, dz and the activation, which forward holds twice while it is quantised.
        transient_per_route=2 * wide.itemsize * (z_size + expert_size) + output,
        kept_per_route=z_size * (2 if int8 else dtype.itemsize) + 8 + wide.itemsize,
        per_route=batch_invariant,
    )
