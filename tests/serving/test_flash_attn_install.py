"""Programs that import flash-attn's own modules."""

import importlib
import inspect
import re
import sys
import warnings

import pytest
import torch

from sdpa_dispatch import flash_attn as fa
from sdpa_dispatch.flash_attn import bert_padding
from sdpa_dispatch.flash_attn import flash_attn_3 as fa3
from support.programs import python

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]])
DESCALES = "q_descale=None k_descale=None v_descale=None"
BAND = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
SHARED = f"softmax_scale=None causal=False qv=None {DESCALES} {BAND} num_splits=1 pack_gqa=None "
SHARED += "deterministic=False sm_margin=0 return_attn_probs=False"
SIGNATURES = {
    "flash_attn_func": f"q k v {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {DESCALES} {BAND} deterministic=False "
    "num_heads_q=None sm_margin=0 return_attn_probs=False",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None "
    f"seqused_k=None {SHARED}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None "
    f"cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {BAND} "
    "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
}
KEYWORDS = {"softmax_scale": 0.3, "causal": True, "window_size": (3, 0), "softcap": 2.0}


@pytest.fixture
def modules(monkeypatch):
    """No flash-attn is loaded before the test, or after it."""

    def loaded():
        return [name for name in sys.modules if name.startswith("flash_attn")]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in loaded():
        del sys.modules[name]


@pytest.fixture
def real_package(modules, tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("flash_attn_func = 'real'")
    (tmp_path / "flash_attn" / "layers.py").write_text("rotary = 'real'")
    monkeypatch.syspath_prepend(tmp_path)


def test_each_way_to_import_it(modules):
    fa.install()
    import flash_attn.flash_attn_interface
    import flash_attn_interface
    from flash_attn import flash_attn_varlen_func
    from flash_attn.bert_padding import unpad_input

    assert (flash_attn_varlen_func, unpad_input) == (fa.flash_attn_varlen_func, bert_padding.unpad_input)
    assert flash_attn.flash_attn_interface.flash_attn_func is fa.flash_attn_func
    assert flash_attn_interface.flash_attn_func is fa3.flash_attn_func
    assert re.fullmatch(r"2\.\d+\.\d+", flash_attn.__version__)
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.ops"):
        importlib.import_module("flash_attn.ops.rms_norm")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fa.install()
    assert sys.modules["flash_attn"] is flash_attn


@pytest.mark.parametrize("is_imported", [False, True])
def test_it_says_when_it_hides_the_real_package(real_package, tmp_path, is_imported):
    if is_imported:
        importlib.import_module("flash_attn")
    with pytest.warns(UserWarning, match="already imported" if is_imported else "installed at") as caught:
        fa.install()
    assert tmp_path.name in str(caught[0].message) and caught[0].filename == __file__
    assert importlib.import_module("flash_attn").flash_attn_func is fa.flash_attn_func
    assert importlib.import_module("flash_attn.layers").rotary == "real"


def test_with_warnings_as_errors_the_real_package_stays(real_package):
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        fa.install()
    assert importlib.import_module("flash_attn").flash_attn_func == "real"


def test_transformers_imports_afterwards():
    program = """
import sdpa_dispatch, torch
sdpa_dispatch.flash_attn.install()
import transformers
sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
logits = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))(torch.tensor([[1, 2]])).logits
print("ran", tuple(logits.shape), transformers.utils.is_flash_attn_2_available())
"""
    assert "ran (1, 2, 9) False" in python("-c", program)


def test_a_padded_batch_goes_through_varlen_and_back():
    qkv = torch.randn(4, 5, 3, 2, 8, requires_grad=True)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(qkv, MASK)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 5, 8, 8, 9], 5, [5, 3, 0, 1])
    assert offsets.dtype == used.dtype == torch.int32
    got = bert_padding.pad_input(fa.flash_attn_varlen_qkvpacked_func(tokens, offsets, longest), indices, 4, 5)
    dense = torch.nn.functional.scaled_dot_product_attention(
        *qkv.permute(2, 0, 3, 1, 4), MASK.bool()[:, None, None]
    )
    expected = dense.transpose(1, 2) * MASK[..., None, None]
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sin().sum(), qkv)) for x in (got, expected)))


