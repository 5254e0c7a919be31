"""The decode kernel: a few query rows on many keys, which are read once and where they lie.

Too few rows would fill the lanes, so here products have channels in the lanes, and softmax has keys. The keys are cut
into splits that any thread may take, and whoever finishes last merges them.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from . import dropout, softmax
from .keys import SPARE_LINES, Cache, Store, Tile, listed_tiles, tiles
from .mask import Live, Mask
from .problem import Problem, Sequence, Span
from .product import Sums
from .rows import Rows, block_span, count_blocks
from .schedule import Job, Kernel, Work
from .variant import DECODE_ROWS, MAX_DECODE_Q_LEN, MIN_SPLIT_KEYS, TILE_KEYS
from .vector import elementary, ir, lanes
from .vector.ir import Number, Value, Variable, fma, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch

_ROWS_AT_ONCE = 4
_OCTAVE_BITS = 3  # Splits double in length after each 2**3 of them.


def _split_start(split: Value) -> Value:
    """It depends on nothing else, so neither the threads, the batch nor padding change a sum's order."""
    doublings = maximum((split >> _OCTAVE_BITS) - 1, 0)
    return (split - (doublings << _OCTAVE_BITS) << doublings) * MIN_SPLIT_KEYS


def _count_splits(keys: Value) -> Value:
    last = maximum(keys - 1, 0) // MIN_SPLIT_KEYS
    doublings = maximum(ir.bit_length(last) - 1 - _OCTAVE_BITS, 0)
    return (doublings << _OCTAVE_BITS) + (last >> doublings) + 1


def _places(problem: Problem, sequence: Sequence) -> Span:
    """What is split: the visible keys, or the places in a list of them."""
    return (
        Span(0, problem.integer("table_width"))
        if problem.variant.is_listed
        else problem.all_visible_keys(sequence)
    )


def _partial_columns(problem: Problem) -> int:
    """A split leaves each row its weighted values, then a vector of its maximum and one of its sums."""
    return ir.round_up(problem.value_dim, problem.lanes) + 2 * problem.lanes


