"""Calls of a few milliseconds run whole, because splitting them would lose to torch."""

import pytest
import torch

from sdpa_dispatch.backends.cpu import whole

from .cases import DTYPES, check, make_call
from .patterns import PATTERNS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_short_masked_call_runs_whole(pattern, dtype):
    mask = PATTERNS[pattern](500, 520, torch.Generator().manual_seed(0))
    call = make_call(1, 4, 500, 520, 64, kv_heads=2, dtype=dtype, mask=mask[None, None])
    assert whole.forward(call, keep_stats=False) is not None
    check(call)


@pytest.mark.parametrize(("rows", "keys", "dim"), [(2048, 2048, 8), (8, 8192, 128)], ids=["bias", "decode"])
def test_a_large_bias_or_a_long_decode_is_planned(monkeypatch, rows, keys, dim):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert whole.forward(make_call(1, 4, rows, keys, dim), keep_stats=False) is None
