"""A call and its sequences, as a kernel sees them."""

from typing import NamedTuple

import torch

from ..tiles import MAX_LENGTH
from .arguments import FIRST_FUNCTION_WORD, FUNCTIONS, WORDS, load_words
from .variant import Tiling, Variant
from .vector import formats, ir
from .vector.ir import ADDRESS, F32, F64, I8, I32, I64, Number, Value, Variable, clamp, minimum, when
from .vector.memory import Pointer


class View(NamedTuple):
    """A tensor. One that the call lacks has a null address."""

    first: Pointer
    dtype: torch.dtype
    strides: list[Value]

    @property
    def is_given(self) -> Value:
        return self.first.is_given

    def at(self, *indices: Number) -> Pointer:
        return self.first + sum(index * stride for index, stride in zip(indices, self.strides, strict=False))


class Indices(NamedTuple):
    """A tensor of int32 or int64, told apart when the kernel runs."""

    view: View  # of bytes
    itemsize: Value

    @property
    def is_given(self) -> Value:
        return self.view.is_given

    def read(self, *indices: Number) -> Value:
        entry, found = self.view.at(*indices), Variable(0)
        for element in (I32, I64):
            with when(self.itemsize == element.bits // 8):
                found.value = entry.view(element).load().to(I64)
        return found.value


class Sequence(NamedTuple):
    """A batch, or one of the packed sequences. All of it lies inside the tensors, whatever the offsets say."""

    number: Value
    batch: Value  # of the tensors: 0 if they are packed
    first_row: Value
    rows: Value
    first_key: Value
    keys: Value  # in use
    stored_keys: Value
    q_offset: Value  # query row i sits at position i + q_offset


class Problem:
    """The arguments of a launch, read from its block."""

    def __init__(self, block: Pointer, variant: Variant) -> None:
        self.variant, self.dtype = variant, variant.dtype
        self.dim, self.value_dim = variant.dim, variant.value_dim
        self.acc_dtype = torch.promote_types(variant.dtype, torch.float32)
        self.acc_type = F64 if variant.dtype == torch.float64 else F32
        self.tiling = Tiling.of(variant.dtype, variant.dim + variant.value_dim, ir.target())
        self.lanes = self.tiling.lanes
        self.vector = self.acc_type.times(self.lanes)
        self._block = block.view(I64)

        self.batches, self.heads, self.rows = map(self.integer, ("batches", "heads", "rows"))
        self.kv_heads, self.keys = self.integer("kv_heads"), self.integer("keys")
        self.left, self.right = self.integer("left"), self.integer("right")
        self.group = self.heads // self.kv_heads
        self.scale, self.softcap = self.real("scale"), self.real("softcap")
        self.inverse_softcap = 1 / self.softcap

    def integer(self, name: str) -> Value:
        return self._block[WORDS[name]]

    def address(self, name: str) -> Pointer:
        return Pointer((self._block + WORDS[name]).view(ADDRESS).load(), I8)

    def real(self, name: str) -> Value:
        return self.integer(name).view(F64).to(self.acc_type)

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> View:
        """By default in the query's dtype."""
        dtype = dtype or self.dtype
        strides = [self._block[WORDS[name] + 1 + axis] for axis in range(4)]
        return View(self.address(name).view(formats.STORED[dtype]), dtype, strides)

    def function_words(self, role: str) -> Pointer:
        earlier = (getattr(self.variant, each) for each in FUNCTIONS[: FUNCTIONS.index(role)])
        return self._block + FIRST_FUNCTION_WORD + sum(load_words(x, len(x.nodes)) for x in earlier if x)

    def indices(self, name: str) -> Indices:
        view, itemsize = self.tensor(name, torch.uint8), self._block[WORDS[name] + 5]
        return Indices(view._replace(strides=[stride * itemsize for stride in view.strides]), itemsize)

    def sequence(self, index: Value) -> Sequence:
        first_row, rows = self._span("cu_seq_q", index, self.rows)
        is_paged = self.indices("block_table").is_given
        room = minimum(self.keys * ir.where(is_paged, self.integer("table_width"), 1), MAX_LENGTH)
        first_key, stored = self._span("cu_seq_k", index, room)
        used, lengths = Variable(stored), self.indices("seqused_k")
        with when(lengths.is_given):
            used.value = clamp(lengths.read(index), 0, stored)
        batch = ir.where(self.indices("cu_seq_q").is_given, 0, index)
        q_offset = (used.value - rows) * self.integer("bottom_right")
        return Sequence(index, batch, first_row, rows, first_key, used.value, stored, q_offset)

    def _span(self, name: str, index: Value, tokens: Value) -> tuple[Value, Value]:
        offsets, first, count = self.indices(name), Variable(0), Variable(tokens)
        with when(offsets.is_given):
            first.value = clamp(offsets.read(index), 0, tokens)
            count.value = clamp(offsets.read(index + 1), first.value, tokens) - first.value
        return first.value, count.value

    def visible_keys(self, sequence: Sequence, first_position: Number, last_position: Number) -> "Span":
        """The keys that the window leaves visible to any row at these positions."""
        start = clamp(first_position - self.left, 0, sequence.keys)
        return Span(start, clamp(last_position + self.right + 1, start, sequence.keys))

    def all_visible_keys(self, sequence: Sequence) -> "Span":
        return self.visible_keys(sequence, sequence.q_offset, sequence.q_offset + sequence.rows - 1)

    def keys_per_row(self, sequence: Sequence) -> Value:
        """An upper bound."""
        if self.variant.has_key_indices:
            return self.integer("table_width")
        return minimum(self.all_visible_keys(sequence).length, self.left + self.right + 1)


class Span(NamedTuple):
    start: Number
    stop: Number

    @property
    def length(self) -> Value:
        return self.stop - self.start

    @property
    def has_any(self) -> Value:
        return self.stop > self.start

    def relative_to(self, first: Number, count: Number) -> "Span":
        """Its overlap with [first, first + count), counted from `first`."""
        return Span(clamp(self.start - first, 0, count), clamp(self.stop - first, 0, count))
