"""Benchmarks. docs/benchmarks.md gives their methods and results."""

import sys
from pathlib import Path

# The benchmarks use the examples' helpers, under the name that those programs give them: `common`.
# As `examples.common` the same files would be a second set of modules, which mypy refuses.
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
