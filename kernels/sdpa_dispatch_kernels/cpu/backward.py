"""The backward kernel: one pass over the tiles of a block of rows gives its dQ, and its share of dK and dV.

With P the weights and dP = dO V^T, the scores' gradient is dS = P * (dP - delta). The blocks of a KV head add their
shares in a fixed order, whichever threads run them, so the gradients always have the same bits.
"""

import math
from collections.abc import Iterator

from . import softmax
from .gradients import KeyGradient, MaskGradient, shares_mask_gradient, sum_bytes
from .keys import SPARE_LINES, Cache, Tile, listed_tiles, tiles
from .mask import Mask, Summary, summary_bytes
from .panels import Panel, Panels, take_lines, take_scores
from .problem import Problem, Sequence, Span
from .rows import Rows, block_span, count_blocks
from .schedule import FINISHED, Job, Kernel, Work
from .variant import MAX_DECODE_Q_LEN, TILE_KEYS
from .vector import elementary, ir, lanes
from .vector.ir import Value, Variable, fma, loop, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch

_MEASURING, _DIFFERENTIATING = range(2)  # the sweeps over the keys
_MOST_LIST_STAGES = 16


def _work(problem: Problem, sequence: Sequence) -> Work:
    is_one_chain = shares_mask_gradient(problem)
    return Work(
        units=where(sequence.rows > 0, problem.kv_heads, 0),
        pieces=count_blocks(problem, sequence, problem.tiling.backward_rows),
        rows=sequence.rows * problem.group * 5 // 2,  # five products to forward's two
        slot_bytes=sum_bytes(problem, sequence, problem.dim)
        + sum_bytes(problem, sequence, problem.value_dim),
        memo_bytes=summary_bytes(problem, sequence, problem.tiling.backward_rows),
        always_splits=is_one_chain,
        is_one_chain=is_one_chain,
    )


class _RowTerms:
    """P is `exp(score - origin) * inverse_total`, and delta is the sum of P * dP less the gradient of the lse."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int) -> None:
        self._rows, self._problem = rows, rows.problem
        (
            self.origin,
            self.inverse_total,
            self.delta,
            self._grad_lse,
            self._row_max,
            self._row_sum,
            self._rescale,
        ) = (scratch.take(rows.problem.wide, capacity) for _ in range(7))

    def load(self, outputs: Panels, grad_outputs: Panels) -> None:
        """From what forward has saved."""
        problem, rows = self._problem, self._rows
        stats, grad_lse = (problem.tensor(name, problem.wide_dtype) for name in ("stats", "grad_lse"))
        self._grad_lse.fill(0, 1, rows.count, 0)
        for row in loop(0, ir.round_up(rows.count, problem.lanes)):
            self.origin[row], self._row_sum[row] = rows.of(stats, row)[0], rows.of(stats, row)[1]
            with when(grad_lse.is_given):
                self._grad_lse[row] = rows.of(grad_lse, row).load()
        for row in self.delta.columns(rows.count):
            # In the order of dP's own sum, so that where one key has all the weight, dS is exactly 0.
            dot, own, own_grad = (
                Variable(ir.constant(0, problem.vector)),
                outputs.at(row),
                grad_outputs.at(row),
            )
            for channel in loop(0, problem.value_dim):
                dot.value = fma(own[channel, 0], own_grad[channel, 0], dot.value)
            self.delta[row] = dot.value - self._grad_lse[row]
            self.inverse_total[row] = elementary.exp2(-self._row_sum[row])

    def need_measuring(self) -> Value:
        """Whether what forward has saved is too coarse, so that a first sweep over the keys must find them again."""
        problem, variant = self._problem, self._problem.variant
        # The decode kernel rounds scores otherwise, and large ones would not fit the maximum that it saved.
        found = Variable((self._rows.sequence.rows <= MAX_DECODE_Q_LEN) | variant.is_listed)
        if variant.has_mask_grad:  # One entry for all keys gets the sum of a row's dS, which has to cancel.
            found.value |= problem.tensor("grad_mask").strides[3] == 0
        # Where one key has most of a row's weight, dP - delta is small and shows the rounding of the output.
        most_weight = 0.5 if problem.dtype != problem.wide_dtype else 0.99 if variant.has_dropout else None
        if most_weight is not None:
            for row in loop(0, self._rows.count):
                found.value |= self.inverse_total.scalar(row) > most_weight
        return found.value

    def start_measuring(self) -> None:
        for row in self.delta.columns(self._rows.count):
            self._row_max[row], self._row_sum[row], self.delta[row] = -math.inf, 0, 0

    def measure(self, panel: Panel, scores: Buffer, grad_weights: Buffer) -> None:
        """Forward's running sums, with dP in the place of V."""
        panel.softmax_step(scores, self._row_max, self._row_sum, self._rescale)
        for column, row in panel.columns():
            dot = Variable(ir.constant(0, self._problem.vector))
            for line in loop(*panel.lines):
                dot.value = fma(scores[line, column], grad_weights[line, column], dot.value)
            self.delta[row] = fma(self.delta[row], self._rescale[column], dot.value)

    def finish_measuring(self) -> None:
        for row in self.delta.columns(self._rows.count):
            totals = softmax.Totals.of(self._row_max[row], self._row_sum[row], self._rows.sinks[row])
            self.origin[row], self.inverse_total[row] = (
                totals.origin,
                where(totals.total == 0, 0, 1 / totals.total),
            )
            self.delta[row] = self.delta[row] * totals.factor - self._grad_lse[row]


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


