"""The backward kernel: one pass over the key tiles gives a block of rows its dQ, and its part of dK and dV.

With P the probabilities and dP = dO V^T, the scores' gradient is dS = P * (dP - delta). The blocks of a KV head
add their parts in a fixed order, whichever threads run them, so the gradients always have the same bits.
"""

from collections.abc import Iterator

from .gradients import KeyGradient, MaskGradient, shares_mask_gradient, sum_bytes
from .keys import SPARE_LINES, KVCache, Tile, indexed_tiles, tiles
from .mask import BlockMask, Masks, block_mask_bytes
from .panels import Panel, Panels, Saved, allocate_lines, allocate_scores
from .problem import Problem, Sequence, Span
from .row_stats import RowStats
from .rows import Rows, block_span, count_blocks
from .schedule import FINISHED, Kernel, Task, Work
from .score_mod_gradient import ScoreModGradient, captured_sum_bytes
from .variant import TILE_KEYS
from .vector import ir
from .vector.ir import Value, loop, minimum, when, where
from .vector.memory import Pointer, Scratch

_STATS_PASS, _GRADIENT_PASS = range(2)  # the passes over the keys. Most blocks need only the second.
_MAX_INDEX_STAGES = 16


def _emit(problem: Problem, scratch: Scratch, dynamic_scratch: Pointer, tasks: Iterator[Task]) -> None:
    block_mask = BlockMask(problem, dynamic_scratch, problem.tiling.backward_rows)
    for task in tasks:
        block = _Block(problem, scratch, dynamic_scratch, block_mask, task)
        block.start()
        first_pass = where(block.row_stats.needs_recompute(), _STATS_PASS, _GRADIENT_PASS)
        for current_pass in loop(first_pass, _GRADIENT_PASS + 1):
            with when(current_pass == _STATS_PASS):
                block.row_stats.start_recompute()
            for tile, stage, next_stage in _staged_tiles(block.rows, scratch):
                lines = block_mask.visible_lines(block.rows, tile)
                with when(lines.has_any):
                    block.start_tile(tile, lines)
                    for span in block_mask.panels(block.rows):
                        panel = Panel(block.rows, span, tile, block_mask.visible_part(block.rows, span, tile))
                        with when(panel.lines.has_any):
                            block.multiply(panel)
                            with when(current_pass == _STATS_PASS):
                                block.row_stats.recompute_step(panel, block.scores, block.dp)
                            with when(current_pass == _GRADIENT_PASS):
                                block.differentiate(panel)
                    with when(current_pass == _GRADIENT_PASS):
                        block.add_tile(tile, lines, stage, next_stage)
            with when(current_pass == _STATS_PASS):
                block.row_stats.finish_recompute()
        block.finish()


