"""Compiles a Hopper call for sm_90, and reads the order of things in its machine code."""

import functools
import re
from itertools import pairwise
from typing import NamedTuple

import torch
from machine_code import assembled, instructions_of

from sdpa_dispatch_kernels.call import Call, Options, Packing, Wanted
from sdpa_dispatch_kernels.hopper.variants import WIDEST_BACKWARD, Overlap
from sdpa_dispatch_kernels.tiles import Gpu, Tiles
from support.stand_in_driver import compiling_for

_WAIT = "WARPGROUP.DEPBAR"


class HopperCall(NamedTuple):
    dim: int
    options: Options = Options()
    dtype: torch.dtype = torch.bfloat16
    is_packed: bool = False  # with `seqused_k` and sinks too
    tiles: Tiles | None = None
    overlap: Overlap = Overlap()
    backward: bool = True
    length: int = 4096
    batches: int = 2


class TileLoop(NamedTuple):
    spills: int
    overlapped_exponentials: int  # after the wait for the first product, and before the wait for the second
    exponentials: int
    byte_shuffles: int


class KernelCode(NamedTuple):
    name: str
    shared_memory: int
    serialises_wgmma: bool
    loops: list[TileLoop]
    unsynced_arrivals: int  # at a barrier, by one warp while the others' products may still be running
    own_barriers: set[int]  # the named barriers at which Triton has one partition meet


def launches_of(case):
    from sdpa_dispatch_kernels.hopper import launch

    def empty(*shape, dtype=case.dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    operands = (empty(1 if case.is_packed else case.batches, n, case.length, case.dim) for n in (8, 2, 2))
    query, key, value = operands
    call = Call(query=query, key=key, value=value, options=case.options)
    if case.is_packed:
        offsets = empty(case.batches + 1, dtype=torch.int32)
        packing = Packing(cu_seq_q=offsets, cu_seq_k=offsets, max_q=case.length, max_k=case.length)
        call = call._replace(packing=packing, seqused_k=offsets[:-1], sinks=empty(8))
    with compiling_for("sm_90") as launches:
        passes = launch.make_passes(Gpu("hopper", 132, case.tiles), case.overlap)
        result = passes.forward(call, True)
        if case.backward and case.dim <= WIDEST_BACKWARD:
            passes.backward(
                call,
                result,
                result.out,
                result.lse,
                Wanted(query=True, key=True, value=True, attn_mask=False),
            )
    return launches


def binaries_of(case):
    return [launch.binary for launch in launches_of(case)]


def code_of(case):
    return [_code_of(launch) for launch in launches_of(case)]


@functools.cache
def _code_of(launch):
    binary, log = assembled(launch.assembly)
    instructions = instructions_of(binary)
    meetings = re.findall(r"\bbar(?:rier)?\.sync\s+(\d+)\b(?!, 256)", launch.assembly)
    return KernelCode(
        launch.name,
        launch.shared_memory,
        "instructions are serialized" in log,
        [_described(loop) for loop in _tile_loops(instructions)],
        _unsynced_arrivals(instructions),
        set(map(int, meetings)),
    )


def _tile_loops(instructions):
    """The innermost loops that multiply."""
    position = {address: index for index, (address, _, _) in enumerate(instructions)}
    targets = {
        index: position[int(re.search(r"0x(\w+)", operands)[1], 16)]
        for index, (_, opcode, operands) in enumerate(instructions)
        if opcode.partition(".")[0] == "BRA"
    }
    # A wait that fails spins at the end of the listing, and then jumps back. That jump closes no loop.
    spans = [
        (start, end) for end, start in targets.items() if start < end and targets.get(end - 1, end) >= end
    ]
    spans = [span for span in spans if any("HGMMA" in each[1] for each in instructions[slice(*span)])]
    innermost = [(start, end) for start, end in spans if sum(start <= a and b <= end for a, b in spans) == 1]
    return [instructions[start:end] for start, end in innermost]


def _described(loop):
    def count(*prefixes, among=loop):
        return sum(opcode.startswith(prefixes) for _, opcode, _ in among)

    waits = [index for index, (_, opcode, _) in enumerate(loop) if opcode.startswith(_WAIT)]
    between = loop[waits[0] : waits[1]] if loop[waits[0]][2].endswith("0x1 ") else []
    return TileLoop(count("LDL", "STL"), count("MUFU.EX2", among=between), count("MUFU.EX2"), count("PRMT"))


def _unsynced_arrivals(instructions):
    kinds = (_WAIT, "BAR.SYNC", "SYNCS.ARRIVE.TRANS64.A1T0")
    order = [kind for _, opcode, _ in instructions for kind in kinds if opcode.startswith(kind)]
    return list(pairwise(order)).count((kinds[0], kinds[2]))
