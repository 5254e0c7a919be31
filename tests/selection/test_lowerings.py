"""A keyword never costs more than its mask, on any device."""

import random

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.backends.tiled.passes import PASSES
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import PROFILES
from sdpa_dispatch.selection import lowerings
from sdpa_dispatch_kernels.call import Wanted
from support.conformance import conform, operands

MATH = sd.SDPBackend.MATH
attention = sd.scaled_dot_product_attention


def meta(*shape, dtype, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def drawn_decisions(rng, device):
    """For a call with keywords, and for the same with their mask."""
    dtype, grad = rng.choice([torch.float16, torch.bfloat16, torch.float32]), rng.random() < 0.5
    rows, keys = rng.choice([(1024, 1024), (8192, 8192), (2048, 5000)])
    batches, heads, dim = rng.choice([1, 4]), rng.choice([8, 32]), rng.choice([64, 128, 320])
    choices = {
        "window_size": (511, rng.choice([0, 64])),
        "align": "bottom_right",
        "is_causal": True,
        "seqused_k": meta(batches, dtype=torch.int32),
        "alibi_slopes": meta(heads, dtype=torch.float32),
    }
    keywords = {name: choices[name] for name in rng.sample(list(choices), rng.randint(1, 3))}
    is_packed, is_biased = rng.random() < 0.3, "alibi_slopes" in keywords
    query, key = (
        meta(1 if is_packed else batches, heads, n, dim, dtype=dtype, grad=grad) for n in (rows, keys)
    )
    mask = meta(len(query), heads if is_biased else 1, rows, keys, dtype=dtype if is_biased else torch.bool)
    masked = sd.explain(query, key, key, mask, device=device)
    if not is_packed:
        return sd.explain(query, key, key, **keywords, device=device), masked
    query, key, starts = (
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        meta(batches + 1, dtype=torch.int32),
    )
    return sd.explain_varlen(query, key, key, starts, starts, rows, keys, **keywords, device=device), masked


@pytest.mark.parametrize("device", PROFILES)
def test_keywords_avoid_math_and_need_no_more_workspace(device):
    for seed in range(60):
        keywords, masked = drawn_decisions(random.Random(seed), device)
        assert masked.backend is not MATH and keywords.backend is not MATH, keywords
        assert keywords.workspace_bytes <= masked.workspace_bytes, f"{keywords}\n{masked}"


@pytest.mark.parametrize("device", ["t4", "mps", "xpu", "a100-no-triton"])
@pytest.mark.parametrize(
    "keywords", [{"softcap": 30.0}, {"sinks": meta(32, dtype=torch.float32)}, {"return_lse": True}]
)
def test_what_no_mask_can_say_runs_in_linear_memory(device, keywords):
    query = meta(1, 32, 32768, 128, dtype=torch.float16, grad=True)
    decision = sd.explain(query, query, query, is_causal=True, **keywords, device=device)
    assert decision.backend is sd.SDPBackend.TILED_ATTENTION
    assert decision.workspace_bytes + decision.saved_bytes < 10 * query.nbytes


@pytest.mark.parametrize(
    ("device", "dtype", "dim", "backend", "repairs"),
    [
        ("t4", torch.float16, 128, "native", ["sequences"]),
        ("a100", torch.float32, 128, "efficient", []),
        ("a100", torch.float16, 320, "efficient", []),
    ],
)
def test_packed_training_is_fused(device, dtype, dim, backend, repairs):
    tokens, starts = meta(8192, 32, dim, dtype=dtype, grad=True), meta(9, dtype=torch.int32)
    decision = sd.explain_varlen(tokens, tokens, tokens, starts, starts, 4096, 4096, device=device)
    assert (decision.backend.value, [note.partition(":")[0] for note in decision.repairs]) == (
        backend,
        repairs,
    )


@pytest.mark.parametrize("seed", range(120))
def test_lowered_calls_are_right(monkeypatch, seed):
    monkeypatch.setattr(lowerings, "BLOCK_ROWS", 32)
    rng = random.Random(seed)
    rows, keys = rng.choice([1, 20, 70, 100]), rng.choice([5, 70, 130])
    shape = [rng.choice([1, size]) for size in (3, 4, rows, keys)]
    choices = {
        "is_causal": True,
        "align": "bottom_right",
        "window_size": (rng.choice([None, 0, 17, 500]), rng.choice([None, 0, 3])),
        "seqused_k": torch.tensor([rng.choice([0, keys // 2, keys]) for _ in range(3)]),
        "alibi_slopes": torch.rand(rng.choice([(4,), (3, 4)])),
        "attn_mask": rng.choice([torch.rand(shape) < 0.7, torch.randn(shape, dtype=torch.float64)]),
    }
    arguments = operands(3, 4, rows, keys, kv_heads=2) | {
        name: x for name, x in choices.items() if rng.random() < 0.5
    }
    for batch, used in enumerate(arguments.get("seqused_k", ())):
        arguments["key"][batch, :, used:] = arguments["value"][batch, :, used:] = torch.nan
    conform("native", rng.choice([torch.float32, torch.float32, torch.float16]), arguments)


@pytest.mark.parametrize(
    "keywords", [{"window_size": (63, 0)}, {"alibi_slopes": torch.ones(1), "is_causal": True}], ids=str
)
def test_training_on_torchs_kernels_takes_linear_memory(keywords):
    def peak(length):
        leaves = torch.randn(3, 1, 1, length, 8, requires_grad=True)
        with sd.sdpa_kernel(["native", "math"]):
            return peak_bytes(lambda: attention(*leaves, **keywords).sum().backward(), "cpu")

    assert peak(4096) < 2.3 * peak(2048)


def test_a_lowered_call_can_be_differentiated_twice(monkeypatch):
    monkeypatch.setattr(lowerings, "BLOCK_ROWS", 2)
    leaves = torch.randn(3, 2, 1, 5, 2, dtype=torch.float64, requires_grad=True)
    with sd.sdpa_kernel("native"):
        assert torch.autograd.gradgradcheck(
            lambda x: attention(*x, window_size=(1, 0), seqused_k=torch.tensor([5, 3])), leaves
        )


def test_tiles_keep_to_their_device_and_read_no_value():
    query, key = meta(2, 4, 700, 64, dtype=torch.float16), meta(2, 2, 900, 64, dtype=torch.float16)
    tensors = {"alibi_slopes": meta(4, dtype=torch.float32), "sinks": meta(4, dtype=torch.float32)}
    for own in (
        {"attn_mask": meta(1, 1, 700, 900, dtype=torch.bool)},
        {"key_indices": meta(2, 2, 700, 8, dtype=torch.int32)},
    ):
        call = as_call(query, key, key, dropout_p=0.1, window_size=(300, 0), softcap=5.0, **tensors, **own)
        call = call._replace(seed=meta(2, dtype=torch.int32))
        result = PASSES.forward(call, True)
        gradients = PASSES.backward(
            call, result, result.out, result.lse, Wanted(query=True, key=True, value=True, attn_mask=False)
        )
        assert (
            gradients.query.shape == query.shape and gradients.key.shape == gradients.value.shape == key.shape
        )
