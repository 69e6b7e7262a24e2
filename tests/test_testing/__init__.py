"""Tests of moe_layer.testing."""
