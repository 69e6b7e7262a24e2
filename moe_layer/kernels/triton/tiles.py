"""Tile sizes. They follow from shapes alone: a search at run time would let timing change bits."""

from typing import Literal, NamedTuple

import triton

from ..int8 import BLOCK

Job = Literal["matmul", "gate_up", "down_backward", "weight_gradient", "int8_weight_gradient"]
INTERPRETER = "interpreter"
# Triton uses wide and asynchronous loads only where it knows sizes to be multiples of this.
ALIGNMENT = 16


class Tile(NamedTuple):
    """A GEMM's block sizes (M, N, and K in bytes) and launch parameters."""

    rows: int
    columns: int
    depth_bytes: int  # of one step along the summed axis, so that a tile serves every dtype
    warps: int
    stages: int
    resident: int  # programs that share a multiprocessor, and cover each other's epilogues
    strips: int = 4  # of columns, in which a product's epilogue takes the tile

    def options(self, itemsize: int) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "STEP": max(16, self.depth_bytes // itemsize),
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


LARGE: dict[str, dict[Job, Tile]] = {
    "sm_80": {
        "matmul": Tile(128, 128, 64, 8, 5, 1),
        "gate_up": Tile(128, 64, 128, 8, 4, 1, strips=2),
        "down_backward": Tile(128, 128, 64, 8, 5, 1),
        "weight_gradient": Tile(128, 128, 64, 8, 7, 1),
        "int8_weight_gradient": Tile(128, 64, 128, 8, 4, 1),
    },
    "sm_90": {
        "matmul": Tile(128, 256, 128, 8, 3, 1),
        "gate_up": Tile(128, 256, 128, 8, 3, 1),
        "down_backward": Tile(128, 128, 128, 8, 4, 1),
        "weight_gradient": Tile(128, 256, 128, 8, 5, 1),
        "int8_weight_gradient": Tile(128, 128, 128, 8, 5, 1),
    },
    "sm_100": {
        "matmul": Tile(128, 256, 128, 8, 3, 1),
        "gate_up": Tile(128, 256, 128, 8, 3, 1),
        "down_backward": Tile(128, 128, 128, 8, 4, 1),
        "weight_gradient": Tile(128, 256, 128, 8, 5, 1),
        "int8_weight_gradient": Tile(128, 128, 128, 8, 5, 1),
    },
    "gfx942": {
        "matmul": Tile(128, 256, 128, 8, 2, 1),
        "gate_up": Tile(128, 256, 128, 8, 2, 1),
        "down_backward": Tile(128, 128, 128, 8, 2, 1),
        "weight_gradient": Tile(128, 256, 64, 8, 2, 1),
        "int8_weight_gradient": Tile(128, 128, 128, 8, 2, 1),
    },
}
# These have few int8 tensor cores, which Triton reaches by sm_80's instruction, and so its tiles.
WITH_SLOW_INT8 = ("sm_103",)
LARGE["sm_103"] = LARGE["sm_100"] | {"int8_weight_gradient": LARGE["sm_80"]["int8_weight_gradient"]}
BLACKWELL = "sm_100", "sm_103"
# These have the shared memory to load further ahead, and the registers for wider tails.
_ROOMY = "sm_80", "sm_90", *BLACKWELL
# On these, int8 wgrad's flat loop would read its accumulators from tensor memory in every step.
WITH_TENSOR_MEMORY = "sm_100", "sm_103", "sm_110"
# These two fit the 64 KiB of shared memory that every supported GPU has.
SMALL = Tile(64, 64, 128, 4, 3, 2, strips=2)
# For float32 operands and unaligned sizes, which both take many more registers.
PLAIN = Tile(64, 64, 32, 8, 2, 2, strips=2)


def choose(
    architecture: str, job: Job, rows: int, columns: int, depth: int, is_regular: bool
) -> Tile:
    """The tile for one expert's typical GEMM. A regular one has aligned operands of 16 bits or
    fewer."""
    if architecture == INTERPRETER:
        # Its time goes by the number of operations, and hardly by their size.
        sizes = zip((rows * 3 // 2, columns, 4 * depth), (128, 512, 2048), strict=True)
        rows, columns, depth = (min(triton.next_power_of_2(max(n, 32)), most) for n, most in sizes)
        return Tile(rows, columns, depth, 1, 1, 1, strips=2 if job == "gate_up" else 1)
    if not is_regular:
        return PLAIN
    large = LARGE.get(architecture, {}).get(job, SMALL)
    return large if 2 * rows > large.rows and 2 * columns > large.columns else SMALL


def for_product(
    architecture: str,
    job: Job,
    rows: int,
    columns: int,
    depth: int,
    is_regular: bool,
    is_int8: bool,
) -> Tile:
    """The tile for forward or dgrad. A tile's K step and MMA instruction fix the order of a
    floating sum. So forward's floating tiles ignore the number of rows, and a row gets the same
    bits in any batch."""
    if is_int8 and architecture in WITH_SLOW_INT8:
        architecture = "sm_80"
    if is_int8 or job == "down_backward":
        return choose(architecture, job, rows, columns, depth, is_regular)
    if architecture == INTERPRETER:
        return choose(architecture, job, 32, columns, depth, is_regular)
    large = LARGE.get(architecture, {}).get(job, SMALL)
    # One large tile across, as a router would have, leaves a small batch to one multiprocessor.
    rows = large.rows if columns > large.columns else 0
    return choose(architecture, job, rows, columns, depth, is_regular)


def for_weight_gradient(
    architecture: str, height: int, width: int, depth: int, is_regular: bool, gathers: bool
) -> Tile:
    """The long pipelines allow for a gather, whose indices take half of the stages. Without one,
    every stage would hold a step of both operands, which is more than shared memory has."""
    tile = choose(architecture, "weight_gradient", height, width, depth, is_regular)
    return tile if gathers or tile.stages <= 3 else tile._replace(stages=(tile.stages + 1) // 2)


class QuantizingTile(NamedTuple):
    """A quantisation kernel's block sizes and launch parameters."""

    rows: int
    blocks: int  # of each row
    warps: int
    stages: int


def for_quantizing(
    architecture: str, depth: int, itemsize: int, is_aligned: bool, is_transposed: bool
) -> QuantizingTile:
    """The rotation is a floating sum, so for batch invariance this ignores the number of rows."""
    # Where columns lie apart, neighbouring rows are what can be read together.
    blocks = 1 if is_transposed else triton.next_power_of_2(-(-depth // BLOCK))
    if architecture == INTERPRETER:
        lines, warps = min(512, 128 * blocks), 1
    elif is_aligned and not depth % BLOCK:
        # float32 is rotated in three pieces, which take more registers.
        has_room = architecture in ("sm_90", *BLACKWELL) and not is_transposed and blocks <= 64
        lines, warps = (64, 4) if itemsize == 2 or has_room or "gfx" in architecture else (32, 8)
    else:
        is_wide = is_aligned and is_transposed and itemsize == 2 and architecture in _ROOMY
        lines, warps = 32 if is_wide else 16, 8
    blocks = min(blocks, lines)
    stages = 3 if is_transposed and lines == 64 and itemsize == 2 else 2
    return QuantizingTile(lines // blocks, blocks, warps, stages)


def for_columns(architecture: str, width: int, itemsize: int) -> QuantizingTile:
    """The tile for quantising wgrad's operands, whose columns become the tile's rows."""
    if architecture == INTERPRETER:
        return QuantizingTile(min(512, triton.next_power_of_2(width)), 1, 1, 1)
    if width % ALIGNMENT or itemsize > 2:
        return QuantizingTile(16, 1, 8, 1)
    # Addresses are loaded before their rows, so five stages keep two blocks on their way.
    return QuantizingTile(64, 1, 4, 5 if architecture in _ROOMY else 2)
