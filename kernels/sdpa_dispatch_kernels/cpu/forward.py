"""The forward kernel: FlashAttention's loop over tiles of keys, for a block of query rows."""

import math
from collections.abc import Iterator

from . import softmax
from .keys import SPARE_LINES, Cache, tiles
from .mask import Mask, Summary, summary_bytes
from .panels import Panel, Panels, take_lines, take_scores
from .problem import Problem, Sequence
from .rows import Rows, block_span, count_blocks
from .schedule import Job, Kernel, Work
from .variant import MAX_DECODE_Q_LEN, TILE_KEYS
from .vector import ir
from .vector.ir import Value, when, where
from .vector.memory import Pointer, Scratch

_JOBS_FOR_EACH_THREAD = 6
_ROWS_THAT_REPAY_A_TILE = 96  # With fewer, reading K and V again would show.


def _run(problem: Problem, scratch: Scratch, memo: Pointer, jobs: Iterator[Job]) -> None:
    dim, value_dim, capacity = problem.dim, problem.value_dim, problem.tiling.forward_rows
    summary = Summary(problem, memo, capacity)
    for job in jobs:
        # The last rows come first: under causality they take longest.
        block, size = job.work.pieces - 1 - job.piece, _block_rows(problem, job.sequence)
        span = block_span(problem, job.sequence, size, block)
        rows = Rows(problem, scratch, capacity, job.sequence, job.unit, span)
        cache, mask = Cache(rows, scratch), Mask(rows, scratch) if problem.variant.mask_dtype else None
        queries, outputs = Panels(rows, scratch, capacity, dim), Panels(rows, scratch, capacity, value_dim)
        keys, values = (take_lines(rows, scratch, TILE_KEYS + SPARE_LINES, each) for each in (dim, value_dim))
        row_max, row_sum, rescale = (scratch.take(problem.wide, capacity) for _ in range(3))
        scores = take_scores(rows, scratch)

        queries.load(problem.tensor("query"), keys, problem.scale)
        for _ in summary.attempts(rows, mask, queries.at, cache, row_max):
            outputs.clear()
            row_max.fill(0, 1, rows.count, -math.inf)
            row_sum.fill(0, 1, rows.count, 0)
            for tile in tiles(rows.visible_keys(0, rows.count)):
                lines = summary.live_lines(rows, tile)
                with when(lines.has_any):
                    cache.locate(tile, lines)
                    cache.keys.load(keys, lines)
                    cache.values.load(values, lines)
                    for span in summary.panels(rows):
                        panel = Panel(rows, span, tile, summary.live(rows, span, tile))
                        with when(panel.lines.has_any):
                            panel.multiply(scores, keys, queries.at(span.start), dim)
                            panel.modify(scores, mask, scratch)
                            panel.softmax_step(scores, row_max, row_sum, rescale)
                            panel.accumulate(outputs.at(span.start), values, scores, value_dim, rescale)

        softmax.finish(rows, row_max, row_sum, rescale)
        outputs.store(problem.tensor("out"), values, rescale.scalar)


def _work(problem: Problem, sequence: Sequence) -> Work:
    """A unit is a KV head, and its pieces are blocks of rows. They share no sum, so each is a job."""
    return Work(
        units=where(sequence.rows > MAX_DECODE_Q_LEN, problem.kv_heads, 0),
        pieces=count_blocks(problem, sequence, _block_rows(problem, sequence)),
        rows=sequence.rows * problem.group,
        memo_bytes=summary_bytes(problem, sequence, problem.tiling.forward_rows),
        always_splits=True,
        interleaves_units=problem.variant.mask_dtype is not None,
    )


def _block_rows(problem: Problem, sequence: Sequence) -> Value:
    """As large as leaves every thread a few jobs. A row's result does not depend on its block."""
    tiling, rows = problem.tiling, ir.maximum(sequence.rows * problem.group, 1)
    batches = where(problem.indices("cu_seq_q").is_given, 1, problem.batches)
    share = batches * problem.heads * problem.rows // problem.integer("threads")
    step = where(share < tiling.panel_rows, ir.constant(tiling.lanes), tiling.panel_rows)
    wanted = ir.maximum(share // _JOBS_FOR_EACH_THREAD, ir.minimum(share, _ROWS_THAT_REPAY_A_TILE))
    most = ir.clamp(wanted, step, tiling.forward_rows)
    return ir.round_up(ir.ceil_div(rows, ir.ceil_div(rows, most)), step)


KERNEL = Kernel(_work, _run)
