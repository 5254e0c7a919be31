"""Reads a tile of quantised keys or values."""

import triton
import triton.language as tl

from .arguments import Factors, QuantParams
from .coordinates import KeyRows
from .memory import RowPointers, load_rows, offset


@triton.jit
def load_dequantized(
    pointers: RowPointers,
    quant: QuantParams,
    FORMAT: tl.constexpr,
    kv_rows: KeyRows,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """A float32 tile padded with zeros. `pointers` address the codes at `kv_rows`."""
    tile = load_codes(pointers, kv_rows.in_bounds, FORMAT.kind, DIM, PADDED, MASKED)
    if FORMAT.zero_point_group > 0:
        tile -= load_factors(quant.zero_points, kv_rows, FORMAT.zero_point_group, DIM, PADDED)
        # Padding that stayed at minus the zero point could overflow half precision once scaled.
        if MASKED or DIM < PADDED:
            tile = tl.where(kv_rows.in_bounds & (tl.arange(0, PADDED)[None, :] < DIM), tile, 0.0)
    return tile * load_factors(quant.scales, kv_rows, FORMAT.scale_group, DIM, PADDED)


@triton.jit
def load_codes(
    pointers: RowPointers,
    in_bounds: tl.tensor,
    KIND: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    if KIND == "int4" or KIND == "uint4":
        pairs = load_rows(pointers, in_bounds, DIM // 2, PADDED // 2, MASKED).to(tl.int32)
        nibbles = tl.reshape(tl.join(pairs & 15, pairs >> 4), (pairs.shape[0], PADDED))
        if KIND == "int4":
            nibbles = (nibbles ^ 8) - 8
        codes = small_integers_to_float(nibbles)
    elif KIND == "fp8_e4m3":
        codes = load_rows(pointers, in_bounds, DIM, PADDED, MASKED).to(tl.float32)
    elif KIND == "fp8_e4m3_bits":
        codes = fp8_bits_to_float(load_rows(pointers, in_bounds, DIM, PADDED, MASKED).to(tl.int32))
    else:
        codes = small_integers_to_float(load_rows(pointers, in_bounds, DIM, PADDED, MASKED).to(tl.int32))
    return codes


@triton.jit
def small_integers_to_float(integers: tl.tensor) -> tl.tensor:
    # Floats near 1.5 * 2**23 are one apart. Two additions are faster than the conversion instruction.
    return (integers + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def fp8_bits_to_float(bits: tl.tensor) -> tl.tensor:
    # Moved into a float16's fields, an e4m3 number is 2**8 too small, subnormals included.
    magnitude = bits & 0x7F
    half = tl.where(magnitude == 0x7F, 0x7FFF, ((bits & 0x80) << 8) | (magnitude << 7))
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def load_factors(
    factors: Factors,
    kv_rows: KeyRows,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Scales or zero points, in a shape that broadcasts to the tile."""
    # One value is loaded per run of channels: the longest power of two that never straddles two groups.
    RUN: tl.constexpr = PADDED if GROUP == DIM else GROUP & (0 - GROUP)
    channels = tl.arange(0, PADDED // RUN)[None, :] * RUN
    offsets = offset(kv_rows.head, factors.head_stride, 1, True)
    offsets += offset(channels // GROUP, factors.group_stride, 1, True)
    in_range = channels < DIM
    if factors.slot_stride is not None:
        offsets = offsets + offset(kv_rows.slot, factors.slot_stride, 1, True)
    if factors.row_stride is not None:
        offsets = offsets + offset(kv_rows.rows, factors.row_stride, 1, True)
        in_range = in_range & kv_rows.in_bounds
    # Loaded flat: for gfx942, Triton 3.6 takes a 2-D load here for the tile itself and fails to compile.
    offsets, in_range = tl.broadcast(offsets, in_range)
    loaded = tl.load(factors.ptr + tl.ravel(offsets), mask=tl.ravel(in_range), other=0)
    loaded = tl.reshape(loaded, offsets.shape).to(tl.float32)
    if RUN > 1 and RUN < PADDED:
        runs = tl.broadcast_to(loaded[:, :, None], (loaded.shape[0], loaded.shape[1], RUN))
        loaded = tl.reshape(runs, (loaded.shape[0], PADDED))
    return loaded
