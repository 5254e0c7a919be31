"""Bad input gets the same clear error whatever the backend, before any kernel runs."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import sdpa_dispatch as sd

zeros = torch.zeros
VALID = {"query": zeros(2, 4, 5, 8), "key": zeros(2, 4, 7, 8), "value": zeros(2, 4, 7, 8)}

REFUSED = [
    ({"query": zeros(8)}, "query needs at least 2 dimensions.*got 1"),
    ({"value": zeros(8)}, "value needs at least 2 dimensions"),
    ({"key": zeros(2, 4, 7, 6)}, "query and key differ in head dim: 8 and 6"),
    ({"value": zeros(2, 4, 9, 8)}, "key and value differ in key length: 7 and 9"),
    (
        {"key": zeros(2, 2, 7, 8), "value": zeros(2, 2, 7, 8)},
        "key's 2 KV heads.*query's 4 heads.*enable_gqa=True",
    ),
    ({"value": zeros(2, 3, 7, 8)}, "value's 3 KV heads.*query's 4 heads$"),
    ({"key": zeros(2, 3, 7, 8), "enable_gqa": True}, "key's 3 KV heads must divide query's 4"),
    ({"key": zeros(3, 4, 7, 8)}, r"batch.*\(2,\).*\(3,\)"),
    ({"key": zeros(2, 4, 7, 8, device="meta")}, "key is on device meta, but query is on device cpu"),
    ({"value": zeros(2, 4, 7, 8).half()}, "query and value differ in dtype: float32 and float16"),
    ({name: tensor.long() for name, tensor in VALID.items()}, "query has dtype int64"),
    ({"attn_mask": zeros(5, 7).int()}, "attn_mask has dtype int32.*bool or float32"),
    ({"attn_mask": zeros(5, 7).half()}, "attn_mask has dtype float16"),
    ({"attn_mask": zeros(5, 6)}, "attn_mask.*key length is 6, and must be 7 or 1"),
    ({"attn_mask": zeros(4, 7)}, "attn_mask.*query length is 4, and must be 5 or 1"),
    ({"attn_mask": zeros(2, 5, 7)}, "attn_mask.*heads is 2, and must be 4 or 1"),
    ({"attn_mask": zeros(1, 2, 4, 5, 7)}, "attn_mask.*5 dimensions"),
    ({"attn_mask": zeros(5, 7, device="meta")}, "attn_mask is on device meta"),
    ({"attn_mask": causal_lower_right(5, 6)}, "causal bias.*5 and key length 6.*5 and 7"),
    *[({"dropout_p": p}, f"dropout_p must lie between 0 and 1, got {p}") for p in (-0.1, 1.5, float("nan"))],
    ({"scale": "big"}, "scale takes a number"),
    *[({"scale": scale}, "scale must lie between -1e.30 and 1e.30") for scale in (1e39, float("nan"))],
    *[({"softcap": cap}, "softcap must lie between .* with a float32 query") for cap in (1e39, 1e-46)],
    ({"scale": 10**400}, "scale is too large for a float"),
    ({"align": "right"}, "unknown align 'right'.*top_left, bottom_right"),
    ({"window_size": 4}, r"window_size takes a pair \(left, right\)"),
    ({"window_size": (-2, 0)}, "window_size takes an int of -1 or more, got -2"),
    ({"window_size": (1.0, 0)}, "window_size takes an int"),
    *[
        ({"softcap": cap}, "softcap takes a finite positive number")
        for cap in (-1.0, float("inf"), float("nan"))
    ],
    ({"seqused_k": [7, 7]}, "seqused_k takes a tensor"),
    ({"seqused_k": zeros(2)}, "seqused_k has dtype float32; it takes int32 or int64"),
    ({"seqused_k": zeros(3).int()}, r"seqused_k has shape \(3,\); it takes \(2,\)"),
    ({"seqused_k": torch.tensor([3, 8])}, r"seqused_k\[1\] is 8; it must lie between 0 and 7"),
    ({"alibi_slopes": zeros(2)}, r"alibi_slopes has shape \(2,\); it takes \(4,\) or \(2, 4\)"),
    ({"sinks": zeros(2, 4)}, r"sinks has shape \(2, 4\); it takes \(4,\)"),
    ({"sinks": zeros(5)}, r"sinks has shape \(5,\).*more dimensions that broadcast to \(2, 4, 5\)"),
    ({"key_indices": zeros(2, 4, 5, 3)}, "key_indices has dtype float32"),
    (
        {"key_indices": zeros(2, 2, 5, 3).int()},
        r"key_indices has shape \(2, 2, 5, 3\); it takes \(2, 4, 5, 3\)",
    ),
    *[
        ({"key_indices": zeros(2, 1, 5, 3).int() + bad}, rf"key_indices\[0, 0, 0, 0\] is {bad}")
        for bad in (-2, 7)
    ],
    ({"score_mod": 3}, "score_mod takes a function or None, got int"),
    ({"query": zeros(4, 5, 8), "mask_mod": print}, "mask_mod needs plain 4-D inputs.*3-D"),
    ({"sinks": zeros(4, device="meta")}, "sinks is on device meta"),
]


@pytest.mark.parametrize("backend", ["cpu", "math"])
@pytest.mark.parametrize(("change", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused(backend, change, message):
    with sd.sdpa_kernel(backend):
        sd.scaled_dot_product_attention(**VALID)  # a remembered route must not let the bad call through
        state = torch.get_rng_state()
        with sd.record() as calls, pytest.raises(RuntimeError, match=message):
            sd.scaled_dot_product_attention(**(VALID | change))
    assert not calls and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "change", [{"query": None}, {"key": [1.0]}, {"attn_mask": 0.5}, {"is_causal": 1}], ids=str
)
def test_wrong_types(change):
    with pytest.raises(TypeError, match=next(iter(change))):
        sd.scaled_dot_product_attention(**(VALID | change))
