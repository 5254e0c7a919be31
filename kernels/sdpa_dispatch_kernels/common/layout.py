"""What the kernels need to know of a 4-D tensor's shape and strides."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

from .arguments import make
from .kernel_cache import integer_specialization

# Addresses are computed for a tile's out-of-bounds rows too, so they count towards the 32-bit limit.
_TILE_SLACK = 256


class Layout(NamedTuple):
    strides: tuple[int, int, int, int]  # of slots, heads, rows and columns
    align: int  # divides the three outer strides, and is at most 16
    needs_int64: bool  # offsets within one head need 64 bits
    specialization: Hashable  # what selects a compiled kernel; a growing cache passes through very few values


@functools.lru_cache(maxsize=1024)
def layout(shape: tuple[int, ...], strides: tuple[int, ...], packed: bool) -> Layout:
    """When `packed`, any row is a slot."""
    slots, heads, rows, columns = shape
    # The stride of a dimension of size 1 is arbitrary, and could spoil alignment.
    head = strides[1] if heads > 1 else 0
    row = strides[2] if rows > 1 else 0
    column = strides[3] if columns > 1 else 0
    slot = row if packed else strides[0] if slots > 1 else 0
    align = math.gcd(16, slot, head, row)
    needs_int64 = max((rows + _TILE_SLACK) * row, (columns + _TILE_SLACK) * column) >= 2**31
    strides = slot, head, row, column
    specialization = align, needs_int64, *map(integer_specialization, strides)
    return make(Layout, (strides, align, needs_int64, specialization))
