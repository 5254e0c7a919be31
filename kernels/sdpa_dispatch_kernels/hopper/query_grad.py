"""The backward pass for dQ. Each warpgroup owns 64 rows, and is the only one to write them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..common.arguments import Sizes, Value, reveal_sizes
from ..common.tile_ranges import band_tile, keys_in_band
from .arguments import Inputs, Problem
from .band import keys_seen
from .copies import Ring, fill, make_ring, pin_arithmetic, release, start_store, take
from .jobs import RowJob, key_and_value_rows, own_row_job, query_rows, tile_at
from .products import (
    FIRST,
    GROUP_ROWS,
    SECOND,
    as_operand,
    await_turn,
    begin_turns,
    end_turns,
    pass_turn,
    row_numbers,
    start_dots,
    zero_product,
)
from .row_terms import DELTA, FACTOR, TERM_ROWS, first_term, lse_offset
from .scores import log_weights, through_softcap, to_scores


class Rings(NamedTuple):
    q: Ring  # a stage for each warpgroup
    grad_out: Ring  # likewise
    k: Ring
    v: Ring


class HeldRows(NamedTuple):
    job: RowJob
    q: Value
    grad_out: Value
    lse: Value
    delta: Value
    factor: Value


@gluon.jit
def load(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    rings: Rings,
    problem: Problem,
    config: gl.constexpr,
) -> None:
    job = own_row_job(problem, config.tile_rows)
    if job.first_row < job.sequence.queries:
        rows = query_rows(job.sequence, job.head)
        for group in gl.static_range(config.groups):
            fill(rings.q, group, q, rows, job.first_row + group * GROUP_ROWS)
            fill(rings.grad_out, group, grad_out, rows, job.first_row + group * GROUP_ROWS)
        walk = keys_in_band(problem, job, config)
        keys, values = key_and_value_rows(problem, job.sequence, job.head // problem.sizes.group)
        for turn in range(walk.boundary + walk.full):
            first_key = tile_at(walk, turn) * config.tile_keys
            fill(rings.k, turn, k, keys, first_key)
            fill(rings.v, turn, v, values, first_key)


@gluon.jit
def step(
    grad_q: gl.tensor,
    held: HeldRows,
    rings: Rings,
    count: gl.tensor,
    tile: gl.tensor,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
    BOUNDARY: gl.constexpr,
) -> gl.tensor:
    k = take(rings.k, count)
    await_turn(GROUP, config)
    dots = start_dots(held.q, k)
    weight_grads = start_dots(held.grad_out, take(rings.v, count))
    pass_turn(GROUP, config)

    scores = to_scores(warpgroup_mma_wait(1, deps=[dots]), problem, config)
    weights = through_softcap(gl.exp2(log_weights(scores, held.lse[:, None], problem)), scores, config)
    if BOUNDARY:
        seen = keys_seen(problem, held.job.sequence, held.job.first_row + GROUP * GROUP_ROWS, tile, config)
        weights = gl.where(seen, weights, 0.0)
    pin_arithmetic(rings.v, count)

    weight_grads = warpgroup_mma_wait(0, deps=[weight_grads])
    release(rings.v, count)
    if problem.inputs.sinks is None:
        centred = weight_grads - held.delta[:, None]
    else:
        centred = gl.fma(weight_grads, held.factor[:, None], held.delta[:, None] * -1.0)
    dot_grads = as_operand(weights * centred, k.dtype, config.width)
    grad_q, _ = warpgroup_mma_wait(0, deps=[warpgroup_mma(dot_grads, k, grad_q, is_async=True), dot_grads])
    release(rings.k, count)
    return grad_q


@gluon.jit
def gather(
    rings: Rings,
    terms: gl.tensor,
    grad_q: tma.tensor_descriptor,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    job = own_row_job(problem, config.tile_rows)
    if job.first_row < job.sequence.queries:
        begin_turns(GROUP, config)
        first_row = job.first_row + GROUP * GROUP_ROWS
        rows = row_numbers(first_row, config.tile_keys)
        own = terms + first_term(problem, job.sequence, job.head) + lse_offset(rows)
        lse, delta = gl.load(own), gl.load(own + DELTA * TERM_ROWS)
        factor = 1.0
        if problem.inputs.sinks is not None:
            factor = gl.load(own + FACTOR * TERM_ROWS)
        held = HeldRows(job, take(rings.q, GROUP), take(rings.grad_out, GROUP), lse, delta, factor)

        walk = keys_in_band(problem, job, config)
        total = zero_product(config.width)
        for turn in range(walk.boundary):
            total = step(total, held, rings, turn, band_tile(walk, turn, True), problem, GROUP, config, True)
        for turn in range(walk.full):
            tile = band_tile(walk, turn, False)
            total = step(total, held, rings, walk.boundary + turn, tile, problem, GROUP, config, False)

        start_store(
            total * problem.inputs.scale, held.q, grad_q, query_rows(job.sequence, job.head), first_row
        )
        tma.store_wait(0)
        end_turns(GROUP, config)


@gluon.jit
def hopper_query_grad(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    terms: gl.tensor,
    grad_q: tma.tensor_descriptor,
    inputs: Inputs,
    sizes: Sizes,
    config: gl.constexpr,
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes))
    rings = Rings(
        make_ring(q, config.groups, 1),
        make_ring(grad_out, config.groups, 1),
        make_ring(k, config.stages, config.groups),
        make_ring(v, config.stages, config.groups),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (gather, (rings, terms, grad_q, problem, FIRST, config)),
            (gather, (rings, terms, grad_q, problem, SECOND, config)),
            (load, (q, k, v, grad_out, rings, problem, config)),
        ],
        [4, 1],
        [240, 24],
    )
