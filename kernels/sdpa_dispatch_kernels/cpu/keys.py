"""Tiles of keys: which keys a tile holds, and reading them wherever and however they are stored."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .problem import Problem, Span, View
from .rows import Rows
from .variant import TILE_KEYS, Coding
from .vector import formats, ir
from .vector.ir import ADDRESS, I8, I32, I64, Number, Value, Variable, loop, minimum, when
from .vector.memory import Buffer, Pointer, Scratch

SPARE_LINES = 8  # that a product may read past the end of a span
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

    def line(self, line: Number) -> Pointer:
        return Pointer(self.addresses.pointer(line).view(ADDRESS).load(), self.view.first.element)


class Store:
    """The keys or the values."""

    def __init__(
        self, problem: Problem, scratch: Scratch, name: str, dim: int, coding: Coding | None
    ) -> None:
        self._problem, self.dim, self._coding = problem, dim, coding
        dtypes = {name: problem.dtype}
        if coding is not None:
            dtypes = {name: _CODES.get(coding.kind, torch.uint8), f"{name}_scales": coding.scale_dtype}
            if coding.zero_point_dtype is not None:
                dtypes[f"{name}_zero_points"] = coding.zero_point_dtype
        # Decode looks one tile ahead.
        self.parts = [
            _Located(problem.tensor(*each), scratch.take(I64, 2 * TILE_KEYS + SPARE_LINES))
            for each in dtypes.items()
        ]
        self._channels_in_element = 2 if coding is not None and coding.kind.endswith("int4") else 1
        # Where nothing is rounded after it, a token's one scale may multiply a whole dot product.
        self.may_defer_scale = coding is not None and coding.groups == 1 and problem.dtype == torch.float32

    def pointer(self, line: Number, channel: Number) -> Pointer:
        return self.parts[0].line(line) + channel // self._channels_in_element

    def starts_cache_line(self, channel: int) -> bool:
        return channel * self.parts[0].view.dtype.itemsize // self._channels_in_element % 64 == 0

    def scale(self, line: Number) -> Value:
        """A token's one scale."""
        return self._term(self.parts[1], line, 0)

    def read(self, line: Number, channel: Number, count: int, defers_scale: bool = False) -> Value:
        """A vector of so many channels, followed by zeros."""
        problem, coding, source = self._problem, self._coding, self.pointer(line, channel)
        if coding is None:
            return formats.read(source, problem.dtype, count, problem.lanes)
        if self._channels_in_element == 2:
            codes = _nibbles(source, count, problem.lanes, is_signed=coding.kind == "int4")
        else:
            codes = formats.read(source, self.parts[0].view.dtype, count, problem.lanes)
        if coding.zero_point_groups:
            codes -= self._terms(self.parts[2], coding.zero_point_groups, line, channel, count)
        if not defers_scale:
            codes *= self._terms(self.parts[1], coding.groups, line, channel, count)
        values = formats.decode(formats.encode(codes, problem.dtype), problem.dtype)
        return ir.resized(ir.resized(values, count), problem.lanes)

    def _term(self, terms: _Located, line: Number, group: Number) -> Value:
        return formats.read(terms.line(line) + group, terms.view.dtype, 1, 1).to(ir.F32)

    def _terms(self, terms: _Located, groups: int, line: Number, channel: Number, count: int) -> Value:
        """The scale or zero point of each lane. Vectors start on multiples of their length."""
        size, lanes = self.dim // groups, self._problem.lanes
        if groups == 1 or size % lanes == 0:
            return self._term(terms, line, 0 if groups == 1 else channel // size)
        if lanes % size == 0:
            own = formats.read(terms.line(line) + channel // size, terms.view.dtype, count // size, lanes)
            return ir.shuffle(own, own, [lane // size for lane in range(lanes)]).to(ir.F32)
        found, run = ir.constant(0, ir.F32.times(lanes)), math.gcd(size, lanes)
        for lane in range(0, count, run):
            found = ir.where(
                ir.constants(range(lanes)) >= lane, self._term(terms, line, (channel + lane) // size), found
            )
        return found

    def load(self, tile: Buffer, lines: Span) -> None:
        """The copy converts, and ends the cache conflicts of strides such as 4,096 bytes."""
        for line in loop(*lines):
            for first, channels in ir.chunks(self.dim, 8 * tile.lanes):
                offsets = range(0, channels, tile.lanes)
                vectors = [self.read(line, first + at, min(channels - at, tile.lanes)) for at in offsets]
                for at, vector in zip(offsets, vectors, strict=True):
                    tile[line, first + at] = vector


def _nibbles(source: Pointer, count: int, lanes: int, is_signed: bool) -> Value:
    """Each lane takes the int32 that holds its code, and shifts the rest out."""
    words = ir.resized(source.view(I8).load(count // 2), max(lanes // 2, 4)).view(I32)
    at_top = ir.shuffle(words, words, [lane // 8 for lane in range(lanes)]) << ir.constants(
        28 - 4 * (lane % 8) for lane in range(lanes)
    )
    return (at_top >> 28 if is_signed else at_top.shift_in_zeros(28)).to(ir.F32)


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
                first, stride = part.view.at(outer.value, self._rows.kv_head, token.value), part.view.strides[2]
                stride *= part.view.dtype.itemsize
                addresses = Variable(ir.constants(range(SPARE_LINES)).to(I64) * stride + first.as_integer)
                step = ir.splat(stride * SPARE_LINES, SPARE_LINES)
                for own in loop(line.value, stop.value, SPARE_LINES):
                    part.addresses[own] = addresses.value
                    addresses.value += step
            line.value = stop.value
        for part in parts:
            part.addresses[lines.stop] = ir.splat(part.addresses.scalar(lines.stop - 1), SPARE_LINES)
