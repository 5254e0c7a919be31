"""The symbols of a 64-bit little-endian object file, ELF or Mach-O."""

import struct

_ELF_SYMBOL_TABLE = _MACH_O_SYMBOL_TABLE = 2


def symbols(code):
    """Each name, and whether the object defines it."""
    read = {b"\x7fELF": _of_elf, b"\xcf\xfa\xed\xfe": _of_mach_o}[code[:4]]
    return {name: is_defined for name, is_defined in read(code) if name}


def _name(code, start):
    return code[start : code.index(0, start)].decode()


def _of_elf(code):
    first, count = struct.unpack_from("<40xQ12xH", code)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[first : first + 64 * count]))
    for kind, start, size, names in sections:
        if kind == _ELF_SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                yield _name(code, sections[names][1] + name), section != 0


def _of_mach_o(code):
    (commands,), place = struct.unpack_from("<16xI", code), 32
    for _ in range(commands):
        kind, size, start, count, names = struct.unpack_from("<5I", code, place)
        if kind == _MACH_O_SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<IxB10x", code[start : start + 16 * count]):
                yield _name(code, names + name).removeprefix("_"), section != 0
        place += size
