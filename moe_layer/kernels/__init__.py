"""One kernel protocol, and the back ends that implement it. Internal."""

from .activation import Activation, ActivationName
from .backends import Backend, select
from .int8 import Int8Rows, Precision
from .matrices import PackedWeights, Stack, WeightList, Weights, shape_proxy
from .protocol import Kernels, OuterProduct, Rows
from .routes import Routes
from .sums import TokenSums, sum_dtype

__all__ = [
    "Activation",
    "ActivationName",
    "Backend",
    "Int8Rows",
    "Kernels",
    "OuterProduct",
    "PackedWeights",
    "Precision",
    "Routes",
    "Rows",
    "Stack",
    "TokenSums",
    "WeightList",
    "Weights",
    "select",
    "shape_proxy",
    "sum_dtype",
]
