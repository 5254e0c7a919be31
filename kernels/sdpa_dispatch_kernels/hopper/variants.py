"""The shapes that the kernels can take, as data. Nothing here imports Triton.

A `Tile`'s warps are the consumers: four for each 64 query rows of a program, or for each 64 keys in the
pass for dK and dV. tests/kernels/test_hopper_compile.py compiles every entry with SDPA_TEST_ALL_TILES=1.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ..tiles import Tile, Tiles

# Gluon is experimental, and changes from one release to the next.
TRITON_VERSIONS = ((3, 6), (3, 8), (3, 9))
SHARED_MEMORY = 227 * 1024
WIDEST_FORWARD = 256
WIDEST_BACKWARD = 128
WARPGROUP_ROWS = 64  # of one warpgroup's wgmma
STATS_ROWS = 128  # backward pads each sequence's row statistics to a multiple of this
NUM_STATS = 3  # lse, delta and the factor on dP
MAX_ROW_TILES = 2**29 // STATS_ROWS  # the limit of 32-bit offsets into the row statistics
_BARRIER_BYTES = 1024


class Overlap(NamedTuple):
    """How matmuls and softmax are interleaved. No choice changes a bit of the result."""

    forward_pingpong: bool = True  # warpgroups alternate on the tensor cores
    backward_pingpong: bool = True
    late_rescale: bool = False  # rescale the accumulator during the next QK^T


# Each differs from the default in one way.
OTHER_OVERLAPS = (
    Overlap(forward_pingpong=False),
    Overlap(late_rescale=True),
    Overlap(backward_pingpong=False),
)
# width -> the tiles that each pass may have, the default first
FORWARD = {
    64: (Tile(192, 128, 12, 3), Tile(128, 128, 8, 3)),
    128: (Tile(128, 128, 8, 2), Tile(128, 128, 8, 3), Tile(192, 64, 12, 3)),
    256: (Tile(128, 64, 8, 2),),
}
QUERY_GRAD = {
    64: (Tile(128, 128, 8, 3), Tile(128, 64, 8, 4)),
    128: (Tile(128, 128, 8, 2), Tile(128, 64, 8, 3)),
}
KEY_GRAD = {
    64: (Tile(64, 128, 8, 3), Tile(64, 128, 8, 4)),
    128: (Tile(64, 128, 8, 2), Tile(64, 128, 8, 3)),
}


def width_for(dim: int, value_dim: int) -> int:
    """The channels of a tile. TMA fills those past the head dim with zeros."""
    return next(width for width in FORWARD if max(dim, value_dim) <= width)


def choices(width: int) -> tuple[tuple[Tile, ...], ...]:
    """For each pass. Heads too wide for backward borrow its widest entries, to fill a `Tiles`."""
    narrow = min(width, WIDEST_BACKWARD)
    return FORWARD[width], QUERY_GRAD[narrow], KEY_GRAD[narrow]


def tiles_for(width: int, tuned: Tiles | None = None) -> Tiles:
    """A tuning table is a file that anyone can edit, and a tile that was never compiled could hang the GPU."""
    offered = choices(width)
    if tuned is None:
        return Tiles._make([tiles[0] for tiles in offered])
    for name, tile, tiles in zip(Tiles._fields, tuned, offered, strict=True):
        if tile not in tiles:
            known = " or ".join(str(tuple(each)) for each in tiles)
            raise ValueError(f"hopper got the {name} tile {tuple(tile)} for {width} channels, needs {known}")
    return tuned


def are_offered(numbers: Sequence[int]) -> bool:
    """Whether a tuning table's twelve numbers are tiles of one width."""
    return any(tuple(numbers) == sum(tiles, ()) for width in FORWARD for tiles in product(*choices(width)))


def other_tiles(width: int, backward: bool) -> Iterator[Tiles]:
    """The default with one pass changed."""
    default = tiles_for(width)
    for name, tiles in zip(Tiles._fields[: 3 if backward else 1], choices(width), strict=False):
        yield from (default._replace(**{name: tile}) for tile in tiles[1:])


def has_room_for_output(tile: Tile, width: int) -> bool:
    """Whether shared memory can stage the output apart from Q, so that the next Q loads early."""
    rows = 2 * tile.rows + 2 * tile.stages * tile.keys
    return 2 * rows * width + _BARRIER_BYTES <= SHARED_MEMORY
