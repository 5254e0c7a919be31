"""The decode kernel: a few query rows on many keys, which are read once and where they lie.

So few rows would not fill the lanes. Here the products have channels in the lanes, and softmax has keys.
"""

import math
from collections.abc import Iterator

from . import bursts, dropout, softmax
from .keys import SPARE_LINES, Cache, Store, Tile, listed_tiles, tiles
from .mask import Mask
from .problem import Problem, Sequence, Span
from .rows import Rows, block_span, count_blocks
from .schedule import Job, Kernel, Work
from .splits import Partials, count_splits, partial_bytes, split_range
from .variant import DECODE_ROWS, MAX_DECODE_Q_LEN, TILE_KEYS
from .vector import elementary, ir, lanes
from .vector.ir import I32, Value, Variable, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch


def _run(problem: Problem, scratch: Scratch, memo: Pointer, jobs: Iterator[Job]) -> None:
    queries = scratch.take(problem.wide, ir.round_up(problem.dim, problem.lanes), DECODE_ROWS)
    # A product may write past the last key, and rows stay aligned to the widest vector.
    scores = scratch.take(problem.wide, TILE_KEYS + 2 * SPARE_LINES, DECODE_ROWS)
    for job in jobs:
        rows = _rows_of(problem, scratch, job)
        cache, mask = Cache(rows, scratch), Mask(rows, scratch) if problem.variant.mask_dtype else None
        # Threads that share a unit start on its longest splits.
        split = where(job.is_split, job.work.pieces - 1 - job.piece, job.piece)
        partials = Partials(rows, job.slot, split)

        rows.load(queries, problem.tensor("query"), problem.dim, Span(0, rows.count), problem.scale)
        partials.clear()
        for tile, keys_after in _tiles_of_split(rows, scratch, split):
            if mask is not None:
                tile = tile._replace(lines=mask.scan(Span(0, rows.count), tile)[0].lines)
            with when(tile.lines.has_any):
                start, stop = tile.lines
                cache.locate(tile, Span(start, stop + minimum(keys_after, bursts.lookahead(cache.values))))
                next_keys = cache.keys.addresses(where(keys_after > 0, stop, start))
                bursts.multiply(scores, queries, rows, cache.keys, tile.lines, cache.values.addresses(start))
                _softmax_step(scores, partials, rows, cache, mask, tile, scratch)
                bursts.accumulate(partials.outputs, scores, rows, cache.values, tile.lines, next_keys)

        with when(job.is_last_to_finish()):
            every_split = Partials(rows, job.slot)
            every_split.merge(job.work.pieces)
            every_split.store(scratch)


def _work(problem: Problem, sequence: Sequence) -> Work:
    """A unit is a block of rows of one or several KV heads, and its pieces are the splits."""
    is_listed = problem.variant.is_listed
    heads, splits = _heads_together(problem, sequence), count_splits(_places(problem, sequence))
    rows = minimum(problem.group * (1 if is_listed else sequence.rows), DECODE_ROWS)
    units = ir.ceil_div(problem.kv_heads, heads) * count_blocks(problem, sequence, DECODE_ROWS)
    return Work(
        units=where((sequence.rows <= MAX_DECODE_Q_LEN) | is_listed, units, 0),
        pieces=splits,
        rows=rows,
        kv_heads=heads,
        slot_bytes=splits * heads * rows * partial_bytes(problem),
    )


def _places(problem: Problem, sequence: Sequence) -> Span:
    """What is split: the visible keys, or the places in a list of them."""
    if problem.variant.is_listed:
        return Span(0, problem.integer("table_width"))
    return problem.all_visible_keys(sequence)


