"""Tiles of keys: which keys a tile holds, and reading them wherever and however they are stored."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .problem import Problem, Span, View
from .rows import Rows
from .variant import TILE_KEYS, QuantFormat
from .vector import formats, ir
from .vector.ir import ADDRESS, F32, I8, I32, I64, Number, Value, Variable, loop, minimum, when
from .vector.memory import CACHE_LINE, Buffer, Pointer, Scratch

SPARE_LINES = 8  # that a matmul may read past the end of a span
_SCALES, _ZERO_POINTS = 1, 2  # indices into `KVTensor.parts`
_CODES = {"int8": torch.int8, "fp8_e4m3": torch.float8_e4m3fn}  # the others are held in uint8


class Tile(NamedTuple):
    """Up to `TILE_KEYS` keys: consecutive ones from `first_key`, or those in `indices`.

    A line is a position in the tile, and so one line of any `Buffer` that holds the tile.
    """

    lines: Span  # that hold a key
    first_key: Number = 0
    indices: Buffer | None = None
    ends_indices: Number = True

    def key(self, line: Number) -> Value:
        return self.first_key + line if self.indices is None else self.indices.scalar(line).to(I64)

    def keys(self, line: Number, lanes: int) -> Value:
        return ir.constants(range(lanes)) + self.key(line) if self.indices is None else self.indices[line]


def tiles(keys: Span, aligned_to: Number = 0) -> Iterator[Tile]:
    """Tile edges are at fixed offsets from `aligned_to`, so a row's sums do not depend on the rest of its block."""
    for first_key in loop(keys.start - (keys.start - aligned_to) % TILE_KEYS, keys.stop, TILE_KEYS):
        yield Tile(keys.relative_to(first_key, TILE_KEYS), first_key)


def indexed_tiles(rows: Rows, scratch: Scratch, positions: Span, keys: Span) -> Iterator[Tile]:
    """Gathers entries `positions` of the rows' `key_indices` into tiles. Indices outside `keys` are skipped."""
    key_indices, indices, position = (
        rows.problem.indices("key_indices"),
        scratch.allocate(I32, TILE_KEYS + SPARE_LINES),
        Variable(positions.start),
    )
    with ir.while_loop(lambda: position.value < positions.stop):
        count, token = Variable(0), rows.token(0)
        with ir.while_loop(lambda: (position.value < positions.stop) & (count.value < TILE_KEYS)):
            key = key_indices.read(rows.sequence.batch, rows.kv_head, token, position.value)
            indices[count.value] = key
            count.value += (key >= keys.start) & (key < keys.stop)
            position.value += 1
        yield Tile(Span(0, count.value), indices=indices, ends_indices=position.value == positions.stop)


class _Located(NamedTuple):
    """A tensor of (batch or page, KV head, token, ...), and the address of each line of the tile in it."""

    view: View
    addresses: Buffer
    offset: Number = 0  # to another KV head

    def line(self, address: Pointer) -> Pointer:
        return Pointer(address.view(ADDRESS).load(), self.view.first.element) + self.offset


class KVTensor:
    """K or V, plain or quantised, with the addresses of the current tile."""

    def __init__(
        self, problem: Problem, scratch: Scratch, name: str, dim: int, quant: QuantFormat | None
    ) -> None:
        self.problem, self.dim, self.quant = problem, dim, quant
        dtypes = {name: problem.dtype}
        if quant is not None:
            dtypes = {name: _CODES.get(quant.kind, torch.uint8), f"{name}_scales": quant.scale_dtype}
            if quant.zero_point_dtype is not None:
                dtypes[f"{name}_zero_points"] = quant.zero_point_dtype
        # Decode prefetches at most one tile ahead, and each tile is followed by spare lines.
        lines = 2 * (TILE_KEYS + SPARE_LINES)
        self.parts = [
            _Located(problem.tensor(*each), scratch.allocate(I64, lines)) for each in dtypes.items()
        ]
        self.channels_in_element = 2 if quant is not None and quant.kind.endswith("int4") else 1
        self.channels_in_cache_line = CACHE_LINE // dtypes[name].itemsize * self.channels_in_element
        # A per-token scale may be applied after the dot product, if no rounding comes between.
        self.may_defer_scale = quant is not None and quant.groups == 1 and problem.dtype == torch.float32

    def of_head(self, head_offset: Number) -> "KVTensor":
        """The same keys, `head_offset` KV heads further on."""
        moved = copy.copy(self)
        moved.parts = [part._replace(offset=head_offset * part.view.strides[1]) for part in self.parts]
        return moved

    def line(self, line: Number) -> "KVRow":
        return KVRow(self, [part.line(part.addresses.pointer(line)) for part in self.parts])

    def addresses(self, line: Number) -> Pointer:
        """The addresses of the elements or codes, from this line on."""
        return self.parts[0].addresses.pointer(line)

    def line_at(self, address: Pointer) -> "KVRow":
        """For prefetching only. The address may be V's in place of K's, since a wrong prefetch does no harm."""
        return KVRow(self, [self.parts[0].line(address)])

    def load(self, tile: Buffer, lines: Span) -> None:
        """Copies the tile into a buffer. That converts it, and avoids the cache conflicts of strides such as
        4,096."""
        for line in loop(*lines):
            source = self.line(line)
            for channel, count in ir.chunks(self.dim, tile.lanes, unroll=8):
                tile[line, channel] = source.read(channel, count)


