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
