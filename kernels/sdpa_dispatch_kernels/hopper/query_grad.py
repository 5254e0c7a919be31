"""The backward pass for dQ. Each consumer warpgroup owns 64 rows, and is the only one to write them."""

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
from ..common.tile_ranges import band_tile, keys_in_band
from .arguments import Inputs, Problem
from .band import band_mask
from .pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    issue_store,
    make_pipeline,
    pin_arithmetic,
    producer_load,
)
from .preprocess import DELTA, DP_SCALE, STATS_ROWS, lse_offset, row_stats_offset
from .scores import log_probs, times_softcap_grad, to_scores
from .tile_scheduler import QueryWorkTile, key_and_value_rows, program_query_work, query_rows, tile_at
from .wgmma import (
    FIRST,
    SECOND,
    WARPGROUP_ROWS,
    as_operand,
    issue_mma_nt,
    pingpong_arrive,
    pingpong_drain,
    pingpong_start,
    pingpong_wait,
    row_numbers,
    zero_acc,
)


class Pipelines(NamedTuple):
    q: Pipeline  # a stage for each warpgroup
    grad_out: Pipeline  # likewise
    k: Pipeline
    v: Pipeline


class ResidentRows(NamedTuple):
    work: QueryWorkTile
    q: Value
    grad_out: Value
    lse: Value
    delta: Value
    dp_scale: Value


@gluon.jit
def producer(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    pipelines: Pipelines,
    problem: Problem,
    config: gl.constexpr,
) -> None:
    work = program_query_work(problem, config.tile_rows)
    if work.first_row < work.sequence.q_len:
        rows = query_rows(work.sequence, work.head)
        for warpgroup in gl.static_range(config.warpgroups):
            producer_load(pipelines.q, warpgroup, q, rows, work.first_row + warpgroup * WARPGROUP_ROWS)
            producer_load(
                pipelines.grad_out, warpgroup, grad_out, rows, work.first_row + warpgroup * WARPGROUP_ROWS
            )
        block_range = keys_in_band(problem, work, config)
        keys, values = key_and_value_rows(problem, work.sequence, work.head // problem.sizes.group_size)
        for index in range(block_range.masked + block_range.full):
            first_key = tile_at(block_range, index) * config.tile_keys
            producer_load(pipelines.k, index, k, keys, first_key)
            producer_load(pipelines.v, index, v, values, first_key)


@gluon.jit
def step(
    dq: gl.tensor,
    resident: ResidentRows,
    pipelines: Pipelines,
    count: gl.tensor,
    tile: gl.tensor,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tensor:
    k = consumer_wait(pipelines.k, count)
    pingpong_wait(WARPGROUP, config)
    qk = issue_mma_nt(resident.q, k)
    dp = issue_mma_nt(resident.grad_out, consumer_wait(pipelines.v, count))
    pingpong_arrive(WARPGROUP, config)

    scores = to_scores(warpgroup_mma_wait(1, deps=[qk]), problem, config)
    probs = times_softcap_grad(gl.exp2(log_probs(scores, resident.lse[:, None], problem)), scores, config)
    if MASKED:
        visible = band_mask(
            problem,
            resident.work.sequence,
            resident.work.first_row + WARPGROUP * WARPGROUP_ROWS,
            tile,
            config,
        )
        probs = gl.where(visible, probs, 0.0)
    pin_arithmetic(pipelines.v, count)

    dp = warpgroup_mma_wait(0, deps=[dp])
    consumer_release(pipelines.v, count)
    if problem.inputs.sinks is None:
        dp_minus_delta = dp - resident.delta[:, None]
    else:
        dp_minus_delta = gl.fma(dp, resident.dp_scale[:, None], resident.delta[:, None] * -1.0)
    ds = as_operand(probs * dp_minus_delta, k.dtype, config.width)
    dq, _ = warpgroup_mma_wait(0, deps=[warpgroup_mma(ds, k, dq, is_async=True), ds])
    consumer_release(pipelines.k, count)
    return dq


@gluon.jit
def consumer(
    pipelines: Pipelines,
    row_stats: gl.tensor,
    dq: tma.tensor_descriptor,
    problem: Problem,
    WARPGROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    work = program_query_work(problem, config.tile_rows)
    if work.first_row < work.sequence.q_len:
        pingpong_start(WARPGROUP, config)
        first_row = work.first_row + WARPGROUP * WARPGROUP_ROWS
        rows = row_numbers(first_row, config.tile_keys)
        row_stats_ptr = row_stats + row_stats_offset(problem, work.sequence, work.head) + lse_offset(rows)
        lse, delta = gl.load(row_stats_ptr), gl.load(row_stats_ptr + DELTA * STATS_ROWS)
        dp_scale = 1.0
        if problem.inputs.sinks is not None:
            dp_scale = gl.load(row_stats_ptr + DP_SCALE * STATS_ROWS)
        resident = ResidentRows(
            work,
            consumer_wait(pipelines.q, WARPGROUP),
            consumer_wait(pipelines.grad_out, WARPGROUP),
            lse,
            delta,
            dp_scale,
        )

        block_range = keys_in_band(problem, work, config)
        acc = zero_acc(config.width)
        for index in range(block_range.masked):
            acc = step(
                acc,
                resident,
                pipelines,
                index,
                band_tile(block_range, index, True),
                problem,
                WARPGROUP,
                config,
                True,
            )
        for index in range(block_range.full):
            tile = band_tile(block_range, index, False)
            acc = step(
                acc,
                resident,
                pipelines,
                block_range.masked + index,
                tile,
                problem,
                WARPGROUP,
                config,
                False,
            )

        issue_store(
            acc * problem.inputs.scale, resident.q, dq, query_rows(work.sequence, work.head), first_row
        )
        tma.store_wait(0)
        pingpong_drain(WARPGROUP, config)


@gluon.jit
def hopper_query_grad(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    row_stats: gl.tensor,
    dq: tma.tensor_descriptor,
    inputs: Inputs,
    sizes: Sizes,
    config: gl.constexpr,
) -> None:
    problem = Problem(inputs, decode_sizes(sizes))
    pipelines = Pipelines(
        make_pipeline(q, config.warpgroups, 1),
        make_pipeline(grad_out, config.warpgroups, 1),
        make_pipeline(k, config.stages, config.warpgroups),
        make_pipeline(v, config.stages, config.warpgroups),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (consumer, (pipelines, row_stats, dq, problem, FIRST, config)),
            (consumer, (pipelines, row_stats, dq, problem, SECOND, config)),
            (producer, (q, k, v, grad_out, pipelines, problem, config)),
        ],
        [4, 1],
        [240, 24],
    )
