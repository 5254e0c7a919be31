"""The cpu backend's decoding against `dequantize`, for every byte."""

import pytest
import torch

from sdpa_dispatch.backends.cpu.dequantize import dequantized
from sdpa_dispatch.quantization import KINDS, quantize

from .cases import DTYPES


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("left_out", [(), (0x7F,), (0xFF,), (0x7F, 0xFF)], ids=str)  # fp8's two NaNs
def test_every_byte_decodes_as_dequantize_does(kind, dtype, left_out):
    every = torch.tensor([byte for byte in range(256) if byte not in left_out], dtype=torch.uint8)
    stored = quantize(torch.randn(3, len(every), 4, dtype=dtype), kind, group_size=2)
    for channel, codes in enumerate(stored.data.view(torch.uint8).unbind(2)):
        codes.copy_(every.roll(channel))
    before = stored.data.view(torch.uint8).clone()
    got = dequantized(stored, dtype)
    torch.testing.assert_close(got, stored.dequantize(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(stored.data.view(torch.uint8), before)
