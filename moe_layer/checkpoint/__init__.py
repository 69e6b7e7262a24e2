"""Checkpoints that load at any group size, and other libraries' state dicts.

docs/checkpoints.md describes the format.
"""

from ._errors import CheckpointError
from ._layout import ExpertLayout
from ._save_load import load, read_extra, save
from ._state_dicts import export_state_dict, import_state_dict

__all__ = [
    "CheckpointError",
    "ExpertLayout",
    "export_state_dict",
    "import_state_dict",
    "load",
    "read_extra",
    "save",
]
