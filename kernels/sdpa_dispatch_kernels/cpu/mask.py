"""Reading a mask: which keys of a tile it leaves visible, and the bias that it adds to their scores."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .functions import MaskFunctions
from .keys import KVCache, Tile, tiles
from .problem import Problem, Sequence, Span
from .rows import Rows
from .variant import TILE_KEYS, Variant
from .vector import formats, ir, lanes
from .vector.ir import I16, I32, I64, Number, Value, Variable, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch

# finfo.min and -1e4 are not -inf: in a row with nothing else, such keys share the probability. They are skipped as
# negligible only if no |score| exceeds `_MAX_SCORE` and every row_max is above `_MIN_ROW_MAX`. They then lie over
# 1,000 below it, and exp(-750) is 0 even in float64.
_NEGLIGIBLE, _MAX_SCORE, _MIN_ROW_MAX = -8192.0, 3000.0, -4096.0

_LINES = ir.Type(f"i{TILE_KEYS}")  # a bit for each line of a tile


class Visible(NamedTuple):
    """The part of a tile that some rows need."""

    lines: Span
    is_biased: Number = False  # the mask tensor changes some of their scores
    is_partial: Number = False  # the mask functions hide some


class Masks:
    """A call's mask tensor and mask functions, for at most `capacity` rows at a time. It may lack either."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int) -> None:
        self._lanes, variant = rows.problem.lanes, rows.problem.variant
        self.tensor = MaskTensor(rows, scratch) if variant.mask_dtype else None
        self.functions = MaskFunctions(rows, scratch, capacity) if variant.has_mask_functions else None

    def scan(self, rows: Span, tile: Tile, skips_negligible: Number = False) -> tuple[Visible, Number]:
        """The part of the tile that these rows need, and whether a finite entry was skipped as negligible."""
        visible, has_skipped = Visible(tile.lines), ir.as_value(False)
        if self.tensor is not None:
            visible, has_skipped = self.tensor.scan(rows, tile, skips_negligible)
        if self.functions is None:
            return visible, has_skipped
        has_fault = self.functions.evaluate(rows, tile._replace(lines=visible.lines))
        for_some, for_all = Variable(ir.constant(0, _LINES)), Variable(ir.constant(-1, _LINES))
        for plane in loop(0, ir.ceil_div(rows.length, self._lanes)):
            flags = self.functions.allowed.planes.pointer(plane, 0).load(TILE_KEYS)
            for_some.value |= (flags != 0).view(_LINES)
            for_all.value &= (flags == 2**self._lanes - 1).view(_LINES)
        lines = _span_of(for_some.value & _bits_of(visible.lines))
        return Visible(
            lines, visible.is_biased, has_fault | (~for_all.value & _bits_of(lines) != 0)
        ), has_skipped


