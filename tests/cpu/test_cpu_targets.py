"""Code for other processors and systems calls no helper, since nobody would link it."""

import platform
from random import Random

import llvmlite.binding as llvm
import pytest
import torch

from sdpa_dispatch_kernels.cpu import launch
from sdpa_dispatch_kernels.cpu.graph import OPERATIONS, Graph, Node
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


def every_operation():
    """A graph with each of them, in a narrow and a wide dtype."""
    nodes = [
        Node("score", torch.float32, ()),
        Node("i", torch.int64, ()),
        Node("number", torch.int64, (), (0, False)),
    ]

    def add(op, dtype, *operands, detail=None):
        nodes.append(Node(op, dtype, operands, detail))
        return len(nodes) - 1

    total, two_operands = (
        0,
        "add sub mul div pow maximum minimum and or xor floor_divide trunc_divide remainder fmod",
    )
    for kind, dtype, first in [
        ("float", torch.float16, 0),
        ("float", torch.float64, 0),
        ("int", torch.int8, 0),
        ("int", torch.int64, 1),
    ]:
        x, y = (
            add("cast", dtype, first),
            add("cast", dtype, add("load", torch.bfloat16, 2 if first else 1, detail=0)),
        )
        for op in (name for name, kinds in OPERATIONS.items() if kind in kinds and name != "where"):
            is_test = op in ("eq", "ne", "lt", "le", "gt", "ge")
            is_binary = is_test or op in two_operands.split() or "shift" in op
            result = add(op, torch.bool if is_test else dtype, x, *[y] * is_binary)
            total = add("add", torch.float32, total, add("cast", torch.float32, result))
    return Graph(tuple(nodes), total)


@pytest.mark.parametrize("target", ["x86-64", "AVX-512", "AArch64", "Windows"])
def test_no_operation_of_a_function_needs_a_helper(target):
    variant = Variant(torch.float32, 2, 2, score_mod=every_operation())
    code = compiler.object_code(launch.write_ir("decode", variant, TARGETS[target]), TARGETS[target])
    assert undefined_in(code) == []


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
