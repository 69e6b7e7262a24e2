"""Starting kernels on a device's current stream."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ...torch_support import readable
from .tiles import INTERPRETER, Tile


@dataclass(frozen=True)
class Launcher:
    """Launches kernels on one device, and knows its architecture and size."""

    device: torch.device
    architecture: str
    multiprocessors: int

    @staticmethod
    def of(device: torch.device) -> "Launcher":
        if device.type == "cpu":
            return Launcher(device, INTERPRETER, 1)
        gpu = torch.cuda.get_device_properties(device)
        name = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        return Launcher(device, name, gpu.multi_processor_count)

    @property
    def all_registers(self) -> dict[str, int]:
        """A launch option for small kernels, where ptxas would spill to fit more programs."""
        return {"maxnreg": 255} if self.architecture.startswith("sm_") else {}

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def persistent_grid(self, tile: Tile, rows: int, columns: int, experts: int) -> tuple[int]:
        """As many programs as run at once, or as there can be tiles, however the rows fall."""
        row_tiles = rows // tile.rows + min(rows, experts)
        return (min(row_tiles * -(-columns // tile.columns), self.multiprocessors * tile.resident),)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if all(grid):
            operands = (readable(a) if isinstance(a, torch.Tensor) else a for a in arguments)
            with self._context():
                kernel[grid](*operands, **options)

    def _context(self) -> AbstractContextManager[Any]:
        if self.device.type == "cpu":
            import numpy

            return numpy.errstate(all="ignore")  # a GPU does not warn of Inf and NaN either
        # Triton launches on the current device, wherever the tensors are.
        return torch.cuda.device(self.device)
