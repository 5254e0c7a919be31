"""Emits the nodes of a function's graph. Each is a scalar or a vector, as its operands are."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..tiles import MAX_LENGTH
from .arguments import load_words
from .graph import COMPARISONS, INPUTS, MAX_NARROW, Graph, Node
from .problem import Problem
from .vector import arithmetic, elementary, formats, ir
from .vector.ir import ADDRESS, BOOL, F32, F64, I32, I64, Value, Variable, when, where
from .vector.memory import Pointer

_INT32, _INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
_ON_ANY: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "sign": arithmetic.sign,
}
_ON_FLOATS: dict[str, Callable[..., Value]] = _ON_ANY | {
    **{name: getattr(arithmetic, name) for name in ("exp", "exp2", "expm1", "sigmoid", "maximum", "minimum")},
    **{
        name: getattr(arithmetic, name)
        for name in ("log", "log2", "log10", "log1p", "floor", "ceil", "trunc")
    },
    "div": operator.truediv,
    "sqrt": lambda x: ir.intrinsic("sqrt", x),
    "tanh": elementary.tanh,
    "pow": arithmetic.power,
    "round": arithmetic.nearest,
}
_ON_INTEGERS = _ON_ANY | {"maximum": ir.maximum, "minimum": ir.minimum, "pow": arithmetic.integer_power}
# Whether each rounds down, and whether it gives the quotient or the remainder.
_DIVISIONS = {
    "floor_divide": (True, 0),
    "remainder": (True, 1),
    "trunc_divide": (False, 0),
    "fmod": (False, 1),
}


class Term(NamedTuple):
    """An integer is held as an int32 wherever its bounds allow, whatever its dtype."""

    value: Value
    bounds: tuple[int, int] = (0, 1)


class Load(NamedTuple):
    """A captured tensor, as one node reads it."""

    first: Pointer
    gradient: Pointer  # contiguous
    sizes: list[Value]
    strides: list[Value]


class Scope:
    """The nodes that some of the inputs decide. Bind the rows outside a loop, and the key inside it."""

    def __init__(self, problem: Problem, graph: Graph, words: Pointer, targets: Iterable[int]) -> None:
        """`words` has the graph's numbers, and then the arguments of its loads."""
        self._graph, self._words = graph, words
        self._offset_type = I64 if problem.variant.has_large_tensor else I32
        self._terms: dict[int, Term] = {}
        self._indices: dict[int, list[Value]] = {}
        self.fault: Value | None = None  # an index is outside its tensor, or an integer is divided by 0
        live = set(targets)
        for index in reversed(range(len(graph.nodes))):
            live.update(graph.nodes[index].operands if index in live else ())
        self._live = sorted(live)

    def __contains__(self, node: int) -> bool:
        return node in self._terms

    def __getitem__(self, node: int) -> Value:
        return self._terms[node].value

    def bound(self, **inputs: Value) -> "Scope":
        inner = copy.copy(self)
        inner._terms, inner._indices = dict(self._terms), dict(self._indices)
        for index in self._live:
            node = self._graph.nodes[index]
            if index in inner or not all(each in inner for each in node.operands):
                continue
            if node.op not in INPUTS:
                inner._terms[index] = inner._emit(index, node, [inner._terms[each] for each in node.operands])
            elif node.op in ("score", "grad") and node.op in inputs:
                inner._terms[index] = _as_float(inputs[node.op], node.dtype)
            elif node.op in inputs:
                bounds = (0, MAX_LENGTH) if node.op in ("i", "j") else (0, _INT32[1])
                inner._terms[index] = Term(inputs[node.op].to(I32), bounds)
        return inner

    def load(self, node: int) -> Load:
        words, rank = self._words + load_words(self._graph, node), len(self._graph.nodes[node].operands)
        first, gradient = (words.view(ADDRESS)[index] for index in range(2))
        return Load(
            Pointer(first, formats.STORED[self._graph.nodes[node].dtype]),
            Pointer(gradient, ir.I8),
            [words[2 + axis] for axis in range(rank)],
            [words[2 + rank + axis] for axis in range(rank)],
        )

    def flat_index(self, node: int) -> Value:
        """Of the entry that a load has read, in a contiguous tensor."""
        flat = ir.constant(0, self._offset_type)
        for index, size in zip(self._indices[node], self.load(node).sizes, strict=True):
            flat = flat * size.to(self._offset_type) + index.to(self._offset_type)
        return flat

    def _note(self, is_bad: Value) -> None:
        self.fault = is_bad if self.fault is None else self.fault | is_bad

    def _emit(self, index: int, node: Node, operands: list[Term]) -> Term:
        if node.op == "number":
            place, is_narrow = node.detail
            if node.dtype.is_floating_point:
                return Term(self._words[place].view(F64))
            return _as_integer(
                self._words[place], (-MAX_NARROW, MAX_NARROW) if is_narrow else _INT64, node.dtype
            )
        if node.op == "load":
            return self._read(index, node.dtype, operands)
        if node.op == "where":
            condition, *choices = operands
            bounds = _bounds("where", [each.bounds for each in choices])
            values = (
                _widened(choices, bounds) if _is_integer(node.dtype) else [each.value for each in choices]
            )
            return Term(where(condition.value, *values), bounds)
        taken = self._graph.nodes[node.operands[0]].dtype
        if node.op == "cast":
            return _cast(operands[0], taken, node.dtype)
        if _is_integer(taken):
            return self._on_integers(node, operands)
        value = _ON_FLOATS[node.op](*(each.value for each in operands))
        return Term(value) if node.dtype == torch.bool else _as_float(value, node.dtype)

    def _on_integers(self, node: Node, operands: list[Term]) -> Term:
        bounds = _bounds(node.op, [each.bounds for each in operands])
        # A remainder needs room for its quotient, which may be the dividend negated.
        room = _bounds("floor_divide", [operands[0].bounds]) if node.op in _DIVISIONS else bounds
        first, *others = _widened(operands, room)
        if node.op in _DIVISIONS:
            self._note(others[0] == 0)
            rounds_down, part = _DIVISIONS[node.op]
            value = arithmetic.divide(first, where(others[0] == 0, 1, others[0]), rounds_down)[part]
        elif node.op.startswith("shift"):
            is_inside = (others[0] >= 0) & (others[0] < 8 * node.dtype.itemsize)
            amount = ir.minimum(where(is_inside, others[0], 63), first.type.bits - 1)
            value = where(is_inside, first << amount, 0) if node.op == "shift_left" else first >> amount
        else:
            value = _ON_INTEGERS[node.op](first, *others)
        return Term(value) if node.dtype == torch.bool else _as_integer(value, bounds, node.dtype)

    def _read(self, node: int, dtype: torch.dtype, indices: list[Term]) -> Term:
        """An index that is outside the tensor reads its first entry instead."""
        load, offsets = self.load(node), None
        first, self._indices[node] = load.first, []
        for term, size, stride in zip(indices, load.sizes, load.strides, strict=True):
            index = term.value.to(I64) if self._offset_type == I64 else term.value
            size = size.to(index.type)
            index = where(index < 0, index + size, index) if term.bounds[0] < 0 else index
            is_outside = ~ir.is_below_unsigned(index, size)
            self._note(is_outside)
            index = where(is_outside, 0, index).to(self._offset_type)
            self._indices[node].append(index)
            if index.type.lanes == 1:
                first += index.to(I64) * stride
            else:
                offsets = index * stride if offsets is None else offsets + index * stride
        stored = first.load() if offsets is None else _gathered(first, offsets)
        if dtype.is_floating_point:
            return Term(formats.decode(stored, dtype))
        if dtype == torch.bool:
            return Term(stored != 0)
        return Term(stored if dtype == torch.int64 else stored.to(I32, dtype.is_signed), _range_of(dtype))


