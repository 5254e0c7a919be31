"""One small call of each kind, for the tools that have to take them all."""

import torch
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_dispatch as sd


def dense(batch=2, heads=4, rows=21, keys=33, kv_heads=None, dtype=torch.float32, **keywords):
    shapes = {"query": (heads, rows), "key": (kv_heads or heads, keys), "value": (kv_heads or heads, keys)}
    tensors = {name: torch.randn(batch, *sizes, 8, dtype=dtype) for name, sizes in shapes.items()}
    return tensors | ({"enable_gqa": True} if kv_heads else {}) | keywords


def _offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def packed(**keywords):
    tensors = {name: torch.randn(size, 2, 8) for name, size in (("query", 20), ("key", 40), ("value", 40))}
    offsets = {
        "cu_seq_q": _offsets(0, 7, 7, 18),
        "cu_seq_k": _offsets(0, 12, 15, 40),
        "max_q": 11,
        "max_k": 25,
    }
    return tensors | offsets | keywords


def paged(kind=None, **keywords):
    pools = {name: torch.randn(9, 4, 1, 8) for name in ("key", "value")}
    pools = {name: sd.quantize(pool, kind, 4) if kind else pool for name, pool in pools.items()}
    table = _offsets([3, 1, 8, 0], [2, 0, 0, 0], [7, 6, 5, 4])
    cache = {"block_table": table, "seqused_k": _offsets(10, 3, 16), "cu_seq_k": None, "enable_gqa": True}
    return packed(**pools, **cache, **keywords)


def _with_a_table():
    table = torch.randn(4, 64, requires_grad=True)
    return dense(score_mod=lambda score, b, h, i, j: score + table[h, i - j + 32] * (b + 1))


def _quantized(kind):
    arguments = dense(kv_heads=2)
    return arguments | {name: sd.quantize(arguments[name], kind) for name in ("key", "value")}


DENSE = {
    "plain": dense,
    "causal GQA": lambda: dense(kv_heads=2, is_causal=True, scale=0.7),
    "bool mask": lambda: dense(attn_mask=torch.rand(2, 1, 21, 33) > 0.9),
    "bias": lambda: dense(attn_mask=torch.randn(4, 1, 33)),
    "window in a cache": lambda: dense(
        window_size=(5, 1), align="bottom_right", seqused_k=_offsets(33, 11), alibi_slopes=torch.rand(2, 4)
    ),
    "cap and sinks": lambda: dense(softcap=1.5, sinks=torch.randn(4), alibi_slopes=torch.rand(4)),
    "sinks for each row": lambda: dense(sinks=torch.randn(2, 1, 21), window_size=(3, 0)),
    "listed keys": lambda: dense(
        kv_heads=2, key_indices=torch.randint(-1, 33, (2, 2, 21, 5)), is_causal=True
    ),
    "score_mod": _with_a_table,
    "mask_mod": lambda: dense(mask_mod=lambda b, h, i, j: (i + j + h) % 3 > b),
    "BlockMask": lambda: dense(
        attn_mask=create_block_mask(lambda b, h, i, j: i >= j, None, None, 21, 33, "cpu", BLOCK_SIZE=8)
    ),
    "int4": lambda: _quantized("int4"),
    "fp8": lambda: _quantized("fp8_e4m3"),
    "bfloat16": lambda: dense(dtype=torch.bfloat16, is_causal=True),
    "float64": lambda: dense(dtype=torch.float64),
    "2-D": lambda: {name: each[0, 0] for name, each in dense().items()} | {"attn_mask": torch.randn(33)},
    "5-D, broadcast": lambda: (
        dense() | {"query": torch.randn(3, 1, 4, 21, 8), "attn_mask": torch.rand(3, 1, 1, 21, 33) > 0.5}
    ),
    "no keys": lambda: dense(keys=0),
    "no rows": lambda: dense(rows=0),
}
CALLS = DENSE | {
    "log-sum-exp": lambda: dense(return_lse=True, attn_mask=torch.rand(21, 33) > 0.9, sinks=torch.randn(4)),
    "dropout": lambda: dense(dropout_p=0.3, kv_heads=1, window_size=(4, 4)),
    "packed": lambda: packed(is_causal=True, return_lse=True, alibi_slopes=torch.rand(3, 2)),
    "packed dropout": lambda: packed(dropout_p=0.4, seqused_k=_offsets(9, 0, 20), window_size=(6, 0)),
    "paged": lambda: paged(window_size=(3, 0)),
    "paged uint8": lambda: paged("uint8", softcap=3.0),
}


def attend(**arguments):
    return (sd.varlen_attn if "cu_seq_q" in arguments else sd.scaled_dot_product_attention)(**arguments)


def trained(arguments):
    """Gradients for all that the fused backends give one."""
    if "block_table" not in arguments and isinstance(arguments["key"], torch.Tensor):
        for name in ("query", "key", "value", "attn_mask", "sinks"):
            if isinstance(each := arguments.get(name), torch.Tensor) and each.is_floating_point():
                each.requires_grad_()
    return arguments
