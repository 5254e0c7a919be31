"""What forward and backward do to a panel: a few vectors of query rows, one row to a lane.

With rows in the lanes, softmax needs no sum across lanes, and neither K nor V is transposed. A buffer here has a
line for each key or channel, and a column for each row of the panel.
"""

import functools
import math
from collections.abc import Callable, Iterator

from . import dropout, softmax
from .functions import RowFlags, modified, report_visible, scope_of
from .keys import SPARE_LINES, Tile
from .mask import Masks, MaskTensor, Visible
from .microkernel import height_for, product
from .problem import Span, View
from .rows import Rows
from .variant import PANEL_VECTORS, TILE_KEYS
from .vector import elementary, ir, lanes
from .vector.ir import Number, Value, Variable, fma, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Scratch

_LINES_AT_ONCE = 4


def allocate_lines(rows: Rows, scratch: Scratch, count: int, dim: int) -> Buffer:
    """Lines of channels. The gap between them spreads a column over all sets of the cache."""
    return scratch.allocate(rows.problem.acc_type, ir.round_up(dim, 16) + 16, count)


def allocate_scores(rows: Rows, scratch: Scratch) -> Buffer:
    return scratch.allocate(rows.problem.acc_type, rows.problem.tiling.panel_rows, TILE_KEYS + SPARE_LINES)


class Saved:
    """What backward needs of a panel's scores to differentiate `Panel.modify`."""

    def __init__(self, rows: Rows, scratch: Scratch) -> None:
        if rows.problem.variant.has_softcap:
            self.softcap_grad = allocate_scores(rows, scratch)
        if rows.problem.variant.score_mod is not None:
            self.score_mod_inputs, self.final_scores = (allocate_scores(rows, scratch) for _ in range(2))


class Panels:
    """A block's rows of the query, the output or a gradient, transposed into panels."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int, dim: int) -> None:
        self._rows, self._dim, self._size = rows, dim, rows.problem.tiling.panel_rows
        self._lines = ir.round_up(dim, rows.problem.lanes)
        self._all = scratch.allocate(rows.problem.acc_type, self._size, capacity // self._size * self._lines)

    def at(self, row: Number) -> Buffer:
        """From this row to the end of its panel."""
        return self._all.at(row // self._size * self._lines, row % self._size)

    def _vectors(self) -> Iterator[Span]:
        step = self._all.lanes
        return (Span(row, row + step) for row in loop(0, self._rows.count, step))

    def clear(self) -> None:
        self._all.fill(0, ir.ceil_div(self._rows.count, self._size) * self._lines, self._size, 0)

    def load(
        self, tensor: View, lines: Buffer, factor: Value | None = None, keeps_lines: bool = False
    ) -> None:
        """Transposes through `lines`, which holds one vector's rows or, with `keeps_lines`, all of them."""
        for rows in self._vectors():
            staging = lines.at(rows.start, 0) if keeps_lines else lines
            self._rows.load(staging, tensor, self._dim, rows, factor)
            lanes.transpose(self.at(rows.start), staging, 0, self._lines)

    def store(self, tensor: View, lines: Buffer, factor: Callable[[Number], Value]) -> None:
        for rows in self._vectors():
            lanes.transpose_back(lines, self.at(rows.start), 0, self._lines)
            for row in loop(rows.start, minimum(rows.stop, self._rows.count)):
                self._rows.store(tensor, self._dim, row, lines.at(row - rows.start, 0), factor(row))