def is_consecutive(offsets: Value) -> Value:
    """As those of a relative position are, along the rows of one head."""
    expected = ir.constants(range(offsets.type.lanes)).to(offsets.type) + offsets.lane(0)
    return ~arithmetic.any_lane(offsets != expected)


def _gathered(first: Pointer, offsets: Value) -> Value:
    lanes, is_run = offsets.type.lanes, is_consecutive(offsets)
    found = Variable(ir.constant(0, first.element.times(lanes)))
    with when(is_run):
        found.value = (first + offsets.lane(0)).load(lanes)
    with when(~is_run):
        found.value = first.gather(offsets)
    return found.value


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def _range_of(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _fits(bounds: tuple[int, int], room: tuple[int, int]) -> bool:
    return room[0] <= bounds[0] and bounds[1] <= room[1]


def _widened(terms: list[Term], room: tuple[int, int]) -> list[Value]:
    is_narrow = all(_fits(each, _INT32) for each in (room, *(term.bounds for term in terms)))
    return [term.value.to(I32 if is_narrow else I64) for term in terms]


def _bounds(op: str, operands: list[tuple[int, int]]) -> tuple[int, int]:
    """Of an integer operation's result, before it wraps."""
    ends: list[int] = [end for each in operands for end in each]
    (low, high), largest = operands[0], max(map(abs, ends))
    monotonic: dict[str, Any] = {"maximum": max, "minimum": min, "not": operator.invert}
    if op in ("add", "sub", "mul", "neg", *monotonic):
        function = monotonic.get(op) or getattr(operator, op)
        ends = [function(*corner) for corner in itertools.product(*operands)]
    elif op in ("abs", "floor_divide", "trunc_divide"):
        ends = [0 if op == "abs" else -max(-low, high), max(-low, high)]
    elif op in ("remainder", "fmod"):
        ends = [sign * max(map(abs, operands[1])) for sign in (-1, 1)]
    elif op in ("and", "or", "xor"):
        ends = [-(1 << largest.bit_length()) * (min(ends) < 0), (1 << largest.bit_length()) - 1]
    elif op in ("sign", "shift_right", *COMPARISONS):
        ends = [low, high, 0] if op == "shift_right" else [-1, 1]
    elif op != "where":
        return _INT64
    return min(ends), max(ends)


def _as_integer(value: Value, bounds: tuple[int, int], dtype: torch.dtype) -> Term:
    if not _fits(bounds, _range_of(dtype)):
        value, bounds = value.to(formats.STORED[dtype]), _range_of(dtype)
        value = value if value.type.bits >= 32 else value.to(I32, dtype.is_signed)
    return Term(value.to(I32 if _fits(bounds, _INT32) else I64), bounds)


def _as_float(value: Value, dtype: torch.dtype) -> Term:
    """Half precision is held in float32, and rounded after each operation."""
    value = value.to(F64 if dtype == torch.float64 else F32)
    return Term(formats.decode(formats.encode(value, dtype), dtype))


def _cast(term: Term, old: torch.dtype, new: torch.dtype) -> Term:
    if new == torch.bool:
        return Term(term.value != 0)
    if new.is_floating_point:
        return _as_float(term.value, new)
    if old.is_floating_point:
        return _as_integer(arithmetic.to_integer(term.value), _INT64, new)
    return _as_integer(
        term.value.to(I32) if term.value.type.element == BOOL.element else term.value, term.bounds, new
    )
