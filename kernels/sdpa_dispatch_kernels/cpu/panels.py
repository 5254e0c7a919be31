"""What forward and backward do to a panel: a few vectors of query rows, one row to a lane.

With rows in the lanes, softmax needs no sum across lanes, and neither K nor V is transposed. A buffer here has a
line for each key or channel, and a column for each row of the panel.
"""

import functools
import math
from collections.abc import Callable, Iterator

from . import dropout, softmax
from .keys import SPARE_LINES, Tile
from .mask import Live, Mask
from .problem import Span, View
from .product import height_for, product
from .rows import Rows
from .variant import PANEL_VECTORS, TILE_KEYS
from .vector import elementary, ir, lanes
from .vector.ir import Number, Value, Variable, fma, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Scratch

_LINES_AT_ONCE = 4


def take_lines(rows: Rows, scratch: Scratch, count: int, dim: int) -> Buffer:
    """Lines of channels. The gap between them spreads a column over all sets of the cache."""
    return scratch.take(rows.problem.wide, ir.round_up(dim, 16) + 16, count)


def take_scores(rows: Rows, scratch: Scratch) -> Buffer:
    return scratch.take(rows.problem.wide, rows.problem.tiling.panel_rows, TILE_KEYS + SPARE_LINES)


class Panels:
    """A block's rows of the query, the output or a gradient."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int, dim: int) -> None:
        self._rows, self._dim, self._size = rows, dim, rows.problem.tiling.panel_rows
        self._lines = ir.round_up(dim, rows.problem.lanes)
        self._all = scratch.take(rows.problem.wide, self._size, capacity // self._size * self._lines)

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
        """By way of `lines`, which holds one vector's rows or, with `keeps_lines`, all of them."""
        for rows in self._vectors():
            own = lines.at(rows.start, 0) if keeps_lines else lines
            self._rows.load(own, tensor, self._dim, rows, factor)
            lanes.transpose(self.at(rows.start), own, 0, self._lines)

    def store(self, tensor: View, lines: Buffer, factor: Callable[[Number], Value]) -> None:
        for rows in self._vectors():
            lanes.transpose_back(lines, self.at(rows.start), 0, self._lines)
            for row in loop(rows.start, minimum(rows.stop, self._rows.count)):
                self._rows.store(tensor, self._dim, row, lines.at(row - rows.start, 0), factor(row))