class KVRow:
    """One key or value: the address of its elements, or of its codes, scales and zero points."""

    def __init__(self, kv: KVTensor, parts: list[Pointer]) -> None:
        self._kv, self._parts, self._lanes = kv, parts, kv.problem.lanes

    def prefetch(self, channel: Number) -> None:
        (self._parts[0] + channel // self._kv.channels_in_element).prefetch()

    @property
    def scale(self) -> Value:
        """For a row with a single scale."""
        return self._load(_SCALES, 0, 1, 1)

    def read(self, channel: Number, count: int, defers_scale: bool = False) -> Value:
        """A vector of `count` channels, dequantised and padded with zeros."""
        kv, quant, dtype = self._kv, self._kv.quant, self._kv.problem.dtype
        if quant is None:
            return formats.read(self._parts[0] + channel, dtype, count, self._lanes)
        if kv.channels_in_element == 2:
            codes = _nibbles(self._parts[0] + channel // 2, count, self._lanes, quant.kind == "int4")
        else:
            codes = self._load(0, channel, count, self._lanes)
        if quant.zero_point_groups:
            codes -= self._quant_params(_ZERO_POINTS, quant.zero_point_groups, channel, count)
        if not defers_scale:
            codes *= self._quant_params(_SCALES, quant.groups, channel, count)
        rounded = formats.decode(formats.encode(codes, dtype), dtype)
        return ir.resized(ir.resized(rounded, count), self._lanes)

    def _load(self, part: int, first: Number, count: int, lanes: int) -> Value:
        dtype = self._kv.parts[part].view.dtype
        return formats.read(self._parts[part] + first, dtype, count, lanes).to(F32)

    def _quant_params(self, part: int, groups: int, channel: Number, count: int) -> Value:
        """The scale or zero point of each lane. Vectors start on multiples of their length."""
        size, lanes = self._kv.dim // groups, self._lanes
        if groups == 1 or size % lanes == 0:
            return self._load(part, 0 if groups == 1 else channel // size, 1, 1)
        if lanes % size == 0:
            params = self._load(part, channel // size, count // size, lanes)
            return ir.shuffle(params, params, [lane // size for lane in range(lanes)])
        found = ir.constant(0, F32.times(lanes))
        for lane in range(0, count, math.gcd(size, lanes)):
            param = self._load(part, (channel + lane) // size, 1, 1)
            found = ir.where(ir.constants(range(lanes)) >= lane, param, found)
        return found


def _nibbles(source: Pointer, count: int, lanes: int, is_signed: bool) -> Value:
    """Each lane takes the int32 that holds its code, and shifts the rest out."""
    words = ir.resized(source.view(I8).load(count // 2), max(lanes // 2, 4)).view(I32)
    shifted = ir.shuffle(words, words, [lane // 8 for lane in range(lanes)]) << ir.constants(
        28 - 4 * (lane % 8) for lane in range(lanes)
    )
    return (shifted >> 28 if is_signed else shifted.shift_in_zeros(28)).to(F32)


class KVCache:
    """The keys and values of one KV head of one sequence."""

    def __init__(self, rows: Rows, scratch: Scratch) -> None:
        problem = rows.problem
        self._rows, self._problem = rows, problem
        self.keys = KVTensor(problem, scratch, "key", problem.dim, problem.variant.key_format)
        self.values = KVTensor(problem, scratch, "value", problem.value_dim, problem.variant.value_format)

    def locate(self, tile: Tile, lines: Span) -> None:
        """Finds the addresses of these lines, a page at a time. The spare lines repeat the last address."""
        problem, sequence, parts = self._problem, self._rows.sequence, self.keys.parts + self.values.parts
        table, line = problem.indices("block_table"), Variable(lines.start)
        with ir.while_loop(lambda: line.value < lines.stop):
            key = tile.key(line.value)
            outer, token = Variable(sequence.batch), Variable(sequence.first_key + key)
            stop = Variable(lines.stop if tile.indices is None else line.value + 1)
            with when(table.is_given):
                page_size = problem.keys
                outer.value = ir.clamp(
                    table.read(sequence.number, key // page_size), 0, problem.integer("pages") - 1
                )
                token.value = key % page_size
                stop.value = minimum(stop.value, line.value + page_size - token.value)
            for part in parts:
                first, stride = (
                    part.view.at(outer.value, self._rows.kv_head, token.value),
                    part.view.strides[2],
                )
                stride *= part.view.dtype.itemsize
                addresses = Variable(ir.constants(range(SPARE_LINES)).to(I64) * stride + first.as_integer)
                step = ir.splat(stride * SPARE_LINES, SPARE_LINES)
                for first_line in loop(line.value, stop.value, SPARE_LINES):
                    part.addresses[first_line] = addresses.value
                    addresses.value += step
            line.value = stop.value
        for part in parts:
            part.addresses[lines.stop] = ir.splat(part.addresses.scalar(lines.stop - 1), SPARE_LINES)
