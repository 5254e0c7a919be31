"""The forward pass. Each warpgroup owns 64 rows, and computes one tile's softmax while the tensor cores multiply
the previous tile's weights with V."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)

from ..common.arguments import Sizes, Value, reveal_sizes
from ..common.memory import row_number
from ..common.scores import LN_2, LOG2_E, NEGATIVE_INFINITY
from ..common.tile_ranges import BandRange, band_tile, keys_in_band
from ..common.validity import has_valid_lengths, nan_unless
from .arguments import Inputs, Problem
from .band import keys_seen
from .copies import Ring, allocate_tiles, fill, make_ring, pin_arithmetic, release, start_store, take
from .jobs import RowJob, forward_job, forward_job_count, key_and_value_rows, query_rows, tile_at
from .products import (
    FIRST,
    GROUP_ROWS,
    SECOND,
    THIRD,
    await_turn,
    begin_turns,
    end_turns,
    pack_pairs,
    pass_turn,
    product_layout,
    row_numbers,
    scale_rows,
    start_dots,
    unpack_operand,
    zero_product,
)
from .scores import to_scores


class Rings(NamedTuple):
    q: Ring  # a stage for each warpgroup
    k: Ring
    v: Ring


class Outputs(NamedTuple):
    out: Value
    staging: Value
    lse: Value
    stats: Value


class Softmax(NamedTuple):
    """For each row: its largest score so far, and the sum of its weights relative to that."""

    top: Value
    total: Value
    decay: Value  # what the last tile did to the weights before it


class Progress(NamedTuple):
    softmax: Softmax
    weights: Value  # of the last tile, packed, and not yet multiplied with V
    weighted: Value
    count: Value  # that tile's number in the rings


@gluon.jit
def forward_walk(problem: Problem, job: RowJob, config: gl.constexpr) -> BandRange:
    """The pipeline starts on a boundary tile, so each job gets one, even if its rows see no key."""
    walk = keys_in_band(problem, job, config)
    full = gl.where(walk.boundary == 0, gl.maximum(walk.full - 1, 0), walk.full)
    return BandRange(full, gl.maximum(walk.boundary, 1), walk.first, walk.first_full)


@gluon.jit
def load(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    rings: Rings,
    problem: Problem,
    config: gl.constexpr,
) -> None:
    """K runs one tile ahead of V, as the warpgroups use them."""
    jobs_done = 0
    count = 0
    for number in range(forward_job_count(problem, config)):
        job = forward_job(number, problem, config)
        if job.first_row < job.sequence.queries:
            walk = forward_walk(problem, job, config)
            keys, values = key_and_value_rows(problem, job.sequence, job.head // problem.sizes.group)
            first_key = tile_at(walk, 0) * config.tile_keys
            fill(rings.k, count, k, keys, first_key)
            for group in gl.static_range(config.groups):
                first_row = job.first_row + group * GROUP_ROWS
                fill(
                    rings.q,
                    jobs_done * config.groups + group,
                    q,
                    query_rows(job.sequence, job.head),
                    first_row,
                )
            for turn in range(1, walk.boundary + walk.full):
                next_key = tile_at(walk, turn) * config.tile_keys
                fill(rings.k, count + 1, k, keys, next_key)
                fill(rings.v, count, v, values, first_key)
                first_key = next_key
                count += 1
            fill(rings.v, count, v, values, first_key)
            count += 1
            jobs_done += 1


@gluon.jit
def softmax_step(
    before: Softmax,
    dots: gl.tensor,
    job: RowJob,
    tile: gl.tensor,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
    BOUNDARY: gl.constexpr,
) -> tuple[Softmax, gl.tensor]:
    scores = to_scores(dots, problem, config)
    if BOUNDARY:
        seen = keys_seen(problem, job.sequence, job.first_row + GROUP * GROUP_ROWS, tile, config)
        scores = gl.where(seen, scores, NEGATIVE_INFINITY)
    top = gl.maximum(before.top, gl.max(scores, 1))
    origin, unit = finite_top(top), problem.inputs.score_unit
    # One fused multiply-add would be quicker, but only this gives the top a weight of exactly 1 at any size.
    weights = gl.exp2((scores - origin[:, None]) * unit)
    decay = gl.exp2((before.top - origin) * unit)
    return Softmax(top, gl.fma(before.total, decay, gl.sum(weights, 1)), decay), weights


@gluon.jit
def finite_top(top: gl.tensor) -> gl.tensor:
    return gl.where(top == NEGATIVE_INFINITY, 0.0, top)


@gluon.jit
def first_step(
    q: gl.shared_memory_descriptor,
    count: gl.tensor,
    rings: Rings,
    job: RowJob,
    tile: gl.tensor,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Progress:
    dots = warpgroup_mma_wait(0, deps=[start_dots(q, take(rings.k, count))])
    release(rings.k, count)
    zeros = gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, product_layout(config.tile_keys)))
    nothing = Softmax(zeros + NEGATIVE_INFINITY, zeros, zeros)
    softmax, weights = softmax_step(nothing, dots, job, tile, problem, GROUP, config, True)
    return Progress(softmax, pack_pairs(weights, q.dtype), zero_product(config.width), count)


@gluon.jit
def start_weighing(
    progress: Progress, rounded: gl.tensor, rings: Rings, config: gl.constexpr
) -> warpgroup_mma_accumulator:
    weighted = progress.weighted
    if config.late_rescale:
        weighted = scale_rows(weighted, progress.softmax.decay)
    return warpgroup_mma(rounded, take(rings.v, progress.count), weighted, is_async=True)


@gluon.jit
def next_step(
    progress: Progress,
    q: gl.shared_memory_descriptor,
    rings: Rings,
    job: RowJob,
    tile: gl.tensor,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
    BOUNDARY: gl.constexpr,
) -> Progress:
    count = progress.count
    rounded = unpack_operand(progress.weights, rings.v.tiles, config.width)
    k = take(rings.k, count + 1)
    await_turn(GROUP, config)
    dots = start_dots(q, k)
    weighted = start_weighing(progress, rounded, rings, config)
    pass_turn(GROUP, config)

    dots = warpgroup_mma_wait(1, deps=[dots])
    release(rings.k, count + 1)
    softmax, weights = softmax_step(progress.softmax, dots, job, tile, problem, GROUP, config, BOUNDARY)
    pin_arithmetic(rings.v, count)

    weighted, _ = warpgroup_mma_wait(0, deps=[weighted, rounded])
    release(rings.v, count)
    if not config.late_rescale:
        weighted = scale_rows(weighted, softmax.decay)
    return Progress(softmax, pack_pairs(weights, q.dtype), weighted, count + 1)


@gluon.jit
def normalise(
    softmax: Softmax, outputs: Outputs, job: RowJob, rows: gl.tensor, problem: Problem
) -> gl.tensor:
    """Stores each row's lse and stats, and returns the factor on its weighted values."""
    sequence, unit = job.sequence, problem.inputs.score_unit
    top = softmax.top * unit * LN_2
    total = softmax.total + nan_unless(has_valid_lengths(problem, sequence))
    if problem.inputs.sinks is None:
        lse = gl.fma(softmax.top, unit, gl.log2(total)) * LN_2
        total = gl.where(total == 0.0, 1.0, total)
        factor = 1.0 / total
    else:
        # A sink is a key with no value. It joins in base e, where finfo.min does not overflow, and may be infinite.
        sink = gl.load(problem.inputs.sinks + job.head).to(gl.float32)
        top_of_keys, top = top, gl.maximum(top, sink)
        decay = gl.exp2((top_of_keys - finite_top(top)) * LOG2_E)
        total = gl.fma(total, decay, gl.where(sink == top, 1.0, gl.exp2((sink - top) * LOG2_E)))
        lse = gl.fma(gl.log2(total), LN_2, top)
        factor = decay / total
    if outputs.lse is not None:
        row, present = row_number(problem, sequence.query_slot, job.head, rows), rows < sequence.queries
        gl.store(outputs.lse + row, lse, present)
        gl.store(outputs.stats + 2 * row, finite_top(top), present)
        gl.store(outputs.stats + 2 * row + 1, gl.log2(total), present)
    return factor


