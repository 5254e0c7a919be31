"""flash-attn 2's functions, against the meanings that its documentation gives them."""

import inspect
import random

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch import flash_attn as fa
from support import reference
from support.conformance import assert_close, device_of, usual_dtype

SHARED = "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
SHARED += "deterministic=False return_attn_probs=False"
BOUNDS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {SHARED}",
    "flash_attn_kvpacked_func": f"q kv {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv {SHARED}",
    "flash_attn_varlen_func": f"q k v {BOUNDS} {SHARED} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {BOUNDS} {SHARED}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {SHARED}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) "
    "softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
}
THEIRS = {
    "softmax_scale": 0.3,
    "causal": True,
    "window_size": (4, 2),
    "softcap": 2.0,
    "alibi_slopes": torch.tensor([0.1, 0.2, 0, 1]),
}
NAMES = {"softmax_scale": "scale", "causal": "is_causal"}


def defined(q, k, v, dtype=torch.float32, **keywords):
    """For tensors (..., length, heads, head dim)."""
    own = {NAMES.get(name, name): each for name, each in keywords.items()}
    out, lse = reference.attention(
        *(x.transpose(-3, -2) for x in (q, k, v)), align="bottom_right", enable_gqa=True, **own, dtype=dtype
    )
    return out.transpose(-3, -2), lse


@pytest.mark.parametrize("name", fa.flash_attn_interface.__all__)
def test_signatures(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    shown = (x.name if x.default is x.empty else f"{x.name}={x.default}".replace(" ", "") for x in parameters)
    assert " ".join(shown) == SIGNATURES[name]


@pytest.mark.parametrize("keywords", [{}, THEIRS], ids=["defaults", "keywords"])
def test_dense_and_packed_forms(keywords):
    q, kv, qkv = (torch.randn(2, *shape, 8, requires_grad=True) for shape in ((5, 4), (9, 2, 2), (9, 3, 4)))
    of_q, of_k = torch.arange(3).int() * 5, torch.arange(3).int() * 9
    flat_q, flat_kv, cross, own = q.flatten(0, 1), kv.flatten(0, 1), (q, *kv.unbind(2)), qkv.unbind(2)
    for got, operands in (
        (fa.flash_attn_func(*cross, **keywords, deterministic=True), cross),
        (fa.flash_attn_kvpacked_func(q, kv, **keywords), cross),
        (fa.flash_attn_qkvpacked_func(qkv, **keywords), own),
        (fa.flash_attn_varlen_func(flat_q, *flat_kv.unbind(1), of_q, of_k, 5, 9, **keywords), cross),
        (fa.flash_attn_varlen_kvpacked_func(flat_q, flat_kv, of_q, of_k, 5, 9, **keywords), cross),
        (fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), of_k, 9, **keywords), own),
    ):
        expected = defined(*operands, **keywords)[0]
        torch.testing.assert_close(got.view(expected.shape), expected)
        leaves = [qkv] if operands is own else [q, kv]
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sin().sum(), leaves, retain_graph=True) for x in (got, expected))
        )
    paged = fa.flash_attn_varlen_func(
        flat_q, *kv.flip(0).unbind(2), of_q, of_k, 5, 9, **keywords, block_table=torch.tensor([[1], [0]])
    )
    torch.testing.assert_close(paged, defined(*cross, **keywords)[0].flatten(0, 1))
    out, lse, probabilities = fa.flash_attn_func(*cross, **keywords, return_attn_probs=True)
    torch.testing.assert_close((out, lse), defined(*cross, **keywords))
    assert not probabilities.numel() and not fa.flash_attn_func(*cross, 1 - 1e-9).any()


def rotated(x, angles, positions, is_interleaved):
    """As a product of complex numbers, in the first 8 channels."""
    pairs = torch.arange(8).view(4, 2) if is_interleaved else torch.arange(8).view(2, 4).T
    turned = (
        torch.view_as_complex(x.float()[..., pairs].contiguous())
        * torch.polar(torch.ones_like(angles), angles)[positions, None]
    )
    return x.index_copy(-1, pairs.flatten().to(x.device), torch.view_as_real(turned).flatten(-2).to(x.dtype))