def _heads_together(problem: Problem, sequence: Sequence) -> Value:
    """The KV heads of a unit. Several together read a cache that is stored by token in order, or share a setup."""
    if problem.variant.is_listed:
        return ir.constant(1)
    fitting = DECODE_ROWS // maximum(sequence.rows * problem.group, 1)
    _, head_stride, token_stride, _ = problem.tensor("key").strides
    fitting = where((head_stride < token_stride) | (sequence.keys <= TILE_KEYS), fitting, 1)
    splits = problem.batches * _count_splits(_places(problem, sequence).length)
    most = ir.clamp(
        minimum(fitting, problem.kv_heads * splits // problem.integer("threads")), 1, problem.kv_heads
    )
    return ir.ceil_div(problem.kv_heads, ir.ceil_div(problem.kv_heads, most))


def _work(problem: Problem, sequence: Sequence) -> Work:
    is_ours = (sequence.rows <= MAX_DECODE_Q_LEN) | problem.variant.is_listed
    heads, splits = _heads_together(problem, sequence), _count_splits(_places(problem, sequence).length)
    rows = minimum(problem.group * (1 if problem.variant.is_listed else sequence.rows), DECODE_ROWS)
    return Work(
        units=where(
            is_ours, ir.ceil_div(problem.kv_heads, heads) * count_blocks(problem, sequence, DECODE_ROWS), 0
        ),
        pieces=splits,
        rows=rows,
        kv_heads=heads,
        slot_bytes=splits * heads * rows * (_partial_columns(problem) * problem.wide.bits // 8),
    )


def _run(problem: Problem, scratch: Scratch, memo: Pointer, jobs: Iterator[Job]) -> None:
    for job in jobs:
        blocks, heads = count_blocks(problem, job.sequence, DECODE_ROWS), job.work.kv_heads
        span, kv_head = (
            block_span(problem, job.sequence, DECODE_ROWS, job.unit % blocks),
            job.unit // blocks * heads,
        )
        rows = Rows(
            problem,
            scratch,
            DECODE_ROWS,
            job.sequence,
            kv_head,
            span,
            minimum(heads, problem.kv_heads - kv_head),
        )
        cache, mask = Cache(rows, scratch), Mask(rows, scratch) if problem.variant.mask_dtype else None
        queries = scratch.take(problem.wide, ir.round_up(problem.dim, problem.lanes), DECODE_ROWS)
        scores = scratch.take(problem.wide, TILE_KEYS + 16, DECODE_ROWS)
        partials = Buffer(job.slot.view(problem.wide), _partial_columns(problem), problem.lanes)
        split = where(
            job.is_split, job.work.pieces - 1 - job.piece, job.piece
        )  # Threads start on the longest.
        own = partials.at(split * rows.count, 0)

        rows.load(queries, problem.tensor("query"), problem.dim, Span(0, rows.count), problem.scale)
        own.fill(0, rows.count, own.stride, 0)
        _row_max(own).fill(0, rows.count, problem.lanes, -math.inf)
        for tile, keys_after in _tiles_of_split(rows, scratch, split):
            live = Live(tile.lines) if mask is None else mask.scan(Span(0, rows.count), tile)[0]
            with when(live.lines.has_any):
                start, stop = live.lines
                cache.locate(tile, Span(start, stop + minimum(keys_after, 2 * _burst(cache.values))))
                _multiply(scores, queries, rows, cache.keys, live.lines, cache.values.addresses(start))
                _softmax_step(scores, own, rows, cache, mask, tile, live, scratch)
                next_keys = cache.keys.addresses(where(keys_after > 0, stop, start))
                _accumulate(own, scores, rows, cache.values, live.lines, next_keys)
        with when(job.is_last_to_finish()):
            _merge(partials, job.work.pieces, rows, scratch)


def _row_max(partials: Buffer) -> Buffer:
    return partials.at(partials.stride - 2 * partials.lanes)


def _row_sum(partials: Buffer) -> Buffer:
    return partials.at(partials.stride - partials.lanes)


def _tiles_of_split(rows: Rows, scratch: Scratch, split: Value) -> Iterator[tuple[Tile, Number]]:
    """Each with the number of keys after it that may be fetched ahead."""
    places = _places(rows.problem, rows.sequence)
    own = Span(
        places.start + _split_start(split), minimum(places.start + _split_start(split + 1), places.stop)
    )
    if rows.problem.variant.is_listed:
        return ((tile, ir.constant(0)) for tile in listed_tiles(rows, scratch, own, rows.visible_keys(0, 1)))
    return (
        (tile, ir.clamp(places.stop - tile.first_key - TILE_KEYS, 0, TILE_KEYS))
        for tile in tiles(own, own.start)
    )


def _burst(store: Store) -> int:
    """The keys of one KV head that are read before turning to the next."""
    return max(store.channels_in_cache_line // 2, 8)


class _Step(NamedTuple):
    """A few rows of one KV head on a burst of its keys."""

    store: Store
    lines: Span
    first_row: Value
    height: int
    width: int  # the sums for each row that fit the registers
    upcoming: Pointer  # the addresses of a later burst, which is fetched meanwhile, line after line


def _steps(rows: Rows, store: Store, lines: Span, afterwards: Pointer) -> Iterator[_Step]:
    """In the order that memory serves best. `afterwards` has the addresses of what follows the last burst."""
    widths, size = (8, 4, 4, 2) if ir.target().registers < 32 else (8, 8, 4, 4), _burst(store)
    for first in loop(lines.start - lines.start % size, lines.stop, size):
        burst = Span(maximum(first, lines.start), minimum(first + size, lines.stop))
        later = burst.start + where(rows.kv_heads == 1, 2 * size, size)
        upcoming = where(
            later < lines.stop,
            store.addresses(later).address,
            (afterwards + minimum(later - lines.stop, size)).address,
        )
        for head in loop(0, rows.kv_heads):
            stop = (head + 1) * rows.for_each_kv_head
            for first_row in loop(head * rows.for_each_kv_head, stop, _ROWS_AT_ONCE):
                for height in ir.cases(minimum(stop - first_row, _ROWS_AT_ONCE), range(_ROWS_AT_ONCE, 0, -1)):
                    yield _Step(
                        store.of_head(head),
                        burst,
                        first_row,
                        height,
                        widths[height - 1],
                        Pointer(upcoming, ir.I64),
                    )


def _multiply(
    scores: Buffer, queries: Buffer, rows: Rows, store: Store, lines: Span, afterwards: Pointer
) -> None:
    """scores[row, key] = queries[row, :] . keys[key, :]"""
    problem, size = rows.problem, rows.problem.lanes
    # In a longer body LLVM moves NEON's loads so far ahead that they spill.
    unrolled_channels = 16 if ir.target().is_arm else 128
    for keys, burst, first_row, height, width, upcoming in _steps(rows, store, lines, afterwards):
        own = queries.at(first_row, 0)
        for first in loop(*burst, width):
            dots, own_keys = (
                Sums(problem.vector, height, width),
                [keys.line(first + line) for line in range(width)],
            )
            for start, channels in ir.chunks(problem.dim, unrolled_channels):
                next_key = functools.cache(lambda line: keys.line_at(upcoming + (first - burst.start) + line))
                for offset in range(0, channels, size):
                    channel, count = start + offset, min(channels - offset, size)
                    for done in range(offset * width, (offset + count) * width):
                        if done % channels % keys.channels_in_cache_line == 0:
                            next_key(done // channels).prefetch(start + done % channels)
                    dots.add(
                        lambda row: own[row, channel],
                        lambda line: own_keys[line].read(channel, count, keys.may_defer_scale),
                    )
            flat, run = [dot for _, _, dot in dots], min(width, size)
            for start in range(0, len(flat), size):
                sums = lanes.reduced(flat[start : start + size])
                for at in range(start, min(start + size, len(flat)), run):
                    scores[first_row + at // width, first + at % width] = ir.shuffle(
                        sums, sums, range(at - start, at - start + run)
                    )


def _softmax_step(
    scores: Buffer,
    partials: Buffer,
    rows: Rows,
    cache: Cache,
    mask: Mask | None,
    tile: Tile,
    live: Live,
    scratch: Scratch,
) -> None:
    """Turns scores into weights relative to the new running maximum, and rescales the earlier sums to it."""
    problem, variant, size = rows.problem, rows.problem.variant, rows.problem.lanes
    (start, stop), tile = live.lines, tile._replace(lines=live.lines)
    bias = scratch.take(problem.wide, TILE_KEYS)
    row_max, row_sum = _row_max(partials), _row_sum(partials)

    first_line = start - start % size
    for row, key_scales, value_scales in _rows_with_scales(rows, cache, live.lines, scratch):
        if mask is not None:
            mask.load_bias(bias, row, tile)
        seen = (
            live.lines
            if tile.listed is not None
            else rows.visible_keys(row, row + 1).relative_to(tile.first_key, TILE_KEYS)
        )
        least, most = (
            ir.splat(each.to(ir.I32), size)
            for each in (maximum(seen.start, start) - 1, minimum(seen.stop, stop))
        )
        old_max, position = row_max[row, 0], rows.position(row)
        highest, numbers = Variable(old_max), Variable(ir.constants(range(size)) + first_line)
        for line in loop(first_line, stop, size):
            score = scores[row, line]
            if key_scales is not None:
                score *= key_scales[line]
            if variant.has_softcap:
                score = elementary.tanh(score * (1 / problem.real("softcap"))) * problem.real("softcap")
            if variant.has_alibi:
                score = softmax.with_alibi(score, rows.slopes.scalar(row), tile.keys(line, size) - position)
            if mask is not None:
                score = softmax.with_bias(score, bias[line])
            scores[row, line] = score = where(
                (numbers.value > least) & (numbers.value < most), score, -math.inf
            )
            highest.value = maximum(score, highest.value)
            numbers.value += size
        row_max[row, 0] = new_max = lanes.reduced([highest.value], maximum)
        origin = softmax.origin_of(new_max)
        factor = elementary.exp(old_max - origin)
        for column in partials.columns(problem.value_dim):
            partials[row, column] *= factor
        total = Variable(row_sum[row, 0] * factor)
        for line in loop(first_line, stop, size):
            weight = elementary.exp(scores[row, line] - origin)
            total.value += weight
            if variant.has_dropout:
                row_word, key_seed = rows.row_words.scalar(row), rows.key_seeds.scalar(row)
                is_kept = dropout.is_kept(
                    problem.integer("keep_from"), row_word, key_seed, tile.keys(line, size)
                )
                weight = where(is_kept, weight * problem.real("kept_factor"), 0)
            scores[row, line] = weight if value_scales is None else weight * value_scales[line]
        row_sum[row, 0] = total.value


def _rows_with_scales(
    rows: Rows, cache: Cache, lines: Span, scratch: Scratch
) -> Iterator[tuple[Value, Buffer | None, Buffer | None]]:
    """Each row, with the scales of its keys and of its values if the products leave those out."""

    def gathered(store: Store) -> Buffer | None:
        if not store.may_defer_scale:
            return None
        scales = scratch.take(rows.problem.wide, TILE_KEYS + SPARE_LINES)
        for first in loop(*lines, SPARE_LINES):
            for line in range(SPARE_LINES):
                scales[first + line] = store.line(first + line).scale
        return scales

    for head in loop(0, rows.kv_heads):
        key_scales, value_scales = gathered(cache.keys.of_head(head)), gathered(cache.values.of_head(head))
        for row in loop(head * rows.for_each_kv_head, (head + 1) * rows.for_each_kv_head):
            yield row, key_scales, value_scales


def _accumulate(
    sums: Buffer, weights: Buffer, rows: Rows, store: Store, lines: Span, afterwards: Pointer
) -> None:
    """sums[row, :] += weights[row, :] . values"""
    problem, size = rows.problem, rows.problem.lanes
    for values, burst, first_row, height, width, upcoming in _steps(rows, store, lines, afterwards):
        own, into = weights.at(first_row, 0), sums.at(first_row, 0)
        for start, channels in ir.chunks(problem.value_dim, width * size):
            dots = Sums(problem.vector, height, ir.ceil_div(channels, size))
            for line in loop(*burst):
                value, done = values.line(line), start * burst.length + (line - burst.start) * channels
                for offset in range(0, channels, values.channels_in_cache_line):
                    next_line, channel = (
                        (done + offset) // problem.value_dim,
                        (done + offset) % problem.value_dim,
                    )
                    values.line_at(upcoming + next_line).prefetch(channel)
                dots.add(
                    lambda row: ir.splat(own.scalar(row, line), size),
                    lambda column: value.read(
                        start + column * size, min(channels - column * size, size), values.may_defer_scale
                    ),
                )
            for row, column, dot in dots:
                into[row, start + column * size] += dot


def _merge(partials: Buffer, splits: Value, rows: Rows, scratch: Scratch) -> None:
    """Adds every split into the first, in order, and writes the results."""
    problem, row_max, row_sum = rows.problem, _row_max(partials), _row_sum(partials)
    maxima, sums, factors = (scratch.take(problem.wide, DECODE_ROWS) for _ in range(3))
    for row in loop(0, rows.count):
        for other in loop(row + rows.count, splits * rows.count, rows.count):
            new_max = maximum(row_max[other, 0], row_max[row, 0])
            own_factor, other_factor = (
                elementary.exp(row_max[each, 0] - softmax.origin_of(new_max)) for each in (row, other)
            )
            for column in partials.columns(partials.stride):
                partials[row, column] = fma(
                    partials[other, column], other_factor, partials[row, column] * own_factor
                )
            row_max[row, 0] = new_max
        maxima[row], sums[row] = row_max.scalar(row, 0), lanes.reduced([row_sum[row, 0]]).lane(0)
    for row in maxima.columns(rows.count):
        maxima[row], sums[row], factors[row] = softmax.Totals.of(maxima[row], sums[row], rows.sinks[row])
    for row in loop(0, rows.count):
        rows.store(problem.tensor("out"), problem.value_dim, row, partials.at(row, 0), factors.scalar(row))
    softmax.store_stats(rows, maxima, sums)


KERNEL = Kernel(_work, _run)
