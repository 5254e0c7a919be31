"""The matmul microkernel: a grid of accumulators in registers, fed by vectors of one operand and scalars of the
other."""

import functools
import itertools
from collections.abc import Callable, Iterator

from .problem import Span
from .vector import ir
from .vector.ir import Number, Type, Value, Variable


def height_for(vectors: int) -> int:
    """The rows of accumulators for a width of `vectors`: enough to hide FMA latency, few enough to fit the
    registers."""
    return 8 if vectors == 1 or ir.target().registers >= 32 else 4


class Accumulators:
    """A grid of vector accumulators. Each sums in order from 0, so its bits do not depend on the grid's shape."""

    def __init__(self, vector_type: Type, height: int, width: int) -> None:
        self._cells = list(itertools.product(range(height), range(width)))
        self._sums = {cell: Variable(ir.constant(0, vector_type)) for cell in self._cells}
        # The shorter side's factors stay in registers, while those of the longer side pass through.
        self._order = sorted(self._cells, key=lambda cell: cell[height < width])

    def add(self, of_line: Callable[[int], Value], of_column: Callable[[int], Value]) -> None:
        """Adds the outer product."""
        of_line, of_column = functools.cache(of_line), functools.cache(of_column)
        for line, column in self._order:
            acc = self._sums[line, column]
            acc.value = ir.fma(of_line(line), of_column(column), acc.value)

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        return ((line, column, self._sums[line, column].value) for line, column in self._cells)


def product(
    vector_type: Type,
    shape: tuple[int, int],
    depth: Span,
    scalar: Callable[[int, Number], Value],
    vector: Callable[[Number, int], Value],
) -> Accumulators:
    """For each (line, column) of the shape, the sum of `scalar(line, step) * vector(step, column)` over the steps."""
    sums = Accumulators(vector_type, *shape)
    for step in ir.loop(*depth):
        sums.add(
            lambda line: ir.splat(scalar(line, step), vector_type.lanes), lambda column: vector(step, column)
        )
    return sums