@pytest.mark.parametrize(
    ("backend", "seed"), [*(("cpu", seed) for seed in range(60)), *(("flash", seed) for seed in range(5))]
)
def test_with_a_cache(backend, seed):
    rng, dtype, device = random.Random(seed), usual_dtype(backend), device_of(backend)
    with torch.device(device), sd.sdpa_kernel(backend):
        rows, layout = (
            rng.choice([1, 3]),
            ["plain", "pages", "index", "leftpad", "index and leftpad"][seed % 5],
        )
        keywords = {
            name: x.to(device) if torch.is_tensor(x) else x
            for name, x in THEIRS.items()
            if rng.random() < 0.3
        }
        q, (k, v), whole = (
            torch.randn(2, rows, 4, 16).to(dtype),
            torch.randn(2, 2, rows, 2, 16).to(dtype),
            torch.randn(2, 3, 12, 2, 16).to(dtype),
        )
        lengths, owners, pads = (
            rng.choice([[5, 9], [7, 7]]),
            [2, 0] if "index" in layout else [0, 1],
            [2, 4] if "leftpad" in layout else [0, 0],
        )
        given = {
            "cache_seqlens": 7 if lengths == [7, 7] else torch.tensor(lengths).int(),
            "num_splits": rng.choice([0, 0, 1]),
        }
        given |= {"cache_batch_idx": torch.tensor(owners).int()} if "index" in layout else {}
        given |= {"cache_leftpad": torch.tensor(pads).int()} if "leftpad" in layout else {}
        order, angles, is_interleaved = torch.randperm(9), torch.randn(12, 4), rng.random() < 0.5
        cache = whole.view(2, 9, 4, 2, 16)[:, order.argsort()] if layout == "pages" else whole.clone()
        given |= {"block_table": order.view(3, 3)[:2].int()} if layout == "pages" else {}
        if has_rotary := rng.random() < 0.6:
            given |= {
                "rotary_cos": angles.cos(),
                "rotary_sin": angles.sin(),
                "rotary_interleaved": is_interleaved,
            }
        out, lse = fa.flash_attn_with_kvcache(q, *cache, k, v, **given, **keywords, return_softmax_lse=True)

        cache = cache[:, order].view(whole.shape) if layout == "pages" else cache
        for batch, (length, owner, pad) in enumerate(zip(lengths, owners, pads, strict=True)):
            own_q, own_k, steps = q[batch], k[batch], torch.arange(rows)
            if has_rotary:
                moves = "causal" in keywords or "window_size" in keywords
                own_q, own_k = (
                    rotated(own_q, angles, length + steps * moves, is_interleaved),
                    rotated(own_k, angles, length + steps, is_interleaved),
                )
            whole[:, owner, length : length + rows] = torch.stack([own_k, v[batch]])
            seen = whole[:, owner, pad : length + rows]
            for name, *found in zip(
                ("out", "lse"),
                (out[batch], lse[batch]),
                *(defined(own_q, *seen, x, **keywords) for x in (torch.float64, dtype)),
                strict=True,
            ):
                assert_close(name, *found, dtype)
        torch.testing.assert_close(cache, whole)


