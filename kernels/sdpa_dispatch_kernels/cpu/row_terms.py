"""What backward needs to know of each query row, from forward's statistics or from a sweep of its own."""

import functools
import math

from . import softmax
from .panels import Panel, Panels
from .rows import Rows
from .variant import MAX_DECODE_Q_LEN
from .vector import elementary, ir, lanes
from .vector.ir import Value, Variable, fma, loop, when, where
from .vector.memory import Buffer, Scratch


class RowTerms:
    """P is `exp(score - origin) * inverse_total`, and delta is the sum of P * dP less the gradient of the lse."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int) -> None:
        self._rows, self._problem = rows, rows.problem
        take = functools.partial(scratch.take, rows.problem.wide, capacity)
        self.origin, self._inverse_total, self._delta, self._grad_lse = take(), take(), take(), take()
        self._row_max, self._row_sum, self._rescale = take(), take(), take()

    def load(self, outputs: Panels, grad_outputs: Panels) -> None:
        """From what forward has saved."""
        problem, rows = self._problem, self._rows
        stats, grad_lse = (problem.tensor(name, problem.wide_dtype) for name in ("stats", "grad_lse"))
        log2_totals = self._row_sum  # which only measuring needs
        self._grad_lse.fill(0, 1, rows.count, 0)
        for row in loop(0, ir.round_up(rows.count, problem.lanes)):
            self.origin[row], log2_totals[row] = rows.of(stats, row)[0], rows.of(stats, row)[1]
            with when(grad_lse.is_given):
                self._grad_lse[row] = rows.of(grad_lse, row).load()
        for row in self._delta.columns(rows.count):
            # In the order of dP's own sum, so that where one key has all the weight, dS is exactly 0.
            dot = Variable(ir.constant(0, problem.vector))
            own, own_grad = outputs.at(row), grad_outputs.at(row)
            for channel in loop(0, problem.value_dim):
                dot.value = fma(own[channel, 0], own_grad[channel, 0], dot.value)
            self._delta[row] = dot.value - self._grad_lse[row]
            self._inverse_total[row] = elementary.exp2(-log2_totals[row])

    def need_measuring(self) -> Value:
        """Whether what forward has saved is too coarse, so that a first sweep over the keys must find them again."""
        problem, variant = self._problem, self._problem.variant
        # The decode kernel rounds scores otherwise, and large ones would not fit the maximum that it saved.
        found = Variable((self._rows.sequence.rows <= MAX_DECODE_Q_LEN) | variant.is_listed)
        if variant.has_mask_grad:  # One entry for all keys gets the sum of a row's dS, which has to cancel.
            found.value |= problem.tensor("grad_mask").strides[3] == 0
        # Where one key has most of a row's weight, dP - delta is small and shows the rounding of the output.
        most_weight = 0.5 if problem.dtype != problem.wide_dtype else 0.99 if variant.has_dropout else None
        if most_weight is not None:
            for row in loop(0, self._rows.count):
                found.value |= self._inverse_total.scalar(row) > most_weight
        return found.value

    def start_measuring(self) -> None:
        for row in self._delta.columns(self._rows.count):
            self._row_max[row], self._row_sum[row], self._delta[row] = -math.inf, 0, 0

    def measure(self, panel: Panel, scores: Buffer, grad_weights: Buffer) -> None:
        """Forward's running sums, with dP in the place of V."""
        panel.softmax_step(scores, self._row_max, self._row_sum, self._rescale)
        for column, row in panel.columns():
            dot = Variable(ir.constant(0, self._problem.vector))
            for line in loop(*panel.lines):
                dot.value = fma(scores[line, column], grad_weights[line, column], dot.value)
            self._delta[row] = fma(self._delta[row], self._rescale[column], dot.value)

    def finish_measuring(self) -> None:
        for row in self._delta.columns(self._rows.count):
            totals = softmax.Totals.of(self._row_max[row], self._row_sum[row], self._rows.sinks[row])
            self.origin[row] = totals.origin
            self._inverse_total[row] = where(totals.total == 0, 0, 1 / totals.total)
            self._delta[row] = self._delta[row] * totals.factor - self._grad_lse[row]

    def differentiate(self, panel: Panel, scores: Buffer, grads: Buffer) -> None:
        """Turns the scores into P after dropout, and dP into dS."""
        for column, row in panel.columns():
            origin, inverse_total, delta = self.origin[row], self._inverse_total[row], self._delta[row]
            dropped = panel.dropout_of(row)
            for lines in panel.line_groups():
                powers = lanes.together(elementary.exp, [scores[line, column] - origin for line in lines])
                for line, power in zip(lines, powers, strict=True):
                    weight = power * inverse_total
                    scores[line, column], grad = dropped(line, weight, grads[line, column])
                    grads[line, column] = weight * (grad - delta)
