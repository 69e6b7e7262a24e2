"""What a training loop needs when ranks hold different experts.

Ranks form a grid: a layer's `group` shards the experts, and a `replica_group` joins the ranks
that hold the same ones. Every other parameter is the same on all ranks. All ranks call these
functions together.
"""

from .balancing import set_loss_scale, update_balancing_bias
from .clipping import clip_grad_norm_
from .ddp import prepare_for_ddp
from .fsdp import prepare_for_fsdp
from .shard import shard_experts
from .sync import sync_gradients, sync_parameters

__all__ = [
    "clip_grad_norm_",
    "prepare_for_ddp",
    "prepare_for_fsdp",
    "set_loss_scale",
    "shard_experts",
    "sync_gradients",
    "sync_parameters",
    "update_balancing_bias",
]