class _Block:
    """A task's buffers, and the steps on them."""

    def __init__(
        self, problem: Problem, scratch: Scratch, dynamic_scratch: Pointer, block_mask: BlockMask, task: Task
    ) -> None:
        self.problem, self.scratch, self.block_mask, self.task = problem, scratch, block_mask, task
        dim, value_dim, capacity = problem.dim, problem.value_dim, problem.tiling.backward_rows
        # The last rows come first: under causality they take longest, and reach every key.
        span = block_span(problem, task.sequence, capacity, task.work.chunks - 1 - task.chunk)
        self.rows = rows = Rows(problem, scratch, capacity, task.sequence, task.unit, span)
        self.cache, self.row_stats = KVCache(rows, scratch), RowStats(rows, scratch, capacity)
        self.masks = Masks(rows, scratch, problem.tiling.panel_rows)

        # Q and dO are stored both ways: transposed in panels for the scores, and row-major for dK and dV.
        self.queries, self.dq_acc = (Panels(rows, scratch, capacity, dim) for _ in range(2))
        self.outputs, self.grad_outputs = (Panels(rows, scratch, capacity, value_dim) for _ in range(2))
        self.query_lines = allocate_lines(rows, scratch, capacity, dim)
        self.grad_output_lines = allocate_lines(rows, scratch, capacity, value_dim)
        self.keys = allocate_lines(rows, scratch, TILE_KEYS + SPARE_LINES, dim)
        self.values = allocate_lines(rows, scratch, TILE_KEYS + SPARE_LINES, value_dim)
        self.scores, self.dp = (allocate_scores(rows, scratch) for _ in range(2))
        self.saved = Saved(rows, scratch)

        self.dq = problem.tensor("grad_query")
        self.dk = KeyGradient(rows, scratch, "grad_key", dim, task.slot)
        value_slot = task.slot + sum_bytes(problem, task.sequence, dim)
        self.dv = KeyGradient(rows, scratch, "grad_value", value_dim, value_slot)
        self.grad_mask = MaskGradient(rows, scratch, capacity) if problem.variant.has_mask_grad else None
        self.shared_grads: list[KeyGradient | MaskGradient] = [self.dk, self.dv]
        self.shared_grads += [] if self.grad_mask is None else [self.grad_mask]
        after_block_mask = dynamic_scratch + block_mask_bytes(problem, task.sequence, capacity)
        self.score_mod = ScoreModGradient(rows, after_block_mask) if problem.variant.score_mod else None

    def start(self) -> None:
        problem = self.problem
        with when(self.task.chunk == 0):
            self.dk.clear()
            self.dv.clear()
        self.queries.load(problem.tensor("query"), self.query_lines, problem.scale, keeps_lines=True)
        self.grad_outputs.load(problem.tensor("grad_out"), self.grad_output_lines, keeps_lines=True)
        self.outputs.load(problem.tensor("out"), self.values)
        self.row_stats.load(self.outputs, self.grad_outputs)
        self.dq_acc.clear()
        self.block_mask.make(self.rows, self.masks, self.queries.at, self.cache, self.row_stats.safe_max)

    def start_tile(self, tile: Tile, lines: Span) -> None:
        self.cache.locate(tile, lines)
        self.cache.keys.load(self.keys, lines)
        self.cache.values.load(self.values, lines)
        for gradient in self.shared_grads:
            gradient.start_tile(lines)

    def multiply(self, panel: Panel) -> None:
        """The scores, to the same bits as in forward, and dP."""
        panel.multiply(self.scores, self.keys, self.queries.at(panel.span.start), self.problem.dim)
        panel.modify(self.scores, self.masks, self.scratch, self.saved)
        panel.multiply(self.dp, self.values, self.grad_outputs.at(panel.span.start), self.problem.value_dim)

    def differentiate(self, panel: Panel) -> None:
        probs, dp = self.scores, self.dp
        self.row_stats.differentiate(panel, probs, dp)
        if self.grad_mask is not None:
            self.grad_mask.add_panel(panel, dp)
        if self.score_mod is not None:
            self.score_mod.differentiate(panel, dp, self.saved)
        if self.problem.variant.has_softcap:
            for column, _ in panel.columns():
                for line in loop(*panel.lines):
                    dp[line, column] *= self.saved.softcap_grad[line, column]
        with when(self.dq.is_given):
            panel.accumulate(self.dq_acc.at(panel.span.start), self.keys, dp, self.problem.dim)
        self.dk.add_panel(panel, dp, self.query_lines)
        self.dv.add_panel(panel, probs, self.grad_output_lines)

    def add_tile(self, tile: Tile, lines: Span, stage: Value, next_stage: Value) -> None:
        with self.task.in_order(stage if self.grad_mask is None else self.grad_mask.stage(stage), next_stage):
            for gradient in self.shared_grads:
                gradient.add_tile(tile, lines)

    def finish(self) -> None:
        with when(self.dq.is_given):
            self.dq_acc.store(self.dq, self.keys, lambda row: self.problem.scale)
        with self.task.in_order(FINISHED - 1, FINISHED):
            if self.score_mod is not None:
                self.score_mod.finish()
            with when(self.task.chunk == self.task.work.chunks - 1):
                self.dk.finish()
                self.dv.finish()


def _staged_tiles(rows: Rows, scratch: Scratch) -> Iterator[tuple[Tile, Value, Value]]:
    """Each tile with its stage and the next stage.

    A stage is a range of keys, the same in every block. Blocks add to dK and dV in order, stage by stage.
    """
    problem, keys = rows.problem, rows.visible_keys(0, rows.count)
    if not problem.variant.has_key_indices:
        for tile in tiles(keys):
            yield tile, tile.first_key, tile.first_key + TILE_KEYS
        return
    positions = Span(0, problem.integer("table_width"))
    step = ir.ceil_div(problem.keys, ir.clamp(positions.stop // (TILE_KEYS // 2), 1, _MAX_INDEX_STAGES))
    for start in loop(0, problem.keys, step):
        stage_keys = Span(ir.maximum(start, keys.start), minimum(start + step, keys.stop))
        for tile in indexed_tiles(rows, scratch, positions, stage_keys):
            yield tile, start, start + where(tile.ends_indices, step, 0)


def _work(problem: Problem, sequence: Sequence) -> Work:
    """A unit is a KV head, and its chunks are blocks of rows."""
    graph, capacity = problem.variant.score_mod, problem.tiling.backward_rows
    is_one_chain = True if graph and graph.learned_loads else shares_mask_gradient(problem)
    return Work(
        units=where(sequence.rows > 0, problem.kv_heads, 0),
        chunks=count_blocks(problem, sequence, capacity),
        rows=sequence.rows * problem.group * 5 // 2,  # five matmuls to forward's two
        slot_bytes=sum_bytes(problem, sequence, problem.dim + problem.value_dim),
        dynamic_bytes=block_mask_bytes(problem, sequence, capacity) + captured_sum_bytes(problem, sequence),
        always_splits=is_one_chain,
        is_one_chain=is_one_chain,
    )


KERNEL = Kernel(_work, _emit)
