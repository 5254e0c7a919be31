"""Tiles of keys: which keys a tile holds, and reading them wherever and however they are stored."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .problem import Problem, Span, View
from .rows import Rows
from .variant import TILE_KEYS, Coding
from .vector import formats, ir
from .vector.ir import ADDRESS, F32, I8, I32, I64, Number, Value, Variable, loop, minimum, when
from .vector.memory import CACHE_LINE, Buffer, Pointer, Scratch

SPARE_LINES = 8  # that a product may read past the end of a span
_SCALES, _ZERO_POINTS = 1, 2  # among the parts of a store
_CODES = {"int8": torch.int8, "fp8_e4m3": torch.float8_e4m3fn}  # the others are held in uint8


class Tile(NamedTuple):
    """Up to `TILE_KEYS` keys, one to a line: neighbours from `first_key` on, or those that `listed` names."""

    lines: Span  # that hold a key
    first_key: Number = 0
    listed: Buffer | None = None
    ends_list: Number = True

    def key(self, line: Number) -> Value:
        return self.first_key + line if self.listed is None else self.listed.scalar(line).to(I64)

    def keys(self, line: Number, lanes: int) -> Value:
        return ir.constants(range(lanes)) + self.key(line) if self.listed is None else self.listed[line]


def tiles(keys: Span, origin: Number = 0) -> Iterator[Tile]:
    """Their edges are fixed from the origin, so a row's sums are the same in any company."""
    for first_key in loop(keys.start - (keys.start - origin) % TILE_KEYS, keys.stop, TILE_KEYS):
        yield Tile(keys.relative_to(first_key, TILE_KEYS), first_key)


def listed_tiles(rows: Rows, scratch: Scratch, places: Span, keys: Span) -> Iterator[Tile]:
    """What these places of the rows' one list name among `keys`. Anything else is a filler, and is not followed."""
    indices, listed, place = (
        rows.problem.indices("key_indices"),
        scratch.take(I32, TILE_KEYS + SPARE_LINES),
        Variable(places.start),
    )
    with ir.as_long_as(lambda: place.value < places.stop):
        count, token = Variable(0), rows.token(0)
        with ir.as_long_as(lambda: (place.value < places.stop) & (count.value < TILE_KEYS)):
            key = indices.read(rows.sequence.batch, rows.kv_head, token, place.value)
            listed[count.value] = key
            count.value += (key >= keys.start) & (key < keys.stop)
            place.value += 1
        yield Tile(Span(0, count.value), listed=listed, ends_list=place.value == places.stop)


class _Located(NamedTuple):
    """A tensor of (batch or page, KV head, token, ...), and the address of each line of the tile in it."""

    view: View
    addresses: Buffer
    offset: Number = 0  # to another KV head

    def line(self, address: Pointer) -> Pointer:
        return Pointer(address.view(ADDRESS).load(), self.view.first.element) + self.offset


class Store:
    """The keys or the values."""

    def __init__(
        self, problem: Problem, scratch: Scratch, name: str, dim: int, coding: Coding | None
    ) -> None:
        self.problem, self.dim, self.coding = problem, dim, coding
        dtypes = {name: problem.dtype}
        if coding is not None:
            dtypes = {name: _CODES.get(coding.kind, torch.uint8), f"{name}_scales": coding.scale_dtype}
            if coding.zero_point_dtype is not None:
                dtypes[f"{name}_zero_points"] = coding.zero_point_dtype
        # Decode looks ahead by a tile at most. Spare lines follow, and it may ask to prefetch as many again.
        lines = 2 * (TILE_KEYS + SPARE_LINES)
        self.parts = [_Located(problem.tensor(*each), scratch.take(I64, lines)) for each in dtypes.items()]
        self.channels_in_element = 2 if coding is not None and coding.kind.endswith("int4") else 1
        self.channels_in_cache_line = CACHE_LINE // dtypes[name].itemsize * self.channels_in_element
        # Where nothing is rounded after it, a token's one scale may multiply a whole dot product.
        self.may_defer_scale = coding is not None and coding.groups == 1 and problem.dtype == torch.float32

    def of_head(self, later: Number) -> "Store":
        """The same lines, so many KV heads on."""
        moved = copy.copy(self)
        moved.parts = [part._replace(offset=later * part.view.strides[1]) for part in self.parts]
        return moved

    def line(self, line: Number) -> "Line":
        return Line(self, [part.line(part.addresses.pointer(line)) for part in self.parts])

    def addresses(self, line: Number) -> Pointer:
        """Of its codes or elements, from this line on."""
        return self.parts[0].addresses.pointer(line)

    def line_at(self, address: Pointer) -> "Line":
        """Only to prefetch. The address may be the other store's, since a wrong guess does no harm."""
        return Line(self, [self.parts[0].line(address)])

    def load(self, tile: Buffer, lines: Span) -> None:
        """The copy converts, and ends the cache conflicts of strides such as 4,096 bytes."""
        for line in loop(*lines):
            source = self.line(line)
            for channel, count in ir.chunks(self.dim, tile.lanes, unroll=8):
                tile[line, channel] = source.read(channel, count)


