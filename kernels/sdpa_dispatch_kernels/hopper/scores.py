"""From dot products to scores and logits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.arguments import Problem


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
def relative_logits(scores: gl.tensor, origin: gl.tensor, problem: Problem) -> gl.tensor:
    """In base 2, less `origin`."""
    # A minus sign would compile to a subtraction from 0, which costs an instruction.
    return gl.fma(scores, problem.inputs.score_unit, origin * -1.0)


@gluon.jit
def through_softcap(grads: gl.tensor, scores: gl.tensor, config: gl.constexpr) -> gl.tensor:
    if config.has_softcap:
        # Marked as impure, the product stays here. Moved down to its use, it would keep both factors in registers.
        factors = [grads, gl.fma(scores * -1.0, scores, 1.0)]
        grads = gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", factors, gl.float32, False, 1)
    return grads
