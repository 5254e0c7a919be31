"""What backward needs for each query row, from forward's statistics or from an extra pass over the keys."""

import functools
import math

from . import softmax
from .panels import Panel, Panels
from .rows import Rows
from .variant import CPU_MAX_DECODE_Q_LEN
from .vector import elementary, ir, lanes
from .vector.ir import Value, Variable, fma, loop, when, where
from .vector.memory import Buffer, Scratch


class RowStats:
    """P = `exp(score - safe_max) * inverse_sum`, and delta = sum(P * dP) - grad_lse."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int) -> None:
        self._rows, self._problem = rows, rows.problem
        allocate = functools.partial(scratch.allocate, rows.problem.acc_type, capacity)
        self.safe_max, self._inverse_sum, self._delta, self._grad_lse = (
            allocate(),
            allocate(),
            allocate(),
            allocate(),
        )
        self._row_max, self._row_sum, self._rescale = allocate(), allocate(), allocate()

    def load(self, outputs: Panels, grad_outputs: Panels) -> None:
        """From what forward has saved."""
        problem, rows = self._problem, self._rows
        stats, grad_lse = (problem.tensor(name, problem.acc_dtype) for name in ("stats", "grad_lse"))
        log2_sums = self._row_sum  # borrowed: only the extra pass needs it
        self._grad_lse.fill(0, 1, rows.count, 0)
        for row in loop(0, ir.round_up(rows.count, problem.lanes)):
            self.safe_max[row], log2_sums[row] = rows.of(stats, row)[0], rows.of(stats, row)[1]
            with when(grad_lse.is_given):
                self._grad_lse[row] = rows.of(grad_lse, row).load()
        for row in self._delta.columns(rows.count):
            # Summed in the same order as dP, so that dS is exactly 0 where one key has all the probability.
            dot = Variable(ir.constant(0, problem.vector))
            out, grad_out = outputs.at(row), grad_outputs.at(row)
            for channel in loop(0, problem.value_dim):
                dot.value = fma(out[channel, 0], grad_out[channel, 0], dot.value)
            self._delta[row] = dot.value - self._grad_lse[row]
            self._inverse_sum[row] = elementary.exp2(-log2_sums[row])

    def needs_recompute(self) -> Value:
        """Whether forward's saved statistics are too coarse, so that an extra pass must recompute them."""
        problem, variant = self._problem, self._problem.variant
        # The decode kernel rounds scores differently, so large ones would not match its saved row_max.
        found = Variable((self._rows.sequence.rows <= CPU_MAX_DECODE_Q_LEN) | variant.has_key_indices)
        if variant.has_mask_grad:  # One entry for all keys gets the sum of a row's dS, which has to cancel.
            found.value |= problem.tensor("grad_mask").strides[3] == 0
        # Where one key has most of a row's probability, dP - delta is small and shows the output's rounding.
        max_prob = 0.5 if problem.dtype != problem.acc_dtype else 0.99 if variant.has_dropout else None
        if max_prob is not None:
            for row in loop(0, self._rows.count):
                found.value |= self._inverse_sum.scalar(row) > max_prob
        return found.value

    def start_recompute(self) -> None:
        for row in self._delta.columns(self._rows.count):
            self._row_max[row], self._row_sum[row], self._delta[row] = -math.inf, 0, 0

    def recompute_step(self, panel: Panel, scores: Buffer, dp: Buffer) -> None:
        """The online softmax, with dP in place of V."""
        panel.softmax_step(scores, self._row_max, self._row_sum, self._rescale)
        for column, row in panel.columns():
            dot = Variable(ir.constant(0, self._problem.vector))
            for line in loop(*panel.lines):
                dot.value = fma(scores[line, column], dp[line, column], dot.value)
            self._delta[row] = fma(self._delta[row], self._rescale[column], dot.value)

    def finish_recompute(self) -> None:
        for row in self._delta.columns(self._rows.count):
            final_stats = softmax.FinalStats.of(self._row_max[row], self._row_sum[row], self._rows.sinks[row])
            self.safe_max[row] = final_stats.safe_max
            self._inverse_sum[row] = where(final_stats.denominator == 0, 0, 1 / final_stats.denominator)
            self._delta[row] = self._delta[row] * final_stats.factor - self._grad_lse[row]

    def differentiate(self, panel: Panel, scores: Buffer, grads: Buffer) -> None:
        """Turns the scores into P after dropout, and dP into dS."""
        for column, row in panel.columns():
            safe_max, inverse_sum, delta = self.safe_max[row], self._inverse_sum[row], self._delta[row]
            dropped = panel.dropout_of(row)
            for lines in panel.line_groups():
                exps = lanes.interleaved(elementary.exp, [scores[line, column] - safe_max for line in lines])
                for line, exp in zip(lines, exps, strict=True):
                    prob = exp * inverse_sum
                    scores[line, column], grad = dropped(line, prob, grads[line, column])
                    grads[line, column] = prob * (grad - delta)
