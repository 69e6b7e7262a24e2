"""Checking a model's gradients, and watching what int8 does to them."""

from .gradients import check_gradients
from .int8_error import int8_errors

__all__ = ["check_gradients", "int8_errors"]
