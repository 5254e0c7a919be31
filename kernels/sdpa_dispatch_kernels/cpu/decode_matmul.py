"""Decode's two matmuls, with channels in the lanes. They read K and V in place, in memory order.

Keys are taken in small groups. While one group is multiplied, a later one is prefetched, a cache line at a
time.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .keys import KVTensor
from .microkernel import Accumulators
from .problem import Span
from .rows import Rows
from .vector import ir, lanes
from .vector.ir import I64, Value, loop, maximum, minimum, where
from .vector.memory import Buffer, Pointer

_ROWS_AT_ONCE = 4
_UNROLLED_CHANNELS = 128
_UNROLLED_ARM_CHANNELS = 16  # In a longer body LLVM moves the loads so far ahead that they spill.


def _group_keys(kv: KVTensor) -> int:
    return max(kv.channels_in_cache_line // 2, 8)


def lookahead(kv: KVTensor) -> int:
    """How many keys past a tile may be prefetched, and so need an address."""
    return 2 * _group_keys(kv)


class _Step(NamedTuple):
    """A few rows of one KV head, against one group of keys."""

    kv: KVTensor
    key_group: Span
    first_row: Value
    height: int
    width: int  # the accumulators per row that fit in registers
    prefetch_addresses: Pointer  # the addresses of the group to prefetch


def _steps(rows: Rows, kv: KVTensor, lines: Span, next_addresses: Pointer) -> Iterator[_Step]:
    """`next_addresses` has the addresses of what will be read after these lines."""
    widths = (8, 4, 4, 2) if ir.target().registers < 32 else (8, 8, 4, 4)
    size = _group_keys(kv)
    for first in loop(lines.start - lines.start % size, lines.stop, size):
        key_group = Span(maximum(first, lines.start), minimum(first + size, lines.stop))
        later = key_group.start + where(rows.kv_heads == 1, 2 * size, size)
        beyond = next_addresses + minimum(later - lines.stop, size)
        prefetch_addresses = Pointer(
            where(later < lines.stop, kv.addresses(later).address, beyond.address), I64
        )
        for head in loop(0, rows.kv_heads):
            head_rows = rows.of_kv_head(head)
            for row in loop(*head_rows, _ROWS_AT_ONCE):
                for height in ir.cases(
                    minimum(head_rows.stop - row, _ROWS_AT_ONCE), range(_ROWS_AT_ONCE, 0, -1)
                ):
                    yield _Step(
                        kv.of_head(head), key_group, row, height, widths[height - 1], prefetch_addresses
                    )


def multiply(
    scores: Buffer, queries: Buffer, rows: Rows, kv: KVTensor, lines: Span, next_addresses: Pointer
) -> None:
    """scores[row, key] = queries[row, :] . keys[key, :]"""
    problem, size = rows.problem, rows.problem.lanes
    unrolled = _UNROLLED_ARM_CHANNELS if ir.target().is_arm else _UNROLLED_CHANNELS
    for keys, key_group, first_row, height, width, prefetch_addresses in _steps(
        rows, kv, lines, next_addresses
    ):
        q_rows = queries.at(first_row, 0)
        for first in loop(*key_group, width):
            dots = Accumulators(problem.vector, height, width)
            k_rows = [keys.line(first + line) for line in range(width)]
            for start, channels in ir.chunks(problem.dim, unrolled):
                later_key = functools.cache(
                    lambda line: keys.line_at(prefetch_addresses + (first - key_group.start) + line)
                )
                for offset in range(0, channels, size):
                    channel, count = start + offset, min(channels - offset, size)
                    for done in range(offset * width, (offset + count) * width):
                        if done % channels % keys.channels_in_cache_line == 0:
                            later_key(done // channels).prefetch(start + done % channels)
                    dots.add(
                        lambda row: q_rows[row, channel],
                        lambda line: k_rows[line].read(channel, count, keys.may_defer_scale),
                    )
            _store_scores(scores.at(first_row, first), [dot for _, _, dot in dots], width)


def _store_scores(scores: Buffer, dots: list[Value], width: int) -> None:
    """Reduces each vector's lanes to one score. `dots` is row-major, with `width` vectors per row."""
    run = min(width, scores.lanes)
    for start in range(0, len(dots), scores.lanes):
        vectors = dots[start : start + scores.lanes]
        reduced_scores = lanes.reduced(vectors)
        for lane in range(0, len(vectors), run):
            scores[divmod(start + lane, width)] = ir.shuffle(
                reduced_scores, reduced_scores, range(lane, lane + run)
            )


def accumulate(
    acc: Buffer, probs: Buffer, rows: Rows, kv: KVTensor, lines: Span, next_addresses: Pointer
) -> None:
    """acc[row, :] += probs[row, :] . values"""
    problem, size, dim = rows.problem, rows.problem.lanes, kv.dim
    for values, key_group, first_row, height, width, prefetch_addresses in _steps(
        rows, kv, lines, next_addresses
    ):
        p_rows, acc_rows = probs.at(first_row, 0), acc.at(first_row, 0)
        for start, channels in ir.chunks(dim, width * size):
            counts = [min(channels - offset, size) for offset in range(0, channels, size)]
            dots = Accumulators(problem.vector, height, len(counts))
            for line in loop(*key_group):
                done = start * key_group.length + (line - key_group.start) * channels
                for offset in range(0, channels, values.channels_in_cache_line):
                    values.line_at(prefetch_addresses + (done + offset) // dim).prefetch(
                        (done + offset) % dim
                    )
                value = values.line(line)
                dots.add(
                    lambda row: ir.splat(p_rows.scalar(row, line), size),
                    lambda column: value.read(start + column * size, counts[column], values.may_defer_scale),
                )
            for row, column, dot in dots:
                acc_rows[row, start + column * size] += dot
