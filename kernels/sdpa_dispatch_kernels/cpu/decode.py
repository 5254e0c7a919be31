"""The decode kernel: a few query rows against many keys, which are read once and in place.

So few rows would not fill the lanes, so the matmuls put channels in the lanes, and the softmax puts keys there.
"""

import math
from collections.abc import Iterator

from . import decode_matmul, dropout, softmax
from .functions import modified, report, scope_of
from .keys import SPARE_LINES, KVCache, KVTensor, Tile, indexed_tiles, tiles
from .mask import Masks
from .problem import Problem, Sequence, Span
from .rows import Rows, block_span, count_blocks
from .schedule import Kernel, Task, Work
from .splits import Partials, count_splits, partial_bytes, split_range
from .variant import CPU_MAX_DECODE_Q_LEN, DECODE_BLOCK_ROWS, TILE_KEYS
from .vector import elementary, ir, lanes
from .vector.ir import I32, Value, Variable, loop, maximum, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch


def _emit(problem: Problem, scratch: Scratch, dynamic_scratch: Pointer, tasks: Iterator[Task]) -> None:
    queries = scratch.allocate(problem.acc_type, ir.round_up(problem.dim, problem.lanes), DECODE_BLOCK_ROWS)
    # A matmul may write past the last key, and rows stay aligned to the widest vector.
    scores = scratch.allocate(problem.acc_type, TILE_KEYS + 2 * SPARE_LINES, DECODE_BLOCK_ROWS)
    for task in tasks:
        rows = _rows_of(problem, scratch, task)
        cache, masks = KVCache(rows, scratch), Masks(rows, scratch, DECODE_BLOCK_ROWS)
        # Threads that share a unit start on its longest splits.
        split = where(task.is_split, task.work.chunks - 1 - task.chunk, task.chunk)
        partials = Partials(rows, task.slot, split)

        rows.load(queries, problem.tensor("query"), problem.dim, Span(0, rows.count), problem.scale)
        partials.clear()
        for tile, keys_after in _tiles_of_split(rows, scratch, split):
            tile = tile._replace(lines=masks.scan(Span(0, rows.count), tile)[0].lines)
            with when(tile.lines.has_any):
                start, stop = tile.lines
                cache.locate(
                    tile, Span(start, stop + minimum(keys_after, decode_matmul.lookahead(cache.values)))
                )
                next_keys = cache.keys.addresses(where(keys_after > 0, stop, start))
                decode_matmul.multiply(
                    scores, queries, rows, cache.keys, tile.lines, cache.values.addresses(start)
                )
                _softmax_step(scores, partials, rows, cache, masks, tile, scratch)
                decode_matmul.accumulate(partials.acc, scores, rows, cache.values, tile.lines, next_keys)

        with when(task.is_last_to_finish()):
            every_split = Partials(rows, task.slot)
            every_split.merge(task.work.chunks)
            every_split.store(scratch)


def _work(problem: Problem, sequence: Sequence) -> Work:
    """A unit is a block of rows of one or several KV heads, and its chunks are the KV splits."""
    has_key_indices = problem.variant.has_key_indices
    heads, splits = _heads_per_task(problem, sequence), count_splits(_split_domain(problem, sequence))
    rows = minimum(problem.group * (1 if has_key_indices else sequence.rows), DECODE_BLOCK_ROWS)
    units = ir.ceil_div(problem.kv_heads, heads) * count_blocks(problem, sequence, DECODE_BLOCK_ROWS)
    return Work(
        units=where((sequence.rows <= CPU_MAX_DECODE_Q_LEN) | has_key_indices, units, 0),
        chunks=splits,
        rows=rows,
        kv_heads=heads,
        slot_bytes=splits * heads * rows * partial_bytes(problem),
    )


def _split_domain(problem: Problem, sequence: Sequence) -> Span:
    """The range that is split: the visible keys, or the positions in `key_indices`."""
    if problem.variant.has_key_indices:
        return Span(0, problem.integer("table_width"))
    return problem.all_visible_keys(sequence)


