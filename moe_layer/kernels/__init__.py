"""One kernel protocol, and the back ends that implement it. Internal."""

from .activation import Activation, ActivationName
from .backends import Backend, select
from .int8 import Int8Rows
from .protocol import Kernels, OuterProduct, Rows, Weights, sum_dtype
from .routes import Routes

__all__ = [
    "Activation",
    "ActivationName",
    "Backend",
    "Int8Rows",
    "Kernels",
    "OuterProduct",
    "Routes",
    "Rows",
    "Weights",
    "select",
    "sum_dtype",
]
