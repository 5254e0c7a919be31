"""The steps on scores that all three kernels share. A vector may run along rows or along keys."""

import math
from typing import NamedTuple

from .problem import Problem
from .rows import Rows
from .vector import elementary, ir
from .vector.ir import Value, fma, loop, when, where
from .vector.memory import Buffer


def with_alibi(scores: Value, slope: Value, distance: Value) -> Value:
    """`distance` is the key's position minus the row's."""
    return fma(-slope, abs(distance).to(scores.type), scores)


def with_bias(scores: Value, bias: Value) -> Value:
    """-inf hides a score even if that is NaN."""
    return where(bias == -math.inf, bias, scores + bias)


def within_band(problem: Problem, scores: Value, distance: Value) -> Value:
    return where((distance >= -problem.left) & (distance <= problem.right), scores, -math.inf)


def safe_row_max(row_max: Value) -> Value:
    """What is subtracted from the scores. A row with no key so far uses 0, since -inf minus -inf is NaN."""
    return where(row_max == -math.inf, 0, row_max)


class FinalStats(NamedTuple):
    """The softmax statistics of rows that have seen all their keys, with the sink as one more key."""

    safe_max: Value
    denominator: Value  # of exp(score - safe_max); 0 in a row with no key and no sink
    factor: Value  # on the accumulator, which is relative to `row_max`

    @classmethod
    def of(cls, row_max: Value, row_sum: Value, sink: Value) -> "FinalStats":
        safe_max = safe_row_max(ir.maximum(sink, row_max))
        rescale = elementary.exp(row_max - safe_max)
        # An infinite sink is itself the maximum, and their difference would be NaN.
        denominator = fma(row_sum, rescale, where(sink == safe_max, 1, elementary.exp(sink - safe_max)))
        return cls(safe_max, denominator, where(denominator == 0, 0, rescale / denominator))


def finish(rows: Rows, row_max: Buffer, row_sum: Buffer, factors: Buffer) -> None:
    """Leaves each row's factor for its output, and stores its statistics if they are wanted."""
    maxima, sums = row_max, row_sum
    for row in sums.columns(rows.count):
        maxima[row], sums[row], factors[row] = FinalStats.of(row_max[row], row_sum[row], rows.sinks[row])
    lse, stats = (rows.problem.tensor(name, rows.problem.acc_dtype) for name in ("lse", "stats"))
    with when(lse.is_given):
        for row in sums.columns(rows.count):
            sums[row] = where(sums[row] == 0, -math.inf, elementary.log2(sums[row]))
        for row in loop(0, rows.count):
            safe_max, log2_sum, pair = maxima.scalar(row), sums.scalar(row), rows.of(stats, row)
            rows.of(lse, row)[0] = fma(log2_sum, math.log(2), safe_max)
            pair[0], pair[1] = safe_max, safe_row_max(log2_sum)
