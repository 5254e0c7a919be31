"""`attn_implementation="dispatch"` against eager attention, on small random models."""

import inspect
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from models.families import FAMILIES, against_eager, batch, generated, gradients, packed, small_model, using
from support.conformance import device_of

every_family = pytest.mark.parametrize("family", FAMILIES)


def real_logits(model, inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()]


def trained(model, inputs):
    logits = real_logits(model, inputs)
    return logits.detach(), gradients(model, logits.logsumexp(-1).mean())


@every_family
@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_logits_and_gradients(family, padding):
    model = small_model(family).train()
    against_eager(model, lambda: trained(model, batch(padding)))


@every_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left"])
def test_generation(family, padding, cache):
    model = small_model(family)
    against_eager(model, lambda: generated(model, batch(padding), cache_implementation=cache))


@every_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_in_chunks(family, cache):
    model, ids = small_model(family), batch(None)["input_ids"]

    @torch.no_grad()
    def chunks():
        is_static = cache == "static"
        store = (
            transformers.StaticCache(model.config, 32)
            if is_static
            else transformers.DynamicCache(config=model.config)
        )
        return [model(chunk, past_key_values=store).logits for chunk in ids.split([4, 9, 1, 5], 1)]

    against_eager(model, chunks)


@pytest.mark.parametrize(
    ("family", "features"),
    [
        ("llama", set()),
        ("gemma2", {"window_size", "softcap"}),
        ("gpt_oss", {"window_size", "sinks"}),
        ("ministral3", {"window_size"}),
    ],
)
@pytest.mark.parametrize("padding", [None, "right"])
def test_keywords_take_the_place_of_the_mask(family, features, padding):
    model = small_model(family)
    with using(model, "dispatch") as calls:
        model(**batch(padding))
    assert {feature for call in calls for feature in call.spec.features} == features | (
        {"seqused_k"} if padding else set()
    )
    assert all(
        call.spec.mask is None and call.spec.is_causal and call.spec.key.shape[1] == 2 for call in calls
    )


def test_left_padding_needs_one_row_of_mask():
    model = small_model("gemma2")
    with using(model, "dispatch") as calls:
        model(**batch("left"))
    assert {call.spec.mask.shape for call in calls} == {(3, 1, 1, 19)}


@every_family
@pytest.mark.parametrize("with_offsets", [False, True])
def test_packed_documents_do_not_see_each_other(family, with_offsets):
    model, lengths = small_model(family).train(), [11, 1, 14]
    inputs = packed(lengths, with_offsets)
    # Older releases make this model's mask without the positions.
    if (
        family == "gpt_oss"
        and not with_offsets
        and '"position_ids"' not in inspect.getsource(type(model.model))
    ):
        with using(model, "dispatch"), pytest.raises(sd.InvalidArgumentError, match="see each other"):
            model(**inputs, use_cache=False)
        return
    with using(model, "eager"):
        expected = torch.cat(
            [model(document).logits for document in inputs["input_ids"].split(lengths, 1)], 1
        )
    with using(model, "dispatch") as calls:
        got = model(**inputs, use_cache=False).logits
    assert {call.backend.value for call in calls} == {"cpu"}
    assert all("packed 3 sequences" in str(call.spec) and call.spec.mask is None for call in calls)
    found = [(each, gradients(model, each.logsumexp(-1).mean())) for each in (got, expected)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_boundary_from_either_source_counts():
    model = small_model("llama", use_cache=False)
    inputs = packed([4, 8], True) | {"position_ids": packed([7, 5])["position_ids"]}
    with using(model, "dispatch") as calls:
        got = model(**inputs).logits
    with using(model, "eager"):
        expected = model(**packed([4, 3, 5])).logits  # rotary scores depend only on distances
    assert [call.spec.sequences.number for call in calls] == [3, 3]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_a_batch_of_packed_rows(dropout):
    model = small_model("gemma2", use_cache=False, attention_dropout=dropout).train()
    rows = [[19], [8, 11], [2, 9, 8]]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    calls = against_eager(model, lambda: model(batch(None)["input_ids"], position_ids=positions).logits)
    assert {(call.spec.sequences.number, call.spec.dropout_p) for call in calls} == {(6, dropout)}


def test_packed_gpt2_stays_packed_under_its_default_dropout():
    config = transformers.GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).train()
    with using(model, "dispatch") as calls:
        found = gradients(model, model(**packed([11, 1, 14])).logits.logsumexp(-1).mean())
    assert [(call.spec.sequences.number, call.spec.dropout_p, call.spec.mask) for call in calls] == [
        (3, 0.1, None)
    ] * 2
    assert all(each.isfinite().all() and each.any() for each in found.values())