def _run(problem: Problem, scratch: Scratch, memo: Pointer, jobs: Iterator[Job]) -> None:
    dim, value_dim, capacity, variant = (
        problem.dim,
        problem.value_dim,
        problem.tiling.backward_rows,
        problem.variant,
    )
    summary, grad_query = Summary(problem, memo, capacity), problem.tensor("grad_query")
    for job in jobs:
        # The last rows come first: under causality they take longest, and reach every key.
        span = block_span(problem, job.sequence, capacity, job.work.pieces - 1 - job.piece)
        rows = Rows(problem, scratch, capacity, job.sequence, job.unit, span)
        cache, mask = Cache(rows, scratch), Mask(rows, scratch) if variant.mask_dtype else None
        queries, grad_queries = (Panels(rows, scratch, capacity, dim) for _ in range(2))
        outputs, grad_outputs = (Panels(rows, scratch, capacity, value_dim) for _ in range(2))
        query_lines, grad_output_lines = (
            take_lines(rows, scratch, capacity, each) for each in (dim, value_dim)
        )
        keys, values = (take_lines(rows, scratch, TILE_KEYS + SPARE_LINES, each) for each in (dim, value_dim))
        weights, grads, cap_slopes = (take_scores(rows, scratch) for _ in range(3))
        grad_key = KeyGradient(rows, scratch, "grad_key", dim, job.slot)
        grad_value = KeyGradient(
            rows, scratch, "grad_value", value_dim, job.slot + sum_bytes(problem, job.sequence, dim)
        )
        grad_mask = MaskGradient(rows, scratch, capacity) if variant.has_mask_grad else None
        terms = _RowTerms(rows, scratch, capacity)

        with when(job.piece == 0):
            grad_key.clear()
            grad_value.clear()
        queries.load(problem.tensor("query"), query_lines, problem.scale, keeps_lines=True)
        grad_outputs.load(problem.tensor("grad_out"), grad_output_lines, keeps_lines=True)
        outputs.load(problem.tensor("out"), values)
        terms.load(outputs, grad_outputs)
        grad_queries.clear()
        summary.make(rows, mask, queries.at, cache, terms.origin)

        for sweep in loop(where(terms.need_measuring(), _MEASURING, _DIFFERENTIATING), _DIFFERENTIATING + 1):
            with when(sweep == _MEASURING):
                terms.start_measuring()
            for tile, stage, next_stage in _staged_tiles(rows, scratch):
                lines = summary.live_lines(rows, tile)
                with when(lines.has_any):
                    cache.locate(tile, lines)
                    cache.keys.load(keys, lines)
                    cache.values.load(values, lines)
                    grad_key.start_tile(lines)
                    grad_value.start_tile(lines)
                    if grad_mask is not None:
                        grad_mask.start_tile()
                    for span in summary.panels(rows):
                        panel = Panel(rows, span, tile, summary.live(rows, span, tile))
                        with when(panel.lines.has_any):
                            panel.multiply(weights, keys, queries.at(span.start), dim)
                            panel.modify(weights, mask, scratch, cap_slopes)
                            panel.multiply(grads, values, grad_outputs.at(span.start), value_dim)
                            with when(sweep == _MEASURING):
                                terms.measure(panel, weights, grads)
                            with when(sweep == _DIFFERENTIATING):
                                _differentiate_softmax(panel, rows, weights, grads, terms)
                                if grad_mask is not None:
                                    grad_mask.add_panel(panel, grads)
                                if variant.has_softcap:
                                    for column, _ in panel.columns():
                                        for line in loop(*panel.lines):
                                            grads[line, column] *= cap_slopes[line, column]
                                with when(grad_query.is_given):
                                    panel.accumulate(grad_queries.at(span.start), keys, grads, dim)
                                grad_key.add_panel(panel, grads, query_lines)
                                grad_value.add_panel(panel, weights, grad_output_lines)
                    with (
                        when(sweep == _DIFFERENTIATING),
                        job.in_turn(stage if grad_mask is None else grad_mask.stage(stage), next_stage),
                    ):
                        grad_key.add_tile(tile, lines)
                        grad_value.add_tile(tile, lines)
                        if grad_mask is not None:
                            grad_mask.add_tile(tile, lines)
            with when(sweep == _MEASURING):
                terms.finish_measuring()

        with when(grad_query.is_given):
            grad_queries.store(grad_query, keys, lambda row: problem.scale)
        with job.in_turn(FINISHED - 1, FINISHED), when(job.piece == job.work.pieces - 1):
            grad_key.finish()
            grad_value.finish()


def _differentiate_softmax(panel: Panel, rows: Rows, scores: Buffer, grads: Buffer, terms: _RowTerms) -> None:
    """Turns the scores into P after dropout, and dP into dS."""
    for column, row in panel.columns():
        origin, inverse_total, delta = terms.origin[row], terms.inverse_total[row], terms.delta[row]
        dropped = panel.dropout_of(row)
        for first in loop(*panel.lines, 4):
            lines = [first + line for line in range(4)]
            powers = lanes.together(elementary.exp, [scores[line, column] - origin for line in lines])
            for line, power in zip(lines, powers, strict=True):
                weight = power * inverse_total
                scores[line, column], grad = dropped(line, weight, grads[line, column])
                grads[line, column] = weight * (grad - delta)


KERNEL = Kernel(_work, _run)
