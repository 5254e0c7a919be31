"""The steps on scores that all three kernels share. A vector may run along rows or along keys."""

import math
from typing import NamedTuple

from .problem import Problem
from .rows import Rows
from .vector import elementary, ir
from .vector.ir import Value, fma, loop, when, where
from .vector.memory import Buffer


def with_alibi(scores: Value, slope: Value, ahead: Value) -> Value:
    """`ahead` is the key's number less the row's position."""
    return fma(-slope, abs(ahead).to(scores.type), scores)


def with_bias(scores: Value, bias: Value) -> Value:
    """-inf hides a score even if that is NaN."""
    return where(bias == -math.inf, bias, scores + bias)


def within_band(problem: Problem, scores: Value, ahead: Value) -> Value:
    return where((ahead >= -problem.left) & (ahead <= problem.right), scores, -math.inf)


def origin_of(row_max: Value) -> Value:
    """What scores are measured from. In a row with no key so far, -inf less -inf would be NaN."""
    return where(row_max == -math.inf, 0, row_max)


class Totals(NamedTuple):
    """Of rows that have seen all their keys, with the sink as one more."""

    origin: Value
    total: Value  # of exp(score - origin); 0 in a row with no key and no sink
    factor: Value  # on the sums that were kept relative to `row_max`

    @classmethod
    def of(cls, row_max: Value, row_sum: Value, sink: Value) -> "Totals":
        origin = origin_of(ir.maximum(sink, row_max))
        rescale = elementary.exp(row_max - origin)
        # An infinite sink is the origin itself, and their difference would be NaN.
        total = fma(row_sum, rescale, where(sink == origin, 1, elementary.exp(sink - origin)))
        return cls(origin, total, where(total == 0, 0, rescale / total))


def finish(rows: Rows, row_max: Buffer, row_sum: Buffer, factors: Buffer) -> None:
    """Leaves each row's factor for its output, and stores its statistics if they are wanted."""
    origins, totals = row_max, row_sum
    for row in totals.columns(rows.count):
        origins[row], totals[row], factors[row] = Totals.of(row_max[row], row_sum[row], rows.sinks[row])
    lse, stats = (rows.problem.tensor(name, rows.problem.wide_dtype) for name in ("lse", "stats"))
    with when(lse.is_given):
        for row in totals.columns(rows.count):
            totals[row] = where(totals[row] == 0, -math.inf, elementary.log2(totals[row]))
        for row in loop(0, rows.count):
            origin, log2_total, pair = origins.scalar(row), totals.scalar(row), rows.of(stats, row)
            rows.of(lse, row)[0] = fma(log2_total, math.log(2), origin)
            pair[0], pair[1] = origin, origin_of(log2_total)
