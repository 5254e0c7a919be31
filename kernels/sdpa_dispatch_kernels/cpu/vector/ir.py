"""Values and control flow that write LLVM IR.

Python runs once, while a kernel is compiled. So `range` unrolls and `if` specialises, while `loop` and `when`
stay in the machine code.
"""

import contextlib
import itertools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from .target import Target


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def times(self, lanes: int) -> "Type":
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """Of one element."""
        return 64 if self.element == "ptr" else _FLOAT_BITS.get(self.element) or int(self.element[1:])


_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
BOOL, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, F32, F64, ADDRESS, VOID = map(Type, ("half", "float", "double", "ptr", "void"))


class Module:
    """The IR text written so far."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self.functions: list[str] = []
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.numbers = itertools.count()
        self.values: dict[str, Value] = {}  # by name

    def __str__(self) -> str:
        return "\n".join([*self.declarations, *self.functions])


_module: ContextVar[Module] = ContextVar("module")


@contextlib.contextmanager
def module(target: Target) -> Iterator[Module]:
    token = _module.set(Module(target))
    try:
        yield _module.get()
    finally:
        _module.reset(token)


def target() -> Target:
    return _module.get().target


def emit(line: str) -> None:
    _module.get().lines.append(line)


def _new_name() -> str:
    return f"n{next(_module.get().numbers)}"


def _new_value(type: Type) -> "Value":
    value = Value(f"%{_new_name()}", type)
    _module.get().values[value.name] = value
    return value


def instruction(result: Type, text: str) -> "Value":
    value = _new_value(result)
    emit(f"{value.name} = {text}")
    return value


def _arithmetic(on_ints: str, on_floats: str = "", is_reflected: bool = False) -> Any:
    def apply(operand: "Value", other: Any) -> "Value":
        x, y = promote(other, operand) if is_reflected else promote(operand, other)
        return instruction(x.type, f"{on_floats if x.type.is_float else on_ints} {x}, {y.name}")

    return apply


def _comparison(on_ints: str, on_floats: str) -> Any:
    def apply(operand: "Value", other: Any) -> "Value":
        x, y = promote(operand, other)
        test = f"fcmp {on_floats}" if x.type.is_float else f"icmp {on_ints}"
        return instruction(BOOL.times(x.type.lanes), f"{test} {x}, {y.name}")

    return apply


class Value:
    """A scalar or a vector. Integers are signed and wrap. `//` and `%` are for those that are not negative."""

    def __init__(self, name: str, type: Type) -> None:
        self.name, self.type = name, type

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while compiling; use `when` or `where`")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", is_reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", is_reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", is_reflected=True)
    __mod__ = _arithmetic("urem")
    __and__ = __rand__ = _arithmetic("and")
    __or__ = __ror__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("shl"), _arithmetic("shl", is_reflected=True)
    __rshift__, shift_in_zeros = _arithmetic("ashr"), _arithmetic("lshr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    __eq__, __ne__ = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> "Value":
        return instruction(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.type.is_float else maximum(self, -self)

    def to(self, element: Type, is_signed: bool = True) -> "Value":
        """Converts each lane. A bool becomes 0 or 1."""
        old, new = self.type, element.times(self.type.lanes)
        is_signed = is_signed and old.element != "i1"
        if old == new:
            return self
        if old.is_float:
            how = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            how = "sitofp" if is_signed else "uitofp"
        else:
            how = "trunc" if new.bits < old.bits else "sext" if is_signed else "zext"
        return instruction(new, f"{how} {self} to {new}")

    def view(self, element: Type) -> "Value":
        """The same bits, as elements of another type."""
        new = element.times(self.type.bits * self.type.lanes // element.bits)
        return instruction(new, f"bitcast {self} to {new}")

    def lane(self, index: int) -> "Value":
        return instruction(self.type.times(1), f"extractelement {self}, i32 {index}")


Number = Any  # a Value, or a Python number that takes the type of the values beside it


def constant(number: float, type: Type = I64) -> Value:
    if type.is_float:
        exact = struct.unpack("f", struct.pack("f", number))[0] if type.bits == 32 else number
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        half = 1 << (type.bits - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return Value(text if type.lanes == 1 else f"splat ({type.element} {text})", type)


def constants(numbers: Iterable[int]) -> Value:
    """A vector of int32."""
    lanes = [f"i32 {number}" for number in numbers]
    return Value(f"<{', '.join(lanes)}>", I32.times(len(lanes)))


def as_value(number: Number) -> Value:
    if isinstance(number, Value):
        return number
    return constant(number, BOOL if isinstance(number, bool) else I64)


def promote(*numbers: Number) -> list[Value]:
    """Converts them all to the type of the widest vector among them, or of the first value."""
    values = [each for each in numbers if isinstance(each, Value)] or [as_value(numbers[0])]
    common = max(values, key=lambda each: each.type.lanes).type
    return [
        splat(each.to(common), common.lanes) if isinstance(each, Value) else constant(each, common)
        for each in numbers
    ]


def splat(value: Value, lanes: int) -> Value:
    return value if value.type.lanes == lanes else shuffle(value, value, [0] * lanes)


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Picks lanes by number, the second vector's after the first's."""
    if first.type.lanes == 1:
        single = f"<1 x {first.type}>"
        pair = [
            f"{single} " + instruction(VOID, f"insertelement {single} poison, {each}, i32 0").name
            for each in (first, second)
        ]
    elif len(lanes) == 1:
        return (first, second)[lanes[0] // first.type.lanes].lane(lanes[0] % first.type.lanes)
    else:
        pair = [str(first), str(second)]
    return instruction(first.type.times(len(lanes)), f"shufflevector {', '.join(pair)}, {constants(lanes)}")


def resized(value: Value, lanes: int) -> Value:
    """Its first lanes, or all of them followed by zeros."""
    old_lanes = value.type.lanes
    if old_lanes == lanes:
        return value
    return shuffle(value, constant(0, value.type), [min(lane, old_lanes) for lane in range(lanes)])


def where(condition: Value, chosen: Number, other: Number) -> Value:
    x, y = promote(chosen, other)
    lanes = max(condition.type.lanes, x.type.lanes)
    return instruction(x.type.times(lanes), f"select {condition}, {splat(x, lanes)}, {splat(y, lanes)}")


def maximum(x: Number, y: Number) -> Value:
    """`y` if either is NaN."""
    x, y = promote(x, y)
    return where(x > y, x, y)


def minimum(x: Number, y: Number) -> Value:
    x, y = promote(x, y)
    return where(x < y, x, y)


def is_below_unsigned(x: Value, y: Number) -> Value:
    """`0 <= x < y` in one comparison."""
    x, y = promote(x, y)
    return instruction(BOOL.times(x.type.lanes), f"icmp ult {x}, {y.name}")


def clamp(value: Number, low: Number, high: Number) -> Value:
    return maximum(minimum(value, high), low)


def ceil_div(count: Number, step: Number) -> Number:
    return (count + (step - 1)) // step


def round_up(count: Number, step: Number) -> Number:
    return ceil_div(count, step) * step


def call(callee: str, result: Type, *arguments: Number) -> Value:
    """`callee` is "@name" or the name of an address. LLVM's own functions need no definition."""
    values = list(map(as_value, arguments))
    if callee.startswith("@llvm."):
        types = ", ".join(str(each.type) for each in values)
        _module.get().declarations[f"declare {result} {callee}({types})"] = None
    text = f"call {result} {callee}({', '.join(map(str, values))})"
    if result != VOID:
        return instruction(result, text)
    emit(text)
    return Value("", VOID)


def intrinsic(name: str, first: Value, *others: Number) -> Value:
    """One whose result has the type of its first argument."""
    kind = first.type
    suffix = f"v{kind.lanes}" * (kind.lanes > 1) + f"{'f' if kind.is_float else 'i'}{kind.bits}"
    return call(f"@llvm.{name}.{suffix}", kind, first, *others)


def fma(x: Number, y: Number, addend: Number) -> Value:
    """Fused where the processor can. LLVM fuses nothing else, so the same expression gives the same bits."""
    return intrinsic("fmuladd", *promote(x, y, addend))


def bit_length(bits: Value) -> Value:
    return bits.type.bits - intrinsic("ctlz", bits, False)


def trailing_zeros(bits: Value) -> Value:
    return intrinsic("cttz", bits, False)


def allocate(type: Type) -> Value:
    """The address of one value on the stack."""
    address = _new_value(ADDRESS)
    _module.get().allocations.append(f"{address.name} = alloca {type}")
    return address


class Variable:
    """What a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, initial: Number) -> None:
        self._type = as_value(initial).type
        self._address = allocate(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return instruction(self._type, f"load {self._type}, {self._address}")

    @value.setter
    def value(self, new: Number) -> None:
        emit(f"store {new if isinstance(new, Value) else constant(new, self._type)}, {self._address}")


@contextlib.contextmanager
def function(name: str, parameters: Sequence[Type], result: Type = VOID) -> Iterator[list[Value]]:
    """Defines a function. One with a result must end with `ret`."""
    current = _module.get()
    current.allocations, current.lines = [], []
    values = list(map(_new_value, parameters))
    yield values
    _define(
        f"{result} @{name}", values, [*current.allocations, *current.lines, *["ret void"] * (result == VOID)]
    )


def _define(head: str, parameters: Sequence[Value], body: list[str]) -> None:
    # Without the last attribute, a large frame on Windows calls a helper that nobody links.
    attributes = (
        f'noinline nounwind "min-legal-vector-width"="{8 * target().vector_bytes}" "no-stack-arg-probe"'
    )
    _module.get().functions += [
        f"define {head}({', '.join(map(str, parameters))}) {attributes} {{",
        *body,
        "}",
    ]


@contextlib.contextmanager
def outlined() -> Iterator[None]:
    """Makes the body a function of the values that it uses. So it has all the registers, whatever surrounds it."""
    current, name = _module.get(), _new_name()
    outer, earlier = (current.allocations, current.lines), dict(current.values)
    current.allocations, current.lines = [], []
    yield
    body = [*current.allocations, *current.lines, "ret void"]
    used = [earlier[each] for each in dict.fromkeys(re.findall(r"%n\d+", " ".join(body))) if each in earlier]
    _define(f"internal void @{name}", used, body)
    current.allocations, current.lines = outer
    call(f"@{name}", VOID, *used)


def define_constant(name: str, number: int) -> None:
    """An int64 at the address "@name", which earlier code may already have read."""
    _module.get().declarations[f"@{name} = private constant i64 {number}"] = None


def ret(result: Value) -> None:
    emit(f"ret {result}")


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    body, end = _new_name(), _new_name()
    emit(f"br {as_value(condition)}, label %{body}, label %{end}\n{body}:")
    yield
    emit(f"br label %{end}\n{end}:")


@contextlib.contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    head, body, end = _new_name(), _new_name(), _new_name()
    emit(f"br label %{head}\n{head}:")
    emit(f"br {condition()}, label %{body}, label %{end}\n{body}:")
    yield
    emit(f"br label %{head}\n{end}:")


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Number]:
    """`range` in machine code: Python goes through the body once."""
    if all(isinstance(each, int) for each in (start, stop, step)) and stop - start <= step:
        yield from range(start, stop, step)
        return
    counter = Variable(start)
    with while_loop(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def unrolled(start: Number, stop: Number, times: int) -> Iterator[Number]:
    """A `loop` unrolled `times` times, followed by a loop for the remainder."""
    whole = stop - (stop - start) % times
    for first in loop(start, whole, times):
        yield from (first + step for step in range(times))
    yield from range(whole, stop) if isinstance(whole, int) else loop(whole, stop)


def chunks(count: int, size: int, unroll: int = 1) -> Iterator[tuple[Number, int]]:
    """The start and the size of each: a loop over the whole chunks, and then a shorter one."""
    yield from ((index * size, size) for index in unrolled(0, count // size, unroll))
    if count % size:
        yield count - count % size, count % size


def cases(value: Value, choices: Iterable[int]) -> Iterator[int]:
    """Specialises the body on each of the choices. The one that equals `value` runs."""
    for choice in choices:
        with when(value == choice):
            yield choice
