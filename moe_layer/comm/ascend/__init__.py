"""Ascend's own exchanges, which move one row per route. This is imported only on Ascend."""

from .choice import offer_for

__all__ = ["offer_for"]
