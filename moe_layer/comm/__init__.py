"""Communication: headers, the exchanges and their schedules. Only launching is public."""

from .launch import World, init

__all__ = ["World", "init"]
