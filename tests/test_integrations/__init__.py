"""The layer inside other libraries."""
