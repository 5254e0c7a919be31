"""From QK^T to scores, and from scores to backward's probabilities."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.scores import tanh
from .arguments import Problem


@gluon.jit
def to_scores(qk: gl.tensor, problem: Problem, config: gl.constexpr) -> gl.tensor:
    """Scores still to be multiplied by `logit_scale`. That is positive, so it preserves their order."""
    scores = qk
    if not config.defers_scale:
        scores = qk * problem.inputs.qk_scale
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
def log_probs(scores: gl.tensor, lse: gl.tensor, problem: Problem) -> gl.tensor:
    """In base 2, as `lse` is."""
    # A minus sign would compile to a subtraction from 0, which costs an instruction.
    return gl.fma(scores, problem.inputs.logit_scale, lse * -1.0)


@gluon.jit
def times_softcap_grad(grads: gl.tensor, scores: gl.tensor, config: gl.constexpr) -> gl.tensor:
    if config.has_softcap:
        # Marked impure to keep the multiply here. Moved down to its use, it would keep both factors in registers.
        factors = [grads, gl.fma(scores * -1.0, scores, 1.0)]
        grads = gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", factors, gl.float32, False, 1)
    return grads
