"""From QK^T to scores: scale, soft cap, ALiBi and masking. Also applies dropout.

`rows` and `keys` are a column and a row, or a row and a column, so one function serves a tile and its
transpose.
"""

import triton
import triton.language as tl

from .arguments import Problem, decode_unspecialized_int32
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
    last = sequence.kv_len - 1
    if config.has_right:
        last = tl.minimum(last, rows + (sequence.q_offset + problem.sizes.right))
    visible = keys <= last
    if config.has_left:
        visible = visible & (keys >= rows + (sequence.q_offset - problem.sizes.left))
    return visible


@triton.jit
def to_scores(
    qk: tl.tensor,
    problem: Problem,
    sequence: Sequence,
    head: Head,
    rows: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, with -inf for hidden keys, and the soft cap's derivative."""
    inputs = problem.inputs
    scores = qk
    softcap_grad = 1.0
    if inputs.softcap is not None:
        capped = tanh(qk * (inputs.scale / inputs.softcap))
        scores = capped * inputs.softcap
        softcap_grad = tl.fma(-capped, capped, 1.0)
    elif not config.defers_scale:
        scores = qk * inputs.scale
    if inputs.alibi_slopes is not None:
        distance = (rows + sequence.q_offset).to(tl.float32) - keys.to(tl.float32)
        scores = tl.fma(tl.abs(distance), -head.slope, scores)
    if MASKED:
        visible = in_band(problem, sequence, rows, keys, config)
        if inputs.mask is not None:
            mask = load_mask(problem, sequence.batch, head.idx, rows, keys, config)
            if mask.dtype.is_floating():
                bias = mask.to(tl.float32)
                scores += bias
                visible = visible & (bias != NEGATIVE_INFINITY)
            else:
                visible = visible & (mask != 0)
        scores = tl.where(visible, scores, NEGATIVE_INFINITY)
    return scores, softcap_grad


@triton.jit
def apply_dropout(
    tile: tl.tensor, problem: Problem, head: Head, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Zeroes the dropped elements. Callers apply `dropout_scale` in float32, where it cannot overflow."""
    if problem.inputs.seed is not None:
        dropout_threshold = decode_unspecialized_int32(problem.inputs.dropout_threshold)
        tile = tl.where(is_kept(head.row_seed ^ rows, head.key_seed ^ keys, dropout_threshold), tile, 0.0)
    return tile
