"""Ascend's own exchanges, as legs for our schedules. They move one row per route."""

from .choice import Candidate, Exchange, prefers_overlap
from .limits import Shape
from .trip import RouteTrip

__all__ = ["Candidate", "Exchange", "RouteTrip", "Shape", "prefers_overlap"]
