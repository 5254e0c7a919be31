"""Compiles what a launcher launches, for a GPU that need not be there, and reports what the compiler made.

Nothing runs, so meta tensors will do. Triton must have been imported without `TRITON_INTERPRET`. This rests
on Triton's private interfaces.
"""

import contextlib
import re
from typing import NamedTuple
from unittest import mock

from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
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
    "sm_89": Architecture(GPUTarget("cuda", 89, 32), "consumer", 99 * 1024),
    "sm_120": Architecture(GPUTarget("cuda", 120, 32), "consumer", 99 * 1024),
    "gfx90a": Architecture(GPUTarget("hip", "gfx90a", 64), "amd", 64 * 1024),
    "gfx950": Architecture(GPUTarget("hip", "gfx950", 64), "amd", 160 * 1024),
}
TENSOR_MEMORY_COLUMNS = 512

_MATRIX_INSTRUCTION = re.compile(r"(tcgen05\.mma|wgmma\.mma_async|mma\.sync|mfma)[._]")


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


class _StandIn:
    def __init__(self, name):
        self.name, self.utils, self.launched = name, self, 0

    def get_current_target(self):
        return ARCHITECTURES[self.name].target

    def get_current_device(self):
        # Triton files its compiled kernels under this.
        return self.name

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": ARCHITECTURES[self.name].shared_memory}

    def load_binary(self, name, binary, shared_memory, device):
        module, function, registers, spills, most_threads = 1, 1, 0, 0, 1024
        return module, function, registers, spills, most_threads

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return self._count_launch

    def _count_launch(self, *arguments):
        self.launched += 1


def standing_in_for(architecture):
    """Triton does all of its Python work for a launch, then adds 1 to the yielded driver's `launched`."""
    return mock.patch.object(driver, "_active", _StandIn(architecture))


class _LoweredError(Exception):
    """Carries a module out of the compiler."""


def _stop_before_llvm(module, context):
    memory = (module.get_int_attr(name) or 0 for name in ("ttg.shared", "ttg.tensor_memory_size"))
    raise _LoweredError(*memory, module.str_nodebug())


def only_triton_ir():
    """Within `compiling_for` an NVIDIA target, stops at the first IR, which takes a fifth of the time."""

    def stop(backend, module, *_):
        raise _LoweredError(0, 0, "", str(module))

    return mock.patch.object(CUDABackend, "make_ttgir", stop)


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
        launches.append(Launch(kernel.name, grid, *memory, assembly, kernel.asm.get("ttir"), kernel.hash))

    with (
        standing_in_for(architecture),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(llvm, "to_module", llvm.to_module if to_binary else _stop_before_llvm),
    ):
        yield launches
