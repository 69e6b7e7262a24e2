"""One kernel protocol, and the back ends that implement it. Internal."""

from .activation import Activation, ActivationName
from .backends import Backend, select
from .int8 import Int8Rows, Precision
from .matrices import PackedWeights, Stack, WeightList, Weights, shape_proxy
from .protocol import Kernels, OuterProduct, Rows, sum_dtype
from .routes import Routes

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
    "WeightList",
    "Weights",
    "select",
    "shape_proxy",
    "sum_dtype",
]
