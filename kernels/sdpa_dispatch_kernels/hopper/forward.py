"""The forward pass. Each consumer warpgroup owns 64 rows, and computes one tile's softmax while the tensor
cores compute the previous tile's PV."""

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

from ..common.arguments import Sizes, Value, decode_sizes
from ..common.memory import flat_row
from ..common.scores import LN_2, LOG2_E, NEGATIVE_INFINITY
from ..common.tile_ranges import BandRange, band_tile, keys_in_band
from ..common.validity import has_valid_lengths, nan_unless
from .arguments import Inputs, Problem
from .band import band_mask
from .pipeline import (
    Pipeline,
    allocate_tiles,
    consumer_release,
    consumer_wait,
    issue_store,
    make_pipeline,
    pin_arithmetic,
    producer_load,
)
from .scores import to_scores
from .tile_scheduler import (
    QueryWorkTile,
    count_forward_work,
    forward_work_tile,
    key_and_value_rows,
    query_rows,
    tile_at,
)
from .wgmma import (
    FIRST,
    SECOND,
    THIRD,
    WARPGROUP_ROWS,
    issue_mma_nt,
    mma_layout,
    pack_pairs,
    pingpong_arrive,
    pingpong_drain,
    pingpong_start,
    pingpong_wait,
    row_numbers,
    scale_rows,
    unpack_operand,
    zero_acc,
)


class Pipelines(NamedTuple):
    q: Pipeline  # a stage for each warpgroup
    k: Pipeline
    v: Pipeline


class Outputs(NamedTuple):
    out: Value
    staging: Value
    lse: Value
    stats: Value


class SoftmaxState(NamedTuple):
    """The online softmax's state for each row."""

    row_max: Value
    row_sum: Value
    rescale: Value  # the factor that the latest tile applies to the accumulator


class LoopState(NamedTuple):
    softmax: SoftmaxState
    probs: Value  # P of the latest tile, packed, and not yet multiplied with V
    acc: Value
    count: Value  # that tile's number in the pipelines


@gluon.jit
def forward_block_range(problem: Problem, work: QueryWorkTile, config: gl.constexpr) -> BandRange:
    """The prologue always masks, so every work tile gets a masked tile, even if its rows see no key."""
    block_range = keys_in_band(problem, work, config)
    full = gl.where(block_range.masked == 0, gl.maximum(block_range.full - 1, 0), block_range.full)
    return BandRange(full, gl.maximum(block_range.masked, 1), block_range.first, block_range.first_full)


