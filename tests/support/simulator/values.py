"""What registers hold. Every float is kept as a float32, rounded to the type that it stands for."""

import operator

import numpy as np
import torch


class KernelFaultError(AssertionError):
    """On a GPU this would be a hang, a crash or a result that depends on luck."""


class Integer(int):
    """A scalar that divides as Triton does, and that must not overflow."""

    bits = 32

    def __new__(cls, number):
        if not -(1 << cls.bits - 1) <= int(number) < 1 << cls.bits - 1:
            raise KernelFaultError(f"{int(number)} overflows {cls.bits} bits")
        return super().__new__(cls, number)

    def to(self, dtype):
        return integer(self, dtype)

    __hash__ = int.__hash__


class WideInteger(Integer):
    bits = 64


def integer(number, dtype):
    return {torch.int32: Integer, torch.int64: WideInteger}[dtype](number)


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _method(function, is_comparison=False):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        result = function(int(self), int(other))
        if is_comparison:
            return np.bool_(result)  # whose `~` is logical
        return type(other if isinstance(other, WideInteger) else self)(result)

    return method


_ARITHMETIC = {
    name: getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "and", "xor", "rshift")
}
_ARITHMETIC |= {"floordiv": _quotient, "mod": lambda a, b: a - b * _quotient(a, b)}
for _name, _function in _ARITHMETIC.items():
    setattr(Integer, f"__{_name}__", _method(_function))
    setattr(Integer, f"__r{_name}__", _method(lambda a, b, function=_function: function(b, a)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Integer, f"__{_name}__", _method(getattr(operator, _name), is_comparison=True))


class Tile(np.ndarray):
    def to(self, dtype):
        return tile(decoded(encoded(self, dtype), dtype))

    def __isub__(self, other):  # other names for the tile must keep its old value
        return self - other

    def __iadd__(self, other):
        return self + other

    def __imul__(self, other):
        return self * other


def tile(numbers):
    numbers = np.asarray(numbers)
    return numbers.astype(np.float32 if numbers.dtype.kind == "f" else numbers.dtype, copy=False).view(Tile)


def encoded(numbers, dtype):
    """As they lie in memory. numpy has no bfloat16, so that is held as its bits."""
    numbers = np.asarray(numbers, np.float32)
    if dtype != torch.bfloat16:
        return numbers.astype({torch.float16: np.float16, torch.float32: np.float32}[dtype])
    bits = np.where(np.isnan(numbers), np.float32(np.nan), numbers).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decoded(stored, dtype):
    if dtype == torch.bfloat16:
        return np.asarray(np.asarray(stored).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(stored, np.float32)
