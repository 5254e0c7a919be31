"""The backward kernel: one pass over the tiles of a block of rows gives its dQ, and its share of dK and dV.

With P the weights and dP = dO V^T, the scores' gradient is dS = P * (dP - delta). The blocks of a KV head add their
shares in a fixed order, whichever threads run them, so the gradients always have the same bits.
"""

from collections.abc import Iterator

from .gradients import KeyGradient, MaskGradient, shares_mask_gradient, sum_bytes
from .keys import SPARE_LINES, Cache, Tile, listed_tiles, tiles
from .mask import Mask, Summary, summary_bytes
from .panels import Panel, Panels, take_lines, take_scores
from .problem import Problem, Sequence, Span
from .row_terms import RowTerms
from .rows import Rows, block_span, count_blocks
from .schedule import FINISHED, Job, Kernel, Work
from .variant import TILE_KEYS
from .vector import ir
from .vector.ir import Value, loop, minimum, when, where
from .vector.memory import Pointer, Scratch

_MEASURING, _DIFFERENTIATING = range(2)  # the sweeps over the keys. Most blocks need only the second.
_MOST_LIST_STAGES = 16


def _run(problem: Problem, scratch: Scratch, memo: Pointer, jobs: Iterator[Job]) -> None:
    summary = Summary(problem, memo, problem.tiling.backward_rows)
    for job in jobs:
        block = _Block(problem, scratch, summary, job)
        block.start()
        first_sweep = where(block.terms.need_measuring(), _MEASURING, _DIFFERENTIATING)
        for sweep in loop(first_sweep, _DIFFERENTIATING + 1):
            with when(sweep == _MEASURING):
                block.terms.start_measuring()
            for tile, stage, next_stage in _staged_tiles(block.rows, scratch):
                lines = summary.live_lines(block.rows, tile)
                with when(lines.has_any):
                    block.start_tile(tile, lines)
                    for span in summary.panels(block.rows):
                        panel = Panel(block.rows, span, tile, summary.live(block.rows, span, tile))
                        with when(panel.lines.has_any):
                            block.multiply(panel)
                            with when(sweep == _MEASURING):
                                block.terms.measure(panel, block.scores, block.grads)
                            with when(sweep == _DIFFERENTIATING):
                                block.differentiate(panel)
                    with when(sweep == _DIFFERENTIATING):
                        block.add_tile(tile, lines, stage, next_stage)
            with when(sweep == _MEASURING):
                block.terms.finish_measuring()
        block.finish()


