"""What the kernels need to know of a 4-D tensor's shape and strides."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

from .compiled import integer_kind

# Rows past the end of a tile are addressed, though never touched, so they count towards 32 bits.
_TILE_SLACK = 256


class Layout(NamedTuple):
    strides: tuple[int, int, int, int]  # of slots, heads, rows and columns
    unit: int  # divides the three outer strides, and is at most 16
    wide: bool  # offsets within one head need 64 bits
    kind: Hashable  # the part that chooses a compiled kernel: a growing cache passes through very few


@functools.lru_cache(maxsize=1024)
def layout(shape: tuple[int, ...], strides: tuple[int, ...], packed: bool) -> Layout:
    """When `packed`, any row is a slot."""
    slots, heads, rows, columns = shape
    # The stride of a dimension of size 1 is arbitrary, and could spoil alignment.
    head = strides[1] if heads > 1 else 0
    row = strides[2] if rows > 1 else 0
    column = strides[3] if columns > 1 else 0
    slot = row if packed else strides[0] if slots > 1 else 0
    unit = math.gcd(16, slot, head, row)
    wide = max((rows + _TILE_SLACK) * row, (columns + _TILE_SLACK) * column) >= 2**31
    strides = slot, head, row, column
    return Layout(strides, unit, wide, (unit, wide, *map(integer_kind, strides)))