class MaskTensor:
    def __init__(self, rows: Rows, scratch: Scratch) -> None:
        dtype = rows.problem.variant.mask_dtype
        assert dtype is not None
        self._rows, self._view = rows, rows.problem.tensor("attn_mask", dtype)
        self._gathered = scratch.allocate(formats.STORED[dtype], TILE_KEYS)

    def _entries(self, row: Pointer, tile: Tile) -> Pointer:
        """A row's mask entries for a whole tile, contiguous. Those outside the tile's lines are undefined."""
        stride, found = self._view.strides[3], Variable((row + tile.first_key).address)
        is_in_place = (
            (stride == 1) & (tile.first_key + TILE_KEYS <= self._rows.problem.keys) & (tile.indices is None)
        )
        with when(~is_in_place):
            (start, stop), step = tile.lines, 8
            in_vectors = where((stride == 1) & (tile.indices is None), (stop - start) // step * step, 0)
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

    def scan(self, rows: Span, tile: Tile, skips_negligible: Number) -> tuple[Visible, Value]:
        in_tile = _bits_of(tile.lines)
        visible, significant, biased = (Variable(ir.constant(0, _LINES)) for _ in range(3))
        row, previous = Variable(rows.start), Variable(0)
        # Stops early once nothing can be skipped, which a dense bias or a random mask shows in its first rows.
        with ir.while_loop(
            lambda: (row.value < rows.stop) & (significant.value & biased.value & in_tile != in_tile)
        ):
            start = self._rows.of(self._view, row.value)
            with when(start.as_integer != previous.value):  # A broadcast row is scanned once.
                entries = self._entries(start, tile).load(TILE_KEYS)
                if self._view.dtype == torch.bool:
                    is_true = (entries != 0).view(_LINES)
                    significant.value |= is_true
                    biased.value |= ~is_true
                else:
                    entries = formats.decode(entries, self._view.dtype)
                    visible.value |= (entries != -math.inf).view(_LINES)
                    significant.value |= ~(entries <= _NEGLIGIBLE).view(_LINES)
                    biased.value |= (entries != 0).view(_LINES)
            previous.value = start.as_integer
            row.value += 1
        seen = _span_of((visible.value | significant.value) & in_tile)
        lines = _span_of(
            where(ir.as_value(skips_negligible), significant.value, visible.value | significant.value)
            & in_tile
        )
        return Visible(lines, biased.value & _bits_of(lines) != 0), lines.length != seen.length


def _bits_of(lines: Span) -> Value:
    ones = ir.constant(-1, _LINES).shift_in_zeros(TILE_KEYS - lines.length)
    return where(lines.has_any, ones << lines.start, 0)


def _span_of(bits: Value) -> Span:
    stop = ir.bit_length(bits).to(I64)
    return Span(minimum(ir.trailing_zeros(bits).to(I64), stop), stop)


_ENTRY_SIZE = 4  # in int16: the first live line, the one after the last, and the two flags of `Visible`


def _is_stored(variant: Variant) -> bool:
    return (variant.mask_dtype is not None or variant.has_mask_functions) and not variant.has_key_indices


def block_mask_bytes(problem: Problem, sequence: Sequence, block_rows: int) -> Number:
    if not _is_stored(problem.variant):
        return 0
    keys = minimum(sequence.keys, problem.left + problem.right + block_rows)
    # The first tile and the last may each hold only a few of them.
    return (keys // TILE_KEYS + 2) * (block_rows // problem.tiling.panel_rows) * _ENTRY_SIZE * 2


class BlockMask:
    """For each panel of a block and each tile, the keys that the window and the mask leave visible.

    A thread keeps it from task to task, so heads that share a mask scan it once.
    """

    def __init__(self, problem: Problem, dynamic_scratch: Pointer, block_rows: int) -> None:
        self._problem, self._entries = problem, dynamic_scratch.view(I16)
        self._panels = block_rows // problem.tiling.panel_rows
        variant = problem.variant
        self._is_stored = _is_stored(variant)
        # ALiBi or a `score_mod` would have to be part of the bound on the scores.
        self._may_skip_negligible = (
            variant.mask_dtype not in (None, torch.bool)
            and not variant.has_alibi
            and variant.score_mod is None
        )
        self._cached_key = [Variable(-1) for _ in range(4)]
        self._has_skipped = Variable(False)

    def attempts(
        self,
        rows: Rows,
        masks: Masks,
        queries: Callable[[Number], Buffer],
        cache: KVCache,
        row_max: Buffer,
    ) -> Iterator[None]:
        """Builds the block mask and runs the loop's body, which must leave each row's maximum in `row_max`.

        The first attempt skips negligible entries. If they turn out to matter, a second one includes them.
        """
        if not self._is_stored:
            yield
        elif not self._may_skip_negligible:
            self._make(rows, masks, False)
            yield
        else:
            skips_negligible, is_done = Variable(True), Variable(False)
            with ir.while_loop(lambda: ~is_done.value):
                has_skipped = self._make(rows, masks, skips_negligible.value)
                yield
                is_done.value, skips_negligible.value = True, False
                with when(has_skipped):
                    is_done.value = _is_skipping_safe(rows, queries, cache, row_max)

    def make(
        self,
        rows: Rows,
        masks: Masks,
        queries: Callable[[Number], Buffer],
        cache: KVCache,
        row_max: Buffer,
    ) -> None:
        """Builds the block mask for rows whose `row_max` is already known."""
        for _ in self.attempts(rows, masks, queries, cache, row_max):
            pass

    def _make(self, rows: Rows, masks: Masks, skips_negligible: Number) -> Value:
        """Returns whether it leaves out any finite entry."""
        reads_head = self._problem.tensor("attn_mask").strides[1] != 0
        if masks.functions is not None:
            reads_head |= masks.functions.reads_head
        cache_key = (
            rows.sequence.number,
            where(reads_head, rows.kv_head, 0),
            rows.first,
            ir.as_value(skips_negligible).to(I64),
        )
        is_new = ir.as_value(False)
        for cached, current in zip(self._cached_key, cache_key, strict=True):
            is_new |= cached.value != current
            cached.value = current
        with when(is_new):
            self._has_skipped.value = False
            for panel in self.panels(rows):
                for tile in tiles(rows.visible_keys(*panel)):
                    visible_part, has_skipped = masks.scan(panel, tile, skips_negligible)
                    entry = self._entry(rows, panel, tile)
                    for index, field in enumerate((*visible_part.lines, *visible_part[1:])):
                        entry[index] = field
                    self._has_skipped.value |= has_skipped
        return self._has_skipped.value

    def panels(self, rows: Rows) -> Iterator[Span]:
        size = self._problem.tiling.panel_rows
        return (Span(first, minimum(first + size, rows.count)) for first in loop(0, rows.count, size))

    def _entry(self, rows: Rows, panel: Span, tile: Tile) -> Pointer:
        column = tile.first_key // TILE_KEYS - rows.visible_keys(0, rows.count).start // TILE_KEYS
        return (
            self._entries
            + (column * self._panels + panel.start // self._problem.tiling.panel_rows) * _ENTRY_SIZE
        )

    def visible_part(self, rows: Rows, panel: Span, tile: Tile) -> Visible:
        if tile.indices is not None:
            return Visible(tile.lines, True, True)
        lines = rows.visible_keys(*panel).relative_to(tile.first_key, TILE_KEYS)
        if not self._is_stored:
            return Visible(lines)
        fields = [Variable(0) for _ in range(_ENTRY_SIZE)]
        with when(lines.has_any):
            entry = self._entry(rows, panel, tile)
            for index, field in enumerate(fields):
                field.value = entry[index].to(I64)
        start, stop, is_biased, is_partial = (field.value for field in fields)
        return Visible(Span(start, stop), is_biased != 0, is_partial != 0)

    def visible_lines(self, rows: Rows, tile: Tile) -> Span:
        """The union over all panels."""
        if not self._is_stored:
            return tile.lines
        start, stop = Variable(TILE_KEYS), Variable(0)
        for panel in self.panels(rows):
            lines = self.visible_part(rows, panel, tile).lines
            with when(lines.has_any):
                start.value, stop.value = minimum(start.value, lines.start), maximum(stop.value, lines.stop)
        return Span(start.value, stop.value)


def _is_skipping_safe(
    rows: Rows, queries: Callable[[Number], Buffer], cache: KVCache, row_max: Buffer
) -> Value:
    """Whether skipping was safe, by the bound |score| <= sum(|q|) * max(|k|). False if there is a NaN."""
    problem, zero = rows.problem, ir.constant(0, rows.problem.vector)
    query_norm, key_norm = Variable(zero), Variable(zero)
    for row in row_max.columns(rows.count):
        q, abs_sum = queries(row), Variable(where(row_max[row] > _MIN_ROW_MAX, zero, math.inf))
        for channel in loop(0, problem.dim):
            abs_sum.value += abs(q[channel, 0])
        query_norm.value = _max_or_nan(query_norm.value, abs(abs_sum.value))
    for tile in tiles(rows.visible_keys(0, rows.count)):
        with when(tile.lines.has_any):
            cache.locate(tile, tile.lines)
            for line in loop(*tile.lines):
                for channel, count in ir.chunks(problem.dim, problem.lanes):
                    key_norm.value = _max_or_nan(
                        key_norm.value, abs(cache.keys.line(line).read(channel, count))
                    )
    query_bound, key_bound = (
        lanes.reduced([each.value], _max_or_nan).lane(0) for each in (query_norm, key_norm)
    )
    return query_bound * key_bound <= _MAX_SCORE


def _max_or_nan(first: Value, second: Value) -> Value:
    """The maximum of non-negative floats, keeping NaN: as integers their bits are ordered, NaN above infinity."""
    integer = ir.Type(f"i{first.type.bits}")
    return maximum(first.view(integer), second.view(integer)).view(first.type)
