"""The layer inside megatron-core."""
