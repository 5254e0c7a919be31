"""The backward pass for dK and dV. Each warpgroup owns 64 keys, and is the only one to write them.

Scores are computed transposed, keys by rows, so that they feed the next products from registers.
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

from ..common.arguments import Sizes, Value, reveal_sizes
from ..common.scores import NEGATIVE_INFINITY
from ..common.tile_ranges import band_tile, rows_in_band
from .arguments import Inputs, Problem
from .band import rows_seeing
from .copies import Ring, Rows, async_load, fill, make_ring, release, stage_of, start_store, take
from .jobs import KeyJob, key_and_value_rows, own_key_job, query_rows, tile_at
from .products import (
    FIRST,
    GROUP_ROWS,
    SECOND,
    as_operand,
    await_turn,
    begin_turns,
    end_turns,
    pass_turn,
    product_layout,
    row_numbers,
    start_dots,
    zero_product,
)
from .row_terms import DELTA, FACTOR, LSE, TERM_ROWS, TERMS, first_term, lse_offset
from .scores import log_weights, through_softcap, to_scores


class Sources(NamedTuple):
    q: Value
    k: Value
    v: Value
    grad_out: Value
    terms: Value


class Rings(NamedTuple):
    k: Ring  # a stage for each warpgroup
    v: Ring  # likewise
    q: Ring
    grad_out: Ring
    terms: Value  # they come and go with Q, on its barriers


class Progress(NamedTuple):
    grad_k: Value
    grad_v: Value
    count: Value  # the next tile's number in the rings


@gluon.jit
def load(sources: Sources, rings: Rings, problem: Problem, config: gl.constexpr) -> None:
    USED: gl.constexpr = TERMS - (problem.inputs.sinks is None)
    job = own_key_job(problem, config.tile_keys)
    sequence = job.sequence
    if job.first_key < sequence.stored_keys:
        keys, values = key_and_value_rows(problem, sequence, job.kv_head)
        for group in gl.static_range(config.groups):
            fill(rings.k, group, sources.k, keys, job.first_key + group * GROUP_ROWS)
            fill(rings.v, group, sources.v, values, job.first_key + group * GROUP_ROWS)
        walk = rows_in_band(problem, sequence, job.first_key, config)
        count = 0
        for head in range(job.kv_head * problem.sizes.group, (job.kv_head + 1) * problem.sizes.group):
            rows, terms = query_rows(sequence, head), first_term(problem, sequence, head)
            for turn in range(walk.boundary + walk.full):
                first_row = tile_at(walk, turn) * config.tile_rows
                fill(rings.q, count, sources.q, rows, first_row, USED * sources.terms.block_type.nbytes)
                stage, lse = stage_of(rings.q, count), terms + lse_offset(first_row)
                for term in gl.static_range(USED):
                    target = rings.terms.index(stage * TERMS + term)
                    async_load(sources.terms, [lse + term * TERM_ROWS], rings.q.filled.index(stage), target)
                fill(rings.grad_out, count, sources.grad_out, rows, first_row)
                count += 1


@gluon.jit
def row_term(rings: Rings, count: gl.tensor, TERM: gl.constexpr, config: gl.constexpr) -> gl.tensor:
    ALONG_ROWS: gl.constexpr = gl.SliceLayout(0, product_layout(config.tile_rows))
    return rings.terms.index(stage_of(rings.q, count) * TERMS + TERM).load(ALONG_ROWS)[None, :]


@gluon.jit
def step(
    progress: Progress,
    job: KeyJob,
    rings: Rings,
    tile: gl.tensor,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
    BOUNDARY: gl.constexpr,
) -> Progress:
    count = progress.count
    # This is GROUP. As a constant, it would have sixteen addresses worked out before the loop, and spilled.
    own = GROUP + (count >> 31)
    q = take(rings.q, count)
    await_turn(GROUP, config)
    dots = start_dots(rings.k.tiles.index(own), q)
    grad_out = take(rings.grad_out, count)
    weight_grads = start_dots(rings.v.tiles.index(own), grad_out)
    pass_turn(GROUP, config)

    scores = to_scores(warpgroup_mma_wait(1, deps=[dots]), problem, config)
    exponents = log_weights(scores, row_term(rings, count, LSE, config), problem)
    if BOUNDARY:
        seen = rows_seeing(problem, job.sequence, job.first_key + GROUP * GROUP_ROWS, tile, config)
        exponents = gl.where(seen, exponents, NEGATIVE_INFINITY)
    weights = gl.exp2(exponents)
    rounded_weights = as_operand(weights, q.dtype, config.width)
    weights = through_softcap(weights, scores, config)
    grad_v = warpgroup_mma(rounded_weights, grad_out, progress.grad_v, is_async=True)

    weight_grads = warpgroup_mma_wait(1, deps=[weight_grads])
    if problem.inputs.sinks is not None:
        weight_grads *= row_term(rings, count, FACTOR, config)
    centred = weight_grads - row_term(rings, count, DELTA, config)
    dot_grads = as_operand(weights * centred, q.dtype, config.width)
    grad_k = warpgroup_mma(dot_grads, q, progress.grad_k, is_async=True)
    grad_v, _ = warpgroup_mma_wait(1, deps=[grad_v, rounded_weights])
    release(rings.grad_out, count)
    grad_k, _ = warpgroup_mma_wait(0, deps=[grad_k, dot_grads])
    release(rings.q, count)
    return Progress(grad_k, grad_v, count + 1)


@gluon.jit
def gather(
    rings: Rings,
    grad_k: tma.tensor_descriptor,
    grad_v: tma.tensor_descriptor,
    problem: Problem,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    job = own_key_job(problem, config.tile_keys)
    sequence = job.sequence
    if job.first_key < sequence.stored_keys:
        begin_turns(GROUP, config)
        k, v = take(rings.k, GROUP), take(rings.v, GROUP)
        walk = rows_in_band(problem, sequence, job.first_key, config)
        progress = Progress(zero_product(config.width), zero_product(config.width), gl.to_tensor(0))
        for _member in range(problem.sizes.group):
            if config.has_left or config.has_right:
                for turn in range(walk.boundary):
                    progress = step(
                        progress, job, rings, band_tile(walk, turn, True), problem, GROUP, config, True
                    )
                unmasked = walk.full
            else:
                # The only boundary is the end of the rows, and their lse gives those past it no weight.
                unmasked = walk.boundary + walk.full
            for _turn in range(unmasked):
                progress = step(progress, job, rings, 0, problem, GROUP, config, False)

        # No tile masks keys that are out of use. Each has polluted its own row only, cleared here.
        first_key = job.first_key + GROUP * GROUP_ROWS
        used = row_numbers(first_key, config.width)[:, None] < sequence.keys
        rows = Rows(sequence.key_slot, job.kv_head, sequence.stored_keys)
        start_store(gl.where(used, progress.grad_k * problem.inputs.scale, 0.0), k, grad_k, rows, first_key)
        start_store(gl.where(used, progress.grad_v, 0.0), v, grad_v, rows, first_key)
        tma.store_wait(0)
        end_turns(GROUP, config)


@gluon.jit
def hopper_key_grad(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    terms: tma.tensor_descriptor,
    grad_k: tma.tensor_descriptor,
    grad_v: tma.tensor_descriptor,
    inputs: Inputs,
    sizes: Sizes,
    config: gl.constexpr,
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes))
    rings = Rings(
        make_ring(k, config.groups, 1),
        make_ring(v, config.groups, 1),
        make_ring(q, config.stages, config.groups),
        make_ring(grad_out, config.stages, config.groups),
        gl.allocate_shared_memory(gl.float32, [config.stages * TERMS, config.tile_rows], terms.layout),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (gather, (rings, grad_k, grad_v, problem, FIRST, config)),
            (gather, (rings, grad_k, grad_v, problem, SECOND, config)),
            (load, (Sources(q, k, v, grad_out, terms), rings, problem, config)),
        ],
        [4, 1],
        [240, 24],
    )
