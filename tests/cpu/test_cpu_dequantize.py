"""A backend's decoding against `dequantize`, for every byte."""

import pytest
import torch

from sdpa_dispatch.quantization import KINDS, quantize

from .cases import assert_near, by_backend, by_reference, make_call

pytestmark = pytest.mark.usefixtures("backend")

CODED = [
    *((kind, dtype) for kind in KINDS for dtype in (torch.float32, torch.bfloat16)),
    ("uint4", torch.float16),
    ("fp8_e4m3", torch.float64),
]
each_coding = pytest.mark.parametrize(("kind", "dtype"), CODED)
decode_and_prefill = pytest.mark.parametrize("rows", [1, 40])


def with_every_byte(name, kind, dtype, rows, left_out=()):
    """Each head has one key, and each channel of `name` has each byte in some head."""
    every = torch.tensor([byte for byte in range(256) if byte not in left_out], dtype=torch.uint8)
    call = make_call(1, len(every), rows, 1, dtype=dtype)
    call = call._replace(
        key=quantize(call.key, kind, group_size=2), value=quantize(call.value, kind, group_size=2)
    )
    for channel, codes in enumerate(getattr(call, name).data.view(torch.uint8)[0, :, 0].unbind(1)):
        codes.copy_(every.roll(channel))
    return call


@each_coding
@decode_and_prefill
@pytest.mark.parametrize("left_out", [(), (0x7F,), (0xFF,), (0x7F, 0xFF)], ids=str)  # fp8's two NaNs
def test_every_byte_of_a_value_decodes_as_dequantize_does(kind, dtype, rows, left_out):
    """A row's only key has a weight of exactly 1."""
    call = with_every_byte("value", kind, dtype, rows, left_out)
    before = call.value.data.view(torch.uint8).clone()
    out, _ = by_backend(call)
    torch.testing.assert_close(out, call.value.dequantize().expand(out.shape), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(call.value.data.view(torch.uint8), before)


@each_coding
@decode_and_prefill
def test_every_byte_of_a_key_counts_in_its_score(kind, dtype, rows):
    """With one key the log-sum-exp is the score."""
    call = with_every_byte("key", kind, dtype, rows)
    plain = call._replace(key=call.key.dequantize(), value=call.value.dequantize())
    found = by_backend(call)[1], by_reference(plain)[1], by_reference(plain, dtype=dtype)[1]
    assert torch.equal(found[0].isnan(), found[1].isnan())
    assert_near("lse", *(each.nan_to_num() for each in found), dtype)
