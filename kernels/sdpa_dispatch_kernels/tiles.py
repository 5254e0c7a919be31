"""Tile sizes for each GPU family, as data.

Tables rather than `triton.autotune`, which stalls the first call and breaks graph capture.
tests/kernels/test_compile.py checks that a sample of the entries fit their family's shared memory. After
changing one, run it with SDPA_TEST_ALL_TILES=1, which compiles them all.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int  # query rows
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    query_grad: Tile
    key_grad: Tile


class Gpu(NamedTuple):
    family: str  # a key of the tables below
    multiprocessors: int
    tiles: Tiles | None = None  # measured on this GPU; they replace the table's entry
    # The self-test sets these, so that its short call gets the kernels of a long one.
    scans_masks: bool | None = None
    needs_int64: bool = False


# A call with at most this many query rows is decode: it packs GQA heads into one tile, and may split KV.
MAX_DECODE_Q_LEN = 32
MAX_SPLITS = 64
MAX_BOUNDING_PROGRAMS = 256
# The limit on rows, keys, packed tokens, pages, batches and heads. Addresses may be 64-bit, but positions, their
# sums and split ranges are always 32-bit.
MAX_LENGTH = 2**28
# Scanning a mask adds a launch, of the order of 10 microseconds. By published throughput, a program needs
# about that long for 512 keys, so a smaller mask cannot skip enough to repay it.
MIN_SCANNED_SCORES = 512 * 512
_MIN_KEYS_PER_SPLIT = 512
# These convert fp8 in hardware. The others decode its bits: "consumer" includes sm_86, which has no fp8.
CONVERTS_FP8 = ("hopper", "blackwell")

Table = dict[str, dict[int, Tiles]]


def _tiles(*passes: tuple[int, int, int, int]) -> Tiles:
    return Tiles(*(Tile(*sizes) for sizes in passes))


# family -> widest head dim -> (rows, keys, warps, stages) for forward, dQ, and dK with dV
FLASH: Table = {
    "hopper": {
        64: _tiles((128, 64, 8, 3), (128, 64, 8, 3), (64, 128, 8, 2)),
        128: _tiles((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3)),
        256: _tiles((128, 32, 8, 3), (128, 32, 8, 2), (32, 128, 8, 2)),
    },
    "blackwell": {
        64: _tiles((128, 64, 8, 3), (128, 64, 8, 2), (64, 128, 8, 2)),
        128: _tiles((128, 64, 8, 3), (128, 64, 8, 2), (32, 128, 8, 2)),
        256: _tiles((128, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 2)),
    },
    "ampere": {
        64: _tiles((128, 64, 4, 3), (128, 32, 4, 3), (32, 128, 8, 3)),
        128: _tiles((128, 64, 8, 3), (128, 32, 8, 3), (32, 64, 8, 3)),
        256: _tiles((128, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 2)),
    },
    "consumer": {
        64: _tiles((128, 64, 4, 3), (128, 32, 4, 3), (32, 128, 8, 3)),
        128: _tiles((128, 32, 8, 3), (64, 32, 4, 2), (32, 64, 8, 2)),
        256: _tiles((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 8, 1)),
    },
    "amd": {
        64: _tiles((128, 64, 4, 1), (128, 32, 4, 1), (32, 128, 4, 1)),
        128: _tiles((128, 64, 4, 1), (64, 32, 4, 1), (32, 64, 4, 1)),
        256: _tiles((64, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
    },
}

# These leave room for a float32 mask tile in each stage.
EFFICIENT_HALF: Table = {
    "hopper": {
        64: _tiles((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3)),
        128: _tiles((128, 64, 8, 3), (128, 32, 8, 3), (32, 128, 8, 3)),
        256: _tiles((128, 32, 8, 2), (64, 32, 8, 2), (32, 64, 8, 2)),
        512: _tiles((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 8, 2)),
    },
    "blackwell": {
        64: _tiles((128, 64, 8, 3), (128, 64, 8, 2), (32, 128, 8, 2)),
        128: _tiles((128, 64, 8, 2), (128, 32, 8, 2), (32, 128, 8, 2)),
        256: _tiles((128, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 2)),
        512: _tiles((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 8, 2)),
    },
    "ampere": {
        64: _tiles((128, 64, 8, 3), (128, 32, 8, 3), (32, 128, 8, 3)),
        128: _tiles((128, 64, 8, 2), (128, 32, 8, 2), (32, 64, 8, 2)),
        256: _tiles((64, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 2)),
        512: _tiles((32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
    "consumer": {
        64: _tiles((128, 32, 8, 3), (64, 32, 4, 3), (32, 64, 4, 2)),
        128: _tiles((128, 32, 8, 2), (64, 32, 4, 2), (32, 64, 8, 2)),
        256: _tiles((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 8, 1)),
        512: _tiles((16, 16, 4, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
    "amd": {
        64: _tiles((128, 64, 4, 1), (64, 32, 4, 1), (32, 64, 4, 1)),
        128: _tiles((128, 32, 4, 1), (64, 32, 4, 1), (32, 64, 4, 1)),
        256: _tiles((64, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
        512: _tiles((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    },
}

# tf32x3 keeps two copies of each operand, so these are small.
EFFICIENT_FLOAT32: Table = {
    "hopper": {
        64: _tiles((128, 32, 8, 2), (64, 32, 4, 2), (32, 32, 4, 2)),
        128: _tiles((32, 32, 4, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
        256: _tiles((32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1)),
        512: _tiles((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
    "blackwell": {
        64: _tiles((128, 32, 8, 2), (32, 32, 4, 2), (32, 32, 4, 2)),
        128: _tiles((32, 32, 4, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
        256: _tiles((32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1)),
        512: _tiles((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
    "ampere": {
        64: _tiles((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2)),
        128: _tiles((32, 32, 4, 2), (32, 32, 8, 1), (32, 32, 8, 1)),
        256: _tiles((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
    "consumer": {
        64: _tiles((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1)),
        128: _tiles((32, 32, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
        256: _tiles((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
    "amd": {
        64: _tiles((64, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
        128: _tiles((32, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
        256: _tiles((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    },
}

# For the kernels with one query row per program, where `rows` counts query heads.
# Head dims above 256 are forward only, and those above `MAIN_DIM` take two matmuls for QK^T.
MAIN_DIM = 512
WIDEST_TRAINED_BY_ROW = 256
_NARROW_BY_ROW = {
    128: _tiles((64, 64, 4, 2), (64, 32, 4, 2), (32, 32, 4, 1)),
    256: _tiles((32, 32, 4, 2), (32, 32, 4, 1), (32, 16, 4, 1)),
}
_WIDE_BY_ROW = {
    "hopper": (64, 16, 8, 2),
    "blackwell": (32, 32, 8, 2),
    "ampere": (32, 32, 8, 1),
    "consumer": (16, 16, 4, 1),
    "amd": (16, 16, 4, 1),
}
BY_ROW_HALF: Table = {
    family: _NARROW_BY_ROW | {576: _tiles(*[tile] * 3)} for family, tile in _WIDE_BY_ROW.items()
}
BY_ROW_FLOAT32: Table = {
    family: {128 if family == "consumer" else 256: _tiles(*[(16, 16, 4, 1)] * 3)} for family in FLASH
}


def ceil_div(size: int, tile: int) -> int:
    return -(-size // tile)


def efficient_table(element_size: int) -> Table:
    return EFFICIENT_FLOAT32 if element_size == 4 else EFFICIENT_HALF


def row_table(element_size: int) -> Table:
    return BY_ROW_FLOAT32 if element_size == 4 else BY_ROW_HALF


def widest_head(table: Table, family: str) -> int:
    return max(table[family])


def lookup(table: Table, family: str, head_dim: int) -> Tiles:
    for widest, tiles in table[family].items():
        if head_dim <= widest:
            return tiles
    raise ValueError(f"no tiles for a head dim of {head_dim} on {family}")


def for_decode(tile: Tile, rows: int) -> Tile:
    """Shrinks a forward tile to the `rows` of a decode step: q_len times the query heads per KV head."""
    fitted = min(tile.rows, 64, max(16, 1 << (rows - 1).bit_length()))
    return Tile(fitted, min(tile.keys, 64), 4 if tile.rows > 32 else tile.warps, tile.stages)


def for_one_row(tile: Tile, heads: int) -> Tile:
    return tile._replace(rows=min(tile.rows, max(16, 1 << (heads - 1).bit_length())))


def for_quantized(tile: Tile, has_fine_scales: bool) -> Tile:
    """Leaves shared memory for quantised codes, their scales and their dequantised copy."""
    return tile._replace(keys=min(tile.keys, 64), stages=1 if has_fine_scales else tile.stages)


def fits_dk_and_dv(tile: Tile, padded_dims: int) -> bool:
    """Whether the dK and dV accumulators, `padded_dims` wide in total, leave half of the registers free."""
    return tile.keys * padded_dims <= 128 * 32 * tile.warps


def for_pages(tile: Tile) -> Tile:
    """The page lookup needs a pipeline stage of its own for each tile in flight."""
    return tile._replace(stages=2 * tile.stages - 1)


def key_splits(programs: int | None, keys: int, tile: Tile, requested: int | None, gpu: Gpu) -> int:
    """The number of KV splits. Unless one is `requested`, only decode splits, and only when its `programs`
    would leave multiprocessors idle."""
    if requested is not None:
        return min(requested, MAX_SPLITS, ceil_div(keys, tile.keys))
    if programs is None or programs >= 0.8 * gpu.multiprocessors:
        return 1
    # Two programs for each multiprocessor keep enough loads in flight. More only add to the merge.
    return max(1, min(2 * gpu.multiprocessors // max(programs, 1), keys // _MIN_KEYS_PER_SPLIT, MAX_SPLITS))


def mask_scan_pays(queries: int, keys: int) -> bool:
    """Whether a mask can skip enough work to repay the scan that builds its block mask."""
    return queries > MAX_DECODE_Q_LEN and queries * keys >= MIN_SCANNED_SCORES


def bounding_programs(rows: int) -> int:
    """How many programs search for the largest norm among `rows` queries or keys."""
    return min(ceil_div(rows, 256), MAX_BOUNDING_PROGRAMS)