def _heads_per_task(problem: Problem, sequence: Sequence) -> Value:
    """How many KV heads one task takes. Several read a token-major cache in memory order, and share the setup
    cost on a short one."""
    if problem.variant.has_key_indices:
        return ir.constant(1)
    _, head_stride, token_stride, _ = problem.tensor("key").strides
    pays = (head_stride < token_stride) | (sequence.keys <= TILE_KEYS)
    fitting = where(pays, DECODE_BLOCK_ROWS // maximum(sequence.rows * problem.group, 1), 1)
    splits = problem.batches * problem.kv_heads * count_splits(_split_domain(problem, sequence))
    most = ir.clamp(minimum(fitting, splits // problem.integer("threads")), 1, problem.kv_heads)
    return ir.ceil_div(problem.kv_heads, ir.ceil_div(problem.kv_heads, most))


def _rows_of(problem: Problem, scratch: Scratch, task: Task) -> Rows:
    blocks = count_blocks(problem, task.sequence, DECODE_BLOCK_ROWS)
    span = block_span(problem, task.sequence, DECODE_BLOCK_ROWS, task.unit % blocks)
    first_head = task.unit // blocks * task.work.kv_heads
    heads = minimum(task.work.kv_heads, problem.kv_heads - first_head)
    return Rows(problem, scratch, DECODE_BLOCK_ROWS, task.sequence, first_head, span, heads)


def _tiles_of_split(rows: Rows, scratch: Scratch, split: Value) -> Iterator[tuple[Tile, Value]]:
    """Each tile with the number of visible keys after it, which may be prefetched."""
    positions = _split_domain(rows.problem, rows.sequence)
    split_keys = split_range(positions, split)
    if rows.problem.variant.has_key_indices:
        for tile in indexed_tiles(rows, scratch, split_keys, rows.visible_keys(0, 1)):
            yield tile, ir.constant(0)
    else:
        for tile in tiles(split_keys, split_keys.start):
            yield tile, maximum(positions.stop - tile.first_key - TILE_KEYS, 0)


def _softmax_step(
    scores: Buffer,
    partials: Partials,
    rows: Rows,
    cache: KVCache,
    masks: Masks,
    tile: Tile,
    scratch: Scratch,
) -> None:
    """Turns scores into probabilities relative to the new row_max, and rescales the accumulators to it."""
    problem, size = rows.problem, rows.problem.lanes
    vectors = Span(tile.lines.start - tile.lines.start % size, tile.lines.stop)
    for head in loop(0, rows.kv_heads):
        key_scales = _deferred_scales(cache.keys.of_head(head), tile, scratch)
        value_scales = _deferred_scales(cache.values.of_head(head), tile, scratch)
        for row in loop(*rows.of_kv_head(head)):
            row_scores, old_max = scores.at(row, 0), partials.row_max[row, 0]
            running_max = Variable(old_max)
            for line, score in _modified_scores(
                row_scores, vectors, rows, row, tile, masks, key_scales, scratch
            ):
                row_scores[line] = score
                running_max.value = maximum(score, running_max.value)
            partials.row_max[row, 0] = new_max = lanes.reduced([running_max.value], maximum)

            safe_max = softmax.safe_row_max(new_max)
            rescale = elementary.exp(old_max - safe_max)
            for column in partials.acc.columns(problem.value_dim):
                partials.acc[row, column] *= rescale
            running_sum = Variable(partials.row_sum[row, 0] * rescale)
            dropped = dropout.of_rows(problem, rows.row_hashes.scalar(row), rows.key_seeds.scalar(row))
            for line in loop(*vectors, size):
                prob = elementary.exp(row_scores[line] - safe_max)
                running_sum.value += prob
                (prob,) = dropped(tile.keys(line, size), prob)
                row_scores[line] = prob if value_scales is None else prob * value_scales[line]
            partials.row_sum[row, 0] = running_sum.value


def _modified_scores(
    qk: Buffer,
    vectors: Span,
    rows: Rows,
    row: Value,
    tile: Tile,
    masks: Masks,
    key_scales: Buffer | None,
    scratch: Scratch,
) -> Iterator[tuple[Value, Value]]:
    """Each vector of a row's scores after all that `Panel.modify` does, with its first line."""
    problem, size, visible = rows.problem, rows.problem.lanes, tile.lines
    bias = scratch.allocate(problem.acc_type, TILE_KEYS)
    if masks.tensor is not None:
        masks.tensor.load_bias(bias, row, tile)
    if tile.indices is None:  # Key indices have already been filtered by the window.
        band = rows.visible_keys(row, row + 1).relative_to(tile.first_key, TILE_KEYS)
        visible = Span(maximum(band.start, visible.start), minimum(band.stop, visible.stop))
    before, after = (ir.splat(each.to(I32), size) for each in (ir.as_value(visible.start - 1), visible.stop))
    position, numbers = rows.position(row), Variable(ir.constants(range(size)) + vectors.start)
    scope = None if problem.variant.score_mod is None else scope_of(rows, "score_mod", row, 1)
    for line in loop(*vectors, size):
        is_visible, faults = (numbers.value > before) & (numbers.value < after), []
        score = qk[line] if key_scales is None else qk[line] * key_scales[line]
        if problem.variant.has_softcap:
            score = elementary.tanh(score * problem.inverse_softcap) * problem.softcap
        if problem.variant.has_alibi:
            score = softmax.with_alibi(score, rows.slopes.scalar(row), tile.keys(line, size) - position)
        if scope is not None:
            score, is_fault = modified(rows, scope, where(is_visible, tile.keys(line, size), 0), score)
            faults += [] if is_fault is None else [is_fault]
        if masks.tensor is not None:
            score = softmax.with_bias(score, bias[line])
        if masks.functions is not None:
            is_visible &= masks.functions.allowed.along_keys(row, line)
            faults.append(masks.functions.faults.along_keys(row, line))
        score = where(is_visible, score, -math.inf)
        for is_fault in faults:
            report(rows, is_fault & (score != -math.inf))
        yield line, score
        numbers.value += size


def _deferred_scales(kv: KVTensor, tile: Tile, scratch: Scratch) -> Buffer | None:
    """Each key's quantisation scale, if the matmuls leave it out."""
    if not kv.may_defer_scale:
        return None
    scales = scratch.allocate(kv.problem.acc_type, TILE_KEYS + SPARE_LINES)
    for first in loop(*tile.lines, SPARE_LINES):
        for line in range(SPARE_LINES):
            scales[first + line] = kv.line(first + line).scale
    return scales


KERNEL = Kernel(_work, _emit)
