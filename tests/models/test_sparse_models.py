"""Models that list each row's keys, or give each row a sink, against eager attention."""

import pytest
import torch
import transformers.masking_utils

import sdpa_dispatch as sd
from models.families import against_eager, batch, generated, packed, small_model, using
from sdpa_dispatch.integrations import transformers_sparse

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "build_selection_mask"),
    reason="this transformers does not make a top-k model's mask from its indices alone",
)

_EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2}
_LATENT = _EXPERTS | {
    "num_key_value_heads": 4, "head_dim": 8, "n_group": 1, "topk_group": 1, "kv_lora_rank": 16, "q_lora_rank": 16,
    "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "index_topk": 4, "index_head_dim": 16,
    "index_n_heads": 8,
}  # fmt: skip
TOP_K = {
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT | {"indexer_types": ["full", "shared"]},  # one layer lends its lists to the next
    "hy_v4": _LATENT,  # with sinks
    "qwen4_text": {  # picks groups of tokens, and has grouped heads
        "layer_types": ["indexed_attention"] * 2, "hc_lowrank": 8, "indexer_n_heads": 8, "indexer_head_dim": 16,
        "indexer_budget": 4, "indexer_compress_ratio": 2,
    },
}  # fmt: skip
ROW_SINKS = {
    "inkling2_text": _EXPERTS | {
        "unpadded_vocab_size": 97, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16,
        "sliding_window_size": 6, "d_rel": 4, "rel_extent": 8,
    },
}  # fmt: skip
MODELS = TOP_K | ROW_SINKS


@pytest.fixture
def gathering(monkeypatch):
    """Prompts this short would take the mask."""
    monkeypatch.setattr(transformers_sparse, "GATHER_COST", 0)


def sparse_model(family):
    return small_model(family, **MODELS[family])


def step(model, forward, inputs):
    """An indexer only picks, so its weights get no gradient."""
    logits = forward(**inputs, use_cache=False).logits
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    weights = [each for each in model.parameters() if each.requires_grad]
    return logits.detach(), torch.autograd.grad(logits.logsumexp(-1).mean(), weights, materialize_grads=True)


def assert_arrived(family, calls):
    if family in TOP_K:
        assert all("key_indices" in call.spec.features and call.spec.mask is None for call in calls)
    else:
        assert any("row_sinks" in call.spec.features for call in calls)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    "inputs", [batch("left"), batch("right"), packed([11, 1, 7], True)], ids=["left", "right", "packed"]
)
def test_a_training_step(family, inputs, gathering):
    model = sparse_model(family).train()
    assert_arrived(family, against_eager(model, lambda: step(model, model, inputs)))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(family, cache, gathering):
    model = sparse_model(family)
    calls = against_eager(model, lambda: generated(model, batch("left"), 3, cache_implementation=cache))
    assert_arrived(family, calls)


def test_keys_are_gathered_only_where_few_are_listed():
    model = sparse_model("deepseek_v32")
    calls = against_eager(model, lambda: generated(model, batch("left", 40), 2))
    assert [("key_indices" in call.spec.features, call.spec.mask is None) for call in calls[::2]] == [
        (False, False),
        (True, True),
    ]
    against_eager(model, lambda: step(model, model, packed([11, 1, 7], True)))


def test_a_compiled_top_k_model(gathering):
    torch._dynamo.reset()
    model = small_model("deepseek_v32", **_LATENT, num_hidden_layers=1).train()
    with using(model, "eager"):
        expected = step(model, model, batch("left"))
    with using(model, "dispatch") as calls:
        got = step(model, torch.compile(model, fullgraph=True, backend="aot_eager"), batch("left"))
    assert calls
    assert_arrived("deepseek_v32", calls)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_indices_mean_what_transformers_mask_makes_of_them():
    indices = torch.randint(-3, 12, (2, 7, 6), generator=torch.Generator().manual_seed(0))
    mask = transformers.masking_utils.build_selection_mask(indices, 9)[:, None]
    query, key, value = torch.randn(2, 2, 7, 8), *torch.randn(2, 2, 2, 9, 8)
    torch.testing.assert_close(
        sd.scaled_dot_product_attention(
            query, key, value, key_indices=transformers_sparse.as_key_indices(indices, 9)
        ),
        sd.scaled_dot_product_attention(query, key, value, mask),
    )


@pytest.mark.parametrize("name", ["indices", "sinks"])
def test_a_stray_column_of_the_same_name_is_refused(name):
    model = small_model("llama")
    with using(model, "dispatch"), pytest.raises(sd.InvalidArgumentError, match=f"{name}; .* remove it"):
        model(**batch(None), **{name: torch.zeros(3, 19, 2, dtype=torch.int64)})


def test_listed_blocks_are_refused_and_work_under_patch():
    model = small_model(
        "minimax_m3_vl_text", layer_types=["indexed_attention"] * 2, num_local_experts=2, num_experts_per_tok=2,
        dense_intermediate_size=16, shared_intermediate_size=16, rotary_dim=8, index_n_heads=2, index_head_dim=16,
        index_block_size=4, index_topk_blocks=2,
    )  # fmt: skip
    with using(model, "dispatch"), pytest.raises(sd.InvalidArgumentError, match=r"padding, .* under .*patch"):
        model(**batch("left"))
    against_eager(model, lambda: step(model, model, batch("left")), "patch")
