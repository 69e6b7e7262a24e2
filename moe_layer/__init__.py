"""An expert-parallel Mixture-of-Experts layer for PyTorch, with int8 experts."""

from . import checkpoint, comm, functional, testing, training
from .config import MoEConfig
from .experts import MoEExperts
from .integrations.peft import install_with_peft as _install_with_peft
from .integrations.peft.export import export_adapters
from .kernels.backends import describe_backend
from .layer import LoadStatistics, MoELayer
from .replay import RoutingReplay
from .training.statistics import load_statistics
from .transforms.freezing import freeze, thaw
from .transforms.lora import add_lora, merge_lora
from .transforms.merge_swiglu import MergeReport, merge_swiglu
from .transforms.reuse import reuse_packed_weights

__version__ = "0.1.0"

_install_with_peft()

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
    "export_adapters",
    "freeze",
    "functional",
    "load_statistics",
    "merge_lora",
    "merge_swiglu",
    "reuse_packed_weights",
    "testing",
    "thaw",
    "training",
]
