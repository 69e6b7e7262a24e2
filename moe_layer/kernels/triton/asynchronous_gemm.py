"""The int8 GEMMs of `gemm` for Hopper, with a wgmma that runs on while the next loads are issued.

Triton waits for every wgmma whose sums are integers, so this main loop is pipelined by hand, in
Gluon. The interpreter cannot run Gluon. No tile in the table takes this loop unless `make gpu-tune`
has checked its results on a card. Tiles and steps must divide the weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .addresses import matrix_of
from .gemm import UNSPECIALIZED, column_strips, count_row_tiles, find_tile, source_rows

# Both were renamed after triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_copy = getattr(hopper.async_copy, "async_load", hopper.async_copy.async_copy_global_to_shared)


@gluon.jit
def _fetch(lefts, rights, left, right, step, steps):
    """Starts a step's loads as one group, which reads nothing if the step is past the last."""
    stage, done = step % lefts.shape[0], step * lefts.shape[2]
    _copy(lefts.index(stage), left + done, step < steps)
    _copy(rights.index(stage), right + done, step < steps)
    hopper.async_copy.commit_group()


@gluon.jit
def _exact_sums(lefts, rights, left, right, steps, LAYOUT: gl.constexpr):
    """`lefts` and `rights` are rings of stages. A stage is filled again as soon as every warp has
    seen the end of the wgmma that read it, which is while the next wgmma runs."""
    STAGES: gl.constexpr = lefts.shape[0]
    ROWS: gl.constexpr = lefts.shape[1]
    COLUMNS: gl.constexpr = rights.shape[1]
    for ahead in gl.static_range(STAGES - 1):
        _fetch(lefts, rights, left, right, ahead, steps)
    sums = hopper.warpgroup_mma_init(gl.zeros([ROWS, COLUMNS], gl.int32, LAYOUT))
    for step in range(steps):
        hopper.async_copy.wait_group(STAGES - 2)
        hopper.fence_async_shared()
        _barrier()
        a, b = lefts.index(step % STAGES), rights.index(step % STAGES).permute((1, 0))
        sums = hopper.warpgroup_mma(a, b, sums, is_async=True)
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[sums]))
        _barrier()
        _fetch(lefts, rights, left, right, step + STAGES - 1, steps)
    exact = hopper.warpgroup_mma_wait(0, deps=[sums])
    hopper.async_copy.wait_group(0)
    _barrier()
    return exact


@gluon.jit(**UNSPECIALIZED)
def asynchronous_gemm(
    rows, row_stride, row_scales, scale_stride, gather,
    weights, table, expert_stride, output_stride, depth_stride, weight_scales,
    offsets, experts, width, depth, arguments,
    EPILOGUE: gl.constexpr, PARTS: gl.constexpr, CURVE: gl.constexpr, GATED: gl.constexpr,
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, STEP: gl.constexpr, STRIPS: gl.constexpr,
    STAGES: gl.constexpr,
):  # fmt: skip
    """`arguments` are the epilogue's. The rest is as in `gemm`."""
    gl.static_assert(depth_stride == 1)
    WARPS: gl.constexpr = gl.num_warps()
    UNITS: gl.constexpr = COLUMNS // PARTS
    STRIP: gl.constexpr = COLUMNS // STRIPS
    # Each thread loads 16 bytes of an operand, and stores 8 columns of a strip.
    LOADS: gl.constexpr = gl.BlockedLayout([1, 16], [512 // STEP, STEP // 16], [WARPS, 1], [1, 0])
    STORES: gl.constexpr = gl.BlockedLayout([1, 8], [256 // STRIP, STRIP // 8], [WARPS, 1], [1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 128, 32])
    SHARED: gl.constexpr = gl.NVMMASharedLayout(STEP, 8)
    lefts = gl.allocate_shared_memory(gl.int8, [STAGES, ROWS, STEP], SHARED)
    rights = gl.allocate_shared_memory(gl.int8, [STAGES, COLUMNS, STEP], SHARED)

    column_tiles = width // UNITS
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [WARPS], [0]))
    count = count_row_tiles(offsets, experts, lanes, ROWS) * column_tiles
    expert, end = -1, 0
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        expert, end, top, last, across = find_tile(tile, expert, end, offsets, column_tiles, ROWS)
        steps = gl.arange(0, STEP, gl.SliceLayout(0, LOADS))[None, :]
        sources = source_rows(gather, top + gl.arange(0, ROWS, gl.SliceLayout(1, LOADS)), last)
        left = rows + sources[:, None] * row_stride + steps
        within = gl.arange(0, COLUMNS, gl.SliceLayout(1, LOADS))
        columns = (across * UNITS + within % UNITS + within // UNITS * width).to(gl.int64)
        right = matrix_of(weights, table, expert_stride, expert) + columns[:, None] * output_stride
        exact = _exact_sums(lefts, rights, left, right + steps, depth // STEP, SUMS)

        sources = source_rows(gather, top + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS)), last)
        sums = exact.to(gl.float32) * gl.load(row_scales + sources * scale_stride)[:, None]
        strips = [gl.convert_layout(strip, STORES) for strip in column_strips(sums, STRIPS)]
        lines = gl.arange(0, ROWS, gl.SliceLayout(1, STORES))
        window = top, last, lines, gl.arange(0, STRIP, gl.SliceLayout(0, STORES)), None
        EPILOGUE(
            strips, window, expert.to(gl.int64), across.to(gl.int64), weight_scales, width,
            arguments, CURVE, GATED,
        )  # fmt: skip
