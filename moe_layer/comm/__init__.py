"""Communication: the plan, the transport and the schedules. Only launching is public."""

from .launch import World, init

__all__ = ["World", "init"]
