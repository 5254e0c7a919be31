"""From dot products to scores and weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.arguments import Problem
from ..common.coordinates import Sequence
from .products import columns_up_to, row_numbers


@gluon.jit
def to_scores(dots: gl.tensor, problem: Problem, config: gl.constexpr) -> gl.tensor:
    """In units of `score_unit`, which is positive: the largest score has the largest weight."""
    scores = dots
    if not config.defers_scale:
        scores = dots * problem.inputs.dot_unit
    if config.has_softcap:
        # One instruction, whose relative error of 2 ** -11 is that of rounding a score to float16.
        scores = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [scores], gl.float32, True, 1)
    return scores


@gluon.jit
def keys_seen(
    problem: Problem, sequence: Sequence, first_row: gl.tensor, tile: gl.tensor, config: gl.constexpr
) -> gl.tensor:
    """A warpgroup's rows by a tile of keys."""
    first_key = tile * config.tile_keys
    positions = row_numbers(first_row + sequence.shift - first_key, config.tile_keys)[:, None]
    last = sequence.keys - 1 - first_key
    if config.has_right:
        last = gl.minimum(last, positions + problem.sizes.right)
    seen = columns_up_to(last, config.tile_keys)
    if config.has_left:
        seen = seen & ~columns_up_to(positions - problem.sizes.left - 1, config.tile_keys)
    return seen


@gluon.jit
def rows_seeing(
    problem: Problem, sequence: Sequence, first_key: gl.tensor, tile: gl.tensor, config: gl.constexpr
) -> gl.tensor:
    """A warpgroup's keys by a tile of rows, for a band with at least one side."""
    own_rows = row_numbers(first_key - sequence.shift - tile * config.tile_rows, config.tile_rows)[:, None]
    if config.has_right:
        seeing = ~columns_up_to(own_rows - problem.sizes.right - 1, config.tile_rows)
        if config.has_left:
            seeing = seeing & columns_up_to(own_rows + problem.sizes.left, config.tile_rows)
    else:
        seeing = columns_up_to(own_rows + problem.sizes.left, config.tile_rows)
    return seeing


@gluon.jit
def relative_weights(scores: gl.tensor, origin: gl.tensor, problem: Problem) -> gl.tensor:
    """`origin` is the logit, in base 2, whose weight is 1."""
    # A minus sign would compile to a subtraction from 0, which costs an instruction.
    return gl.exp2(gl.fma(scores, problem.inputs.score_unit, origin * -1.0))


@gluon.jit
def through_softcap(grads: gl.tensor, scores: gl.tensor, config: gl.constexpr) -> gl.tensor:
    if config.has_softcap:
        grads = grads * gl.fma(scores * -1.0, scores, 1.0)
    return grads
