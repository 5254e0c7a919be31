"""The one matrix product: a tile of sums in registers, fed by vectors from one side and scalars from the other."""

import functools
import itertools
from collections.abc import Callable, Iterator

from .problem import Span
from .vector import ir
from .vector.ir import Number, Type, Value, Variable


def height_for(vectors: int) -> int:
    """The lines of sums beside so many vectors: enough to keep the units busy, and few enough to fit the registers."""
    return 8 if vectors == 1 or ir.target().registers >= 32 else 4


class Sums:
    """A grid of vectors in registers. Each adds up in order from 0, so its bits do not depend on the grid."""

    def __init__(self, vector_type: Type, height: int, width: int) -> None:
        self._places = list(itertools.product(range(height), range(width)))
        self._sums = {place: Variable(ir.constant(0, vector_type)) for place in self._places}
        # The shorter side's factors stay in registers, while those of the longer side pass through.
        self._order = sorted(self._places, key=lambda place: place[height < width])

    def add(self, of_line: Callable[[int], Value], of_column: Callable[[int], Value]) -> None:
        """Their outer product."""
        of_line, of_column = functools.cache(of_line), functools.cache(of_column)
        for line, column in self._order:
            total = self._sums[line, column]
            total.value = ir.fma(of_line(line), of_column(column), total.value)

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        return ((line, column, self._sums[line, column].value) for line, column in self._places)


def product(
    vector_type: Type,
    shape: tuple[int, int],
    depth: Span,
    scalar: Callable[[int, Number], Value],
    vector: Callable[[Number, int], Value],
) -> Sums:
    """For each (line, column) of the shape, the sum of `scalar(line, step) * vector(step, column)` over the steps."""
    sums = Sums(vector_type, *shape)
    for step in ir.loop(*depth):
        sums.add(
            lambda line: ir.splat(scalar(line, step), vector_type.lanes), lambda column: vector(step, column)
        )
    return sums
