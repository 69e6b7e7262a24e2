"""What the routers' balancing needs from a training loop."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import checks
from ..router import Router
from .grid import Grid, grid_of


def update_balancing_bias(
    model: nn.Module, *, replica_group: "dist.ProcessGroup | None" = None
) -> None:
    """Moves each expert's bias by `bias_update_rate`: down if all ranks together chose it more than
    the mean since the last call, up if less. `sync_gradients` calls this."""
    move_biases(model, grid_of(model, replica_group, "update_balancing_bias"))


@torch.no_grad()
def move_biases(model: nn.Module, grid: Grid) -> None:
    for router in (module for module in model.modules() if isinstance(module, Router)):
        _warn_of_partial_balance(router, grid)
        bias, rate = router.expert_bias, router.config.bias_update_rate
        if bias is not None and rate:
            demand = router.counters.demand.to(bias.device, copy=True)
            router.counters.demand.zero_()
            for transport in grid.transports:
                transport.sum_(demand, "bias update")
            bias += rate * (demand.sum() - len(demand) * demand).sign()


def _warn_of_partial_balance(router: Router, grid: Grid) -> None:
    """A layer knows of no replicas, so this is the first place to see that it has missed some."""
    config = router.config
    is_global = config.balance_loss_coeff and config.balance_scope == "global"
    if is_global and router.across_batch is None and grid.across_replicas.size > 1:
        warnings.warn(
            'balance_scope="global" leaves out the tokens of the replicas; give MoELayer all the '
            "ranks that share the batch as balance_group, or its own group if that is intended",
            stacklevel=1,
        )


def set_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Multiplies the balance losses of later backward passes by `scale`.

    Give it the factor that the task loss gets: a gradient scaler's, or a micro-batch's weight.
    """
    checks.module("model", model)
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, got shape {list(scale.shape)}")
        scale = scale.detach()
    else:
        checks.number("scale", scale, zero_allowed=True)
    for module in model.modules():
        if isinstance(module, Router):
            module.counters.set_loss_scale(scale)
