"""One rank's kernels as `torch.library` operators, which is how torch.compile sees them.

No shape here depends on the routing. Eager code calls the kernels directly, which costs less.
"""

from .experts import run_experts
from .matmul import run_grouped_matmul

__all__ = ["run_experts", "run_grouped_matmul"]
