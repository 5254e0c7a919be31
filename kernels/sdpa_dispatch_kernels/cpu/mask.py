"""Reading a mask: the lines of a tile that it leaves alive, and what it adds to their scores."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .keys import Cache, Tile, tiles
from .problem import Problem, Sequence, Span
from .rows import Rows
from .variant import TILE_KEYS
from .vector import formats, ir, lanes
from .vector.ir import I16, I32, I64, Number, Value, Variable, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch

# finfo.min and -1e4 are not -inf: in a row that holds nothing else, such keys share the weight. They are skipped
# only where no score exceeds `_MOST_SCORE` in size and every row's largest is above `_LEAST_MAX`. They then lie
# over 1,000 below it, and exp(-750) is 0 even in float64.
_DEEP, _MOST_SCORE, _LEAST_MAX = -8192.0, 3000.0, -4096.0

_LINES = ir.Type(f"i{TILE_KEYS}")  # a bit for each line of a tile


class Live(NamedTuple):
    """What some rows need of a tile."""

    lines: Span
    is_biased: Number = False  # the mask changes some of their scores


class Mask:
    def __init__(self, rows: Rows, scratch: Scratch) -> None:
        dtype = rows.problem.variant.mask_dtype
        assert dtype is not None
        self._rows, self._view = rows, rows.problem.tensor("attn_mask", dtype)
        self._gathered = scratch.take(formats.STORED[dtype], TILE_KEYS)

    def _entries(self, row: Pointer, tile: Tile) -> Pointer:
        """A whole tile's worth, side by side. Those outside the tile's lines mean nothing."""
        stride, found = self._view.strides[3], Variable((row + tile.first_key).address)
        is_in_place = (
            (stride == 1) & (tile.first_key + TILE_KEYS <= self._rows.problem.keys) & (tile.listed is None)
        )
        with when(~is_in_place):
            (start, stop), step = tile.lines, 8
            in_vectors = where((stride == 1) & (tile.listed is None), (stop - start) // step * step, 0)
            for line in loop(start, start + in_vectors, step):
                self._gathered[line] = (row + tile.key(line)).load(step)
            for line in loop(start + in_vectors, stop):
                self._gathered[line] = row[tile.key(line) * stride]
            found.value = self._gathered.first.address
        return Pointer(found.value, row.element)

    def load_bias(self, bias: Buffer, row: Number, tile: Tile) -> None:
        entries = self._entries(self._rows.of(self._view, row), tile)
        for line in loop(tile.lines.start - tile.lines.start % bias.lanes, tile.lines.stop, bias.lanes):
            stored = (entries + line).load(bias.lanes)
            if self._view.dtype == torch.bool:
                bias[line] = where(stored.to(I32) == 0, ir.constant(-math.inf, bias.first.element), 0)
            else:
                bias[line] = formats.decode(stored, self._view.dtype)

    def scan(self, rows: Span, tile: Tile, skips_deep: Number = False) -> tuple[Live, Value]:
        """Also says whether a finite entry was taken to hide its key."""
        in_tile = _bits_of(tile.lines)
        visible, shallow, biased = (Variable(ir.constant(0, _LINES)) for _ in range(3))
        row, previous = Variable(rows.start), Variable(0)
        # A bias or a noisy mask shows in its first rows that nothing can be skipped.
        with ir.as_long_as(
            lambda: (row.value < rows.stop) & (shallow.value & biased.value & in_tile != in_tile)
        ):
            start = self._rows.of(self._view, row.value)
            with when(start.as_integer != previous.value):  # as it is where the mask broadcasts
                entries = self._entries(start, tile).load(TILE_KEYS)
                if self._view.dtype == torch.bool:
                    is_true = (entries != 0).view(_LINES)
                    shallow.value |= is_true
                    biased.value |= ~is_true
                else:
                    entries = formats.decode(entries, self._view.dtype)
                    visible.value |= (entries != -math.inf).view(_LINES)
                    shallow.value |= ~(entries <= _DEEP).view(_LINES)
                    biased.value |= (entries != 0).view(_LINES)
            previous.value = start.as_integer
            row.value += 1
        seen = _span_of((visible.value | shallow.value) & in_tile)
        lines = _span_of(
            where(ir.as_value(skips_deep), shallow.value, visible.value | shallow.value) & in_tile
        )
        return Live(lines, biased.value & _bits_of(lines) != 0), lines.length != seen.length


def _bits_of(lines: Span) -> Value:
    ones = ir.constant(-1, _LINES).shift_in_zeros(TILE_KEYS - lines.length)
    return where(lines.has_any, ones << lines.start, 0)


def _span_of(bits: Value) -> Span:
    stop = ir.bit_length(bits).to(I64)
    return Span(minimum(ir.trailing_zeros(bits).to(I64), stop), stop)


_ENTRY_SIZE = 3  # in int16: the first live line, the one after the last, and whether they are biased


def summary_bytes(problem: Problem, sequence: Sequence, block_rows: int) -> Number:
    if problem.variant.mask_dtype is None or problem.variant.is_listed:
        return 0
    keys = minimum(sequence.keys, problem.left + problem.right + block_rows)
    # The first tile and the last may each hold only a few of them.
    return (keys // TILE_KEYS + 2) * (block_rows // problem.tiling.panel_rows) * _ENTRY_SIZE * 2


class Summary:
    """What the band and the mask leave to each panel of a block, in each tile.

    A thread keeps it from job to job, so heads that share a mask share its reading.
    """

    def __init__(self, problem: Problem, memo: Pointer, block_rows: int) -> None:
        self._problem, self._entries = problem, memo.view(I16)
        self._panels = block_rows // problem.tiling.panel_rows
        variant = problem.variant
        self._is_stored = variant.mask_dtype is not None and not variant.is_listed
        # ALiBi would have to be part of the bound on the scores.
        self._may_skip_deep = self._is_stored and variant.mask_dtype != torch.bool and not variant.has_alibi
        self._made_for = [Variable(-1) for _ in range(4)]
        self._has_skipped_deep = Variable(False)

    def attempts(
        self,
        rows: Rows,
        mask: Mask | None,
        queries: Callable[[Number], Buffer],
        cache: Cache,
        row_max: Buffer,
    ) -> Iterator[None]:
        """Makes the summary, and runs the body, which leaves each row's largest score in `row_max`.

        The first attempt skips deep entries. If they turn out to matter, a second one does not.
        """
        if mask is None or not self._is_stored:
            yield
        elif not self._may_skip_deep:
            self._make(rows, mask, False)
            yield
        else:
            skips_deep, is_done = Variable(True), Variable(False)
            with ir.as_long_as(lambda: ~is_done.value):
                has_skipped = self._make(rows, mask, skips_deep.value)
                yield
                is_done.value, skips_deep.value = True, False
                with when(has_skipped):
                    is_done.value = _deep_entries_vanish(rows, queries, cache, row_max)

    def make(
        self,
        rows: Rows,
        mask: Mask | None,
        queries: Callable[[Number], Buffer],
        cache: Cache,
        row_max: Buffer,
    ) -> None:
        """For rows whose largest scores are known."""
        for _ in self.attempts(rows, mask, queries, cache, row_max):
            pass

    def _make(self, rows: Rows, mask: Mask, skips_deep: Number) -> Value:
        """Returns whether it leaves out any finite entry."""
        head_stride = self._problem.tensor("attn_mask").strides[1]
        wanted = rows.sequence.number, rows.kv_head * head_stride, rows.first, ir.as_value(skips_deep).to(I64)
        is_new = ir.as_value(False)
        for held, own in zip(self._made_for, wanted, strict=True):
            is_new |= held.value != own
            held.value = own
        with when(is_new):
            self._has_skipped_deep.value = False
            for panel in self.panels(rows):
                for tile in tiles(rows.visible_keys(*panel)):
                    live, has_skipped = mask.scan(panel, tile, skips_deep)
                    entry = self._entry(rows, panel, tile)
                    entry[0], entry[1], entry[2] = *live.lines, live.is_biased
                    self._has_skipped_deep.value |= has_skipped
        return self._has_skipped_deep.value

    def panels(self, rows: Rows) -> Iterator[Span]:
        size = self._problem.tiling.panel_rows
        return (Span(first, minimum(first + size, rows.count)) for first in loop(0, rows.count, size))

    def _entry(self, rows: Rows, panel: Span, tile: Tile) -> Pointer:
        column = tile.first_key // TILE_KEYS - rows.visible_keys(0, rows.count).start // TILE_KEYS
        return (
            self._entries
            + (column * self._panels + panel.start // self._problem.tiling.panel_rows) * _ENTRY_SIZE
        )

    def live(self, rows: Rows, panel: Span, tile: Tile) -> Live:
        if tile.listed is not None:
            return Live(tile.lines, True)
        lines = rows.visible_keys(*panel).relative_to(tile.first_key, TILE_KEYS)
        if not self._is_stored:
            return Live(lines)
        start, stop, is_biased = Variable(0), Variable(0), Variable(False)
        with when(lines.has_any):
            entry = self._entry(rows, panel, tile)
            start.value, stop.value, is_biased.value = entry[0].to(I64), entry[1].to(I64), entry[2] != 0
        return Live(Span(start.value, stop.value), is_biased.value)

    def live_lines(self, rows: Rows, tile: Tile) -> Span:
        """Of all panels together."""
        if not self._is_stored:
            return tile.lines
        start, stop = Variable(TILE_KEYS), Variable(0)
        for panel in self.panels(rows):
            lines = self.live(rows, panel, tile).lines
            with when(lines.has_any):
                start.value, stop.value = minimum(start.value, lines.start), maximum(stop.value, lines.stop)
        return Span(start.value, stop.value)


def _deep_entries_vanish(
    rows: Rows, queries: Callable[[Number], Buffer], cache: Cache, row_max: Buffer
) -> Value:
    """No score is larger than a query's sum of sizes times the largest size in any key. A NaN says no."""
    problem, zero = rows.problem, ir.constant(0, rows.problem.vector)
    query_norm, key_norm = Variable(zero), Variable(zero)
    for row in row_max.columns(rows.count):
        own, total = queries(row), Variable(where(row_max[row] > _LEAST_MAX, zero, math.inf))
        for channel in loop(0, problem.dim):
            total.value += abs(own[channel, 0])
        query_norm.value = _larger_size(query_norm.value, abs(total.value))
    for tile in tiles(rows.visible_keys(0, rows.count)):
        with when(tile.lines.has_any):
            cache.locate(tile, tile.lines)
            for line in loop(*tile.lines):
                for channel, count in ir.chunks(problem.dim, problem.lanes):
                    key_norm.value = _larger_size(
                        key_norm.value, abs(cache.keys.line(line).read(channel, count))
                    )
    query_bound, key_bound = (
        lanes.reduced([each.value], _larger_size).lane(0) for each in (query_norm, key_norm)
    )
    return query_bound * key_bound <= _MOST_SCORE


def _larger_size(first: Value, second: Value) -> Value:
    """Of numbers with no sign. As integers their bits are in order, with NaN above infinity."""
    integer = ir.Type(f"i{first.type.bits}")
    return maximum(first.view(integer), second.view(integer)).view(first.type)
