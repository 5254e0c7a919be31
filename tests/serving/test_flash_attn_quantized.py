"""`flash_attn_with_kvcache` on quantised caches, against the same call on what their codes stand for."""

import copy

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.flash_attn import flash_attn_with_kvcache, kvcache
from support.conformance import checked, device_of, usual_dtype

LENGTHS, PADS, OWNERS = torch.tensor([5, 9]), torch.tensor([2, 4]), torch.tensor([2, 0])
LAYOUTS = {
    "plain": {},
    "one split": {"num_splits": 1},
    "pages": {"block_table": torch.tensor([[2], [1]])},
    "index": {"cache_batch_idx": OWNERS},
    "leftpad": {"cache_leftpad": PADS},
    "index and leftpad": {"cache_batch_idx": OWNERS, "cache_leftpad": PADS},
}


def with_shared_scales(x, shape):
    scales = 0.03 + torch.rand(shape, device=x.device) / 50
    return sd.QuantizedTensor((x / scales).round().clamp(-127, 127).to(torch.int8), scales, kind="int8")


STORED = {
    "int8": lambda x: sd.quantize(x, "int8"),
    "uint4 in groups": lambda x: sd.quantize(x, "uint4", 8),
    "fp8, heads first": lambda x: sd.quantize(x.transpose(1, 2).contiguous(), "fp8_e4m3").transpose(1, 2),
    "int8, length first": lambda x: sd.quantize(x.transpose(0, 1).contiguous(), "int8").transpose(0, 1),
    "a scale for each head": lambda x: with_shared_scales(x, (x.shape[2], 1)),
    "a scale for each batch": lambda x: with_shared_scales(x, (len(x), 1, 1, 1)),
    "float": torch.clone,
}
PAIRS = [
    ("int8", "uint4 in groups"),
    ("fp8, heads first", "fp8, heads first"),
    ("int8, length first", "float"),
    ("a scale for each head", "a scale for each head"),
    ("float", "a scale for each batch"),
]


def decoded(cache, dtype=torch.float32):
    return cache.clone() if torch.is_tensor(cache) else cache.dequantize(dtype)


def check_a_step(
    stored, layout, device="cpu", dtype=torch.float32, step=flash_attn_with_kvcache, **tolerances
):
    q, k, v = (torch.randn(2, 3, heads, 16).to(device, dtype) for heads in (4, 2, 2))
    caches = [STORED[each](torch.randn(3, 12, 2, 16).to(device, dtype)) for each in stored]
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in LAYOUTS[layout].items()}
    given |= {"causal": True, "softcap": 3.0}
    written = copy.deepcopy(caches)
    for cache, new in zip(written, (k, v), strict=True):
        for batch, owner in enumerate(given.get("block_table", given.get("cache_batch_idx", [0, 1]))):
            cache[int(owner), LENGTHS[batch] : LENGTHS[batch] + 3] = new[batch]

    got = step(q, *caches, k, v, cache_seqlens=LENGTHS.to(device), **given)
    assert all(torch.equal(decoded(x), decoded(y)) for x, y in zip(caches, written, strict=True))
    with sd.sdpa_kernel("math"):
        plain = (decoded(each, dtype) for each in written)
        expected = flash_attn_with_kvcache(q, *plain, cache_seqlens=LENGTHS.to(device) + 3, **given)
    torch.testing.assert_close(got, expected, **tolerances)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stored", PAIRS, ids=" and ".join)
def test_a_step(stored, layout):
    with sd.sdpa_kernel("cpu"):
        check_a_step(stored, layout)


@pytest.mark.parametrize("layout", ["pages", "leftpad"])
def test_a_step_on_triton(layout):
    with sd.sdpa_kernel("flash"), checked("flash"):
        check_a_step(PAIRS[0], layout, device_of("flash"), usual_dtype("flash"), atol=2e-3, rtol=2e-3)


def test_a_compiled_step():
    torch.compiler.reset()
    check_a_step(
        PAIRS[0], "leftpad", step=torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    )


def test_keys_are_rotated_and_then_quantised():
    (q, k, v), angles = torch.randn(3, 2, 1, 2, 16).bfloat16(), torch.randn(12, 8)
    plain = torch.zeros(2, 2, 12, 2, 16).bfloat16()
    quantized = [sd.quantize(each.float(), "int8") for each in plain]  # the dtype of the new tokens is free
    for caches in (plain, quantized):
        flash_attn_with_kvcache(q, *caches, k, v, angles.cos(), angles.sin(), LENGTHS)
    assert torch.equal(quantized[0].data, sd.quantize(plain[0], "int8").data)


@pytest.mark.parametrize("layout", ["plain", "leftpad", "index and leftpad"])
@pytest.mark.parametrize("stored", ["int8", "fp8, heads first", "a scale for each batch"])
def test_a_step_costs_only_the_tokens_in_use(stored, layout):
    cache, new = STORED[stored](torch.randn(3, 8192, 2, 16)), torch.randn(2, 1, 2, 16)

    def step():
        return flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=LENGTHS, **LAYOUTS[layout])

    step()
    assert peak_bytes(step, "cpu") < cache.nbytes / 32


def interrupt(*arguments, **keywords):
    raise KeyboardInterrupt


@pytest.mark.parametrize("stored", PAIRS, ids=" and ".join)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(2, 1, 3, 16)}, ValueError, "must divide"),
        ({"v": torch.ones(2, 1, 2, 16).int()}, ValueError, "v must be"),
        ({"k": sd.quantize(torch.ones(2, 1, 2, 16), "int8")}, ValueError, "k must be a tensor"),
        ({"num_splits": 1}, KeyboardInterrupt, None),
    ],
)
def test_a_step_that_fails_leaves_codes_and_scales_alone(stored, change, error, message, monkeypatch):
    monkeypatch.setattr(kvcache, "varlen_attn", interrupt)
    keys, values = (STORED[each](torch.randn(2, 12, 2, 16)) for each in stored)
    before, new = (decoded(keys), decoded(values)), 9 * torch.randn(2, 1, 2, 16)
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(
            **{"q": new, "k": new, "v": new} | change, k_cache=keys, v_cache=values, cache_seqlens=3
        )
    assert torch.equal(decoded(keys), before[0]) and torch.equal(decoded(values), before[1])


def test_keys_are_not_written_when_values_cannot_be():
    keys, new = sd.quantize(torch.zeros(2, 12, 2, 16), "int8"), torch.ones(2, 1, 2, 16)
    with torch.inference_mode():
        values = sd.quantize(torch.zeros(2, 12, 2, 16), "int8")
    with pytest.raises(ValueError, match="v_cache was made under inference_mode"):
        flash_attn_with_kvcache(new, keys, values, new, new, cache_seqlens=3)
    with pytest.raises(ValueError, match="differ in length"):
        flash_attn_with_kvcache(new, keys, keys[:, :2], new, new, cache_seqlens=3)
    assert not keys.data.any()
