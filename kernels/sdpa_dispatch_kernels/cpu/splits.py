"""Split-KV: decode cuts a long cache into splits that any thread may take, and merges their partial results."""

import math

from . import softmax
from .problem import Problem, Span
from .rows import Rows
from .variant import DECODE_BLOCK_ROWS, MIN_SPLIT_KEYS, OCTAVE_BITS
from .vector import elementary, ir, lanes
from .vector.ir import Number, Value, fma, loop, maximum, minimum
from .vector.memory import Buffer, Pointer, Scratch


def _split_start(split: Value) -> Value:
    doublings = maximum((split >> OCTAVE_BITS) - 1, 0)
    return ((split - (doublings << OCTAVE_BITS)) << doublings) * MIN_SPLIT_KEYS


def split_range(keys: Span, split: Value) -> Span:
    """Its edges do not depend on the length, so neither threads, the batch nor padding change a sum's order."""
    return Span(keys.start + _split_start(split), minimum(keys.start + _split_start(split + 1), keys.stop))


def count_splits(keys: Span) -> Value:
    last = maximum(keys.length - 1, 0) // MIN_SPLIT_KEYS
    doublings = maximum(ir.bit_length(last) - 1 - OCTAVE_BITS, 0)
    return (doublings << OCTAVE_BITS) + (last >> doublings) + 1


def _columns(problem: Problem) -> int:
    return ir.round_up(problem.value_dim, problem.lanes) + 2 * problem.lanes


def partial_bytes(problem: Problem) -> int:
    """For one row and split."""
    return _columns(problem) * problem.acc_type.bits // 8


class Partials:
    """A line for each split and row: its accumulator, a vector of its row_max, and a vector that sums to its
    row_sum."""

    def __init__(self, rows: Rows, slot: Pointer, first_split: Number = 0) -> None:
        problem, self._rows = rows.problem, rows
        lines = Buffer(slot.view(problem.acc_type), _columns(problem), problem.lanes)
        self.acc = lines.at(first_split * rows.count, 0)
        self.row_max = self.acc.at(lines.stride - 2 * problem.lanes)
        self.row_sum = self.acc.at(lines.stride - problem.lanes)

    def clear(self) -> None:
        self.acc.fill(0, self._rows.count, self.acc.stride, 0)
        self.row_max.fill(0, self._rows.count, self.acc.lanes, -math.inf)

    def merge(self, splits: Value) -> None:
        """Adds each later split into the first, in order."""
        count, lines = self._rows.count, self.acc
        for row in loop(0, count):
            for other in loop(row + count, splits * count, count):
                new_max = maximum(self.row_max[other, 0], self.row_max[row, 0])
                safe_max = softmax.safe_row_max(new_max)
                rescale = elementary.exp(self.row_max[row, 0] - safe_max)
                other_rescale = elementary.exp(self.row_max[other, 0] - safe_max)
                for column in lines.columns(lines.stride):
                    lines[row, column] = fma(
                        lines[other, column], other_rescale, lines[row, column] * rescale
                    )
                self.row_max[row, 0] = new_max

    def store(self, scratch: Scratch) -> None:
        """Normalises and stores the first split, into which the others have been merged."""
        rows, problem = self._rows, self._rows.problem
        row_max, row_sum, factors = (scratch.allocate(problem.acc_type, DECODE_BLOCK_ROWS) for _ in range(3))
        for row in loop(0, rows.count):
            row_max[row] = self.row_max.scalar(row, 0)
            row_sum[row] = lanes.reduced([self.row_sum[row, 0]]).lane(0)
        softmax.finish(rows, row_max, row_sum, factors)
        for row in loop(0, rows.count):
            rows.store(
                problem.tensor("out"), problem.value_dim, row, self.acc.at(row, 0), factors.scalar(row)
            )
