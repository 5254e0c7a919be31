"""The decode kernel: a few query rows on many keys, which are read once and where they lie.

Too few rows would fill the lanes, so here products have channels in the lanes, and softmax has keys. The keys are cut
into splits that any thread may take, and whoever finishes last merges them.
"""

import math
from collections.abc import Iterator

from . import dropout, softmax
from .keys import Cache, Store, Tile, listed_tiles, tiles
from .mask import Live, Mask
from .problem import Problem, Sequence, Span
from .product import product
from .rows import Rows, block_span, count_blocks
from .schedule import Job, Kernel, Work
from .variant import DECODE_ROWS, MAX_DECODE_Q_LEN, MIN_SPLIT_KEYS, TILE_KEYS
from .vector import elementary, ir, lanes
from .vector.ir import Number, Value, Variable, fma, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch

_ROWS_AT_ONCE = 4
_OCTAVE_BITS = 4  # Splits double in length after each 2**4 of them.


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


def _work(problem: Problem, sequence: Sequence) -> Work:
    is_ours = (sequence.rows <= MAX_DECODE_Q_LEN) | problem.variant.is_listed
    rows = minimum(problem.group * (1 if problem.variant.is_listed else sequence.rows), DECODE_ROWS)
    splits = _count_splits(_places(problem, sequence).length)
    return Work(
        units=where(is_ours, problem.kv_heads * count_blocks(problem, sequence, DECODE_ROWS), 0),
        pieces=splits,
        rows=rows,
        slot_bytes=splits * rows * (_partial_columns(problem) * problem.wide.bits // 8),
    )


def _run(problem: Problem, scratch: Scratch, memo: Pointer, jobs: Iterator[Job]) -> None:
    for job in jobs:
        blocks = count_blocks(problem, job.sequence, DECODE_ROWS)
        span = block_span(problem, job.sequence, DECODE_ROWS, job.unit % blocks)
        rows = Rows(problem, scratch, DECODE_ROWS, job.sequence, job.unit // blocks, span)
        cache, mask = Cache(rows, scratch), Mask(rows, scratch) if problem.variant.mask_dtype else None
        queries = scratch.take(problem.wide, ir.round_up(problem.dim, problem.lanes), DECODE_ROWS)
        scores = scratch.take(problem.wide, TILE_KEYS + 16, DECODE_ROWS)
        rescale = scratch.take(problem.wide, problem.lanes, DECODE_ROWS)
        partials = Buffer(job.slot.view(problem.wide), _partial_columns(problem), problem.lanes)
        own = partials.at(job.piece * rows.count, 0)

        rows.load(queries, problem.tensor("query"), problem.dim, Span(0, rows.count), problem.scale)
        own.fill(0, rows.count, own.stride, 0)
        _row_max(own).fill(0, rows.count, problem.lanes, -math.inf)
        for tile, lines_ahead in _tiles_of_split(rows, scratch, job.piece):
            live = Live(tile.lines) if mask is None else mask.scan(Span(0, rows.count), tile)[0]
            with when(live.lines.has_any):
                cache.locate(tile, Span(live.lines.start, live.lines.stop + lines_ahead))
                _multiply(scores, queries, cache, rows, live.lines)
                _softmax_step(scores, own, rescale, rows, cache, mask, tile, live, scratch)
                _accumulate(own, scores, rescale, cache, rows, live.lines, lines_ahead)
        with when(job.is_last_to_finish()):
            _merge(partials, job.pieces, rows, scratch)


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
        return ((tile, 0) for tile in listed_tiles(rows, scratch, own, rows.visible_keys(0, 1)))
    return (
        (tile, ir.clamp(places.stop - tile.first_key - TILE_KEYS, 0, TILE_KEYS))
        for tile in tiles(own, own.start)
    )


def _row_groups(rows: Rows) -> Iterator[tuple[Value, int, int]]:
    """The first row of each, its height, and the sums for each row that then fit the registers."""
    widths = (8, 4, 4, 2) if ir.target().registers < 32 else (8, 8, 4, 4)
    for first in loop(0, rows.count, _ROWS_AT_ONCE):
        for height in ir.cases(minimum(rows.count - first, _ROWS_AT_ONCE), range(_ROWS_AT_ONCE, 0, -1)):
            yield first, height, widths[height - 1]


def _prefetch(store: Store, line: Number, first: Number, channels: int) -> None:
    for channel in filter(store.starts_cache_line, range(channels)):
        store.pointer(line, first + channel).prefetch()


def _multiply(scores: Buffer, queries: Buffer, cache: Cache, rows: Rows, lines: Span) -> None:
    """scores[row, key] = queries[row, :] . keys[key, :]. Meanwhile it fetches the values."""
    problem, keys, size = rows.problem, cache.keys, rows.problem.lanes
    for first_row, height, width in _row_groups(rows):
        own = queries.at(first_row, 0)
        for first in loop(*lines, width):
            dots = [[Variable(ir.constant(0, problem.vector)) for _ in range(width)] for _ in range(height)]
            for first_channel, channels in ir.chunks(problem.dim, max(8 * size, 128)):
                for offset in range(0, channels, size):
                    channel, count = first_channel + offset, min(channels - offset, size)
                    row_vectors = [own[row, channel] for row in range(height)]
                    for line in range(width):
                        if cache.values.starts_cache_line(offset):
                            cache.values.pointer(first + line, channel).prefetch()
                        key = keys.read(first + line, channel, count, keys.may_defer_scale)
                        for row, query in enumerate(row_vectors):
                            dots[row][line].value = fma(query, key, dots[row][line].value)
            flat = [dot.value for row in dots for dot in row]
            run = min(width, size)
            for start in range(0, len(flat), size):
                sums = lanes.reduced(flat[start : start + size])
                for at in range(start, min(start + size, len(flat)), run):
                    place = first_row + at // width, first + at % width
                    scores[place] = ir.shuffle(sums, sums, range(at - start, at - start + run))


def _softmax_step(
    scores: Buffer,
    partials: Buffer,
    rescale: Buffer,
    rows: Rows,
    cache: Cache,
    mask: Mask | None,
    tile: Tile,
    live: Live,
    scratch: Scratch,
) -> None:
    """Turns scores into weights relative to the new running maximum. Earlier sums then need `rescale`."""
    problem, variant, size = rows.problem, rows.problem.variant, rows.problem.lanes
    (start, stop), tile = live.lines, tile._replace(lines=live.lines)
    key_scales, value_scales = (
        _deferred_scales(each, live.lines, problem, scratch) for each in (cache.keys, cache.values)
    )
    bias = scratch.take(problem.wide, TILE_KEYS)
    row_max, row_sum = _row_max(partials), _row_sum(partials)

    first_line = start - start % size
    for row in loop(0, rows.count):
        if mask is not None:
            mask.load_bias(bias, row, tile)
        seen = live.lines if tile.listed is not None else rows.visible_keys(row, row + 1).relative_to(tile.first_key, TILE_KEYS)
        least, most = (ir.splat(each.to(ir.I32), size) for each in (maximum(seen.start, start) - 1, minimum(seen.stop, stop)))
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
            scores[row, line] = score = where((numbers.value > least) & (numbers.value < most), score, -math.inf)
            highest.value = maximum(score, highest.value)
            numbers.value += size
        row_max[row, 0] = new_max = lanes.reduced([highest.value], maximum)
        origin = softmax.origin_of(new_max)
        rescale[row, 0] = factor = elementary.exp(old_max - origin)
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


def _deferred_scales(store: Store, lines: Span, problem: Problem, scratch: Scratch) -> Buffer | None:
    if not store.may_defer_scale:
        return None
    scales = scratch.take(problem.wide, TILE_KEYS)
    for line in loop(*lines):
        scales[line] = store.scale(line)
    return scales


def _accumulate(
    sums: Buffer, weights: Buffer, rescale: Buffer, cache: Cache, rows: Rows, lines: Span, lines_ahead: Number
) -> None:
    """sums[row, :] = sums[row, :] * rescale[row] + weights[row, :] . values. Meanwhile it fetches the next keys."""
    problem, values, size = rows.problem, cache.values, rows.problem.lanes
    for first_row, height, width in _row_groups(rows):
        own = weights.at(first_row, 0)
        for first, channels in ir.chunks(problem.value_dim, width * size):

            def read(line: Number, column: int) -> Value:
                if column == 0:
                    _prefetch(cache.keys, line + lines_ahead, first, channels)
                count = min(channels - column * size, size)
                return values.read(line, first + column * size, count, values.may_defer_scale)

            shape = height, ir.ceil_div(channels, size)
            for row, column, dot in product(problem.vector, shape, lines, own.scalar, read, unroll=1):
                place = first_row + row, first + column * size
                sums[place] = fma(sums[place], rescale[first_row + row, 0], dot)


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
