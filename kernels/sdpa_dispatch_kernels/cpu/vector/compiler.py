"""From IR to a function that can be called, by way of a cache on disk. Only this module uses llvmlite."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm

from ... import disk_cache
from .target import Target

ENTRY = "launch"  # takes an address and returns an int64
Entry = Callable[[bytes], int]

if tuple(map(int, llvmlite.__version__.split(".")[:2])) < (0, 45):
    raise ImportError(f"llvmlite is {llvmlite.__version__}")

_lock = threading.Lock()
_engines: list[llvm.ExecutionEngine] = []  # which own the code
if hasattr(os, "register_at_fork"):  # or a child could inherit LLVM in the middle of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def host() -> Target:
    """Raises OSError where memory cannot be made executable."""
    with _lock:
        llvm.check_jit_execution()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return Target.of(
            llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        )


def _machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


def _optimized(text: str, target: Target) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """The loops come tiled and unrolled, so a few passes do."""
    machine, module = _machine(target), llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module, machine


def object_code(text: str, target: Target) -> bytes:
    module, machine = _optimized(text, target)
    return machine.emit_object(module)


def load(name: str, target: Target, write_ir: Callable[[], str]) -> Entry:
    """`name` tells apart all that `write_ir` depends on, its source included."""
    key = repr((name, target, llvmlite.__version__, llvm.llvm_version_info)).encode()
    with _lock:
        code = disk_cache.load(key, "kernel")
        if code is None:
            code = object_code(write_ir(), target)
            disk_cache.store(key, "kernel", code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(engine.get_function_address(ENTRY))