@gluon.jit
def last_step(
    progress: Progress,
    rings: Rings,
    outputs: Outputs,
    job: RowJob,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    rounded = unpack_operand(progress.weights, rings.v.tiles, config.width)
    weighted = start_weighing(progress, rounded, rings, config)
    sequence, first_row = job.sequence, job.first_row + GROUP * GROUP_ROWS
    factor = normalise(progress.softmax, outputs, job, row_numbers(first_row, config.tile_keys), problem)
    tma.store_wait(0)  # the previous job's
    weighted, _ = warpgroup_mma_wait(0, deps=[weighted, rounded])
    release(rings.v, progress.count)
    staging = outputs.staging.index(GROUP)
    start_store(scale_rows(weighted, factor), staging, outputs.out, query_rows(sequence, job.head), first_row)


@gluon.jit
def attend(
    rings: Rings, outputs: Outputs, problem: Problem, GROUP: gl.constexpr, config: gl.constexpr
) -> None:
    begin_turns(GROUP, config)
    jobs_done = 0
    count = 0
    for number in range(forward_job_count(problem, config)):
        job = forward_job(number, problem, config)
        if job.first_row < job.sequence.queries:
            walk = forward_walk(problem, job, config)
            q = take(rings.q, jobs_done * config.groups + GROUP)
            progress = first_step(q, count, rings, job, band_tile(walk, 0, True), problem, GROUP, config)
            if config.has_left or config.has_right:
                for turn in range(1, walk.boundary):
                    tile = band_tile(walk, turn, True)
                    progress = next_step(progress, q, rings, job, tile, problem, GROUP, config, True)
            for turn in range(walk.full):
                tile = band_tile(walk, turn, False)
                progress = next_step(progress, q, rings, job, tile, problem, GROUP, config, False)
            if not config.output_replaces_queries:
                release(rings.q, GROUP)
            last_step(progress, rings, outputs, job, problem, GROUP, config)
            if config.output_replaces_queries:
                tma.store_wait(0)
                release(rings.q, GROUP)
            count = progress.count + 1
            jobs_done += 1
    tma.store_wait(0)
    end_turns(GROUP, config)


@gluon.jit
def hopper_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    lse: gl.tensor,
    stats: gl.tensor,
    inputs: Inputs,
    sizes: Sizes,
    config: gl.constexpr,
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes))
    rings = Rings(
        make_ring(q, config.groups, 1),
        make_ring(k, config.stages, config.groups),
        make_ring(v, config.stages, config.groups),
    )
    fence_async_shared()
    if config.output_replaces_queries:
        outputs = Outputs(out, rings.q.tiles, lse, stats)
    else:
        outputs = Outputs(out, allocate_tiles(out, config.groups), lse, stats)
    # The lists give the warps and the registers of each partition but the first, which gets what is left.
    if config.groups == 2:
        gl.warp_specialize(
            [
                (attend, (rings, outputs, problem, FIRST, config)),
                (attend, (rings, outputs, problem, SECOND, config)),
                (load, (q, k, v, rings, problem, config)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (attend, (rings, outputs, problem, FIRST, config)),
                (attend, (rings, outputs, problem, SECOND, config)),
                (attend, (rings, outputs, problem, THIRD, config)),
                (load, (q, k, v, rings, problem, config)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
