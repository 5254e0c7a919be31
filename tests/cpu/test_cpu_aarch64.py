"""The AArch64 kernels, run under qemu on tensors in a shared file."""

import functools
import shutil
import subprocess
from random import Random

import llvmlite.binding as llvm
import pytest
import torch

from sdpa_dispatch_kernels.cpu import launch
from sdpa_dispatch_kernels.cpu.arguments import WORDS
from sdpa_dispatch_kernels.cpu.passes import CpuPasses
from sdpa_dispatch_kernels.cpu.vector import compiler
from sdpa_dispatch_kernels.cpu.vector.target import Target
from support.placement import JUNK, allocating, laid_out_like, moved
from support.programs import ROOT

from . import direct
from .direct import Features

QEMU = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
GCC = shutil.which("aarch64-linux-gnu-gcc")
HAS_LIBC = GCC and "/" in subprocess.check_output([GCC, "-print-file-name=libc.a"], text=True)
pytestmark = pytest.mark.skipif(
    not (QEMU and HAS_LIBC), reason="needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
)

TARGET = Target.of("aarch64-unknown-linux-gnu", "generic", "+neon")
_FILE_BYTES, _BLOCK_BYTES = 2**25, 4096


def _output_of(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Emulator:
    def __init__(self, folder):
        self._folder, self._file, self._used = folder, folder / "memory", _BLOCK_BYTES
        self._memory = torch.from_file(str(self._file), shared=True, size=_FILE_BYTES, dtype=torch.uint8)
        self._launches = {}

    def take_bytes(self, count):
        first, self._used = self._used, self._used + -(-count // 64) * 64
        assert self._used <= _FILE_BYTES
        return self._memory[first : first + count].fill_(JUNK)

    def entry(self, name, variant, target):
        if (name, variant) not in self._launches:
            program = self._folder / f"{name}{len(self._launches)}"
            code = program.with_suffix(".o")
            code.write_bytes(compiler.object_code(launch.write_ir(name, variant, target), target))
            _output_of(
                GCC, "-static", "-pthread", ROOT / "tests/support/emulated_launch.c", code, "-o", program
            )
            self._launches[name, variant] = functools.partial(self._launch, program)
        return self._launches[name, variant]

    def _launch(self, program, block):
        self._memory[: len(block)] = torch.frombuffer(bytearray(block), dtype=torch.uint8)
        place = self._file, _FILE_BYTES, self._memory.data_ptr(), len(block) // 8
        return int(_output_of(QEMU, program, *place, WORDS["parallel_for"], WORDS["yield_thread"]))


FEATURES = {
    "float32": Features(torch.float32, 40, 19),
    "float16": Features(torch.float16, 18, 8, torch.float32, modifies_scores=True),
    "bfloat16, listed": Features(torch.bfloat16, 7, 9, is_listed=True),
    "float64": Features(torch.float64, 5, 3, torch.bool),
    "int8 and uint4": Features(torch.float32, 36, 6, codes=(("int8", None), ("uint4", 2))),
    "int4 and fp8": Features(torch.float16, 34, 5, codes=(("int4", 17), ("fp8_e4m3", None))),
}


@pytest.mark.parametrize("name", FEATURES)
def test_against_the_reference(name, tmp_path, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    emulator, random = Emulator(tmp_path), Random(name)
    monkeypatch.setattr(launch, "_entry", emulator.entry)
    empty_like = functools.partial(laid_out_like, take_bytes=emulator.take_bytes)
    for sizes in [(2, 2, 1, 1, 300), (1, 2, 3, 3, 700), (1, 1, 2, 110, 270), (2, 2, 1, 13, 50)]:
        call = direct.draw_call(FEATURES[name], random, *sizes)
        upstream = direct.upstream_of(call)
        own_call, *own_upstream = (moved(each, empty_like) for each in (call, *upstream))
        with direct.threads(3), allocating(empty_like, emulator.take_bytes):
            found = direct.run(CpuPasses(TARGET), own_call, own_upstream)
        direct.assert_right(found, call, upstream)
