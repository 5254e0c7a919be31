"""Compiles what a launcher launches, for a GPU that need not be there, and reports what the compiler made.

Nothing runs, so meta tensors will do. Triton must have been imported without `TRITON_INTERPRET`. This rests
on Triton's private interfaces.
"""

import contextlib
import io
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import driver
from triton.runtime.jit import JITFunction


class Architecture(NamedTuple):
    target: GPUTarget
    family: str
    shared_memory: int  # bytes that one program may use


ARCHITECTURES = {
    "sm_80": Architecture(GPUTarget("cuda", 80, 32), "ampere", 163 * 1024),
    "sm_86": Architecture(GPUTarget("cuda", 86, 32), "consumer", 99 * 1024),
    "sm_90": Architecture(GPUTarget("cuda", 90, 32), "hopper", 227 * 1024),
    "sm_100": Architecture(GPUTarget("cuda", 100, 32), "blackwell", 227 * 1024),
    "gfx942": Architecture(GPUTarget("hip", "gfx942", 64), "amd", 64 * 1024),
}
TENSOR_MEMORY_COLUMNS = 512

_MATRIX_INSTRUCTION = re.compile(r"(tcgen05\.mma|wgmma\.mma_async|mma\.sync|mfma)[._]")
_ASYNC_COPY = re.compile(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x[0-9a-f]+|\d+)")


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    shared_memory: int
    tensor_memory: int  # columns
    assembly: str  # or, with no binary, the last form before LLVM
    ir: str | None = None
    binary: str | None = None  # its hash

    @property
    def matrix_instructions(self):
        return set(_MATRIX_INSTRUCTION.findall(self.assembly))

    @property
    def async_copy_widths(self):
        """The bytes that each pipelined load moves for one thread."""
        return {int(width, 0) for width in _ASYNC_COPY.findall(self.assembly)}


class Allocation(NamedTuple):
    registers: int
    spilled_bytes: int
    spills_in_a_loop: bool
    serialises_wgmma: bool


def _spills_in_a_loop(binary):
    """Whether an innermost loop touches spilled registers. Between loops they cost next to nothing."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spills = [int(address, 16) for address in re.findall(r"/\*(\w+)\*/[^;\n]*\b(?:LDL|STL)\b", listing)]
    branches = re.findall(r"/\*(\w+)\*/[^;\n]*\bBRA\b[^;\n]*0x(\w+)", listing)
    loops = [(int(start, 16), int(end, 16)) for end, start in branches if int(start, 16) < int(end, 16)]
    assert spills and loops, "the listing's format has changed"
    innermost = [(start, end) for start, end in loops if not any(start < a and b < end for a, b in loops)]
    return any(start <= spill <= end for start, end in innermost for spill in spills)


def allocation(launch):
    """What ptxas says of an sm_90 kernel. Triton keeps no log, so this has it assemble the kernel again."""
    backend = make_backend(ARCHITECTURES["sm_90"].target)
    options = backend.parse_options({"enable_fp_fusion": False})
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as printed:
        triton.knobs.nvidia.dump_ptxas_log = True
        binary = backend.make_cubin(launch.assembly, {}, options, 90)
    log = printed.getvalue()
    spilled_bytes = int(re.search(r"(\d+) bytes stack frame", log)[1])
    return Allocation(
        int(re.search(r"Used (\d+) registers", log)[1]),
        spilled_bytes,
        spilled_bytes > 0 and _spills_in_a_loop(binary),
        "instructions are serialized" in log,
    )


class _StandIn:
    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return ARCHITECTURES[self.name].target

    def get_current_device(self):
        # Triton files its compiled kernels under this.
        return self.name

    def get_current_stream(self, device):
        return 0


def standing_in_for(architecture):
    return mock.patch.object(driver, "_active", _StandIn(architecture))


class _LoweredError(Exception):
    """Carries a module out of the compiler."""


def _stop_before_llvm(module, context):
    memory = (module.get_int_attr(name) or 0 for name in ("ttg.shared", "ttg.tensor_memory_size"))
    raise _LoweredError(*memory, module.str_nodebug())


@contextlib.contextmanager
def compiling_for(architecture, to_binary=True):
    """Yields the list that gathers each `Launch`.

    Memory and instructions are settled before LLVM starts, so without `to_binary` half of the time is saved.
    """
    launches, stock_run = [], JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **keywords):
        try:
            kernel = stock_run(function, *arguments, grid=grid, warmup=True, **keywords)
        except _LoweredError as lowered:
            launches.append(Launch(function.__name__, grid, *lowered.args))
            return
        memory = kernel.metadata.shared, getattr(kernel.metadata, "tmem_size", None) or 0
        assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
        launches.append(Launch(kernel.name, grid, *memory, assembly, kernel.asm["ttir"], kernel.hash))

    with (
        standing_in_for(architecture),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(llvm, "to_module", llvm.to_module if to_binary else _stop_before_llvm),
    ):
        yield launches