def test_uneven_documents_on_torchs_kernels_take_no_more_memory_than_sdpa():
    model = small_model("llama", use_cache=False, num_hidden_layers=1, max_position_embeddings=1024)
    inputs, peaks, logits = packed([1024] + [32] * 32), {}, {}
    for way in ("sdpa", "dispatch"):
        with using(model, way) as calls, sd.sdpa_kernel(["native", "math"]), torch.no_grad():
            logits[way] = model(**inputs).logits
            peaks[way] = peak_bytes(lambda: model(**inputs), "cpu")
    assert {call.backend.value for call in calls} == {"native"}
    assert 0 < peaks["dispatch"] <= peaks["sdpa"]
    torch.testing.assert_close(logits["dispatch"], logits["sdpa"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": batch("left")["attention_mask"]},
        {"attention_mask": batch("right")["attention_mask"]},
        {"attention_mask": None, "position_ids": torch.arange(19).expand(3, -1) % 8},
    ],
)
def test_a_model_that_reads_its_mask_gets_the_real_one(inputs):
    model, seen = small_model("gemma2", use_cache=False), []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: seen.append(kwargs["attention_mask"] + 0), with_kwargs=True
    )
    against_eager(model, lambda: (model(batch(None)["input_ids"], **inputs), seen.pop())[1])


@every_family
def test_a_users_own_mask(family):
    model, ids = small_model(family), batch(None)["input_ids"]
    hidden = (torch.rand(3, 1, 19, 19) < 0.5) & ~torch.eye(19, dtype=torch.bool)
    mask = hidden * torch.finfo(torch.float32).min
    against_eager(model, lambda: model(ids, attention_mask=mask).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = small_model("gemma2", use_cache=False).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def step():
        model.zero_grad()
        real_logits(model, batch("right")).logsumexp(-1).mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    calls = against_eager(model, step)
    assert all(call.spec.mask is None for call in calls)


def test_attention_dropout_is_passed_on_in_training_only():
    model = small_model("llama", attention_dropout=0.25)
    with using(model, "dispatch") as calls:
        model(**batch(None))
        model.train()(**batch(None))
    assert [call.spec.dropout_p for call in calls] == [0, 0, 0.25, 0.25]


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_through_the_efficient_kernels(family):
    device = device_of("efficient")
    model = small_model(family, num_hidden_layers=1).to(device)
    inputs = {name: tensor.to(device) for name, tensor in batch("left").items()}
    with sd.sdpa_kernel("efficient"):
        against_eager(
            model, lambda: (trained(model, inputs), generated(model, inputs, 2)), backends=["efficient"]
        )


def test_through_the_flash_kernels():
    device = device_of("flash")
    model = small_model("gemma2").to(device)
    inputs = {name: tensor.to(device) for name, tensor in batch("right").items()}
    with using(model, "eager"):
        exact = trained(model, inputs)
        plain = trained(model.half(), inputs)
    with using(model, "dispatch") as calls, sd.sdpa_kernel("flash"):
        got = trained(model, inputs)
    assert {call.backend.value for call in calls} == {"flash"}

    def errors(found):
        pairs = zip((found[0], *found[1].values()), (exact[0], *exact[1].values()), strict=True)
        return torch.stack([(one - other).norm() for one, other in pairs])

    assert (errors(got) <= 2 * errors(plain)).all()


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_an_encoder_decoder_with_a_learnt_position_bias(padding):
    config = transformers.T5Config(
        vocab_size=97,
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=4,
        dropout_rate=0,
        decoder_start_token_id=0,
    )
    model, inputs = transformers.T5ForConditionalGeneration(config), batch(padding)
    labels = batch(None, 7)["input_ids"]
    calls = against_eager(
        model, lambda: (gradients(model, model(**inputs, labels=labels).loss), generated(model, inputs))
    )
    assert any("attn_mask" in call.spec.gradients for call in calls)


def test_the_example_on_the_triton_kernels(monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "model_on_triton.py"
    monkeypatch.setattr(sys, "argv", [str(example), "--tiny"])
    assert not runpy.run_path(str(example))["main"]()
    printed = capsys.readouterr().out
    assert printed.count("agrees") == 6
    assert "in all: 5 flash" in printed
    assert "in all: 5 efficient" in printed
