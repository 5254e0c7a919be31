"""Moving numbers between lanes: transposes and reductions."""

import operator
from collections.abc import Callable

from . import ir
from .ir import Number, Value, shuffle
from .memory import Buffer

# Shuffles that stay within this many bits are the cheap ones on x86.
_SEGMENT_BITS = 128


def _evens_and_odds(first: Value, second: Value, across_segments: bool) -> list[Value]:
    """Of the elements of each segment, or of the segments themselves: the first's, then the second's."""
    lanes, segment = first.type.lanes, _SEGMENT_BITS // first.type.bits
    unit, span = (segment, lanes) if across_segments else (1, segment)
    return [
        shuffle(
            first,
            second,
            [
                source + start + lane
                for start in range(0, lanes, span)
                for source in (0, lanes)
                for lane in range(span)
                if lane // unit % 2 == parity
            ],
        )
        for parity in (0, 1)
    ]


def _rounds(vector: Value) -> list[bool]:
    """For each halving of the lanes, whether it crosses segments."""
    segment = _SEGMENT_BITS // vector.type.bits
    return [1 << step >= segment for step in range(vector.type.lanes.bit_length() - 1)]


def transposed(vectors: list[Value]) -> list[Value]:
    """Of as many vectors as there are lanes."""
    for across_segments in _rounds(vectors[0]):
        pairs = [
            _evens_and_odds(vectors[at], vectors[at + 1], across_segments) for at in range(0, len(vectors), 2)
        ]
        vectors = [pair[parity] for parity in (0, 1) for pair in pairs]
    return vectors


def transpose(target: Buffer, source: Buffer, start: Number, stop: Number) -> None:
    """One vector's worth of the source's lines, in these columns. Both are rounded out to whole vectors."""
    lanes = source.lanes
    for column in ir.loop(start - start % lanes, stop, lanes):
        square, into = source.at(0, column), target.at(column, 0)
        for line, vector in enumerate(transposed([square[line, 0] for line in range(lanes)])):
            into[line, 0] = vector


def transpose_back(target: Buffer, source: Buffer, start: Number, stop: Number) -> None:
    """The reverse of `transpose`: these lines of one vector become columns."""
    lanes = source.lanes
    for line in ir.loop(start - start % lanes, stop, lanes):
        transpose(target.at(0, line), source.at(line, 0), 0, lanes)


def reduced(vectors: list[Value], combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Lane n holds the reduction of vector n, of at most as many as there are lanes. One alone fills every lane."""
    for across_segments in _rounds(vectors[0]):
        padded = vectors + vectors[-1:] * (len(vectors) % 2)
        vectors = [
            combine(*_evens_and_odds(padded[at], padded[at + 1], across_segments))
            for at in range(0, len(padded), 2)
        ]
    return vectors[0]


def interleaved(function: Callable[[Value], Value], vectors: list[Value]) -> list[Value]:
    """Applies `function` to 2**n vectors as one wide vector. Their instructions then interleave, which hides
    latency."""
    lanes, joined = vectors[0].type.lanes, vectors
    while len(joined) > 1:
        joined = [
            shuffle(x, y, range(2 * x.type.lanes)) for x, y in zip(joined[::2], joined[1::2], strict=True)
        ]
    result = function(joined[0])
    return [shuffle(result, result, range(at, at + lanes)) for at in range(0, result.type.lanes, lanes)]
