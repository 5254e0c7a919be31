"""`patch()` on torch's own modules."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import sdpa_dispatch as sd
from support import reference
from support.conformance import operands

TORCHS, TORCHS_MULTIHEAD = F.scaled_dot_product_attention, F.multi_head_attention_forward


def is_patched():
    patched = F.scaled_dot_product_attention is not TORCHS
    assert torch.backends.mha.get_fastpath_enabled() != patched
    assert (F.multi_head_attention_forward is TORCHS_MULTIHEAD) != patched
    assert hasattr(torch.nn.TransformerEncoder.forward, "__wrapped__") == patched
    return patched


def test_patches_nest_and_end_in_any_order():
    first, second = sd.patch(), sd.patch()
    first.undo()
    first.undo()
    assert is_patched()
    second.undo()
    assert not is_patched()


def test_an_error_ends_the_patch():
    with pytest.raises(sd.InvalidArgumentError), sd.patch():
        F.scaled_dot_product_attention(**operands(), dropout_p=2.0)
    assert not is_patched()


def test_a_fast_path_that_was_off_stays_off():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        sd.patch().undo()
        assert not torch.backends.mha.get_fastpath_enabled()
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("backend", ["cpu", "native", "math"])
def test_no_backend_calls_back(backend):
    query, key, value = operands().values()
    with sd.patch(), sd.sdpa_kernel(backend), sd.record() as calls:
        by_position = F.scaled_dot_product_attention(query, key, value, None, 0.0, True)
        by_name = F.scaled_dot_product_attention(query=query, key=key, value=value, is_causal=True)
    assert len(calls) == 2
    assert torch.equal(by_position, by_name)


def test_a_causal_bias():
    arguments = operands()
    with sd.patch():
        out = F.scaled_dot_product_attention(**arguments, attn_mask=causal_lower_right(19, 23))
    expected, _ = reference.attention(**arguments, is_causal=True, align="bottom_right")
    torch.testing.assert_close(out, expected.float())


@pytest.mark.parametrize("training", [False, True])
def test_transformer(training):
    model = torch.nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True).train(training)
    source, target = torch.randn(2, 7, 16), torch.randn(2, 5, 16)
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(5),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    expected = model(source, target, **masks)
    with sd.patch(), sd.record() as calls, torch.inference_mode(not training):
        torch.testing.assert_close(model(source, target, **masks), expected)
    assert [call.backend.value for call in calls] == ["cpu"] * 3


def encoder_of(activation="relu", **options):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, **options).eval()


PADDING = torch.arange(7) >= torch.tensor([[6], [4], [1]])
HOLES = PADDING | (torch.arange(7) == 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("options", "padding", "is_packed"),
    [
        ({}, PADDING, True),
        ({}, PADDING.index_fill(0, torch.tensor(1), True), True),
        ({"norm": torch.nn.LayerNorm(16), "activation": "gelu"}, torch.where(PADDING, -torch.inf, 0), True),
        ({"mask_check": False}, PADDING, True),
        ({}, HOLES, False),
        ({"enable_nested_tensor": False}, PADDING, False),
        ({}, None, False),
    ],
)
def test_an_encoder_in_inference_drops_the_padding_where_torch_does(options, padding, is_packed):
    encoder, source = encoder_of(**options), torch.randn(3, 7, 16)
    with torch.no_grad():
        expected = encoder(source, src_key_padding_mask=padding)
        with sd.patch(), sd.record() as calls:
            torch.testing.assert_close(encoder(source, src_key_padding_mask=padding), expected)
    assert ["packed" in call.spec.features for call in calls] == [is_packed] * 2


def test_an_encoder_that_needs_gradients_keeps_its_padding():
    encoder, source = encoder_of(), torch.randn(3, 7, 16)
    expected = encoder(source, src_key_padding_mask=PADDING)
    with sd.patch():
        torch.testing.assert_close(encoder(source, src_key_padding_mask=PADDING), expected)


@torch.no_grad()
def test_an_encoders_hooks_still_run():
    encoder, source = encoder_of(), torch.randn(3, 7, 16)
    encoder.layers[1].register_forward_hook(lambda module, inputs, out: 2 * out)
    expected = encoder(source, src_key_padding_mask=PADDING)
    with sd.patch():
        torch.testing.assert_close(encoder(source, src_key_padding_mask=PADDING), expected)


@torch.no_grad()
@pytest.mark.parametrize("tracer", ["compile", *["script"] * hasattr(torch.jit, "script")])
def test_a_patched_encoder_can_be_traced(tracer):
    encoder, source = encoder_of(), torch.randn(3, 7, 16)
    expected = encoder(source, src_key_padding_mask=PADDING)
    with sd.patch():
        is_compiled = tracer == "compile"
        traced = (
            torch.compile(encoder, fullgraph=True, backend="eager")
            if is_compiled
            else torch.jit.script(encoder)
        )
        torch.testing.assert_close(traced(source, src_key_padding_mask=PADDING)[~PADDING], expected[~PADDING])