class Panel:
    """One panel's meeting with one tile."""

    def __init__(self, rows: Rows, span: Span, tile: Tile, live: Live) -> None:
        self._rows, self._problem, self.span, self._tile = rows, rows.problem, span, tile
        self.lines, self._is_biased = live
        self._lanes = rows.problem.lanes

    def columns(self) -> Iterator[tuple[Number, Number]]:
        """Each vector of rows: where it starts in the panel, and in the block."""
        return ((column, self.span.start + column) for column in loop(0, self.span.length, self._lanes))

    def line_groups(self) -> Iterator[list[Value]]:
        """A few lines at a time, so that no step waits for the one before. The last group may run past the end."""
        for first in loop(*self.lines, _LINES_AT_ONCE):
            yield [first + line for line in range(_LINES_AT_ONCE)]

    def _widths(self) -> Iterator[int]:
        return ir.cases(ir.ceil_div(self.span.length, self._lanes), range(PANEL_VECTORS, 0, -1))

    def multiply(self, out: Buffer, keys: Buffer, queries: Buffer, dim: int) -> None:
        """out[key, row] = keys[key, :] . queries[:, row]"""
        for width in self._widths():
            for first in loop(*self.lines, height_for(width)):
                own = keys.at(first, 0)
                for line, column, dot in product(
                    self._problem.vector,
                    (height_for(width), width),
                    Span(0, dim),
                    lambda line, channel: own.scalar(line, channel),
                    lambda channel, column: queries[channel, column * self._lanes],
                ):
                    out[first + line, column * self._lanes] = dot

    def accumulate(
        self, sums: Buffer, values: Buffer, weights: Buffer, dim: int, rescale: Buffer | None = None
    ) -> None:
        """sums[channel, row] = sums[channel, row] * rescale[row] + values[:, channel] . weights[:, row]"""
        for width in self._widths():
            for first, height in ir.chunks(dim, height_for(width)):
                own, into = values.at(0, first), sums.at(first, 0)
                for channel, column, dot in product(
                    self._problem.vector,
                    (height, width),
                    self.lines,
                    lambda channel, line: own.scalar(line, channel),
                    lambda line, column: weights[line, column * self._lanes],
                ):
                    place = channel, column * self._lanes
                    into[place] = (
                        into[place] + dot if rescale is None else fma(into[place], rescale[place[1]], dot)
                    )

    def modify(
        self, scores: Buffer, mask: Mask | None, scratch: Scratch, cap_slopes: Buffer | None = None
    ) -> None:
        """The soft cap, ALiBi, the mask and the band. `cap_slopes` gets the cap's derivative."""
        problem, rows, variant = self._problem, self._rows, self._problem.variant
        for column, row in self.columns():
            own, positions = scores.at(0, column), rows.positions[row]
            if variant.has_softcap or variant.has_alibi:
                slopes = rows.slopes[row]
                for line in loop(*self.lines):
                    score = own[line, 0]
                    if variant.has_softcap:
                        tanh = elementary.tanh(score * problem.inverse_softcap)
                        score = tanh * problem.softcap
                        if cap_slopes is not None:
                            cap_slopes[line, column] = fma(-tanh, tanh, 1)
                    if variant.has_alibi:
                        score = softmax.with_alibi(score, slopes, self._tile.key(line) - positions)
                    own[line, 0] = score
            if mask is not None:
                with when(self._is_biased):
                    self._add_bias(own, row, mask, scratch)
            if self._tile.listed is None:  # A list has been filtered by the band.
                for line in loop(*self._band_edges(row)):
                    own[line, 0] = softmax.within_band(
                        problem, own[line, 0], self._tile.key(line) - positions
                    )

    def _add_bias(self, scores: Buffer, first_row: Number, mask: Mask, scratch: Scratch) -> None:
        by_row = scratch.take(self._problem.wide, TILE_KEYS, self._lanes)
        by_key = scratch.take(self._problem.wide, self._lanes, TILE_KEYS)
        for lane in loop(0, self._lanes):
            mask.load_bias(by_row.at(lane, 0), first_row + lane, self._tile._replace(lines=self.lines))
        lanes.transpose(by_key, by_row, *self.lines)
        for line in loop(*self.lines):
            scores[line, 0] = softmax.with_bias(scores[line, 0], by_key[line, 0])

    def _band_edges(self, row: Number) -> Span:
        """Takes in every line that the band hides from some row of this vector. In most tiles it is empty."""
        first_key, (start, stop) = self._tile.first_key, self.lines
        seen_by_all = Span(
            self._rows.position(row + self._lanes - 1) - self._problem.left - first_key,
            self._rows.position(row) + self._problem.right + 1 - first_key,
        )
        return Span(
            where(seen_by_all.start > start, start, maximum(seen_by_all.stop, start)),
            where(seen_by_all.stop < stop, stop, minimum(seen_by_all.start, stop)),
        )

    def softmax_step(self, scores: Buffer, row_max: Buffer, row_sum: Buffer, rescale: Buffer) -> None:
        """Turns scores into weights after dropout, relative to the new maximum. Earlier sums then need `rescale`."""
        for column, row in self.columns():
            own, old_max = scores.at(0, column), row_max[row]
            for spare in range(_LINES_AT_ONCE - 1):
                own[self.lines.stop + spare, 0] = -math.inf
            maxima = [Variable(old_max) for _ in range(_LINES_AT_ONCE)]
            for lines in self.line_groups():
                for line, each in zip(lines, maxima, strict=True):
                    each.value = maximum(own[line, 0], each.value)
            row_max[row] = new_max = functools.reduce(maximum, (each.value for each in maxima))

            origin, total = softmax.origin_of(new_max), Variable(ir.constant(0, self._problem.vector))
            dropped = self.dropout_of(row)
            for lines in self.line_groups():
                weights = lanes.together(elementary.exp, [own[line, 0] - origin for line in lines])
                for line, weight in zip(lines, weights, strict=True):
                    total.value += weight
                    (own[line, 0],) = dropped(line, weight)
            rescale[column] = factor = elementary.exp(old_max - origin)
            row_sum[row] = fma(row_sum[row], factor, total.value)

    def dropout_of(self, row: Number) -> Callable[..., list[Value]]:
        """For a vector of rows: the function that takes a line and vectors, and applies its dropout to each."""
        dropped = dropout.of_rows(self._problem, self._rows.row_words[row], self._rows.key_seeds[row])
        return lambda line, *vectors: dropped(self._tile.key(line), *vectors)
