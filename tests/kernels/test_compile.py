"""What the compiler makes of the real launchers' kernels, for GPUs that need not be present."""

import functools
import os
import re

import pytest
import torch
from launch_records import grids_and_keys
from machine_code import machine_code
from variants import (
    BY_ROW,
    COMMON,
    DECODE,
    Variant,
    first_ir_of,
    launches_of,
    multiplies,
    row_entries,
    table_entries,
)

from sdpa_dispatch.core.devices import find_device
from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN
from support.stand_in_driver import ARCHITECTURES, TENSOR_MEMORY_COLUMNS

pytestmark = pytest.mark.compiles

NEWEST_MATRIX_INSTRUCTION = {
    "sm_80": "mma.sync",
    "sm_86": "mma.sync",
    "sm_89": "mma.sync",
    "sm_90": "wgmma.mma_async",
    "sm_100": "tcgen05.mma",
    "sm_120": "mma.sync",
    "gfx90a": "mfma",
    "gfx942": "mfma",
    "gfx950": "mfma",
}
# Compiling everything takes half an hour, so the default is a sample.
EVERYTHING = bool(os.environ.get("SDPA_TEST_ALL_TILES"))
# A causal kernel holds a full one's loops, and more. One width shows the difference.
ON_HOPPER = [name for name in COMMON if EVERYTHING or "full" not in name or "E=64" in name]
# One target for each kind of matrix instruction.
DISTINCT = list(ARCHITECTURES) if EVERYTHING else ["sm_80", "sm_90", "sm_100", "gfx942"]
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@pytest.fixture(scope="module")
def compiled(with_compiler):
    launches = functools.cache(functools.partial(with_compiler, launches_of))
    return lambda variant, architecture="sm_90", to_binary=True: list(
        launches(variant, architecture, to_binary)
    )


def assert_fits(launches, architecture):
    assert any(map(multiplies, launches))
    for launch in launches:
        assert launch.shared_memory <= ARCHITECTURES[architecture].shared_memory, launch.name
        assert launch.tensor_memory <= TENSOR_MEMORY_COLUMNS, launch.name
        assert launch.matrix_instructions or not multiplies(launch), launch.name


def sampled_entries():
    entries = [
        (architecture, variant) for architecture in ARCHITECTURES for variant in table_entries(architecture)
    ]
    return entries if EVERYTHING else entries[3::53]


def describe(parameter):
    if not isinstance(parameter, Variant):
        return parameter
    defaults = Variant._field_defaults
    changed = (
        f"{name}={value}" for name, value in parameter._asdict().items() if defaults.get(name) != value
    )
    return ",".join(changed)