NEW = torch.ones(2, 1, 2, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 6}, "place in the cache is 6; it must lie between 0 and 5"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": torch.tensor([1])}, "each of the 2 batches"),
        ({"v": None}, "both or neither"),
        ({"v": NEW.half()}, "v must be .*float32"),
        ({"cache_batch_idx": torch.tensor([0, -1])}, "cache_batch_idx is -1"),
        ({"block_table": torch.tensor([[0], [2]])}, "page in block_table is 2"),
        ({"block_table": torch.tensor([[0], [1]]), "cache_leftpad": torch.tensor([0, 0])}, "takes neither"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "position for rotary_cos is 3"),
        ({"cache_leftpad": torch.tensor([0, 5])}, "cache_leftpad must lie between"),
        (
            {
                "cache_leftpad": torch.tensor([1, 1]),
                "cache_seqlens": torch.tensor([8, 3]),
                "k": None,
                "v": None,
            },
            "cache_seqlens is 8",
        ),
        ({"rotary_cos": [1.0], "rotary_sin": torch.ones(9, 4)}, "rotary_cos must be a tensor"),
        ({"rotary_cos": torch.ones(9, 4), "rotary_sin": torch.ones(9, 4), "window_size": 3}, "window_size"),
        ({"window_size": (-3, 0)}, "window_size"),
        ({"q": torch.ones(2, 1, 3, 8)}, "must divide"),
    ],
)
def test_a_refused_step_leaves_the_cache_alone(change, message):
    cache = torch.zeros(2, 2, 6, 2, 8)
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(
            **{"q": NEW, "k_cache": cache[0], "v_cache": cache[1], "k": NEW, "v": NEW, "cache_seqlens": 3}
            | change
        )
    assert not cache.any()


def test_what_cannot_be_honoured_raises():
    with pytest.raises(ValueError, match="return_attn_probs with dropout"):
        fa.flash_attn_func(NEW, NEW, NEW, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"qkv must be a tensor \(batch, length, 3, heads"):
        fa.flash_attn_qkvpacked_func(torch.ones(1, 3, 2, 2, 8))


def test_common_slips_are_refused():
    with pytest.raises(ValueError, match="dropout_p must be below 1, got True"):
        fa.flash_attn_func(NEW, NEW, NEW, True)
    with pytest.raises(TypeError, match="causal must be a bool"):
        fa.flash_attn_func(NEW, NEW, NEW, causal="False")
    with pytest.raises(ValueError, match="cu_seqlens_q must start at 0"):
        fa.flash_attn_varlen_qkvpacked_func(torch.ones(10, 3, 2, 8), torch.tensor([4, 10]), 6)


def test_flash_attention_3s_order_is_refused():
    with pytest.raises(ValueError, match="FlashAttention-3"):
        fa.flash_attn_func(NEW, NEW, NEW, 0.25, True)


def test_a_negative_cap_is_none():
    q, k, v = torch.randn(3, 2, 9, 2, 8)
    assert torch.equal(fa.flash_attn_func(q, k, v, softcap=-1.0), fa.flash_attn_func(q, k, v))


def test_a_cache_from_inference_mode_is_written_only_under_it():
    with torch.inference_mode():
        k_cache, v_cache = torch.zeros(2, 6, 2, 8), torch.zeros(2, 6, 2, 8)
    with pytest.raises(ValueError, match="k_cache was made under inference_mode"):
        fa.flash_attn_with_kvcache(NEW, k_cache, v_cache, NEW, NEW, cache_seqlens=3)
    assert not k_cache.any() and not v_cache.any()
    with torch.inference_mode():
        fa.flash_attn_with_kvcache(NEW, k_cache, v_cache, NEW, NEW, cache_seqlens=3)
    assert k_cache[:, 3].all() and v_cache[:, 3].all()


def test_open_sides_and_autocast_change_nothing_else():
    q, k, v = torch.randn(3, 2, 3, 2, 8)
    cache, angles = torch.randn(2, 2, 9, 2, 8).bfloat16(), torch.randn(9, 4)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_seqlens": 4}
    q, other = q.bfloat16(), cache.clone()
    expected = fa.flash_attn_with_kvcache(q, *other, k.bfloat16(), v.bfloat16(), **rotary)
    with torch.autocast("cpu", torch.bfloat16):
        got = fa.flash_attn_with_kvcache(q, *cache, k, v, **rotary, window_size=(None, None))
    assert torch.equal(got, expected) and torch.equal(cache, other)
