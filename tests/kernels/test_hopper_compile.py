"""What the compiler makes of the Hopper kernels. SDPA_TEST_ALL_TILES=1 compiles every variant."""

import os

import pytest
import torch
from hopper_code import HopperCall, binaries_of, code_of

from sdpa_dispatch.core.devices import find_device
from sdpa_dispatch_kernels.call import Options
from sdpa_dispatch_kernels.hopper import variants

TRITON = find_device("cpu").triton
pytestmark = [
    pytest.mark.compiles,
    pytest.mark.xdist_group("hopper"),
    pytest.mark.skipif(TRITON not in variants.TRITON_VERSIONS, reason="hopper rejects this Triton"),
]

CALLS = {
    "full": HopperCall(0),
    "causal": HopperCall(0, Options(right=0)),
    "soft cap": HopperCall(0, Options(right=0, softcap=30.0)),
    "soft cap in float16": HopperCall(0, Options(right=0, softcap=30.0), torch.float16),
    "left only, negative scale": HopperCall(0, Options(left=99, scale=-0.1)),
    "everything": HopperCall(0, Options(left=99, right=0, softcap=30.0), is_packed=True),
}
SAMPLE = ("128, causal", "128, everything", "64, full", "256, causal")
FIRST_PINGPONG_BARRIER = 8
# For each loop. Here each consumer's boundary loop reloads one spilled word, the pipeline's stage index.
KNOWN_SPILLS = {((3, 9), "128, everything", "hopper_key_grad"): [1, 0, 1, 0]}


def every_case():
    for width in variants.FORWARD:
        for name, call in CALLS.items():
            case, name = call._replace(dim=width), f"{width}, {name}"
            yield name, case
            for tiles in variants.other_tiles(width, width <= variants.WIDEST_BACKWARD):
                yield f"{name}, {[tuple(tile) for tile in tiles]}", case._replace(tiles=tiles)
            if name.endswith(("full", "causal")):
                for overlap in variants.OTHER_OVERLAPS:
                    yield f"{name}, {overlap}", case._replace(overlap=overlap)


CASES = dict(every_case())


@pytest.mark.parametrize("name", CASES if os.environ.get("SDPA_TEST_ALL_TILES") else SAMPLE)
def test_the_machine_code_keeps_the_design(with_compiler, name):
    for kernel in with_compiler(code_of, CASES[name]):
        assert kernel.shared_memory <= variants.SHARED_MEMORY, kernel.name
        assert not kernel.serialises_wgmma, kernel.name
        assert kernel.unsynced_arrivals == 0, kernel.name
        assert 0 <= max(kernel.own_barriers) < FIRST_PINGPONG_BARRIER, kernel.name
        assert len(kernel.loops) >= 2 or kernel.name == "hopper_preprocess", kernel.name
        no_spills = [0] * len(kernel.loops)
        expected_spills = KNOWN_SPILLS.get((TRITON, name, kernel.name), no_spills)
        assert [loop.spills for loop in kernel.loops] == expected_spills, kernel.name
        for loop in kernel.loops:
            assert loop.byte_shuffles == 0, kernel.name
            assert loop.overlapped_exponentials == loop.exponentials >= 32, kernel.name


@pytest.mark.parametrize("name", ["128, causal", "128, everything"])
def test_other_sizes_compile_nothing_new(with_compiler, name):
    case = CASES[name]
    binaries = with_compiler(binaries_of, case)
    for other in (case._replace(length=1, batches=1), case._replace(length=4097, batches=16, dim=72)):
        assert with_compiler(binaries_of, other) == binaries
