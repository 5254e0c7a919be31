"""Code for other processors and systems calls no helper, since nobody would link it."""

import platform
from random import Random

import llvmlite.binding as llvm
import pytest
import torch

from sdpa_dispatch_kernels.cpu import launch
from sdpa_dispatch_kernels.cpu.passes import CpuPasses
from sdpa_dispatch_kernels.cpu.variant import QuantFormat, Variant
from sdpa_dispatch_kernels.cpu.vector import compiler
from sdpa_dispatch_kernels.cpu.vector.target import Target
from support.objects import symbols

from . import direct

_AVX2 = "+avx,+avx2,+fma,+f16c"
TARGETS = {
    "x86-64": Target.of("x86_64-unknown-linux-gnu", "x86-64", ""),
    "AVX2": Target.of("x86_64-unknown-linux-gnu", "haswell", _AVX2),
    "AVX-512": Target.of("x86_64-unknown-linux-gnu", "sapphirerapids", f"{_AVX2},+avx512f"),
    "AArch64": Target.of("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "Apple": Target.of("arm64-apple-darwin23.0.0", "apple-m1", ""),
    # On Windows llvmlite adds the "-elf".
    "Windows": Target.of("x86_64-pc-windows-msvc-elf", "haswell", _AVX2),
}
_MODIFIED = {"has_dropout": True, "has_softcap": True, "has_alibi": True}
# Between them they read and write every dtype, and every kind of codes.
KERNELS = [
    (
        "forward",
        Variant(
            torch.float16,
            6,
            2,
            torch.float64,
            **_MODIFIED,
            key_format=QuantFormat("int4", 3, torch.bfloat16),
            value_format=QuantFormat("fp8_e4m3", 1, torch.float64),
        ),
    ),
    (
        "decode",
        Variant(
            torch.bfloat16,
            2,
            2,
            torch.bool,
            **_MODIFIED,
            key_format=QuantFormat("uint4", 1, torch.float16, 1, torch.int64),
            value_format=QuantFormat("int8", 1, torch.float32),
        ),
    ),
    (
        "decode",
        Variant(
            torch.float32,
            2,
            1,
            torch.bfloat16,
            has_key_indices=True,
            key_format=QuantFormat("uint8", 1, torch.float16, 2, torch.uint8),
        ),
    ),
    ("backward", Variant(torch.float64, 3, 1, torch.float16, **_MODIFIED, has_mask_grad=True)),
]


@pytest.fixture(autouse=True, scope="module")
def all_targets():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def undefined_in(code):
    found = symbols(code)
    assert found[compiler.ENTRY]
    return [name for name, is_defined in found.items() if not is_defined]


@pytest.mark.parametrize("target", TARGETS)
def test_no_object_has_an_undefined_symbol(target):
    for name, variant in KERNELS:
        code = compiler.object_code(launch.write_ir(name, variant, TARGETS[target]), TARGETS[target])
        assert undefined_in(code) == [], (name, variant)


@pytest.mark.parametrize("target", TARGETS)
def test_a_call_of_a_helper_would_be_seen(target):
    text = "define double @launch(double %x) {\n %y = frem double 3.0, %x\n ret double %y\n}"
    assert undefined_in(compiler.object_code(text, TARGETS[target])) == ["fmod"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86-64 processor")
@pytest.mark.parametrize(
    "features",
    [
        direct.Features(torch.float16, 9, 6, torch.float16, modifies_scores=True),
        direct.Features(torch.float32, 6, 5, codes=(("uint4", None), ("fp8_e4m3", None))),
    ],
    ids=["float16", "codes"],
)
def test_results_with_sse2_alone(features):
    passes, random = CpuPasses(Target.of(compiler.host().triple, "x86-64", "")), Random(0)
    for rows in (1, 7, 40, 110):
        call = direct.draw_call(features, random, 2, 2, 2, rows, 270)
        upstream = direct.upstream_of(call)
        direct.assert_right(direct.run(passes, call, upstream), call, upstream)
