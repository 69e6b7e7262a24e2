"""Checkpoints that load at any group size, and other libraries' state dicts.

docs/checkpoints.md describes the format.
"""

from . import old_names  # noqa: F401
from .errors import CheckpointError
from .layout import ExpertLayout
from .save_load import load, read_extra, save
from .state_dicts import export_state_dict, import_state_dict

__all__ = [
    "CheckpointError",
    "ExpertLayout",
    "export_state_dict",
    "import_state_dict",
    "load",
    "read_extra",
    "save",
]