@gluon.jit
def producer(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    pipelines: Pipelines,
    problem: Problem,
    config: gl.constexpr,
) -> None:
    """K runs one tile ahead of V, in the order that the consumers need them."""
    work_done = 0
    count = 0
    for work_index in range(count_forward_work(problem, config)):
        work = forward_work_tile(work_index, problem, config)
        if work.first_row < work.sequence.q_len:
            block_range = forward_block_range(problem, work, config)
            keys, values = key_and_value_rows(problem, work.sequence, work.head // problem.sizes.group_size)
            first_key = tile_at(block_range, 0) * config.tile_keys
            producer_load(pipelines.k, count, k, keys, first_key)
            for warpgroup in gl.static_range(config.warpgroups):
                first_row = work.first_row + warpgroup * WARPGROUP_ROWS
                producer_load(
                    pipelines.q,
                    work_done * config.warpgroups + warpgroup,
                    q,
                    query_rows(work.sequence, work.head),
                    first_row,
                )
            for index in range(1, block_range.masked + block_range.full):
                next_key = tile_at(block_range, index) * config.tile_keys
                producer_load(pipelines.k, count + 1, k, keys, next_key)
                producer_load(pipelines.v, count, v, values, first_key)
                first_key = next_key
                count += 1
            producer_load(pipelines.v, count, v, values, first_key)
            count += 1
            work_done += 1


@gluon.jit
def softmax_step(
    previous: SoftmaxState,
    qk: gl.tensor,
    work: QueryWorkTile,
    tile: gl.tensor,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
    MASKED: gl.constexpr,
) -> tuple[SoftmaxState, gl.tensor]:
    scores = to_scores(qk, problem, config)
    if MASKED:
        visible = band_mask(problem, work.sequence, work.first_row + WARPGROUP * WARPGROUP_ROWS, tile, config)
        scores = gl.where(visible, scores, NEGATIVE_INFINITY)
    row_max = gl.maximum(previous.row_max, gl.max(scores, 1))
    safe_max, logit_scale = safe_row_max(row_max), problem.inputs.logit_scale
    # One FMA would be faster, but only subtracting first gives the maximum exactly 1 at any magnitude.
    probs = gl.exp2((scores - safe_max[:, None]) * logit_scale)
    rescale = gl.exp2((previous.row_max - safe_max) * logit_scale)
    return SoftmaxState(row_max, gl.fma(previous.row_sum, rescale, gl.sum(probs, 1)), rescale), probs


@gluon.jit
def safe_row_max(row_max: gl.tensor) -> gl.tensor:
    return gl.where(row_max == NEGATIVE_INFINITY, 0.0, row_max)


@gluon.jit
def prologue(
    q: gl.shared_memory_descriptor,
    count: gl.tensor,
    pipelines: Pipelines,
    work: QueryWorkTile,
    tile: gl.tensor,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
) -> LoopState:
    qk = warpgroup_mma_wait(0, deps=[issue_mma_nt(q, consumer_wait(pipelines.k, count))])
    consumer_release(pipelines.k, count)
    zeros = gl.zeros([WARPGROUP_ROWS], gl.float32, gl.SliceLayout(1, mma_layout(config.tile_keys)))
    initial = SoftmaxState(zeros + NEGATIVE_INFINITY, zeros, zeros)
    softmax, probs = softmax_step(initial, qk, work, tile, problem, WARPGROUP, config, True)
    return LoopState(softmax, pack_pairs(probs, q.dtype), zero_acc(config.width), count)


@gluon.jit
def issue_pv_mma(
    state: LoopState, p_operand: gl.tensor, pipelines: Pipelines, config: gl.constexpr
) -> warpgroup_mma_accumulator:
    acc = state.acc
    if config.late_rescale:
        acc = scale_rows(acc, state.softmax.rescale)
    return warpgroup_mma(p_operand, consumer_wait(pipelines.v, state.count), acc, is_async=True)


@gluon.jit
def mainloop_step(
    state: LoopState,
    q: gl.shared_memory_descriptor,
    pipelines: Pipelines,
    work: QueryWorkTile,
    tile: gl.tensor,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
    MASKED: gl.constexpr,
) -> LoopState:
    count = state.count
    p_operand = unpack_operand(state.probs, pipelines.v.tiles, config.width)
    k = consumer_wait(pipelines.k, count + 1)
    pingpong_wait(WARPGROUP, config)
    qk = issue_mma_nt(q, k)
    acc = issue_pv_mma(state, p_operand, pipelines, config)
    pingpong_arrive(WARPGROUP, config)

    qk = warpgroup_mma_wait(1, deps=[qk])
    consumer_release(pipelines.k, count + 1)
    softmax, probs = softmax_step(state.softmax, qk, work, tile, problem, WARPGROUP, config, MASKED)
    pin_arithmetic(pipelines.v, count)

    acc, _ = warpgroup_mma_wait(0, deps=[acc, p_operand])
    consumer_release(pipelines.v, count)
    if not config.late_rescale:
        acc = scale_rows(acc, softmax.rescale)
    return LoopState(softmax, pack_pairs(probs, q.dtype), acc, count + 1)


@gluon.jit
def finalize_softmax(
    softmax: SoftmaxState, outputs: Outputs, work: QueryWorkTile, rows: gl.tensor, problem: Problem
) -> gl.tensor:
    """Stores each row's lse and stats, and returns the factor on its accumulator."""
    sequence, logit_scale = work.sequence, problem.inputs.logit_scale
    row_max = softmax.row_max * logit_scale * LN_2
    row_sum = softmax.row_sum + nan_unless(has_valid_lengths(problem, sequence))
    if problem.inputs.sinks is None:
        lse = gl.fma(softmax.row_max, logit_scale, gl.log2(row_sum)) * LN_2
        row_sum = gl.where(row_sum == 0.0, 1.0, row_sum)
        out_scale = 1.0 / row_sum
    else:
        # A sink acts as a key with a zero value. It may be infinite, and in base 2 finfo.min would overflow.
        sink = gl.load(problem.inputs.sinks + work.head).to(gl.float32)
        keys_max, row_max = row_max, gl.maximum(row_max, sink)
        rescale = gl.exp2((keys_max - safe_row_max(row_max)) * LOG2_E)
        row_sum = gl.fma(row_sum, rescale, gl.where(sink == row_max, 1.0, gl.exp2((sink - row_max) * LOG2_E)))
        lse = gl.fma(gl.log2(row_sum), LN_2, row_max)
        out_scale = rescale / row_sum
    if outputs.lse is not None:
        row, in_bounds = flat_row(problem, sequence.query_slot, work.head, rows), rows < sequence.q_len
        gl.store(outputs.lse + row, lse, in_bounds)
        gl.store(outputs.stats + 2 * row, safe_row_max(row_max), in_bounds)
        gl.store(outputs.stats + 2 * row + 1, gl.log2(row_sum), in_bounds)
    return out_scale


@gluon.jit
def epilogue(
    state: LoopState,
    pipelines: Pipelines,
    outputs: Outputs,
    work: QueryWorkTile,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    p_operand = unpack_operand(state.probs, pipelines.v.tiles, config.width)
    acc = issue_pv_mma(state, p_operand, pipelines, config)
    sequence, first_row = work.sequence, work.first_row + WARPGROUP * WARPGROUP_ROWS
    out_scale = finalize_softmax(
        state.softmax, outputs, work, row_numbers(first_row, config.tile_keys), problem
    )
    tma.store_wait(0)  # the previous work tile's
    acc, _ = warpgroup_mma_wait(0, deps=[acc, p_operand])
    consumer_release(pipelines.v, state.count)
    staging = outputs.staging.index(WARPGROUP)
    issue_store(scale_rows(acc, out_scale), staging, outputs.out, query_rows(sequence, work.head), first_row)


@gluon.jit
def consumer(
    pipelines: Pipelines, outputs: Outputs, problem: Problem, WARPGROUP: gl.constexpr, config: gl.constexpr
) -> None:
    pingpong_start(WARPGROUP, config)
    work_done = 0
    count = 0
    for work_index in range(count_forward_work(problem, config)):
        work = forward_work_tile(work_index, problem, config)
        if work.first_row < work.sequence.q_len:
            block_range = forward_block_range(problem, work, config)
            q = consumer_wait(pipelines.q, work_done * config.warpgroups + WARPGROUP)
            state = prologue(
                q, count, pipelines, work, band_tile(block_range, 0, True), problem, WARPGROUP, config
            )
            if config.has_left or config.has_right:
                for index in range(1, block_range.masked):
                    tile = band_tile(block_range, index, True)
                    state = mainloop_step(state, q, pipelines, work, tile, problem, WARPGROUP, config, True)
            for index in range(block_range.full):
                tile = band_tile(block_range, index, False)
                state = mainloop_step(state, q, pipelines, work, tile, problem, WARPGROUP, config, False)
            if not config.out_reuses_q:
                consumer_release(pipelines.q, WARPGROUP)
            epilogue(state, pipelines, outputs, work, problem, WARPGROUP, config)
            if config.out_reuses_q:
                tma.store_wait(0)
                consumer_release(pipelines.q, WARPGROUP)
            count = state.count + 1
            work_done += 1
    tma.store_wait(0)
    pingpong_drain(WARPGROUP, config)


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
    problem = Problem(inputs, decode_sizes(sizes))
    pipelines = Pipelines(
        make_pipeline(q, config.warpgroups, 1),
        make_pipeline(k, config.stages, config.warpgroups),
        make_pipeline(v, config.stages, config.warpgroups),
    )
    fence_async_shared()
    if config.out_reuses_q:
        outputs = Outputs(out, pipelines.q.tiles, lse, stats)
    else:
        outputs = Outputs(out, allocate_tiles(out, config.warpgroups), lse, stats)
    # The lists give the warps and the registers of each partition but the first, which gets what is left.
    if config.warpgroups == 2:
        gl.warp_specialize(
            [
                (consumer, (pipelines, outputs, problem, FIRST, config)),
                (consumer, (pipelines, outputs, problem, SECOND, config)),
                (producer, (q, k, v, pipelines, problem, config)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (pipelines, outputs, problem, FIRST, config)),
                (consumer, (pipelines, outputs, problem, SECOND, config)),
                (consumer, (pipelines, outputs, problem, THIRD, config)),
                (producer, (q, k, v, pipelines, problem, config)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
