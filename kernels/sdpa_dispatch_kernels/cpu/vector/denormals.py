"""Flushing denormal numbers to zero. Intel's processors multiply them dozens of times more slowly."""

import contextlib
from collections.abc import Iterator

from . import ir
from .ir import I32, I64, VOID
from .memory import Pointer

_X86_FLUSHING = 0x9FC0  # MXCSR: flush results and operands, round to nearest, trap nothing
_ARM_FLUSHING = 1 << 24  # FPCR, likewise


@contextlib.contextmanager
def flushed() -> Iterator[None]:
    """On this thread. Only a call belongs inside: LLVM may move arithmetic across the change of mode."""
    if ir.target().is_x86:
        saved, wanted = (Pointer(ir.allocate(I32), I32) for _ in range(2))
        wanted[0] = _X86_FLUSHING
        ir.call("@llvm.x86.sse.stmxcsr", VOID, saved.address)
        ir.call("@llvm.x86.sse.ldmxcsr", VOID, wanted.address)
        yield
        ir.call("@llvm.x86.sse.ldmxcsr", VOID, saved.address)
    elif ir.target().is_arm:
        mode = ir.call("@llvm.aarch64.get.fpcr", I64)
        ir.call("@llvm.aarch64.set.fpcr", VOID, _ARM_FLUSHING)
        yield
        ir.call("@llvm.aarch64.set.fpcr", VOID, mode)
    else:
        yield
