"""Benchmarks. docs/benchmarks.md gives their methods and results."""

import sys
from pathlib import Path

# The examples hold what runs Megatron on a CPU.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
