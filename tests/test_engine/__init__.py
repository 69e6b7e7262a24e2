"""Precisions, batch invariance and the cost model."""