def test_the_other_ways_to_unpad():
    x, unused = torch.arange(20).view(4, 5), torch.zeros_like(MASK)
    unused[3, 1] = 1
    tokens, _, offsets, _, used = bert_padding.unpad_input(x, MASK, unused)
    assert (tokens[-2:].tolist(), offsets[-1], used[-1]) == ([15, 16], 10, 1)
    lengths = torch.tensor([[2, 1, 0, 0, 0], [5, 0, 0, 0, 0]])
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x[:2], lengths)
    assert (tokens.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 5, 6, 7, 8, 9], [0, 2, 3, 8], 5)
    picked, residual = bert_padding.index_first_axis_residual(x.flatten(), indices)
    assert torch.equal(picked, tokens) and torch.equal(residual, x.flatten())
    with pytest.raises(ValueError, match=r"attention_mask must be .*\(4, 5\); got \(4, 3\)"):
        bert_padding.unpad_input(x, MASK[:, :3])


@pytest.mark.parametrize("name", SIGNATURES)
def test_flash_attention_3s_signatures(name):
    parameters = inspect.signature(getattr(fa3, name)).parameters.values()
    shown = (x.name if x.default is x.empty else f"{x.name}={x.default}".replace(" ", "") for x in parameters)
    assert " ".join(shown) == SIGNATURES[name]


def test_flash_attention_3_gives_what_2_gives():
    q, (k, v), offsets = torch.randn(2, 6, 4, 8), torch.randn(2, 2, 6, 2, 8), torch.tensor([0, 6, 12])
    expected = fa.flash_attn_func(q, k, v, **KEYWORDS, return_attn_probs=True)[:2]
    torch.testing.assert_close(fa3.flash_attn_func(q, k, v, **KEYWORDS, return_attn_probs=True), expected)
    flat = [each.flatten(0, 1) for each in (q, k, v)]
    paged = {"cache_seqlens": torch.tensor([6, 6]), "page_table": torch.tensor([[1], [0]]), **KEYWORDS}
    paged["scheduler_metadata"] = fa3.get_scheduler_metadata(2, 6, 6, 4, 2, 8, paged["cache_seqlens"])
    for got in (
        fa3.flash_attn_func(q, k, v, **KEYWORDS, deterministic=True),
        fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=4, **KEYWORDS),
        fa3.flash_attn_qkvpacked_func(
            torch.stack([q, *(x.repeat_interleave(2, 2) for x in (k, v))], 2), **KEYWORDS
        ),
        fa3.flash_attn_varlen_func(*flat, offsets, offsets, 6, 6, **KEYWORDS),
        fa3.flash_attn_with_kvcache(q, *torch.zeros(2, 2, 9, 2, 8), k, v, cache_seqlens=0, **KEYWORDS),
        fa3.flash_attn_with_kvcache(q, k.flip(0), v.flip(0), **paged),
        fa3.flash_attn_with_kvcache(
            flat[0], k.flip(0), v.flip(0), cu_seqlens_q=offsets, max_seqlen_q=6, **paged
        ),
    ):
        torch.testing.assert_close(got.view(q.shape), expected[0])
    shorter = fa3.flash_attn_varlen_func(*flat, offsets, offsets, 6, 6, seqused_k=torch.tensor([4, 4]))
    torch.testing.assert_close(shorter.view(q.shape), fa.flash_attn_func(q, k[:, :4], v[:, :4]))


def test_parts_combine():
    q, k, v = torch.randn(3, 2, 6, 4, 8)
    parts = (
        fa3.flash_attn_func(q, *each, return_attn_probs=True)
        for each in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    )
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.float64)
    assert out.dtype == torch.float64
    torch.testing.assert_close((out.float(), lse.mT), fa3.flash_attn_func(q, k, v, return_attn_probs=True))
    assert fa3.flash_attn_combine(outs, lses.mT, q)[0] is q and torch.equal(q, out.float())


@pytest.mark.parametrize("name", [each for each in SIGNATURES if each != "flash_attn_combine"])
def test_no_argument_that_changes_the_result_is_dropped(name):
    function, x = getattr(fa3, name), torch.ones(1, 2, 2, 8)
    parameters = inspect.signature(function).parameters
    required = [x for each in parameters.values() if each.default is each.empty]
    for lacked in parameters.keys() & fa3._ADVICE.keys():
        with pytest.raises(ValueError, match=f"lacks FlashAttention-3's {lacked};"):
            function(*required, **{lacked: 4})


def test_packed_rows_need_a_paged_cache_that_is_written():
    x, packed = torch.ones(1, 2, 2, 8), {"cu_seqlens_q": torch.tensor([0, 2]), "max_seqlen_q": 2}
    with pytest.raises(ValueError, match="cannot be combined with k or v"):
        fa3.flash_attn_with_kvcache(x[0], x, x, x, x, **packed)
    with pytest.raises(ValueError, match="needs page_table"):
        fa3.flash_attn_with_kvcache(x[0], x, x, **packed)