class Panel:
    """The work of one panel of rows on one tile of keys."""

    def __init__(self, rows: Rows, span: Span, tile: Tile, visible_part: Visible) -> None:
        self._rows, self._problem, self.span, self.tile = rows, rows.problem, span, tile
        self.lines, self._is_biased, self._is_partial = visible_part
        self._lanes = rows.problem.lanes

    def columns(self) -> Iterator[tuple[Number, Number]]:
        """Each vector of rows: where it starts in the panel, and in the block."""
        return ((column, self.span.start + column) for column in loop(0, self.span.length, self._lanes))

    def line_groups(self) -> Iterator[list[Value]]:
        """A few lines at a time, for instruction-level parallelism. The last group may run past the end."""
        for first in loop(*self.lines, _LINES_AT_ONCE):
            yield [first + line for line in range(_LINES_AT_ONCE)]

    def _widths(self) -> Iterator[int]:
        """Outlined, or a constant that a function keeps in a register can push an accumulator into memory."""
        with ir.outlined():
            yield from ir.cases(ir.ceil_div(self.span.length, self._lanes), range(PANEL_VECTORS, 0, -1))

    def multiply(self, out: Buffer, keys: Buffer, queries: Buffer, dim: int) -> None:
        """out[key, row] = keys[key, :] . queries[:, row]"""
        for width in self._widths():
            for first in loop(*self.lines, height_for(width)):
                k_rows = keys.at(first, 0)
                for line, column, dot in product(
                    self._problem.vector,
                    (height_for(width), width),
                    Span(0, dim),
                    lambda line, channel: k_rows.scalar(line, channel),
                    lambda channel, column: queries[channel, column * self._lanes],
                ):
                    out[first + line, column * self._lanes] = dot

    def accumulate(
        self, acc: Buffer, values: Buffer, probs: Buffer, dim: int, rescale: Buffer | None = None
    ) -> None:
        """acc[channel, row] = acc[channel, row] * rescale[row] + values[:, channel] . probs[:, row]"""
        for width in self._widths():
            for first, height in ir.chunks(dim, height_for(width)):
                v_columns, into = values.at(0, first), acc.at(first, 0)
                for channel, column, dot in product(
                    self._problem.vector,
                    (height, width),
                    self.lines,
                    lambda channel, line: v_columns.scalar(line, channel),
                    lambda line, column: probs[line, column * self._lanes],
                ):
                    at = channel, column * self._lanes
                    into[at] = into[at] + dot if rescale is None else fma(into[at], rescale[at[1]], dot)

    def modify(self, scores: Buffer, masks: Masks, scratch: Scratch, saved: Saved | None = None) -> None:
        """The soft cap, ALiBi, `score_mod`, the mask, the band and the mask functions."""
        problem, rows, tile = self._problem, self._rows, self.tile._replace(lines=self.lines)
        has_score_mod = problem.variant.score_mod is not None
        faults = RowFlags(rows, scratch, self._lanes) if has_score_mod else None
        for column, row in self.columns():
            column_scores, positions = scores.at(0, column), rows.positions[row]
            if has_score_mod or problem.variant.has_softcap or problem.variant.has_alibi:
                has_fault = self._modify_each(scores, column, row, faults, saved)
            if masks.tensor is not None:
                with when(self._is_biased):
                    self._add_bias(column_scores, row, masks.tensor, scratch)
            if tile.indices is None:  # Key indices have already been filtered by the window.
                for line in loop(*self._band_edges(row)):
                    column_scores[line, 0] = softmax.within_band(
                        problem, column_scores[line, 0], tile.key(line) - positions
                    )
            if masks.functions is not None:
                with when(self._is_partial):
                    masks.functions.hide(column_scores, row, tile)
            if faults is not None:
                with when(has_fault):
                    report_visible(rows, faults, column_scores, self.lines)
            if faults is not None and saved is not None:
                for line in loop(*self.lines):
                    saved.final_scores[line, column] = column_scores[line, 0]

    def _modify_each(
        self, scores: Buffer, column: Number, row: Number, faults: RowFlags | None, saved: Saved | None
    ) -> Value:
        """Returns whether `score_mod` has failed on any score, and notes those in `faults`."""
        problem, rows, variant = self._problem, self._rows, self._problem.variant
        slopes, positions = rows.slopes[row], rows.positions[row]
        scope = None if variant.score_mod is None else scope_of(rows, "score_mod", row, self._lanes)
        failed = Variable(ir.constant(0, ir.I16))
        for line in loop(*self.lines):
            score = scores[line, column]
            if variant.has_softcap:
                tanh = elementary.tanh(score * problem.inverse_softcap)
                score = tanh * problem.softcap
                if saved is not None:
                    saved.softcap_grad[line, column] = fma(-tanh, tanh, 1)
            if variant.has_alibi:
                score = softmax.with_alibi(score, slopes, self.tile.key(line) - positions)
            if scope is not None and faults is not None:
                if saved is not None:
                    saved.score_mod_inputs[line, column] = score
                score, is_fault = modified(rows, scope, self.tile.key(line), score)
                if is_fault is not None:
                    failed.value |= faults.set(0, line, is_fault)
            scores[line, column] = score
        return failed.value != 0

    def _add_bias(self, scores: Buffer, first_row: Number, mask: MaskTensor, scratch: Scratch) -> None:
        by_row = scratch.allocate(self._problem.acc_type, TILE_KEYS, self._lanes)
        by_key = scratch.allocate(self._problem.acc_type, self._lanes, TILE_KEYS)
        for lane in loop(0, self._lanes):
            mask.load_bias(by_row.at(lane, 0), first_row + lane, self.tile._replace(lines=self.lines))
        lanes.transpose(by_key, by_row, *self.lines)
        for line in loop(*self.lines):
            scores[line, 0] = softmax.with_bias(scores[line, 0], by_key[line, 0])

    def _band_edges(self, row: Number) -> Span:
        """Covers every line that the window hides from some row of this vector. In most tiles it is empty."""
        first_key, (start, stop) = self.tile.first_key, self.lines
        seen_by_all = Span(
            self._rows.position(row + self._lanes - 1) - self._problem.left - first_key,
            self._rows.position(row) + self._problem.right + 1 - first_key,
        )
        return Span(
            where(seen_by_all.start > start, start, maximum(seen_by_all.stop, start)),
            where(seen_by_all.stop < stop, stop, minimum(seen_by_all.start, stop)),
        )

    def softmax_step(self, scores: Buffer, row_max: Buffer, row_sum: Buffer, rescale: Buffer) -> None:
        """Turns scores into probabilities after dropout, relative to the new row_max, and fills in `rescale`."""
        for column, row in self.columns():
            column_scores, old_max = scores.at(0, column), row_max[row]
            for spare in range(_LINES_AT_ONCE - 1):
                column_scores[self.lines.stop + spare, 0] = -math.inf
            maxima = [Variable(old_max) for _ in range(_LINES_AT_ONCE)]
            for lines in self.line_groups():
                for line, each in zip(lines, maxima, strict=True):
                    each.value = maximum(column_scores[line, 0], each.value)
            row_max[row] = new_max = functools.reduce(maximum, (each.value for each in maxima))

            safe_max, tile_sum = softmax.safe_row_max(new_max), Variable(ir.constant(0, self._problem.vector))
            dropped = self.dropout_of(row)
            for lines in self.line_groups():
                probs = lanes.interleaved(
                    elementary.exp, [column_scores[line, 0] - safe_max for line in lines]
                )
                for line, prob in zip(lines, probs, strict=True):
                    tile_sum.value += prob
                    (column_scores[line, 0],) = dropped(line, prob)
            rescale[column] = factor = elementary.exp(old_max - safe_max)
            row_sum[row] = fma(row_sum[row], factor, tile_sum.value)

    def dropout_of(self, row: Number) -> Callable[..., list[Value]]:
        """For a vector of rows: a function of a line and vectors, which applies that key's dropout to each."""
        dropped = dropout.of_rows(self._problem, self._rows.row_hashes[row], self._rows.key_seeds[row])
        return lambda line, *vectors: dropped(self.tile.key(line), *vectors)