@pytest.mark.parametrize(("architecture", "variant"), sampled_entries(), ids=describe)
def test_table_entries_fit_at_their_largest(compiled, architecture, variant):
    assert_fits(compiled(variant, architecture, to_binary=False), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_masked_float32_call_compiles_when_torch_allows_tf32(compiled, architecture):
    variant = Variant("efficient", 64, torch.float32, mask=torch.bool, backward=EVERYTHING, tf32=True)
    assert_fits(compiled(variant, architecture, to_binary=False), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_uses_its_own_matrix_instruction(compiled, architecture):
    causal, masked = COMMON["flash, E=128, causal"], COMMON["efficient, E=64, bool mask"]
    is_whole = EVERYTHING or architecture == "sm_90"
    launches = compiled(causal._replace(backward=is_whole), architecture)
    if architecture in DISTINCT:
        launches += compiled(causal, architecture, is_whole)
        launches += compiled(masked._replace(backward=is_whole), architecture, is_whole)
    assert_fits(launches, architecture)
    for launch in filter(multiplies, launches):
        assert NEWEST_MATRIX_INSTRUCTION[architecture] in launch.matrix_instructions, launch.name


@pytest.mark.parametrize("architecture", DISTINCT)
def test_a_paged_fp8_cache_compiles_with_or_without_the_type(compiled, architecture):
    variant = DECODE._replace(kind="fp8_e4m3", page_size=7, packed=True)
    assert_fits(compiled(variant, architecture, EVERYTHING), architecture)


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_packed_and_paged_float32_fits(compiled, architecture):
    packed = Variant(
        "efficient", 64, torch.float32, packed=True, dropout=True, backward=architecture == "sm_90"
    )
    for variant in (packed, packed._replace(queries=MAX_DECODE_Q_LEN, page_size=16, backward=False)):
        assert_fits(compiled(variant, architecture, to_binary=False), architecture)


ROW_ENTRIES = [
    (architecture, variant)
    for architecture in ("sm_80", "sm_86", "sm_90", "sm_100", "gfx942")
    for variant in row_entries(architecture)
]


@pytest.mark.parametrize(
    ("architecture", "variant"), ROW_ENTRIES if EVERYTHING else ROW_ENTRIES[4::6], ids=describe
)
def test_one_row_for_each_program_fits(compiled, architecture, variant):
    assert_fits(compiled(variant, architecture, to_binary=False), architecture)


@pytest.mark.parametrize("name", BY_ROW if EVERYTHING else ["listed keys", "paged latent decode"])
def test_listed_and_latent_keys_keep_to_registers_on_hopper(compiled, name):
    launches = compiled(BY_ROW[name])
    assert_fits(launches, "sm_90")
    # Triton 3.9 spills here with every tile of 64 heads, and a smaller one would read the cache twice as often.
    is_known = name == "paged latent decode" and find_device("cpu").triton == (3, 9)
    for launch in filter(multiplies, launches):
        code = machine_code(launch)
        assert code.spilled_bytes <= 96 if is_known else not code.spills_in_a_loop, launch.name


def test_the_pass_over_a_float_mask_is_one_launch_and_backward_adds_one(compiled):
    launches = compiled(COMMON["efficient, E=64, float mask"])
    assert [launch.name for launch in launches[:5]] == [
        "summarize_mask",
        "efficient_forward",
        "backward_preprocess",
        "summarize_mask",
        "list_tiles",
    ]


@pytest.mark.parametrize("name", ON_HOPPER)
def test_common_calls_are_pipelined_and_keep_to_registers_on_hopper(compiled, name):
    launches = compiled(COMMON[name])
    assert_fits(launches, "sm_90")
    for launch in filter(multiplies, launches):
        code = machine_code(launch)
        assert 16 in code.copy_widths, launch.name
        assert not code.serialises_wgmma, launch.name
        assert not code.spills_in_a_loop, launch.name


@pytest.mark.parametrize("name", [name for name in ON_HOPPER if COMMON[name].kind is None])
def test_forward_and_dq_up_to_128_dims_spill_nothing_at_all_on_hopper(compiled, name):
    """Wider accumulators leave no room for a few values that only the code around the loops reads."""
    kernels = ("forward", "query_grad") if COMMON[name].dim <= 128 else ("forward",)
    launches = [launch for launch in compiled(COMMON[name]) if launch.name.endswith(kernels)]
    assert {machine_code(launch).spilled_bytes for launch in launches} == {0}


def test_rows_aligned_to_eight_elements_keep_wide_loads(compiled):
    (forward,) = compiled(Variant("flash", 72, queries=4095, keys=4095, backward=False))
    assert machine_code(forward).copy_widths == {16}


@pytest.mark.parametrize("sizes", [{"batches": 70_000}, {"heads": 140_000, "kv_heads": 70_000}], ids=str)
@pytest.mark.parametrize(
    "name", ["flash, E=128, causal", "efficient, E=64, bool mask", "flash, E=128, decode"]
)
def test_grids_stay_legal(with_compiler, name, sizes):
    grids, _ = with_compiler(grids_and_keys, COMMON[name]._replace(**sizes))
    assert max(grid[0] for grid in grids) >= 70_000
    assert all(0 < size <= limit for grid in grids for size, limit in zip(grid, GRID_LIMITS, strict=True))


def narrow_offsets(launch):
    """The int32 products of a stride argument, any of which could wrap."""
    ir = launch.ir
    # Triton 3.6 leaves a tuple's fields unnamed. Sizes are odd, so the aligned integers are the strides.
    strides = set(re.findall(r"(%[\w.]+): i32 {tt.divisibility", ir))
    assert strides
    constants = set(re.findall(r"(%[\w.]+) = arith.constant", ir))
    products = []
    for result, operation, names, type_ in re.findall(r"(%[\w.]+) = ([\w.]+) ([^:\n]*):([^\n]*)", ir):
        operands = set(re.findall(r"%[\w.]+", names))
        if strides.isdisjoint(operands) or "i64" in type_:
            continue
        # Rounding a stride to its unit and spreading it over a tile leave it a stride.
        if operation == "tt.splat" or operands & constants:
            strides.add(result)
        elif operation == "arith.muli":
            products.append(result)
    return products


@pytest.mark.parametrize("name", ["flash, E=128, causal", "efficient, E=64, bool mask"])
def test_offsets_take_64_bits_past_two_to_the_31_elements(with_compiler, name):
    small = COMMON[name]
    length = 2**25 if small.mask is None else 2**16
    huge = small._replace(queries=length, keys=length)
    assert all(narrow_offsets(launch) for launch in with_compiler(first_ir_of, small) if multiplies(launch))
    assert not any(narrow_offsets(launch) for launch in with_compiler(first_ir_of, huge))


@pytest.mark.parametrize(
    "variant",
    [DECODE, DECODE._replace(page_size=16), DECODE._replace(backend="efficient", mask=torch.bool)],
    ids=["dense", "paged", "masked"],
)
def test_a_growing_cache_compiles_nothing_new(with_compiler, variant):
    def binaries(lengths):
        return with_compiler(grids_and_keys, *(variant._replace(keys=keys) for keys in lengths))[1]

    # Keys are split or not, and a mask's rows are aligned or not.
    warmed_up = binaries([2, 16, 2048, 2049])
    assert binaries([*range(3, 70), 1023, 1024, 1025, 4096, 65_537, 2**20]) <= warmed_up
