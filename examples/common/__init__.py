"""What the example programs share: models, data, output, and running Megatron on a CPU."""