class _Block:
    """A job's buffers, and the steps on them."""

    def __init__(self, problem: Problem, scratch: Scratch, summary: Summary, job: Job) -> None:
        self.problem, self.scratch, self.summary, self.job = problem, scratch, summary, job
        dim, value_dim, capacity = problem.dim, problem.value_dim, problem.tiling.backward_rows
        # The last rows come first: under causality they take longest, and reach every key.
        span = block_span(problem, job.sequence, capacity, job.work.pieces - 1 - job.piece)
        self.rows = rows = Rows(problem, scratch, capacity, job.sequence, job.unit, span)
        self.cache, self.terms = Cache(rows, scratch), RowTerms(rows, scratch, capacity)
        self.mask = Mask(rows, scratch) if problem.variant.mask_dtype else None

        # Q and dO are held both ways: as panels for the scores, and as lines for dK and dV.
        self.queries, self.grad_queries = (Panels(rows, scratch, capacity, dim) for _ in range(2))
        self.outputs, self.grad_outputs = (Panels(rows, scratch, capacity, value_dim) for _ in range(2))
        self.query_lines = take_lines(rows, scratch, capacity, dim)
        self.grad_output_lines = take_lines(rows, scratch, capacity, value_dim)
        self.keys = take_lines(rows, scratch, TILE_KEYS + SPARE_LINES, dim)
        self.values = take_lines(rows, scratch, TILE_KEYS + SPARE_LINES, value_dim)
        self.scores, self.grads, self.cap_slopes = (take_scores(rows, scratch) for _ in range(3))

        self.grad_query = problem.tensor("grad_query")
        self.grad_key = KeyGradient(rows, scratch, "grad_key", dim, job.slot)
        value_slot = job.slot + sum_bytes(problem, job.sequence, dim)
        self.grad_value = KeyGradient(rows, scratch, "grad_value", value_dim, value_slot)
        self.grad_mask = MaskGradient(rows, scratch, capacity) if problem.variant.has_mask_grad else None
        self.shared: list[KeyGradient | MaskGradient] = [self.grad_key, self.grad_value]
        self.shared += [] if self.grad_mask is None else [self.grad_mask]

    def start(self) -> None:
        problem = self.problem
        with when(self.job.piece == 0):
            self.grad_key.clear()
            self.grad_value.clear()
        self.queries.load(problem.tensor("query"), self.query_lines, problem.scale, keeps_lines=True)
        self.grad_outputs.load(problem.tensor("grad_out"), self.grad_output_lines, keeps_lines=True)
        self.outputs.load(problem.tensor("out"), self.values)
        self.terms.load(self.outputs, self.grad_outputs)
        self.grad_queries.clear()
        self.summary.make(self.rows, self.mask, self.queries.at, self.cache, self.terms.origin)

    def start_tile(self, tile: Tile, lines: Span) -> None:
        self.cache.locate(tile, lines)
        self.cache.keys.load(self.keys, lines)
        self.cache.values.load(self.values, lines)
        for gradient in self.shared:
            gradient.start_tile(lines)

    def multiply(self, panel: Panel) -> None:
        """The scores, to the same bits as in forward, and dP."""
        panel.multiply(self.scores, self.keys, self.queries.at(panel.span.start), self.problem.dim)
        panel.modify(self.scores, self.mask, self.scratch, self.cap_slopes)
        panel.multiply(
            self.grads, self.values, self.grad_outputs.at(panel.span.start), self.problem.value_dim
        )

    def differentiate(self, panel: Panel) -> None:
        weights, grads = self.scores, self.grads
        self.terms.differentiate(panel, weights, grads)
        if self.grad_mask is not None:
            self.grad_mask.add_panel(panel, grads)
        if self.problem.variant.has_softcap:
            for column, _ in panel.columns():
                for line in loop(*panel.lines):
                    grads[line, column] *= self.cap_slopes[line, column]
        with when(self.grad_query.is_given):
            panel.accumulate(self.grad_queries.at(panel.span.start), self.keys, grads, self.problem.dim)
        self.grad_key.add_panel(panel, grads, self.query_lines)
        self.grad_value.add_panel(panel, weights, self.grad_output_lines)

    def add_tile(self, tile: Tile, lines: Span, stage: Value, next_stage: Value) -> None:
        with self.job.in_turn(stage if self.grad_mask is None else self.grad_mask.stage(stage), next_stage):
            for gradient in self.shared:
                gradient.add_tile(tile, lines)

    def finish(self) -> None:
        with when(self.grad_query.is_given):
            self.grad_queries.store(self.grad_query, self.keys, lambda row: self.problem.scale)
        with self.job.in_turn(FINISHED - 1, FINISHED), when(self.job.piece == self.job.work.pieces - 1):
            self.grad_key.finish()
            self.grad_value.finish()


def _staged_tiles(rows: Rows, scratch: Scratch) -> Iterator[tuple[Tile, Value, Value]]:
    """Each with its stage, and the stage that comes after it. Stages are ranges of keys, the same in every block."""
    problem, keys = rows.problem, rows.visible_keys(0, rows.count)
    if not problem.variant.is_listed:
        for tile in tiles(keys):
            yield tile, tile.first_key, tile.first_key + TILE_KEYS
        return
    places = Span(0, problem.integer("table_width"))
    step = ir.ceil_div(problem.keys, ir.clamp(places.stop // (TILE_KEYS // 2), 1, _MOST_LIST_STAGES))
    for start in loop(0, problem.keys, step):
        own = Span(ir.maximum(start, keys.start), minimum(start + step, keys.stop))
        for tile in listed_tiles(rows, scratch, places, own):
            yield tile, start, start + where(tile.ends_list, step, 0)


def _work(problem: Problem, sequence: Sequence) -> Work:
    """A unit is a KV head, and its pieces are blocks of rows."""
    is_one_chain = shares_mask_gradient(problem)
    return Work(
        units=where(sequence.rows > 0, problem.kv_heads, 0),
        pieces=count_blocks(problem, sequence, problem.tiling.backward_rows),
        rows=sequence.rows * problem.group * 5 // 2,  # five products to forward's two
        slot_bytes=sum_bytes(problem, sequence, problem.dim + problem.value_dim),
        memo_bytes=summary_bytes(problem, sequence, problem.tiling.backward_rows),
        always_splits=is_one_chain,
        is_one_chain=is_one_chain,
    )


KERNEL = Kernel(_work, _run)
