"""The causal and window mask of a masked tile.

In the wgmma layout a thread holds two neighbouring columns of every eight, so one 32-bit word per row has a bit
for each of its elements. Both sides of the window are combined in that word, and each element then costs one
test against a constant.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.coordinates import Sequence
from .arguments import Problem
from .wgmma import mma_layout, row_numbers


@gluon.jit
def column_numbers(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, mma_layout(COLUMNS)))[None, :]


@gluon.jit
def bits_from(column: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """A word whose bits are set for this thread's elements from `column` on."""
    distance = gl.minimum(gl.maximum(column - (column_numbers(COLUMNS) & 6), 0), COLUMNS - 1)
    return (gl.to_tensor(-1) << ((distance >> 3) * 2)) << gl.minimum(distance & 7, 2)


@gluon.jit
def bits_to_mask(bits: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    columns = column_numbers(COLUMNS)
    # An opaque copy. Otherwise LLVM turns each bit test into a shift and a comparison.
    bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bits], gl.int32, True, 1)
    return (bits & (gl.to_tensor(1) << ((columns >> 3) * 2 + (columns & 1)))) != 0


@gluon.jit
def band_mask(
    problem: Problem, sequence: Sequence, first_row: gl.tensor, tile: gl.tensor, config: gl.constexpr
) -> gl.tensor:
    """The mask for a warpgroup's rows by a tile of keys."""
    first_key = tile * config.tile_keys
    diagonal = row_numbers(first_row + sequence.q_offset - first_key, config.tile_keys)[:, None]
    end = sequence.kv_len - first_key
    if config.has_right:
        end = gl.minimum(end, diagonal + problem.sizes.right + 1)
    bits = ~bits_from(end, config.tile_keys)
    if config.has_left:
        bits = bits & bits_from(diagonal - problem.sizes.left, config.tile_keys)
    return bits_to_mask(bits, config.tile_keys)


@gluon.jit
def transposed_band_mask(
    problem: Problem, sequence: Sequence, first_key: gl.tensor, tile: gl.tensor, config: gl.constexpr
) -> gl.tensor:
    """The mask for a warpgroup's keys by a tile of rows. The caller handles the ends of the sequence."""
    diagonal = row_numbers(first_key - sequence.q_offset - tile * config.tile_rows, config.tile_rows)[:, None]
    bits = -1
    if config.has_right:
        bits = bits_from(diagonal - problem.sizes.right, config.tile_rows)
    if config.has_left:
        bits = ~bits_from(diagonal + problem.sizes.left + 1, config.tile_rows) & bits
    return bits_to_mask(bits, config.tile_rows)
