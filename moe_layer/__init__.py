"""An expert-parallel Mixture-of-Experts layer for PyTorch, with int8 experts."""

from . import comm, functional, training
from .config import MoEConfig
from .kernels.backends import describe_backend
from .layer import LoadStatistics, MoELayer
from .replay import RoutingReplay

__version__ = "0.1.0"

__all__ = [
    "LoadStatistics",
    "MoEConfig",
    "MoELayer",
    "RoutingReplay",
    "comm",
    "describe_backend",
    "functional",
    "training",
]