def _heads_together(problem: Problem, sequence: Sequence) -> Value:
    """Together, KV heads read a cache that is stored by token in its own order. On a short one they share a setup."""
    if problem.variant.is_listed:
        return ir.constant(1)
    _, head_stride, token_stride, _ = problem.tensor("key").strides
    pays = (head_stride < token_stride) | (sequence.keys <= TILE_KEYS)
    fitting = where(pays, DECODE_ROWS // maximum(sequence.rows * problem.group, 1), 1)
    splits = problem.batches * problem.kv_heads * count_splits(_places(problem, sequence))
    most = ir.clamp(minimum(fitting, splits // problem.integer("threads")), 1, problem.kv_heads)
    return ir.ceil_div(problem.kv_heads, ir.ceil_div(problem.kv_heads, most))


def _rows_of(problem: Problem, scratch: Scratch, job: Job) -> Rows:
    blocks = count_blocks(problem, job.sequence, DECODE_ROWS)
    span = block_span(problem, job.sequence, DECODE_ROWS, job.unit % blocks)
    first_head = job.unit // blocks * job.work.kv_heads
    heads = minimum(job.work.kv_heads, problem.kv_heads - first_head)
    return Rows(problem, scratch, DECODE_ROWS, job.sequence, first_head, span, heads)


def _tiles_of_split(rows: Rows, scratch: Scratch, split: Value) -> Iterator[tuple[Tile, Value]]:
    """Each with the number of visible keys after it, which may be prefetched."""
    places = _places(rows.problem, rows.sequence)
    own = split_range(places, split)
    if rows.problem.variant.is_listed:
        for tile in listed_tiles(rows, scratch, own, rows.visible_keys(0, 1)):
            yield tile, ir.constant(0)
    else:
        for tile in tiles(own, own.start):
            yield tile, maximum(places.stop - tile.first_key - TILE_KEYS, 0)


def _softmax_step(
    scores: Buffer,
    partials: Partials,
    rows: Rows,
    cache: Cache,
    mask: Mask | None,
    tile: Tile,
    scratch: Scratch,
) -> None:
    """Turns scores into weights relative to the new running maximum, and rescales the earlier sums to it."""
    problem, size = rows.problem, rows.problem.lanes
    vectors = Span(tile.lines.start - tile.lines.start % size, tile.lines.stop)
    for head in loop(0, rows.kv_heads):
        key_scales = _deferred_scales(cache.keys.of_head(head), tile, scratch)
        value_scales = _deferred_scales(cache.values.of_head(head), tile, scratch)
        for row in loop(*rows.of_kv_head(head)):
            own, old_max = scores.at(row, 0), partials.row_max[row, 0]
            highest = Variable(old_max)
            for line, score in _modified(own, vectors, rows, row, tile, mask, key_scales, scratch):
                own[line] = score
                highest.value = maximum(score, highest.value)
            partials.row_max[row, 0] = new_max = lanes.reduced([highest.value], maximum)

            origin = softmax.origin_of(new_max)
            rescale = elementary.exp(old_max - origin)
            for column in partials.outputs.columns(problem.value_dim):
                partials.outputs[row, column] *= rescale
            total = Variable(partials.row_sum[row, 0] * rescale)
            dropped = dropout.of_rows(problem, rows.row_words.scalar(row), rows.key_seeds.scalar(row))
            for line in loop(*vectors, size):
                weight = elementary.exp(own[line] - origin)
                total.value += weight
                (weight,) = dropped(tile.keys(line, size), weight)
                own[line] = weight if value_scales is None else weight * value_scales[line]
            partials.row_sum[row, 0] = total.value


def _modified(
    products: Buffer,
    vectors: Span,
    rows: Rows,
    row: Value,
    tile: Tile,
    mask: Mask | None,
    key_scales: Buffer | None,
    scratch: Scratch,
) -> Iterator[tuple[Value, Value]]:
    """Each vector of a row's scores after the soft cap, ALiBi, the mask and the band, with its first line."""
    problem, size, seen = rows.problem, rows.problem.lanes, tile.lines
    bias = scratch.take(problem.wide, TILE_KEYS)
    if mask is not None:
        mask.load_bias(bias, row, tile)
    if tile.listed is None:  # A list has been filtered by the band.
        band = rows.visible_keys(row, row + 1).relative_to(tile.first_key, TILE_KEYS)
        seen = Span(maximum(band.start, seen.start), minimum(band.stop, seen.stop))
    before, after = (ir.splat(each.to(I32), size) for each in (ir.as_value(seen.start - 1), seen.stop))
    position, numbers = rows.position(row), Variable(ir.constants(range(size)) + vectors.start)
    for line in loop(*vectors, size):
        score = products[line] if key_scales is None else products[line] * key_scales[line]
        if problem.variant.has_softcap:
            score = elementary.tanh(score * problem.inverse_softcap) * problem.softcap
        if problem.variant.has_alibi:
            score = softmax.with_alibi(score, rows.slopes.scalar(row), tile.keys(line, size) - position)
        if mask is not None:
            score = softmax.with_bias(score, bias[line])
        yield line, where((numbers.value > before) & (numbers.value < after), score, -math.inf)
        numbers.value += size


def _deferred_scales(store: Store, tile: Tile, scratch: Scratch) -> Buffer | None:
    """Each line's scale, if the products leave that out."""
    if not store.may_defer_scale:
        return None
    scales = scratch.take(store.problem.wide, TILE_KEYS + SPARE_LINES)
    for first in loop(*tile.lines, SPARE_LINES):
        for line in range(SPARE_LINES):
            scales[first + line] = store.line(first + line).scale
    return scales


KERNEL = Kernel(_work, _run)
