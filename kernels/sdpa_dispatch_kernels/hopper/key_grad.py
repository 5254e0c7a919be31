"""The backward pass for dK and dV. Each consumer warpgroup owns 64 keys, and is the only one to write them.

Scores are computed transposed, keys by rows, so that they feed the next matmuls from registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..common.arguments import Sizes, Value, decode_sizes
from ..common.scores import NEGATIVE_INFINITY
from ..common.tile_ranges import band_tile, rows_in_band
from .arguments import Inputs, Problem
from .band import transposed_band_mask
from .pipeline import (
    Pipeline,
    Rows,
    async_load,
    consumer_release,
    consumer_wait,
    issue_store,
    make_pipeline,
    producer_load,
    stage_of,
)
from .preprocess import DELTA, DP_SCALE, LSE, NUM_STATS, STATS_ROWS, lse_offset, row_stats_offset
from .scores import log_probs, times_softcap_grad, to_scores
from .tile_scheduler import KeyWorkTile, key_and_value_rows, program_key_work, query_rows, tile_at
from .wgmma import (
    FIRST,
    SECOND,
    WARPGROUP_ROWS,
    as_operand,
    issue_mma_nt,
    mma_layout,
    pingpong_arrive,
    pingpong_drain,
    pingpong_start,
    pingpong_wait,
    row_numbers,
    zero_acc,
)


class Descriptors(NamedTuple):
    q: Value
    k: Value
    v: Value
    grad_out: Value
    row_stats: Value


class Pipelines(NamedTuple):
    k: Pipeline  # a stage for each warpgroup
    v: Pipeline  # likewise
    q: Pipeline
    grad_out: Pipeline
    row_stats: Value  # loaded with Q, on Q's barriers


class LoopState(NamedTuple):
    dk: Value
    dv: Value
    count: Value  # the next tile's number in the pipelines


@gluon.jit
def producer(descriptors: Descriptors, pipelines: Pipelines, problem: Problem, config: gl.constexpr) -> None:
    USED: gl.constexpr = NUM_STATS - (problem.inputs.sinks is None)
    work = program_key_work(problem, config.tile_keys)
    sequence = work.sequence
    if work.first_key < sequence.stored_kv_len:
        keys, values = key_and_value_rows(problem, sequence, work.kv_head)
        for warpgroup in gl.static_range(config.warpgroups):
            producer_load(
                pipelines.k, warpgroup, descriptors.k, keys, work.first_key + warpgroup * WARPGROUP_ROWS
            )
            producer_load(
                pipelines.v, warpgroup, descriptors.v, values, work.first_key + warpgroup * WARPGROUP_ROWS
            )
        block_range = rows_in_band(problem, sequence, work.first_key, config)
        count = 0
        for head in range(
            work.kv_head * problem.sizes.group_size, (work.kv_head + 1) * problem.sizes.group_size
        ):
            rows, row_stats = query_rows(sequence, head), row_stats_offset(problem, sequence, head)
            for index in range(block_range.masked + block_range.full):
                first_row = tile_at(block_range, index) * config.tile_rows
                producer_load(
                    pipelines.q,
                    count,
                    descriptors.q,
                    rows,
                    first_row,
                    USED * descriptors.row_stats.block_type.nbytes,
                )
                stage, lse = stage_of(pipelines.q, count), row_stats + lse_offset(first_row)
                for stat in gl.static_range(USED):
                    target = pipelines.row_stats.index(stage * NUM_STATS + stat)
                    async_load(
                        descriptors.row_stats,
                        [lse + stat * STATS_ROWS],
                        pipelines.q.full.index(stage),
                        target,
                    )
                producer_load(pipelines.grad_out, count, descriptors.grad_out, rows, first_row)
                count += 1


@gluon.jit
def load_row_stat(
    pipelines: Pipelines, count: gl.tensor, STAT: gl.constexpr, config: gl.constexpr
) -> gl.tensor:
    ALONG_ROWS: gl.constexpr = gl.SliceLayout(0, mma_layout(config.tile_rows))
    return pipelines.row_stats.index(stage_of(pipelines.q, count) * NUM_STATS + STAT).load(ALONG_ROWS)[
        None, :
    ]


@gluon.jit
def step(
    state: LoopState,
    work: KeyWorkTile,
    pipelines: Pipelines,
    tile: gl.tensor,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
    MASKED: gl.constexpr,
) -> LoopState:
    count = state.count
    # Equal to WARPGROUP, but opaque. From a constant, sixteen addresses would be hoisted out of the loop and spill.
    kv_stage = WARPGROUP + (count >> 31)
    q = consumer_wait(pipelines.q, count)
    pingpong_wait(WARPGROUP, config)
    qk = issue_mma_nt(pipelines.k.tiles.index(kv_stage), q)
    grad_out = consumer_wait(pipelines.grad_out, count)
    dp = issue_mma_nt(pipelines.v.tiles.index(kv_stage), grad_out)
    pingpong_arrive(WARPGROUP, config)

    scores = to_scores(warpgroup_mma_wait(1, deps=[qk]), problem, config)
    exponents = log_probs(scores, load_row_stat(pipelines, count, LSE, config), problem)
    if MASKED:
        visible = transposed_band_mask(
            problem, work.sequence, work.first_key + WARPGROUP * WARPGROUP_ROWS, tile, config
        )
        exponents = gl.where(visible, exponents, NEGATIVE_INFINITY)
    probs = gl.exp2(exponents)
    p_operand = as_operand(probs, q.dtype, config.width)
    probs = times_softcap_grad(probs, scores, config)
    dv = warpgroup_mma(p_operand, grad_out, state.dv, is_async=True)

    dp = warpgroup_mma_wait(1, deps=[dp])
    if problem.inputs.sinks is not None:
        dp *= load_row_stat(pipelines, count, DP_SCALE, config)
    dp_minus_delta = dp - load_row_stat(pipelines, count, DELTA, config)
    ds = as_operand(probs * dp_minus_delta, q.dtype, config.width)
    dk = warpgroup_mma(ds, q, state.dk, is_async=True)
    dv, _ = warpgroup_mma_wait(1, deps=[dv, p_operand])
    consumer_release(pipelines.grad_out, count)
    dk, _ = warpgroup_mma_wait(0, deps=[dk, ds])
    consumer_release(pipelines.q, count)
    return LoopState(dk, dv, count + 1)


@gluon.jit
def consumer(
    pipelines: Pipelines,
    dk: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    work = program_key_work(problem, config.tile_keys)
    sequence = work.sequence
    if work.first_key < sequence.stored_kv_len:
        pingpong_start(WARPGROUP, config)
        k, v = consumer_wait(pipelines.k, WARPGROUP), consumer_wait(pipelines.v, WARPGROUP)
        block_range = rows_in_band(problem, sequence, work.first_key, config)
        state = LoopState(zero_acc(config.width), zero_acc(config.width), gl.to_tensor(0))
        for _head_in_group in range(problem.sizes.group_size):
            if config.has_left or config.has_right:
                for index in range(block_range.masked):
                    state = step(
                        state,
                        work,
                        pipelines,
                        band_tile(block_range, index, True),
                        problem,
                        WARPGROUP,
                        config,
                        True,
                    )
                unmasked = block_range.full
            else:
                # The only boundary is the end of the rows, and the lse of rows past it gives them P = 0.
                unmasked = block_range.masked + block_range.full
            for _index in range(unmasked):
                state = step(state, work, pipelines, 0, problem, WARPGROUP, config, False)

        # No tile masks keys beyond `seqused_k`. Each such key corrupts only its own row, zeroed here.
        first_key = work.first_key + WARPGROUP * WARPGROUP_ROWS
        used = row_numbers(first_key, config.width)[:, None] < sequence.kv_len
        rows = Rows(sequence.key_slot, work.kv_head, sequence.stored_kv_len)
        issue_store(gl.where(used, state.dk * problem.inputs.scale, 0.0), k, dk, rows, first_key)
        issue_store(gl.where(used, state.dv, 0.0), v, dv, rows, first_key)
        tma.store_wait(0)
        pingpong_drain(WARPGROUP, config)


@gluon.jit
def hopper_key_grad(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    row_stats: tma.tensor_descriptor,
    dk: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    inputs: Inputs,
    sizes: Sizes,
    config: gl.constexpr,
) -> None:
    problem = Problem(inputs, decode_sizes(sizes))
    pipelines = Pipelines(
        make_pipeline(k, config.warpgroups, 1),
        make_pipeline(v, config.warpgroups, 1),
        make_pipeline(q, config.stages, config.warpgroups),
        make_pipeline(grad_out, config.stages, config.warpgroups),
        gl.allocate_shared_memory(
            gl.float32, [config.stages * NUM_STATS, config.tile_rows], row_stats.layout
        ),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (consumer, (pipelines, dk, dv, problem, FIRST, config)),
            (consumer, (pipelines, dk, dv, problem, SECOND, config)),
            (producer, (Descriptors(q, k, v, grad_out, row_stats), pipelines, problem, config)),
        ],
        [4, 1],
        [240, 24],
    )
