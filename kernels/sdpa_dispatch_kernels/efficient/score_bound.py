"""A bound on the difference between two scores before the mask is added, by Cauchy-Schwarz."""

import triton
import triton.language as tl

from ..common.arguments import Problem
from ..common.coordinates import locate_head, locate_sequence
from ..common.operands import load_keys_and_values, load_queries
from ..tiles import MAX_BOUNDING_PROGRAMS

INFINITY = tl.constexpr(float("inf"))
BOUNDING_BLOCK = tl.constexpr(MAX_BOUNDING_PROGRAMS)
BLOCK_ELEMENTS = tl.constexpr(8192)
# A lower limit on squared norms, which covers those that underflow.
MIN_SQUARED_NORM = tl.constexpr(2.0**-100)


@triton.jit
def nan_to_infinity(numbers: tl.tensor) -> tl.tensor:
    """`tl.max` ignores NaN, but a NaN must keep its tile from being skipped."""
    return tl.where(numbers == numbers, numbers, INFINITY)


@triton.jit
def squared_norms(tile: tl.tensor) -> tl.tensor:
    tile = tile.to(tl.float32)
    return nan_to_infinity(tl.sum(tile * tile, 1))


@triton.jit
def store_maxima(
    problem: Problem, maxima: tl.tensor, program: tl.tensor, programs: tl.tensor, config: tl.constexpr
) -> None:
    """Fills a column of `maxima`, (3, programs): the largest |q|^2, |k|^2 and |slope| that this program reads."""
    ROWS: tl.constexpr = BLOCK_ELEMENTS // (config.padded_dim if config.padded_dim > 64 else 64)
    sizes, column = problem.sizes, tl.arange(0, ROWS)[:, None]

    q_max = tl.full((ROWS,), MIN_SQUARED_NORM, tl.float32)
    slope = tl.zeros((), tl.float32)
    tiles = tl.cdiv(sizes.q_len, ROWS)
    for index in range(program, sizes.batches * sizes.heads * tiles, programs):
        sequence, head = locate_sequence(problem, index // tiles // sizes.heads), index // tiles % sizes.heads
        q = load_queries(problem, sequence, head, index % tiles * ROWS + column, config, True)
        q_max = tl.maximum(q_max, squared_norms(q))
        if problem.inputs.alibi_slopes is not None:
            slope = tl.maximum(
                slope, nan_to_infinity(tl.abs(locate_head(problem, sequence, head, config).slope))
            )

    k_max = tl.full((ROWS,), MIN_SQUARED_NORM, tl.float32)
    tiles, kv_heads = tl.cdiv(sizes.kv_len, ROWS), sizes.heads // sizes.group_size
    for index in range(program, sizes.batches * kv_heads * tiles, programs):
        keys = index % tiles * ROWS + column
        kv_sequence = locate_sequence(problem, index // tiles // kv_heads)
        k = load_keys_and_values(problem, kv_sequence, index // tiles % kv_heads, keys, config, True)[0]
        k_max = tl.maximum(k_max, squared_norms(k))

    tl.store(maxima + program, tl.max(q_max, 0))
    tl.store(maxima + programs + program, tl.max(k_max, 0))
    tl.store(maxima + 2 * programs + program, slope)


@triton.jit
def largest(numbers: tl.tensor, count: tl.tensor) -> tl.tensor:
    lanes = tl.arange(0, BOUNDING_BLOCK)
    return tl.max(tl.load(numbers + lanes, mask=lanes < count, other=0.0), 0)


@triton.jit
def score_spread(problem: Problem, maxima: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """The bound, with 1% to spare for rounding."""
    norms = tl.sqrt(largest(maxima, programs)) * tl.sqrt(largest(maxima + programs, programs))
    max_score = norms * tl.abs(problem.inputs.scale)
    if problem.inputs.alibi_slopes is not None:
        distance = (problem.sizes.q_len + problem.sizes.kv_len).to(tl.float32)
        max_score += largest(maxima + 2 * programs, programs) * distance
    return 2.02 * max_score
