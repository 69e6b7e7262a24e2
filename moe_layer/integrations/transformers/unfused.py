"""Experts whose activation or norm only their module can compute: two grouped matmuls with the
module's own code between and after them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from ... import checks
from ...autograd.grouped_matmul import GroupedMatmul, Product
from ...autograd.permute import Permute, Unpermute
from ...comm.header import sharing_faults
from ...engine.weights import ExpertWeights
from ...functional import combine_v2, dispatch_v2
from ...functional.combine import failing_combine
from ...kernels import Routes, Weights, select, shape_proxy, sum_dtype
from ...kernels.custom_activation import CustomActivation
from ...sharding.discovery import ADAPTERS, ExpertsAccessor
from ...torch_support import eager_only

# Sorted rows [R, H] and their local expert ids [R] give the experts' outputs.
RowFunction = Callable[[Tensor, Tensor], Tensor]


@eager_only
def run_unfused(
    accessor: ExpertsAccessor, x: Tensor, expert_ids: Tensor, probs: Tensor, weights: ExpertWeights
) -> Tensor:
    module, options, experts = accessor.module, accessor.options, len(weights.down)
    with sharing_faults(accessor.transport):
        dtype = checks.compute_dtype("hidden_states", x, down_proj=shape_proxy(weights.down))
        kernels = select(options.backend, x.device, dtype)
        product = Product(kernels, dtype, options.precision, options.rotate)
        x = x.to(dtype)

    def run_rows(rows: Tensor, ids: Tensor) -> Tensor:
        offsets = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device))

        def project(rows: Tensor, weight: Weights, bias: Any, a: Any, b: Any) -> Tensor:
            factors = [] if a is None else [a]
            y, *low = GroupedMatmul.apply(product, rows.to(dtype), offsets, weight, *factors)
            if low:
                y = y + GroupedMatmul.apply(Product(kernels, dtype), low[0], offsets, b)[0]
            return y if bias is None else y + F.embedding(ids, bias).to(dtype)

        w = weights.without_stale_packs(kernels.description)
        z = project(rows, w.gate_up, w.gate_up_bias, w.gate_up_a, w.gate_up_b)
        y = project(_activate(module, z), w.down, w.down_bias, w.down_a, w.down_b)
        return module._apply_post_expert_norm(y, ids) if module.has_post_expert_norm else y

    return through_rows(accessor, experts, x, expert_ids, probs, run_rows)


def _is_large_group(accessor: ExpertsAccessor) -> bool:
    options = accessor.options
    return accessor.transport.size > 1 and bool(options.borrow_experts or options.ranks_per_node)


def engine_activation(accessor: ExpertsAccessor) -> CustomActivation | None:
    """The module's gate, if the engine is to call it: only the engine lends experts and relays
    tokens. It cannot where the module has a norm or parameters of its own for each expert."""
    module = accessor.module
    if not _is_large_group(accessor) or module.has_post_expert_norm:
        return None
    known = {*accessor.names, *(f"{name}_bias" for name in accessor.names), *ADAPTERS}
    if any(name not in known for name, _ in module.named_parameters()):
        return None
    gate = partial(_activate, module)
    return CustomActivation("custom", False, function=gate, z_factor=1 + module.has_gate)


def _activate(module: Any, z: Tensor) -> Tensor:
    if not module.has_gate:
        return module.act_fn(z)
    if (
        module.is_concatenated
        or getattr(module._apply_gate, "__func__", 0) is not _default_apply_gate
    ):
        return module._apply_gate(z)
    return module.act_fn(z[:, ::2]) * z[:, 1::2]


def through_rows(
    accessor: ExpertsAccessor,
    local_experts: int,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    run_rows: RowFunction,
) -> Tensor:
    """Brings a row for each route to its expert, and sums the weighted results for each token."""
    transport, backend = accessor.transport, accessor.options.backend
    with sharing_faults(transport):
        probs = probs.to(sum_dtype(x.dtype))
        local_ids = torch.arange(local_experts, device=x.device)
    if transport.size == 1:  # where the wire's copies of every row would be for nothing
        checks.ids_in_range("top_k_index", expert_ids, local_experts)
        kernels, routes = select(backend, x.device, x.dtype), Routes.sort(expert_ids, local_experts)
        slots = routes.slots
        rows = Permute.apply(kernels, x, routes.tokens, slots)
        outputs = run_rows(rows, local_ids.repeat_interleave(routes.offsets.diff()))
        return Unpermute.apply(kernels, outputs.to(x.dtype), slots, probs)
    if _is_large_group(accessor):
        warnings.warn(
            f"borrow_experts and ranks_per_node have no effect on {type(accessor.module).__name__}"
            ", whose own code needs to know its experts",
            stacklevel=2,
        )
    got = dispatch_v2(
        x,
        expert_ids,
        probs,
        num_experts=local_experts * transport.size,
        group=transport.group,
        backend=backend,
        name=transport.name,
    ).wait()
    assert got.probs is not None
    with failing_combine(got.plan):
        outputs = run_rows(got.rows, local_ids.repeat_interleave(got.tokens_per_expert))
    return combine_v2((outputs * got.probs[:, None]).to(x.dtype), got.plan).wait()
