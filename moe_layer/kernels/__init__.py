"""One kernel protocol, and the back ends that implement it. Internal."""

from .activation import Activation, ActivationName
from .backends import Backend, select
from .int8 import Int8Rows, Precision
from .matrices import Matrices, PackedWeights, Stack, Weights, stand_in
from .protocol import Kernels, OuterProduct, Rows, sum_dtype
from .routes import Routes

__all__ = [
    "Activation",
    "ActivationName",
    "Backend",
    "Int8Rows",
    "Kernels",
    "Matrices",
    "OuterProduct",
    "PackedWeights",
    "Precision",
    "Routes",
    "Rows",
    "Stack",
    "Weights",
    "select",
    "stand_in",
    "sum_dtype",
]
