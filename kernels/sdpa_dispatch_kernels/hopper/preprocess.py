"""Backward's preprocess kernel. For each query row it stores the lse in base 2, delta and, with sinks, the
factor on dP.

The layout is (head, tile id, `NUM_STATS`, `STATS_ROWS`), so that each tile of them is whole and aligned for TMA.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..common.arguments import Sizes, decode_sizes
from ..common.coordinates import Sequence
from ..common.lone_key import cancel_lone_key
from ..common.memory import flat_row
from ..common.scores import LOG2_E, NEGATIVE_INFINITY
from . import variants
from .arguments import Inputs, Problem
from .pipeline import consumer_wait, make_pipeline, producer_load
from .tile_scheduler import count_tile_ids, first_tile_id, program_query_work, query_rows

STATS_ROWS, NUM_STATS = gl.constexpr(variants.STATS_ROWS), gl.constexpr(variants.NUM_STATS)
LSE, DELTA, DP_SCALE = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def row_stats_offset(problem: Problem, sequence: Sequence, head: gl.tensor) -> gl.tensor:
    sizes, offsets = problem.sizes, problem.inputs.cu_seq_q
    tile_ids = count_tile_ids(offsets, sizes.batches, sizes.stored_q_len, STATS_ROWS)
    tile_id = first_tile_id(offsets, sequence.batch, sizes.stored_q_len, STATS_ROWS)
    return (head * tile_ids + tile_id) * (NUM_STATS * STATS_ROWS)


@gluon.jit
def lse_offset(row: gl.tensor) -> gl.tensor:
    """Relative to `row_stats_offset`. Each further statistic of the row follows at a stride of `STATS_ROWS`."""
    return row + row // STATS_ROWS * ((NUM_STATS - 1) * STATS_ROWS)


@gluon.jit
def hopper_preprocess(
    out: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    lse: gl.tensor,
    stats: gl.tensor,
    grad_lse: gl.tensor,
    row_stats: gl.tensor,
    inputs: Inputs,
    sizes: Sizes,
) -> None:
    problem = Problem(inputs, decode_sizes(sizes))
    work = program_query_work(problem, STATS_ROWS)
    sequence = work.sequence
    if work.first_row < sequence.q_len:
        pipeline = make_pipeline(out, 2, 1)
        fence_async_shared()
        producer_load(pipeline, 0, out, query_rows(sequence, work.head), work.first_row)
        producer_load(pipeline, 1, grad_out, query_rows(sequence, work.head), work.first_row)

        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, STATS_ROWS, 16])
        within = gl.arange(0, STATS_ROWS, gl.SliceLayout(1, LAYOUT))
        rows = work.first_row + within
        in_bounds = rows < sequence.q_len
        row = flat_row(problem, sequence.query_slot, work.head, rows)
        lse_log2 = gl.load(lse + row, in_bounds, NEGATIVE_INFINITY)
        # An lse of +inf makes P = 0, for a row with no key and for one that is out of bounds.
        lse_log2 = gl.where(lse_log2 == NEGATIVE_INFINITY, -NEGATIVE_INFINITY, lse_log2 * LOG2_E)

        # The diagonal of a matmul, for the reason that `backward_preprocess` gives.
        unused = gl.zeros([STATS_ROWS, STATS_ROWS], gl.float32, LAYOUT)
        products = warpgroup_mma(
            consumer_wait(pipeline, 1),
            consumer_wait(pipeline, 0).permute([1, 0]),
            unused,
            use_acc=False,
            is_async=True,
        )
        is_diagonal = within[:, None] == gl.arange(0, STATS_ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
        delta = gl.sum(gl.where(is_diagonal, warpgroup_mma_wait(0, deps=[products]), 0.0), 1)
        row_stats_ptr = row_stats + row_stats_offset(problem, sequence, work.head) + lse_offset(rows)
        if inputs.sinks is not None:
            row_max, log_sum = (
                gl.load(stats + 2 * row, in_bounds, 0.0),
                gl.load(stats + 2 * row + 1, in_bounds, 0.0),
            )
            sink = gl.load(inputs.sinks + work.head).to(gl.float32)
            delta, dp_scale = cancel_lone_key(delta, row_max, log_sum, sink, True)
            gl.store(row_stats_ptr + DP_SCALE * STATS_ROWS, dp_scale)
        if grad_lse is not None:
            delta -= gl.load(grad_lse + row, in_bounds, 0.0)
        gl.store(row_stats_ptr, lse_log2)
        gl.store(row_stats_ptr + DELTA * STATS_ROWS, delta)