class Line:
    """One key or value: the address of its elements, or of its codes, scales and zero points."""

    def __init__(self, store: Store, parts: list[Pointer]) -> None:
        self._store, self._parts, self._lanes = store, parts, store.problem.lanes

    def prefetch(self, channel: Number) -> None:
        (self._parts[0] + channel // self._store.channels_in_element).prefetch()

    @property
    def scale(self) -> Value:
        """Where it has just one."""
        return self._load(_SCALES, 0, 1, 1)

    def read(self, channel: Number, count: int, defers_scale: bool = False) -> Value:
        """A vector of so many channels, followed by zeros."""
        store, coding, dtype = self._store, self._store.coding, self._store.problem.dtype
        if coding is None:
            return formats.read(self._parts[0] + channel, dtype, count, self._lanes)
        if store.channels_in_element == 2:
            codes = _nibbles(self._parts[0] + channel // 2, count, self._lanes, coding.kind == "int4")
        else:
            codes = self._load(0, channel, count, self._lanes)
        if coding.zero_point_groups:
            codes -= self._terms(_ZERO_POINTS, coding.zero_point_groups, channel, count)
        if not defers_scale:
            codes *= self._terms(_SCALES, coding.groups, channel, count)
        rounded = formats.decode(formats.encode(codes, dtype), dtype)
        return ir.resized(ir.resized(rounded, count), self._lanes)

    def _load(self, part: int, first: Number, count: int, lanes: int) -> Value:
        dtype = self._store.parts[part].view.dtype
        return formats.read(self._parts[part] + first, dtype, count, lanes).to(F32)

    def _terms(self, part: int, groups: int, channel: Number, count: int) -> Value:
        """The scale or zero point of each lane. Vectors start on multiples of their length."""
        size, lanes = self._store.dim // groups, self._lanes
        if groups == 1 or size % lanes == 0:
            return self._load(part, 0 if groups == 1 else channel // size, 1, 1)
        if lanes % size == 0:
            own = self._load(part, channel // size, count // size, lanes)
            return ir.shuffle(own, own, [lane // size for lane in range(lanes)])
        found = ir.constant(0, F32.times(lanes))
        for lane in range(0, count, math.gcd(size, lanes)):
            term = self._load(part, (channel + lane) // size, 1, 1)
            found = ir.where(ir.constants(range(lanes)) >= lane, term, found)
        return found


def _nibbles(source: Pointer, count: int, lanes: int, is_signed: bool) -> Value:
    """Each lane takes the int32 that holds its code, and shifts the rest out."""
    words = ir.resized(source.view(I8).load(count // 2), max(lanes // 2, 4)).view(I32)
    at_top = ir.shuffle(words, words, [lane // 8 for lane in range(lanes)]) << ir.constants(
        28 - 4 * (lane % 8) for lane in range(lanes)
    )
    return (at_top >> 28 if is_signed else at_top.shift_in_zeros(28)).to(F32)


class Cache:
    """The keys and values of one KV head of one sequence."""

    def __init__(self, rows: Rows, scratch: Scratch) -> None:
        problem = rows.problem
        self._rows, self._problem = rows, problem
        self.keys = Store(problem, scratch, "key", problem.dim, problem.variant.key_coding)
        self.values = Store(problem, scratch, "value", problem.value_dim, problem.variant.value_coding)

    def locate(self, tile: Tile, lines: Span) -> None:
        """Finds the addresses of these lines, a page at a time. The spare lines repeat the last one."""
        problem, sequence, parts = self._problem, self._rows.sequence, self.keys.parts + self.values.parts
        table, line = problem.indices("block_table"), Variable(lines.start)
        with ir.as_long_as(lambda: line.value < lines.stop):
            key = tile.key(line.value)
            outer, token = Variable(sequence.batch), Variable(sequence.first_key + key)
            stop = Variable(lines.stop if tile.listed is None else line.value + 1)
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
                for own in loop(line.value, stop.value, SPARE_LINES):
                    part.addresses[own] = addresses.value
                    addresses.value += step
            line.value = stop.value
        for part in parts:
            part.addresses[lines.stop] = ir.splat(part.addresses.scalar(lines.stop - 1), SPARE_LINES)
