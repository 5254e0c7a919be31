"""Where the processor multiplies half precision itself, `cpu` leaves large calls to `native`."""

import itertools

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core import devices
from support.conformance import conform, operands, prepared
from support.processors import replaced, with_instructions

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture(autouse=True)
def amx():
    with with_instructions("amx_bf16"):
        yield


def call(rows=32, keys=64, dtype=torch.bfloat16, grad=False, **keywords):
    arguments = prepared(operands(1, 2, rows, keys, 32), "cpu", dtype)
    arguments["query"].requires_grad_(grad)
    return arguments | keywords


def explained(arguments):
    return sd.explain(**arguments).backend.value


@pytest.mark.parametrize(
    ("instructions", "dtype", "backend"),
    [
        ("amx_bf16", torch.bfloat16, "native"),
        ("avx512_bf16", torch.bfloat16, "native"),
        ("bf16", torch.bfloat16, "native"),
        ("amx_fp16", torch.float16, "native"),
        ("amx_bf16", torch.float16, "cpu"),
        ("amx_bf16", torch.float32, "cpu"),
        ("amx_fp16", torch.bfloat16, "cpu"),
        ("avx512_f", torch.bfloat16, "cpu"),
    ],
)
def test_it_takes_instructions_for_the_calls_dtype(instructions, dtype, backend):
    with with_instructions(instructions):
        decision = sd.explain(**call(dtype=dtype))
    assert decision.backend.value == backend
    why = f"ranked lower: torch multiplies {str(dtype)[6:]} with this processor's {instructions}"
    assert (why in str(decision)) == (backend == "native")


@pytest.mark.parametrize(
    ("sizes", "keywords", "backend"),
    [
        ((32, 64), {}, "native"),
        ((31, 64), {}, "cpu"),
        ((32, 63), {}, "cpu"),
        ((128, 64), {"seqused_k": torch.tensor([50])}, "native"),
        ((127, 64), {"seqused_k": torch.tensor([50])}, "cpu"),
        ((32, 64), {"attn_mask": torch.zeros(32, 64)}, "native"),
        ((32, 64), {"attn_mask": torch.zeros(32, 64), "grad": True}, "cpu"),
        ((32, 64), {"attn_mask": torch.ones(32, 64, dtype=torch.bool), "grad": True}, "native"),
        ((32, 64), {"softcap": 5.0}, "cpu"),
        ((32, 64), {"dropout_p": 0.1}, "cpu"),
    ],
)
def test_each_side_of_the_rule(sizes, keywords, backend):
    assert explained(call(*sizes, **keywords)) == backend


@pytest.mark.parametrize(("longest", "backend"), [(127, "cpu"), (128, "native")])
def test_packed_sequences_go_by_the_longest(longest, backend):
    tokens, offsets = torch.ones(200, 2, 32, dtype=torch.bfloat16), torch.tensor([0, longest, 200])
    with sd.record() as calls:
        sd.varlen_attn(tokens, tokens, tokens, offsets, offsets, longest, longest)
    assert [each.backend.value for each in calls] == [backend]


def test_a_pinned_cpu_still_runs():
    arguments = call(40, 70, is_causal=True)
    assert explained(arguments) == "native"
    conform("cpu", torch.bfloat16, arguments)


def test_no_call_falls_to_tritons_interpreter():
    with with_instructions("amx_fp16"), replaced(devices, "_triton_interprets", lambda: True):
        assert explained(call(dtype=torch.float16)) == "cpu"


def test_no_plan_serves_both_sides():
    """Every call is made three times, to reach the fast cache too, and is known by its backend's bits."""
    sides = set()
    for rows, keys, extra, grad in itertools.product(
        (31, 32, 127, 128), (33, 63, 64, 65), ("none", "bool", "float", "seqused_k"), (False, True)
    ):
        keywords = {
            "none": {},
            "bool": {"attn_mask": torch.rand(1, 1, rows, keys) < 0.9},
            "float": {"attn_mask": torch.randn(1, 1, rows, keys)},
            "seqused_k": {"seqused_k": torch.tensor([keys - 1])},
        }[extra]
        arguments = call(rows, keys, grad=grad, **keywords)
        backend = explained(arguments)
        with sd.sdpa_kernel(backend):
            expected = sd.scaled_dot_product_attention(**arguments)
        with sd.record() as calls:
            sd.scaled_dot_product_attention(**arguments)
        assert calls[0].backend.value == backend
        assert all(torch.equal(sd.scaled_dot_product_attention(**arguments), expected) for _ in range(3))
        sides.add(backend)
    assert sides == {"cpu", "native"}


@pytest.mark.parametrize(("keywords", "backend"), [({}, "native"), ({"window_size": (9, 0)}, "cpu")])
def test_one_graph_serves_both_sides(keywords, backend):
    def attend(query, key, value):
        return sd.scaled_dot_product_attention(query, key, value, **keywords)

    compiled = torch.compile(attend, backend="aot_eager", dynamic=True, fullgraph=True)
    with sd.record() as calls:
        compiled(**call(40, 70))
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(**call(20, 50))
            compiled(**call(200, 300))
    assert [each.backend.value for each in calls] == [backend] * 3
