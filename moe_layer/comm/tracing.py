"""Names for the profiler."""

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler


def span(name: str) -> AbstractContextManager[object]:
    """`record_function`, but free while no profiler is running."""
    if profiler._is_profiler_enabled:
        return profiler.record_function(f"moe_layer: {name}")
    return nullcontext()
