"""From dot products to scores, and dropout on what follows.

`rows` and `keys` are a column and a row, or a row and a column, so one function serves a tile and its
transpose.
"""

import triton
import triton.language as tl

from .arguments import Problem, revealed_word
from .coordinates import Head, Sequence
from .dropout import is_kept
from .memory import load_mask

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NEGATIVE_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near 0, and a large cap multiplies that. Up to 0.55 this minimax fit is exact to float32.
    square = x * x
    fitted = tl.fma(
        square, tl.fma(square, tl.fma(square, 0.0164587237, -0.0526841246), 0.133209422), -0.333329588
    )
    closed = 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    return tl.where(square < 0.3025, tl.fma(x * square, fitted, x), closed)


@triton.jit
def in_band(
    problem: Problem, sequence: Sequence, rows: tl.tensor, keys: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    # Joining the two upper bounds for each row leaves one comparison for each element.
    last = sequence.keys - 1
    if config.has_right:
        last = tl.minimum(last, rows + (sequence.shift + problem.sizes.right))
    live = keys <= last
    if config.has_left:
        live = live & (keys >= rows + (sequence.shift - problem.sizes.left))
    return live


@triton.jit
def to_scores(
    dots: tl.tensor,
    problem: Problem,
    sequence: Sequence,
    head: Head,
    rows: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores, -inf where a key takes no part, and the soft cap's derivative."""
    inputs = problem.inputs
    scores = dots
    cap_derivative = 1.0
    if inputs.softcap is not None:
        squashed = tanh(dots * (inputs.scale / inputs.softcap))
        scores = squashed * inputs.softcap
        cap_derivative = tl.fma(-squashed, squashed, 1.0)
    elif not config.defers_scale:
        scores = dots * inputs.scale
    if inputs.alibi_slopes is not None:
        distance = (rows + sequence.shift).to(tl.float32) - keys.to(tl.float32)
        scores = tl.fma(tl.abs(distance), -head.slope, scores)
    if BOUNDARY:
        live = in_band(problem, sequence, rows, keys, config)
        if inputs.mask is not None:
            mask = load_mask(problem, sequence.batch, head.number, rows, keys, config)
            if mask.dtype.is_floating():
                bias = mask.to(tl.float32)
                scores += bias
                live = live & (bias != NEGATIVE_INFINITY)
            else:
                live = live & (mask != 0)
        scores = tl.where(live, scores, NEGATIVE_INFINITY)
    return scores, cap_derivative


@triton.jit
def drop(tile: tl.tensor, problem: Problem, head: Head, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Zeroes the dropped elements. Callers apply `keep_scale` in float32, where it cannot overflow."""
    if problem.inputs.seed is not None:
        keep_from = revealed_word(problem.inputs.keep_from)
        tile = tl.where(is_kept(head.row_word ^ rows, head.key_word ^ keys, keep_from), tile, 0.0)
    return tile
