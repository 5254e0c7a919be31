"""Pointers, and two-dimensional buffers in a thread's scratch memory."""

from collections.abc import Iterator

from . import ir
from .ir import ADDRESS, I8, I32, I64, VOID, Number, Type, Value

CACHE_LINE = 64  # bytes


class Pointer:
    """To elements of one type. Indexing reads or writes scalars; a vector may be assigned too."""

    def __init__(self, address: Value, element: Type) -> None:
        self.address, self.element = address, element

    def __add__(self, count: Number) -> "Pointer":
        if isinstance(count, int) and count == 0:
            return self
        text = f"getelementptr {self.element}, {self.address}, {ir.as_value(count)}"
        return Pointer(ir.instruction(ADDRESS, text), self.element)

    def view(self, element: Type) -> "Pointer":
        return Pointer(self.address, element)

    def load(self, lanes: int = 1) -> Value:
        loaded = self.element.times(lanes)
        return ir.instruction(loaded, f"load {loaded}, {self.address}, align {self.element.bits // 8}")

    def gather(self, offsets: Value) -> Value:
        """Lane by lane, which few processors' own instruction beats."""
        found = ir.constant(0, self.element.times(offsets.type.lanes))
        for lane in range(offsets.type.lanes):
            entry = self[offsets.lane(lane)]
            found = ir.instruction(found.type, f"insertelement {found}, {entry}, i32 {lane}")
        return found

    def __getitem__(self, index: Number) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Number, number: Number) -> None:
        value = number if isinstance(number, Value) else ir.constant(number, self.element)
        # Or LLVM turns `x[i] = where(..., x[i], ...)` into a masked store, which AMD's processors emulate slowly.
        store = "store volatile" if value.type.lanes > 1 else "store"
        ir.emit(f"{store} {value.to(self.element)}, {(self + index).address}, align {self.element.bits // 8}")

    @property
    def as_integer(self) -> Value:
        return ir.instruction(I64, f"ptrtoint {self.address} to i64")

    @property
    def is_given(self) -> Value:
        return self.as_integer != 0

    def prefetch(self) -> None:
        """Never faults, wherever it points."""
        reading, to_all_levels, as_data = (ir.constant(each, I32) for each in (0, 3, 1))
        ir.call("@llvm.prefetch.p0", VOID, self.address, reading, to_all_levels, as_data)

    def atomic_add(self, amount: Number) -> Value:
        """Returns the old value. What each thread wrote before its own addition is then visible."""
        return ir.instruction(I64, f"atomicrmw add {self.address}, {ir.as_value(amount)} acq_rel")

    def acquire(self) -> Value:
        return ir.instruction(I64, f"load atomic i64, {self.address} acquire, align 8")

    def release(self, number: Number) -> None:
        ir.emit(f"store atomic {ir.as_value(number)}, {self.address} release, align 8")


class Buffer:
    """Lines of elements. `buffer[line, column]` is the vector that starts there; one index means line 0."""

    def __init__(self, first: Pointer, stride: int, lanes: int) -> None:
        self.first, self.stride, self.lanes = first, stride, lanes

    def pointer(self, *index: Number) -> Pointer:
        line, column = index if len(index) == 2 else (0, *index)
        return self.first + line * self.stride + column

    def at(self, *index: Number) -> "Buffer":
        return Buffer(self.pointer(*index), self.stride, self.lanes)

    def scalar(self, *index: Number) -> Value:
        return self.pointer(*index).load()

    def __getitem__(self, index: Number) -> Value:
        return self.pointer(*_as_tuple(index)).load(self.lanes)

    def __setitem__(self, index: Number, number: Number) -> None:
        """A Python number fills the vector."""
        filler = self.first.element.times(self.lanes)
        self.pointer(*_as_tuple(index))[0] = (
            number if isinstance(number, Value) else ir.constant(number, filler)
        )

    def columns(self, count: Number) -> Iterator[Number]:
        """The start of each vector that covers the first `count` columns."""
        if isinstance(count, int):
            return (vector * self.lanes for vector in ir.unrolled(0, ir.ceil_div(count, self.lanes), 4))
        return ir.loop(0, count, self.lanes)

    def fill(self, start: Number, stop: Number, columns: Number, number: float) -> None:
        """The first columns of these lines."""
        for line in ir.loop(start, stop):
            for column in self.columns(columns):
                self[line, column] = number


def _as_tuple(index: Number) -> tuple[Number, ...]:
    return index if isinstance(index, tuple) else (index,)


class Scratch:
    """Allocates from a thread's memory at compile time. The stack is too small on some systems."""

    def __init__(self, start: Pointer, lanes: int) -> None:
        self._start, self._lanes = start.view(I8), lanes
        self.size = 0

    def allocate(self, element: Type, columns: int, lines: int = 1) -> Buffer:
        """The buffer is uninitialised."""
        first = (self._start + self.size).view(element)
        self.size += ir.round_up(lines * columns * element.bits // 8, CACHE_LINE)
        return Buffer(first, columns, self._lanes)
