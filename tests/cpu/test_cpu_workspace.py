"""`workspace_bytes` against the allocator's record, at sizes where the scratch memory is the most of it."""

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes


def call(heads=4, rows=1024, keys=1024, *, kv_heads=None, value_dim=64, dtype=torch.float32, **keywords):
    kv_heads = kv_heads or heads
    return {
        "query": torch.randn(1, heads, rows, 64, dtype=dtype),
        "key": torch.randn(1, kv_heads, keys, 64, dtype=dtype),
        "value": torch.randn(1, kv_heads, keys, value_dim, dtype=dtype),
        "enable_gqa": True,
        **keywords,
    }


def quantised_decode(kind):
    plain = call(16, 1, 8192, kv_heads=4)
    return plain | {name: sd.quantize(plain[name], kind) for name in ("key", "value")}


CALLS = {
    "dense": call,
    "causal": lambda: call(is_causal=True),
    "small": lambda: call(2, 64, 64),
    "too small to share": lambda: call(1, 16, 16),
    "float64": lambda: call(dtype=torch.float64),
    "float16": lambda: call(dtype=torch.float16),
    "bfloat16": lambda: call(dtype=torch.bfloat16),
    "value dim": lambda: call(value_dim=32),
    "bias": lambda: call(attn_mask=torch.randn(1024, 1024)),
    "bool mask": lambda: call(attn_mask=torch.rand(1024, 1024) < 0.5),
    "long bool mask": lambda: call(1, 4096, 4096, attn_mask=torch.rand(4096, 4096) < 0.5),
    "window": lambda: call(window_size=(200, 0)),
    "bottom right": lambda: call(4, 512, 2048, is_causal=True, align="bottom_right"),
    "dropout": lambda: call(dropout_p=0.1),
    "causal dropout": lambda: call(dropout_p=0.1, is_causal=True),
    "soft cap": lambda: call(softcap=20.0, dtype=torch.bfloat16),
    "ALiBi": lambda: call(alibi_slopes=torch.ones(4)),
    "decode": lambda: call(16, 1, 8192, kv_heads=4),
    "short decode": lambda: call(8, 1, 100),
    "long decode of many rows": lambda: call(4, 8, 2**16, kv_heads=1),
    "listed keys": lambda: call(4, 64, kv_heads=1, key_indices=torch.randint(1024, (1, 1, 64, 300))),
    "float16 decode": lambda: call(8, 1, 8192, dtype=torch.float16),
    "int8 decode": lambda: quantised_decode("int8"),
    "int4 decode": lambda: quantised_decode("int4"),
}


@pytest.fixture(params=[1, 2, 6])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads", "scratch_on_record")
@pytest.mark.parametrize("name", CALLS)
def test_the_estimate_is_within_a_factor_of_two(name):
    arguments = CALLS[name]()
    with sd.sdpa_kernel("cpu"):
        out = sd.scaled_dot_product_attention(**arguments)
        measured = peak_bytes(lambda: sd.scaled_dot_product_attention(**arguments), "cpu") - out.nbytes
        assert measured / 2 <= sd.explain(**arguments).workspace_bytes <= measured * 2
