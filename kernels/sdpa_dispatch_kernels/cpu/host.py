"""What a kernel uses of the process: torch's thread pool, and a small scratch buffer."""

import ctypes
import sys
import threading
from pathlib import Path

import torch

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
KEPT_SCRATCH_BYTES = 2**16


def _address(library: str | None, name: str) -> int | None:
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value


# From torch's stable C interface. It runs a function on torch's own threads, so there is no second pool.
PARALLEL_FOR = _address(str(Path(torch.__file__).parent / "lib" / _LIBRARY), "torch_parallel_for")
YIELD_THREAD = (
    _address("kernel32", "SwitchToThread") if sys.platform == "win32" else _address(None, "sched_yield")
)


class _KeptScratch(threading.local):
    """Enough for a decode step on a few threads, which is so short that an allocation would slow it."""

    def __init__(self) -> None:
        self._memory = ctypes.create_string_buffer(KEPT_SCRATCH_BYTES + 64)
        self.address = ctypes.addressof(self._memory) // 64 * 64 + 64


kept_scratch = _KeptScratch()
