"""The producer-consumer pipeline that moves tiles between global and shared memory by TMA."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..common.arguments import Value
from . import addressing

RAGGED_ROWS = gl.constexpr(addressing.RAGGED_ROWS)
# One thread arrives at a barrier for its whole warpgroup. Triton 3.6 may let it go before the other warps are done.
ARRIVES_UNSYNCED = gl.constexpr(triton.__version__.startswith("3.6."))
# Gluon has renamed these.
_HAS_OLD_COPIES = triton.__version__.startswith("3.6.")
async_load = tma.async_copy_global_to_shared if _HAS_OLD_COPIES else tma.async_load
async_store = tma.async_copy_shared_to_global if _HAS_OLD_COPIES else tma.async_store
HIDES_REINTERPRET = gl.constexpr(triton.__version__.startswith(("3.6.", "3.8.")))


class Rows(NamedTuple):
    """One head of one sequence."""

    slot: Value  # its batch or, in a ragged view, its first row
    head: Value
    length: Value


class Pipeline(NamedTuple):
    """A circular buffer in shared memory. The tile numbered `count` goes to stage `count % stages`."""

    tiles: Value
    full: Value  # an mbarrier per stage, on which consumers wait for the load
    empty: Value  # an mbarrier per stage, on which the producer waits for the consumers


@gluon.jit
def allocate_tiles(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    RANK: gl.constexpr = len(descriptor.block_shape)
    SHAPE: gl.constexpr = [COUNT, descriptor.block_shape[RANK - 2], descriptor.block_shape[RANK - 1]]
    return gl.allocate_shared_memory(descriptor.dtype, SHAPE, gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit
def make_pipeline(
    descriptor: tma.tensor_descriptor, STAGES: gl.constexpr, CONSUMERS: gl.constexpr
) -> Pipeline:
    """TMA sees the new barriers only after a `fence_async_shared`."""
    tiles = allocate_tiles(descriptor, STAGES)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return Pipeline(tiles, full, empty)


@gluon.jit
def stage_of(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    # The mask shows the compiler that no count is negative, which spares it a signed division.
    return (count & 0x7FFFFFFF) % pipeline.tiles.shape[0]


@gluon.jit
def phase_of(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    return ((count & 0x7FFFFFFF) // pipeline.tiles.shape[0]) & 1


@gluon.jit
def tma_coords(descriptor: tma.tensor_descriptor, rows: Rows, row: gl.tensor) -> gl.tuple:
    if len(descriptor.block_shape) == 4:
        return rows.slot, rows.head, row, 0
    else:
        return RAGGED_ROWS, rows.slot + rows.length, rows.head, RAGGED_ROWS - rows.length + row, 0


@gluon.jit
def as_block(
    tile: gl.shared_memory_descriptor, descriptor: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    if HIDES_REINTERPRET:
        return tile._reinterpret(descriptor.dtype, descriptor.block_shape, descriptor.layout)
    else:
        return tile.reinterpret(descriptor.dtype, descriptor.block_shape, descriptor.layout)


@gluon.jit
def producer_load(
    pipeline: Pipeline,
    count: gl.tensor,
    descriptor: tma.tensor_descriptor,
    rows: Rows,
    row: gl.tensor,
    EXTRA_BYTES: gl.constexpr = 0,
) -> None:
    """Starts to load a tile, once its stage is free. The caller may load `EXTRA_BYTES` on the same barrier."""
    stage = stage_of(pipeline, count)
    # A new barrier counts as having completed an odd phase, so the first use of a stage does not wait.
    mbarrier.wait(pipeline.empty.index(stage), phase_of(pipeline, count) ^ 1)
    full = pipeline.full.index(stage)
    mbarrier.expect(full, descriptor.block_type.nbytes + EXTRA_BYTES)
    block = as_block(pipeline.tiles.index(stage), descriptor)
    async_load(descriptor, tma_coords(descriptor, rows, row), full, block)


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: gl.tensor) -> gl.shared_memory_descriptor:
    stage = stage_of(pipeline, count)
    mbarrier.wait(pipeline.full.index(stage), phase_of(pipeline, count))
    return pipeline.tiles.index(stage)


@gluon.jit
def consumer_release(pipeline: Pipeline, count: gl.tensor) -> None:
    if ARRIVES_UNSYNCED:
        gl.thread_barrier()
    mbarrier.arrive(pipeline.empty.index(stage_of(pipeline, count)))


@gluon.jit
def pin_arithmetic(pipeline: Pipeline, count: gl.tensor) -> None:
    """Keeps earlier arithmetic above the next wgmma wait, which ptxas would otherwise hoist over it, undoing
    their overlap. Waiting again for a stage that is already full costs one branch, and ends the basic block."""
    consumer_wait(pipeline, count)


@gluon.jit
def issue_store(
    tile: gl.tensor,
    staging: gl.shared_memory_descriptor,
    descriptor: tma.tensor_descriptor,
    rows: Rows,
    row: gl.tensor,
) -> None:
    """`staging` is in use until `tma.store_wait`."""
    staging.store(tile.to(descriptor.dtype))
    fence_async_shared()
    async_store(descriptor, tma_coords(descriptor, rows, row), as_block(staging, descriptor))
