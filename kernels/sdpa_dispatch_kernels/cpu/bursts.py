"""Decode's two products, with channels in the lanes. They read K and V in place, in the order that memory serves best.

A burst is a few keys of one KV head. While one is multiplied, a later one is prefetched, line after line.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .keys import Store
from .problem import Span
from .product import Sums
from .rows import Rows
from .vector import ir, lanes
from .vector.ir import I64, Value, loop, maximum, minimum, where
from .vector.memory import Buffer, Pointer

_ROWS_AT_ONCE = 4
_UNROLLED_CHANNELS = 128
_UNROLLED_ARM_CHANNELS = 16  # In a longer body LLVM moves the loads so far ahead that they spill.


def _burst_keys(store: Store) -> int:
    return max(store.channels_in_cache_line // 2, 8)


def lookahead(store: Store) -> int:
    """The most keys past a tile whose addresses prefetching asks for."""
    return 2 * _burst_keys(store)


class _Step(NamedTuple):
    """A few rows of one KV head on one burst."""

    store: Store
    burst: Span
    first_row: Value
    height: int
    width: int  # the sums for each row that fit the registers
    upcoming: Pointer  # the addresses of the burst to prefetch


def _steps(rows: Rows, store: Store, lines: Span, afterwards: Pointer) -> Iterator[_Step]:
    """`afterwards` has the addresses of what will be read after these lines."""
    widths = (8, 4, 4, 2) if ir.target().registers < 32 else (8, 8, 4, 4)
    size = _burst_keys(store)
    for first in loop(lines.start - lines.start % size, lines.stop, size):
        burst = Span(maximum(first, lines.start), minimum(first + size, lines.stop))
        later = burst.start + where(rows.kv_heads == 1, 2 * size, size)
        beyond = afterwards + minimum(later - lines.stop, size)
        upcoming = Pointer(where(later < lines.stop, store.addresses(later).address, beyond.address), I64)
        for head in loop(0, rows.kv_heads):
            own = rows.of_kv_head(head)
            for row in loop(*own, _ROWS_AT_ONCE):
                for height in ir.cases(minimum(own.stop - row, _ROWS_AT_ONCE), range(_ROWS_AT_ONCE, 0, -1)):
                    yield _Step(store.of_head(head), burst, row, height, widths[height - 1], upcoming)


def multiply(
    scores: Buffer, queries: Buffer, rows: Rows, store: Store, lines: Span, afterwards: Pointer
) -> None:
    """scores[row, key] = queries[row, :] . keys[key, :]"""
    problem, size = rows.problem, rows.problem.lanes
    unrolled = _UNROLLED_ARM_CHANNELS if ir.target().is_arm else _UNROLLED_CHANNELS
    for keys, burst, first_row, height, width, upcoming in _steps(rows, store, lines, afterwards):
        own_queries = queries.at(first_row, 0)
        for first in loop(*burst, width):
            dots = Sums(problem.vector, height, width)
            own_keys = [keys.line(first + line) for line in range(width)]
            for start, channels in ir.chunks(problem.dim, unrolled):
                later_key = functools.cache(
                    lambda line: keys.line_at(upcoming + (first - burst.start) + line)
                )
                for offset in range(0, channels, size):
                    channel, count = start + offset, min(channels - offset, size)
                    for done in range(offset * width, (offset + count) * width):
                        if done % channels % keys.channels_in_cache_line == 0:
                            later_key(done // channels).prefetch(start + done % channels)
                    dots.add(
                        lambda row: own_queries[row, channel],
                        lambda line: own_keys[line].read(channel, count, keys.may_defer_scale),
                    )
            _store_totals(scores.at(first_row, first), [dot for _, _, dot in dots], width)


def _store_totals(scores: Buffer, dots: list[Value], width: int) -> None:
    """Each vector's lanes add up to one score. They come row by row, so many to a row."""
    run = min(width, scores.lanes)
    for start in range(0, len(dots), scores.lanes):
        own = dots[start : start + scores.lanes]
        totals = lanes.reduced(own)
        for lane in range(0, len(own), run):
            scores[divmod(start + lane, width)] = ir.shuffle(totals, totals, range(lane, lane + run))


def accumulate(
    outputs: Buffer, weights: Buffer, rows: Rows, store: Store, lines: Span, afterwards: Pointer
) -> None:
    """outputs[row, :] += weights[row, :] . values"""
    problem, size, dim = rows.problem, rows.problem.lanes, store.dim
    for values, burst, first_row, height, width, upcoming in _steps(rows, store, lines, afterwards):
        own_weights, own_outputs = weights.at(first_row, 0), outputs.at(first_row, 0)
        for start, channels in ir.chunks(dim, width * size):
            counts = [min(channels - offset, size) for offset in range(0, channels, size)]
            dots = Sums(problem.vector, height, len(counts))
            for line in loop(*burst):
                done = start * burst.length + (line - burst.start) * channels
                for offset in range(0, channels, values.channels_in_cache_line):
                    values.line_at(upcoming + (done + offset) // dim).prefetch((done + offset) % dim)
                value = values.line(line)
                dots.add(
                    lambda row: ir.splat(own_weights.scalar(row, line), size),
                    lambda column: value.read(start + column * size, counts[column], values.may_defer_scale),
                )
            for row, column, dot in dots:
                own_outputs[row, start + column * size] += dot
