"""The one matrix product: a tile of sums in registers, fed by vectors from one side and scalars from the other."""

from collections.abc import Callable, Iterator

from .problem import Span
from .vector import ir
from .vector.ir import Number, Type, Value, Variable


def height_for(vectors: int) -> int:
    """The lines of sums beside so many vectors: enough to keep the units busy, and few enough to fit the registers."""
    return 8 if vectors == 1 or ir.target().registers >= 32 else 4


def product(
    vector_type: Type,
    shape: tuple[int, int],
    depth: Span,
    scalar: Callable[[int, Number], Value],
    vector: Callable[[Number, int], Value],
    unroll: int = 2,
) -> Iterator[tuple[int, int, Value]]:
    """For each (line, column) of the shape, the sum of `scalar(line, step) * vector(step, column)` over the steps.

    Each sum runs in order from 0, so its bits do not depend on the shape.
    """
    lines, columns = map(range, shape)
    sums = {(line, column): Variable(ir.constant(0, vector_type)) for line in lines for column in columns}
    for step in ir.unrolled(*depth, unroll):
        vectors = [vector(step, column) for column in columns]
        for line in lines:
            factor = ir.splat(scalar(line, step), vector_type.lanes)
            for column in columns:
                sums[line, column].value = ir.fma(factor, vectors[column], sums[line, column].value)
    return ((line, column, total.value) for (line, column), total in sums.items())
