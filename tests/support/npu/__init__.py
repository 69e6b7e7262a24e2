"""torch_npu without an NPU: the real wheel's schemas and meta functions, with values from a CPU."""
