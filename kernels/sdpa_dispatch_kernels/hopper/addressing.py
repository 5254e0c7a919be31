"""Which (B, H, rows, dim) tensors TMA can address, and the shape and strides of their descriptors.

TMA clips a tile only at the edge of its descriptor. Past a shorter sequence it would load NaN, which P = 0 does not
cancel, and store into the next sequence. A ragged view moves that edge to the end of any sequence, as
`triton.tools.ragged_tma` does. It has `RAGGED_ROWS` rows, and a tile's row is counted back from the last of them.
A second axis, with the same stride, moves forward to where the sequence ends. A third takes the `RAGGED_ROWS` off
again, by wrapping around 64 bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 8  # elements, which is 16 bytes
RAGGED_ROWS = 2**30
_MAX_AXIS = 0x7FFF0000
_WRAPPING_STRIDE = 2**64 // RAGGED_ROWS


class View(NamedTuple):
    shape: list[int]
    strides: list[int]
    batch_step: int = 1  # a batch's number times this is its coordinate


def _has_addressable_strides(shape: Sequence[int], strides: Sequence[int]) -> bool:
    outer = zip(shape[:-1], strides[:-1], strict=True)
    return strides[-1] == 1 and all(
        size == 1 or (0 < stride < _WRAPPING_STRIDE and stride % ALIGNMENT == 0) for size, stride in outer
    )


def plain_view(shape: Sequence[int], strides: Sequence[int]) -> View | None:
    """None for a layout that TMA cannot address."""
    if not _has_addressable_strides(shape, strides):
        return None
    # The stride of a dimension of size 1 is arbitrary, but the driver checks it.
    outer = (stride if size > 1 else shape[3] for size, stride in zip(shape[:3], strides[:3], strict=True))
    return View(list(shape), [*outer, 1])


def ragged_view(shape: Sequence[int], strides: Sequence[int]) -> View | None:
    """TMA has five axes and none is left for the batch, so batches must lie a whole number of rows apart."""
    plain = plain_view(shape, strides)
    if plain is None:
        return None
    batches, heads, rows, dim = shape
    batch_stride, head_stride, row_stride, _ = plain.strides
    batch_step, rest = divmod(batch_stride, row_stride) if batches > 1 else (1, 0)
    if rest or batches * batch_step + rows >= RAGGED_ROWS - 2:
        return None
    return View(
        [_MAX_AXIS, _MAX_AXIS, heads, RAGGED_ROWS, dim],
        [_WRAPPING_STRIDE - row_stride, row_stride, head_stride, row_stride, 1],
        batch_step,
    )
