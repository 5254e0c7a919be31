"""A bound on the difference between two scores before the mask is added, by Cauchy-Schwarz."""

import triton
import triton.language as tl

from ..common.arguments import Problem
from ..common.coordinates import locate_head, locate_sequence
from ..common.operands import load_keys_and_values, load_queries
from ..tiles import MAX_BOUNDING_PROGRAMS

INFINITY = tl.constexpr(float("inf"))
MOST_BOUNDING_PROGRAMS = tl.constexpr(MAX_BOUNDING_PROGRAMS)
ELEMENTS_AT_ONCE = tl.constexpr(8192)
# Stands in for the squares that underflow.
LEAST_SQUARE = tl.constexpr(2.0**-100)


@triton.jit
def nan_to_infinity(numbers: tl.tensor) -> tl.tensor:
    """A maximum would lose NaN, which has to reach its row."""
    return tl.where(numbers == numbers, numbers, INFINITY)


@triton.jit
def squared_norms(tile: tl.tensor) -> tl.tensor:
    tile = tile.to(tl.float32)
    return nan_to_infinity(tl.sum(tile * tile, 1))


@triton.jit
def store_maxima(
    problem: Problem, maxima: tl.tensor, program: tl.tensor, programs: tl.tensor, config: tl.constexpr
) -> None:
    """Fills a column of `maxima`, (3, programs): the largest |q|^2, |k|^2 and |slope| in this program's share."""
    ROWS: tl.constexpr = ELEMENTS_AT_ONCE // (config.padded_dim if config.padded_dim > 64 else 64)
    sizes, column = problem.sizes, tl.arange(0, ROWS)[:, None]

    query_tops = tl.full((ROWS,), LEAST_SQUARE, tl.float32)
    slope = tl.zeros((), tl.float32)
    tiles = tl.cdiv(sizes.queries, ROWS)
    for turn in range(program, sizes.batches * sizes.heads * tiles, programs):
        sequence, head = locate_sequence(problem, turn // tiles // sizes.heads), turn // tiles % sizes.heads
        q = load_queries(problem, sequence, head, turn % tiles * ROWS + column, config, True)
        query_tops = tl.maximum(query_tops, squared_norms(q))
        if problem.inputs.alibi_slopes is not None:
            slope = tl.maximum(
                slope, nan_to_infinity(tl.abs(locate_head(problem, sequence, head, config).slope))
            )

    key_tops = tl.full((ROWS,), LEAST_SQUARE, tl.float32)
    tiles, kv_heads = tl.cdiv(sizes.keys, ROWS), sizes.heads // sizes.group
    for turn in range(program, sizes.batches * kv_heads * tiles, programs):
        keys = turn % tiles * ROWS + column
        owner = locate_sequence(problem, turn // tiles // kv_heads)
        k = load_keys_and_values(problem, owner, turn // tiles % kv_heads, keys, config, True)[0]
        key_tops = tl.maximum(key_tops, squared_norms(k))

    tl.store(maxima + program, tl.max(query_tops, 0))
    tl.store(maxima + programs + program, tl.max(key_tops, 0))
    tl.store(maxima + 2 * programs + program, slope)


@triton.jit
def largest(numbers: tl.tensor, count: tl.tensor) -> tl.tensor:
    lanes = tl.arange(0, MOST_BOUNDING_PROGRAMS)
    return tl.max(tl.load(numbers + lanes, mask=lanes < count, other=0.0), 0)


@triton.jit
def score_spread(problem: Problem, maxima: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """The bound, with 1% to spare for rounding."""
    norms = tl.sqrt(largest(maxima, programs)) * tl.sqrt(largest(maxima + programs, programs))
    reach = norms * tl.abs(problem.inputs.scale)
    if problem.inputs.alibi_slopes is not None:
        distance = (problem.sizes.queries + problem.sizes.keys).to(tl.float32)
        reach += largest(maxima + 2 * programs, programs) * distance
    return 2.02 * reach
