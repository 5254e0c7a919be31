"""What "dispatch" refuses. Each test then follows the advice, and gets eager attention's result."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers

import sdpa_dispatch as sd
from models.families import against_eager, batch, packed, small_model, using
from support.ranks import Ranks


def test_attention_weights_need_eager():
    model = small_model("llama")
    with (
        using(model, "dispatch"),
        pytest.raises(sd.InvalidArgumentError, match=r'output_attentions; use "eager"'),
    ):
        model(**batch(None), output_attentions=True)
    with using(model, "eager"):
        assert len(model(**batch(None), output_attentions=True).attentions) == 2


def test_a_stray_column_is_to_be_removed():
    model = small_model("llama")
    with (
        using(model, "dispatch"),
        pytest.raises(sd.InvalidArgumentError, match=r"weight; .* remove it") as error,
    ):
        model(**batch(None), weight=torch.ones(3))
    assert "eager" not in str(error.value)


@pytest.mark.parametrize(
    "name", ["length", "special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping"]
)
def test_what_a_tokenizer_adds_is_passed_over(name):
    model, inputs = small_model("llama"), batch(None)
    with using(model, "dispatch"):
        assert torch.equal(model(**inputs, **{name: torch.ones(3)}).logits, model(**inputs).logits)


def test_a_tensor_that_the_model_itself_passes_needs_eager():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return transformers.AttentionInterface()["dispatch"](self, x, x, x, None, key_gates=x)

    sd.register_transformers()
    with pytest.raises(sd.InvalidArgumentError, match=r'key_gates; .* use "eager"'):
        Layer()(torch.ones(1, 1, 2, 8))


def test_a_model_with_attention_of_its_own_is_told_what_it_takes():
    def logits(implementation):
        config = transformers.BloomConfig(vocab_size=97, hidden_size=16, n_layer=1, n_head=2)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
        return model(**batch(None)).logits

    sd.register_transformers()
    with pytest.raises(sd.InvalidArgumentError, match=r'use "eager"$') as error:
        logits("dispatch")
    assert '"sdpa"' not in str(error.value)
    assert logits("eager").isfinite().all()


OWN_ATTENTION = {
    "deberta-v2": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    },
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16},
}


@pytest.mark.parametrize("family", OWN_ATTENTION)
def test_a_model_that_would_never_call_us_is_refused(family):
    sd.register_transformers()
    config = transformers.AutoConfig.for_model(family, vocab_size=97, **OWN_ATTENTION[family])
    with pytest.raises(sd.InvalidArgumentError, match=r'cannot reach it.*use "eager"$'):
        transformers.AutoModel.from_config(config, attn_implementation="dispatch")
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with pytest.raises(sd.InvalidArgumentError, match="cannot reach it"):
        model.set_attn_implementation("dispatch")
    assert model(**batch(None)).last_hidden_state.isfinite().all()


def test_a_part_with_attention_of_its_own_does_not_stop_the_rest():
    sd.register_transformers()
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.DonutSwinConfig(image_size=8, embed_dim=16, depths=[1], num_heads=[2], window_size=2),
        transformers.GPT2Config(vocab_size=97, n_embd=16, n_layer=1, n_head=2),
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="dispatch")
    with sd.record() as calls:
        model(torch.randn(3, 3, 8, 8), decoder_input_ids=batch(None)["input_ids"])
    assert len(calls) == 2


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_documents_in_a_padded_batch_are_refused_too(side, cache, is_compiled):
    model = small_model("llama", num_hidden_layers=1)
    torch._dynamo.reset()
    forward = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    inputs = batch(side, 14)

    def logits(positions):
        past = transformers.StaticCache(model.config, 20) if cache == "static" else None
        return forward(**inputs, position_ids=positions, use_cache=bool(cache), past_key_values=past).logits

    counted, is_padding = inputs["attention_mask"].cumsum(1) - 1, inputs["attention_mask"] == 0
    with using(model, "dispatch"), torch.no_grad():
        for filler in (0, 1, 50):
            assert logits(counted.masked_fill(is_padding, filler)).isfinite().all()
        for first in (1, 5):
            counted[1] = inputs["attention_mask"][1].cumsum(0) - 1
            counted[1] -= first * (counted[1] >= first)
            with pytest.raises(RuntimeError, match="see each other"):
                logits(counted.masked_fill(is_padding, 1))


@pytest.mark.parametrize(
    "cause", [{"use_cache": True}, {"attention_mask": torch.ones(1, 12)}], ids=["cache", "mask"]
)
@pytest.mark.parametrize("lengths", [[4, 8], [1, 11]], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_documents_that_would_see_each_other_are_refused(cause, lengths, is_compiled):
    model = small_model("llama", use_cache=False, num_hidden_layers=1)
    torch._dynamo.reset()
    forward = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    with using(model, "dispatch"):
        assert forward(**packed([12]), **cause).logits.isfinite().all()
        with pytest.raises(RuntimeError if is_compiled else sd.InvalidArgumentError, match="see each other"):
            forward(**packed(lengths), **cause)


def test_a_mask_of_four_dims_lets_documents_see_each_other():
    model, mask = small_model("llama"), torch.full((1, 1, 12, 12), -torch.inf).triu(1)
    against_eager(model, lambda: model(**packed([4, 8]), attention_mask=mask).logits)


@pytest.mark.parametrize("padding", [0, 16])
def test_a_mask_longer_than_the_keys_is_refused(padding):
    config = transformers.BertConfig(
        vocab_size=97, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model, mask = transformers.BertModel(config), (torch.arange(24) < 24 - padding).expand(3, -1)
    with using(model, "dispatch"), pytest.raises(sd.InvalidArgumentError, match="attn_mask"):
        model(batch(None, 12)["input_ids"], attention_mask=mask)


def test_either_remedy_keeps_documents_apart_in_silence():
    model = small_model("gemma2")
    with using(model, "dispatch"), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.generate(**batch("left"), max_new_tokens=2)
        without_cache = model(**packed([4, 8]), use_cache=False).logits
        torch.testing.assert_close(model(**packed([4, 8], True), use_cache=True).logits, without_cache)


def test_continuous_batching_runs_under_patch():
    model = small_model("llama", eos_token_id=96)
    prompts = [[5, 9, 11, 3, 8, 20, 31], [7, 4], [30, 31, 32, 33]]
    generation = transformers.GenerationConfig(
        max_new_tokens=4, do_sample=False, eos_token_id=96, pad_token_id=0
    )
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=16)

    def together():
        results = model.generate_batch(prompts, generation, batching, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    with using(model, "eager"):
        alone = [model.generate(torch.tensor([ids]), generation)[0, len(ids) :].tolist() for ids in prompts]
    with (
        using(model, "dispatch"),
        pytest.raises(ValueError, match=r"not supported for continuous batching|paged\|dispatch"),
    ):
        together()
    with using(model, "patch") as calls:
        assert together() == alone
    assert {call.backend.value for call in calls} == {"cpu"}


def under_context_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model, ids = small_model("llama", use_cache=False), batch(None, 16)["input_ids"]
    with using(model, "eager"):
        expected = model(ids).logits
    against_eager(model, lambda: model(ids).logits)

    positions = torch.arange(16).repeat(3, 1)
    with torch.no_grad(), context_parallel(mesh, buffers=[ids, positions], buffer_seq_dims=[1, 1]):
        with using(model, "dispatch"), pytest.raises(sd.InvalidArgumentError, match="under context_parallel"):
            model(ids, position_ids=positions)
        with using(model, "patch") as calls:
            got = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
        assert calls
        torch.testing.assert_close(
            context_parallel_unshard(mesh, [got], [1])[0], expected, atol=1e-4, rtol=1e-4
        )
    against_eager(model, lambda: model(ids).logits)


def test_context_parallel_is_refused_and_works_under_patch(tmp_path):
    ranks = Ranks(2, tmp_path / "store")
    try:
        ranks.check(under_context_parallel)
    finally:
        ranks.close()
