"""Adapters for frameworks. Each imports its framework; this package imports none."""
