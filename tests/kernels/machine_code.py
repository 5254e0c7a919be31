"""What ptxas makes of an sm_90 kernel."""

import contextlib
import functools
import io
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.compiler import make_backend

from support.stand_in_driver import ARCHITECTURES

_INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(?:@\S+ )?([\w.]+)([^;]*);")


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    serialises_wgmma: bool
    # The rest describe the innermost loops that multiply tiles.
    spills_in_a_loop: bool
    waits_for_loads: bool  # some go straight to registers
    copy_widths: set[int]  # the bytes that each pipelined load moves for one thread


def assembled(assembly):
    """Triton keeps no log of ptxas, so this has it assemble the kernel again."""
    backend = make_backend(ARCHITECTURES["sm_90"].target)
    options = backend.parse_options({"enable_fp_fusion": False})
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        binary = backend.make_cubin(assembly, {}, options, 90)
    return binary, log.getvalue()


def instructions_of(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(listing)]


def _inner_loop_opcodes(instructions):
    products = [address for address, opcode, _ in instructions if opcode.startswith(("HMMA", "HGMMA"))]
    jumps = [
        (int(re.search(r"0x(\w+)", rest)[1], 16), address)
        for address, opcode, rest in instructions
        if opcode.partition(".")[0] == "BRA"
    ]
    loops = {(start, end) for start, end in jumps if any(start <= product < end for product in products)}
    innermost = [(start, end) for start, end in loops if sum(start <= a and b <= end for a, b in loops) == 1]
    assert innermost, "the listing's format has changed"
    return {opcode for address, opcode, _ in instructions if any(a <= address <= b for a, b in innermost)}


@functools.cache
def machine_code(launch):
    binary, log = assembled(launch.assembly)
    opcodes = [opcode.split(".") for opcode in _inner_loop_opcodes(instructions_of(binary))]
    names = {name for name, *_ in opcodes}
    return MachineCode(
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes stack frame", log)[1]),
        serialises_wgmma="instructions are serialized" in log,
        spills_in_a_loop=not names.isdisjoint({"LDL", "STL"}),
        waits_for_loads="LDG" in names,
        copy_widths={
            16 if "128" in suffixes else 8 if "64" in suffixes else 4
            for name, *suffixes in opcodes
            if name == "LDGSTS"
        },
    )
