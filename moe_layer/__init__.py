"""An expert-parallel Mixture-of-Experts layer for PyTorch, with int8 experts."""

from . import checkpoint, comm, functional, training
from .config import MoEConfig
from .experts import MoEExperts
from .kernels.backends import describe_backend
from .layer import LoadStatistics, MoELayer
from .replay import RoutingReplay
from .transforms.freezing import freeze, thaw
from .transforms.lora import add_lora, merge_lora
from .transforms.merge_swiglu import MergeReport, merge_swiglu
from .transforms.reuse import reuse_packed_weights

__version__ = "0.1.0"

__all__ = [
    "LoadStatistics",
    "MergeReport",
    "MoEConfig",
    "MoEExperts",
    "MoELayer",
    "RoutingReplay",
    "add_lora",
    "checkpoint",
    "comm",
    "describe_backend",
    "freeze",
    "functional",
    "merge_lora",
    "merge_swiglu",
    "reuse_packed_weights",
    "thaw",
    "training",
]
