"""From dot products to scores, and backward's weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.scores import tanh
from .arguments import Problem


@gluon.jit
def to_scores(dots: gl.tensor, problem: Problem, config: gl.constexpr) -> gl.tensor:
    """In units of `score_unit`, which is positive: the largest score has the largest weight."""
    scores = dots
    if not config.defers_scale:
        scores = dots * problem.inputs.dot_unit
    if config.has_softcap:
        if config.is_bfloat16:
            # One instruction. Its relative error, up to 2 ** -11, would show in float16 where scores reach the cap.
            scores = gl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [scores], gl.float32, True, 1
            )
        else:
            scores = tanh(scores)
    return scores


@gluon.jit
def log_weights(scores: gl.tensor, lse: gl.tensor, problem: Problem) -> gl.tensor:
    """In base 2, as `lse` is."""
    # A minus sign would compile to a subtraction from 0, which costs an instruction.
    return gl.fma(scores, problem.inputs.score_unit, lse * -1.0)


@gluon.jit
def through_softcap(grads: gl.tensor, scores: gl.tensor, config: gl.constexpr) -> gl.tensor:
    if config.has_softcap:
        # Marked as impure, the product stays here. Moved down to its use, it would keep both factors in registers.
        factors = [grads, gl.fma(scores * -1.0, scores, 1.0)]
        grads = gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", factors, gl.float32, False, 1)
    return grads
