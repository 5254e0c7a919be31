"""Which elements of a boundary tile lie in the band.

In a product's layout, a thread holds two neighbouring columns of every eight. So one word for each row has a bit
for each of its elements. The band's two sides meet in that word, and each element is one test against a constant.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.coordinates import Sequence
from .arguments import Problem
from .products import product_layout, row_numbers


@gluon.jit
def column_numbers(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))[None, :]


@gluon.jit
def bits_from(column: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Set for a thread's elements from `column` on."""
    past_own = gl.minimum(gl.maximum(column - (column_numbers(COLUMNS) & 6), 0), COLUMNS - 1)
    return (gl.to_tensor(-1) << ((past_own >> 3) * 2)) << gl.minimum(past_own & 7, 2)


@gluon.jit
def are_set(bits: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    columns = column_numbers(COLUMNS)
    # LLVM would see through the word, and make each test a shift and a comparison.
    bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bits], gl.int32, True, 1)
    return (bits & (gl.to_tensor(1) << ((columns >> 3) * 2 + (columns & 1)))) != 0


@gluon.jit
def keys_seen(
    problem: Problem, sequence: Sequence, first_row: gl.tensor, tile: gl.tensor, config: gl.constexpr
) -> gl.tensor:
    """A warpgroup's rows by a tile of keys."""
    first_key = tile * config.tile_keys
    diagonal = row_numbers(first_row + sequence.shift - first_key, config.tile_keys)[:, None]
    end = sequence.keys - first_key
    if config.has_right:
        end = gl.minimum(end, diagonal + problem.sizes.right + 1)
    bits = ~bits_from(end, config.tile_keys)
    if config.has_left:
        bits = bits & bits_from(diagonal - problem.sizes.left, config.tile_keys)
    return are_set(bits, config.tile_keys)


@gluon.jit
def rows_seeing(
    problem: Problem, sequence: Sequence, first_key: gl.tensor, tile: gl.tensor, config: gl.constexpr
) -> gl.tensor:
    """A warpgroup's keys by a tile of rows. The ends of the sequence are left to the caller."""
    diagonal = row_numbers(first_key - sequence.shift - tile * config.tile_rows, config.tile_rows)[:, None]
    bits = -1
    if config.has_right:
        bits = bits_from(diagonal - problem.sizes.right, config.tile_rows)
    if config.has_left:
        bits = ~bits_from(diagonal + problem.sizes.left + 1, config.tile_rows) & bits
    return are_set(bits, config.tile_rows)
