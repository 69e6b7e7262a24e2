"""The kernel protocol, on every back end."""
