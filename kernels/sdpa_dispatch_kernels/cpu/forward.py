"""The forward kernel: FlashAttention's loop over tiles of keys, for a block of query rows.

This Python runs once, and emits LLVM IR. See `vector/ir.py` for how, and docs/cpu.md for the terms.
"""

import math
from collections.abc import Iterator

from . import softmax
from .keys import SPARE_LINES, KVCache, tiles
from .mask import BlockMask, Masks, block_mask_bytes
from .panels import Panel, Panels, allocate_lines, allocate_scores
from .problem import Problem, Sequence
from .rows import Rows, block_span, count_blocks
from .schedule import Kernel, Task, Work
from .variant import CPU_MAX_DECODE_Q_LEN, TILE_KEYS
from .vector import ir
from .vector.ir import Value, when, where
from .vector.memory import Pointer, Scratch

_TASKS_PER_THREAD = 6
_MIN_BLOCK_ROWS = 96  # With fewer, reading K and V again for each block costs too much.


def _emit(problem: Problem, scratch: Scratch, dynamic_scratch: Pointer, tasks: Iterator[Task]) -> None:
    dim, value_dim, capacity = problem.dim, problem.value_dim, problem.tiling.forward_rows
    block_mask = BlockMask(problem, dynamic_scratch, capacity)
    for task in tasks:
        # The last rows come first: under causality they take longest.
        block, size = task.work.chunks - 1 - task.chunk, _block_rows(problem, task.sequence)
        span = block_span(problem, task.sequence, size, block)
        rows = Rows(problem, scratch, capacity, task.sequence, task.unit, span)
        cache, masks = KVCache(rows, scratch), Masks(rows, scratch, problem.tiling.panel_rows)
        queries, acc = Panels(rows, scratch, capacity, dim), Panels(rows, scratch, capacity, value_dim)
        keys, values = (
            allocate_lines(rows, scratch, TILE_KEYS + SPARE_LINES, each) for each in (dim, value_dim)
        )
        row_max, row_sum, rescale = (scratch.allocate(problem.acc_type, capacity) for _ in range(3))
        scores = allocate_scores(rows, scratch)

        queries.load(problem.tensor("query"), keys, problem.scale)
        for _ in block_mask.attempts(rows, masks, queries.at, cache, row_max):
            acc.clear()
            row_max.fill(0, 1, rows.count, -math.inf)
            row_sum.fill(0, 1, rows.count, 0)
            for tile in tiles(rows.visible_keys(0, rows.count)):
                lines = block_mask.visible_lines(rows, tile)
                with when(lines.has_any):
                    cache.locate(tile, lines)
                    cache.keys.load(keys, lines)
                    cache.values.load(values, lines)
                    for span in block_mask.panels(rows):
                        panel = Panel(rows, span, tile, block_mask.visible_part(rows, span, tile))
                        with when(panel.lines.has_any):
                            panel.multiply(scores, keys, queries.at(span.start), dim)
                            panel.modify(scores, masks, scratch)
                            panel.softmax_step(scores, row_max, row_sum, rescale)
                            panel.accumulate(acc.at(span.start), values, scores, value_dim, rescale)

        softmax.finish(rows, row_max, row_sum, rescale)
        acc.store(problem.tensor("out"), values, rescale.scalar)


def _work(problem: Problem, sequence: Sequence) -> Work:
    """A unit is a KV head, and its chunks are blocks of rows. They share no accumulator, so each is a task."""
    return Work(
        units=where(sequence.rows > CPU_MAX_DECODE_Q_LEN, problem.kv_heads, 0),
        chunks=count_blocks(problem, sequence, _block_rows(problem, sequence)),
        rows=sequence.rows * problem.group,
        dynamic_bytes=block_mask_bytes(problem, sequence, problem.tiling.forward_rows),
        always_splits=True,
        interleaves_units=problem.variant.mask_dtype is not None or problem.variant.has_mask_functions,
    )


def _block_rows(problem: Problem, sequence: Sequence) -> Value:
    """The largest block that leaves every thread a few tasks. A row's result does not depend on its block."""
    tiling, rows = problem.tiling, ir.maximum(sequence.rows * problem.group, 1)
    batches = where(problem.indices("cu_seq_q").is_given, 1, problem.batches)
    rows_per_thread = batches * problem.heads * problem.rows // problem.integer("threads")
    step = where(rows_per_thread < tiling.panel_rows, ir.constant(tiling.lanes), tiling.panel_rows)
    wanted = ir.maximum(rows_per_thread // _TASKS_PER_THREAD, ir.minimum(rows_per_thread, _MIN_BLOCK_ROWS))
    max_rows = ir.clamp(wanted, step, tiling.forward_rows)
    return ir.round_up(ir.ceil_div(rows, ir.ceil_div(rows, max_rows)), step)


KERNEL = Kernel(_work, _emit)
