"""Tile sizes. They follow from shapes alone: a search at run time would let timing change bits."""

from typing import Literal, NamedTuple

import triton

from ..int8 import BLOCK

Job = Literal[
    "matmul",
    "gate_up",
    "down_backward",
    "weight_gradient",
    "int8_matmul",
    "int8_gate_up",
    "int8_down_backward",
    "int8_weight_gradient",
    "quantizing_gate_up",  # an int8 `gate_up` whose tile holds whole rows, and quantises them
]
# The main loop of a product:
#   "plain"         one pipeline for each tile
#   "paired"        two dots in each turn. Triton then keeps no operands in registers between turns
#   "flat"          one pipeline for all of a program's tiles, which loads on during an epilogue
#   "asynchronous"  on Hopper, in int8: the loop of `asynchronous_gemm`
Loop = Literal["plain", "paired", "flat", "asynchronous"]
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
    descriptors: bool = False  # whether operands that are not gathered are loaded by TMA
    loop: Loop = "plain"

    def step(self, itemsize: int) -> int:
        return max(16, self.depth_bytes // itemsize)

    def options(self, itemsize: int) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "STEP": self.step(itemsize),
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


_A100: dict[Job, Tile] = {
    "matmul": Tile(128, 128, 64, 4, 4, 2),
    "gate_up": Tile(128, 128, 64, 4, 4, 2, strips=8),
    "down_backward": Tile(128, 128, 64, 8, 5, 1),
    "weight_gradient": Tile(128, 128, 64, 8, 7, 1),
    "int8_matmul": Tile(128, 128, 64, 4, 3, 2, loop="paired"),
    "int8_gate_up": Tile(128, 256, 64, 8, 4, 1, strips=8, loop="paired"),  # two would spill
    "int8_down_backward": Tile(128, 128, 64, 8, 4, 1, loop="paired"),
    "int8_weight_gradient": Tile(128, 128, 64, 8, 4, 1),
}
# Their 100 KiB of shared memory do not hold two programs of paired steps.
_GEFORCE: dict[Job, Tile] = _A100 | {
    "int8_matmul": Tile(128, 256, 64, 8, 3, 1, loop="paired"),
    "int8_gate_up": Tile(128, 256, 64, 8, 3, 1, strips=8, loop="paired"),
}
# For Blackwell, where int8 takes Ampere's matrix instruction. There it needs no paired steps.
_INT8_IN_REGISTERS: dict[Job, Tile] = {
    "int8_matmul": Tile(128, 128, 64, 4, 4, 2),
    "int8_gate_up": Tile(128, 128, 64, 4, 4, 2, strips=8),
    "int8_down_backward": Tile(128, 128, 128, 8, 4, 1),
    "int8_weight_gradient": Tile(128, 128, 128, 8, 4, 1),
}
_B200: dict[Job, Tile] = {
    "matmul": Tile(128, 256, 128, 8, 3, 1, descriptors=True, loop="flat"),
    "gate_up": Tile(128, 256, 128, 8, 4, 1),
    "down_backward": Tile(128, 128, 128, 8, 4, 1),
    "weight_gradient": Tile(128, 256, 128, 8, 5, 1, descriptors=True),
    "int8_matmul": Tile(128, 256, 128, 8, 3, 1, descriptors=True, loop="flat"),
    "int8_gate_up": Tile(128, 256, 128, 8, 4, 1),
    "int8_down_backward": Tile(128, 128, 128, 8, 4, 1),
    "int8_weight_gradient": Tile(128, 128, 128, 8, 5, 1, descriptors=True),
}
_MI300: dict[Job, Tile] = {
    "matmul": Tile(128, 256, 128, 8, 2, 1),
    "gate_up": Tile(128, 256, 128, 8, 2, 1),
    "down_backward": Tile(128, 128, 128, 8, 2, 1),
    "weight_gradient": Tile(128, 256, 64, 8, 2, 1),
    "int8_matmul": Tile(128, 256, 128, 8, 2, 1),
    "int8_gate_up": Tile(128, 256, 128, 8, 2, 1),
    "int8_down_backward": Tile(128, 128, 128, 8, 2, 1),
    "int8_weight_gradient": Tile(128, 128, 128, 8, 2, 1),
    "quantizing_gate_up": Tile(128, 256, 128, 8, 2, 1, strips=2),
}
# `make gpu-tune` prints an architecture's rows, as timed on a card. These were chosen without one.
LARGE: dict[str, dict[Job, Tile]] = {
    "sm_80": _A100,
    "sm_86": _GEFORCE,
    "sm_89": _GEFORCE,
    # Triton waits after each int8 wgmma, and meanwhile a second resident has the tensor cores.
    "sm_90": {
        "matmul": Tile(128, 256, 128, 8, 3, 1, descriptors=True, loop="flat"),
        "gate_up": Tile(128, 256, 128, 8, 3, 1, strips=8, descriptors=True),
        "down_backward": Tile(128, 128, 128, 8, 3, 2, strips=8, descriptors=True),
        "weight_gradient": Tile(128, 256, 128, 8, 5, 1, descriptors=True),
        "int8_matmul": Tile(128, 128, 128, 4, 3, 2, descriptors=True),
        "int8_gate_up": Tile(128, 128, 128, 4, 3, 2, strips=8, descriptors=True),
        "int8_down_backward": Tile(64, 128, 128, 4, 4, 2, descriptors=True),
        "int8_weight_gradient": Tile(128, 128, 128, 8, 5, 1, descriptors=True),
        "quantizing_gate_up": Tile(128, 256, 128, 8, 3, 1, strips=16, descriptors=True),
    },
    "sm_100": _B200,
    "sm_103": _B200 | _INT8_IN_REGISTERS,
    "sm_120": _A100 | _INT8_IN_REGISTERS,
    "gfx942": _MI300,
    "gfx950": _MI300 | {"weight_gradient": Tile(128, 256, 128, 8, 2, 1)},
}
# Where int8 is the slower type, with the warning that says so.
WITH_SLOW_INT8 = {
    "sm_103": 'this GPU (sm_103) multiplies int8 far more slowly than bf16; use precision="float"'
}
if triton.__version__.startswith("3.6."):
    LARGE["sm_100"] = LARGE["sm_103"]
    WITH_SLOW_INT8["sm_100"] = (
        "triton 3.6 multiplies int8 on this GPU (sm_100) with an older instruction, more slowly "
        'than bf16; install triton 3.9, or use precision="float"'
    )
BLACKWELL = "sm_100", "sm_103"
# These have the registers for wider tails.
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
        return Tile(rows, columns, depth, 1, 1, 1, strips=2 if "gate_up" in job else 1)
    if not is_regular:
        return PLAIN
    large = LARGE.get(architecture, {}).get(job, SMALL)
    return large if 2 * rows > large.rows and 2 * columns > large.columns else SMALL


def for_product(
    architecture: str, job: Job, rows: int, columns: int, depth: int, is_regular: bool
) -> Tile:
    """The tile for forward or dgrad. A tile's K step and MMA instruction fix the order of a
    floating sum. So forward's floating tiles ignore the number of rows, and a row gets the same
    bits in any batch."""
    if job == "quantizing_gate_up":  # its rotation is a floating sum
        return LARGE[architecture][job]
    if job not in ("matmul", "gate_up"):
        return choose(architecture, job, rows, columns, depth, is_regular)
    if architecture == INTERPRETER:
        return choose(architecture, job, 32, columns, depth, is_regular)
    large = LARGE.get(architecture, {}).get(job, SMALL)
    # One large tile across, as a router would have, leaves a small batch to one multiprocessor.
    rows = large.rows if columns > large.columns else 0
    return choose(architecture, job, rows, columns, depth, is_regular)


def holds_rows(architecture: str, width: int, parts: int) -> bool:
    """Whether `gate_up` has a tile in which it can rotate and round whole rows of `width`."""
    tile = LARGE.get(architecture, {}).get("quantizing_gate_up")
    return tile is not None and width == BLOCK and tile.columns == parts * width


def with_fewer_sums(tile: Tile) -> Tile:
    """For an epilogue that needs more registers than the usual one: a multiprocessor then holds
    no more than 128 x 128 sums."""
    if tile.rows * tile.columns * tile.resident <= 128 * 128:
        return tile
    return tile._replace(columns=min(tile.columns, 128), warps=8, resident=1, strips=4)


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


QuantizingJob = Literal["rows", "transposed", "columns"]
# For aligned 16-bit values. `for_quantizing` shares out a tile's lines among rows and blocks.
_SHALLOW: dict[QuantizingJob, QuantizingTile] = {
    "rows": QuantizingTile(64, 1, 4, 2),
    "transposed": QuantizingTile(64, 1, 4, 3),
    "columns": QuantizingTile(64, 1, 4, 2),
}
# Two blocks are on their way. For columns that takes five stages, since addresses are loaded first.
_DEEP: dict[QuantizingJob, QuantizingTile] = _SHALLOW | {
    "rows": QuantizingTile(64, 1, 4, 3),
    "columns": QuantizingTile(64, 1, 4, 5),
}
QUANTIZING = {name: _DEEP if name.startswith("sm_") else _SHALLOW for name in LARGE}


def for_quantizing(
    architecture: str, depth: int, itemsize: int, is_aligned: bool, is_transposed: bool
) -> QuantizingTile:
    """The rotation is a floating sum, so for batch invariance this ignores the number of rows."""
    # Where columns lie apart, neighbouring rows are what can be read together.
    blocks = 1 if is_transposed else triton.next_power_of_2(-(-depth // BLOCK))
    stages = 2
    if architecture == INTERPRETER:
        lines, warps = min(512, 128 * blocks), 1
    elif is_aligned and not depth % BLOCK and itemsize == 2:
        job: QuantizingJob = "transposed" if is_transposed else "rows"
        lines, _, warps, stages = QUANTIZING.get(architecture, _SHALLOW)[job]
        stages = 2 if blocks > lines else stages  # a long row holds more, and would spill
    elif is_aligned and not depth % BLOCK:
        # float32 is rotated in three pieces, which take more registers.
        has_room = architecture in ("sm_90", *BLACKWELL) and not is_transposed and blocks <= 64
        lines, warps = (64, 4) if has_room or "gfx" in architecture else (32, 8)
        if is_transposed and architecture == "sm_90":
            lines = 64  # where 32 would spill
    else:
        is_wide = is_aligned and is_transposed and itemsize == 2 and architecture in _ROOMY
        lines, warps = 32 if is_wide else 16, 8
    blocks = min(blocks, lines)
    return QuantizingTile(lines // blocks, blocks, warps, stages)


def for_columns(architecture: str, width: int, itemsize: int) -> QuantizingTile:
    """The tile for quantising wgrad's operands, whose columns become the tile's rows."""
    if architecture == INTERPRETER:
        return QuantizingTile(min(512, triton.next_power_of_2(width)), 1, 1, 1)
    if width % ALIGNMENT or itemsize > 2:
        return QuantizingTile(16, 1, 8, 1)
    return QUANTIZING.get(architecture, _SHALLOW)["columns"]
