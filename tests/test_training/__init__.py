"""The training helpers."""
