"""Packed, paged and quantised keys and values."""

import math
from itertools import accumulate

import pytest
import torch

from sdpa_dispatch.core import parts
from sdpa_dispatch.quantization import KINDS, QuantizedTensor, quantize
from sdpa_dispatch_kernels.call import Packing

from .cases import assert_near, by_backend, by_reference, make_call, output_gradient

pytestmark = pytest.mark.usefixtures("backend")

ROWS = [5, 0, 9, 5, 5, 300, 9, 2, 5]
KEYS = [7, 3, 9, 7, 7, 310, 9, 0, 7]
KEYWORDS = [
    {},
    {"right": 0, "bottom_right": True},
    {"left": 3, "right": 1, "bottom_right": True, "sinks": torch.tensor([0.0, 1.0, -1.0, 2.0])},
    {"softcap": 3.0, "alibi_slopes": torch.linspace(0.01, 0.4, 36).view(9, 4)},
    {"seqused_k": torch.tensor([7, 0, 4, 2, 7, 99, 4, 0, 7]), "right": 0, "bottom_right": True},
]


def starts(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def packed(rows, keys, spare=3, **fields):
    """The last `spare` tokens are in no sequence."""
    packing = Packing(cu_seq_q=starts(rows), cu_seq_k=starts(keys), max_q=max(rows), max_k=max(keys))
    return make_call(1, 4, sum(rows) + spare, sum(keys) + spare, kv_heads=2, packing=packing, **fields)


def sequence(call, index):
    rows, keys = (
        slice(*offsets[index : index + 2].tolist())
        for offsets in (call.packing.cu_seq_q, call.packing.cu_seq_k)
    )
    per_batch = {
        name: values[index : index + 1]
        for name in ("seqused_k", "alibi_slopes")
        if (values := getattr(call, name)) is not None
    }
    query, key, value = call.query[:, :, rows], call.key[:, :, keys], call.value[:, :, keys]
    return call._replace(query=query, key=key, value=value, packing=None, **per_batch), rows, keys


def paged(call, page_size):
    """The used keys scattered over pools of NaN, and a table whose spare entries are wild."""
    batches, _, keys, _ = call.key.shape
    pages = -(-keys // page_size)
    table = torch.randperm(batches * pages, generator=torch.Generator().manual_seed(0)).view(batches, pages)
    batch, token = (torch.arange(keys) < call.seqused_k[:, None]).nonzero().unbind(1)
    pools = []
    for tensor in (call.key, call.value):
        pool = tensor.new_full((batches * pages, page_size, tensor.shape[1], tensor.shape[3]), math.nan)
        pool[table[batch, token // page_size], token % page_size] = tensor[batch, :, token]
        pools.append(pool.transpose(1, 2))
    table = table.masked_fill(torch.arange(pages) * page_size >= call.seqused_k[:, None], 10**9)
    return call._replace(key=pools[0], value=pools[1], block_table=table.int())


def assert_same_attention(actual, call):
    dtype = call.query.dtype
    for tensors in zip(
        ("out", "lse"), actual, by_reference(call), by_reference(call, dtype=dtype), strict=True
    ):
        assert_near(*tensors, dtype)


@pytest.mark.parametrize("fields", KEYWORDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lse_grad", [False, True])
def test_packed_sequences_attend_alone(fields, dtype, lse_grad):
    call = packed(ROWS, KEYS, dtype=dtype, **fields)
    for tensor in call.qkv:
        tensor[:, :, -3:] = math.nan
    grad_out = output_gradient(call)
    grad_lse = grad_out[..., 0].float() if lse_grad else None
    actual = by_backend(call, grad_out, grad_lse)
    for index in range(len(ROWS)):
        own, rows, keys = sequence(call, index)
        gradients = grad_out[:, :, rows], grad_lse[:, :, rows] if lse_grad else None
        exact, plain = (by_reference(own, *gradients, dtype=each) for each in (torch.float64, dtype))
        names = ("out", "lse", "dquery", "dkey", "dvalue")
        for name, whole, place, *expected in zip(
            names, actual, (rows, rows, rows, keys, keys), exact, plain, strict=True
        ):
            assert_near(name, whole[:, :, place], *expected, dtype)
    out, lse, *gradients = actual
    assert (lse[:, :, -3:] == -math.inf).all()
    assert not any(tensor[:, :, -3:].any() for tensor in (out, *gradients))


def test_many_short_sequences_make_few_parts():
    lengths = [1 + index * 5 % 8 for index in range(2000)]
    assert len(list(parts.split(packed(lengths, lengths)))) == 8


@pytest.mark.parametrize("page_size", [1, 16, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize("fields", [{}, {"left": 40, "softcap": 4.0, "sinks": torch.ones(4)}])
def test_pages_read_as_the_keys_that_they_hold(page_size, dtype, rows, fields):
    fields = {"seqused_k": torch.tensor([700, 700, 0, 33]), "right": 0, "bottom_right": True, **fields}
    call = make_call(4, 4, rows, 700, kv_heads=2, value_dim=16, dtype=dtype, **fields)
    assert_same_attention(by_backend(paged(call, page_size)), call)


def test_packed_queries_on_pages():
    rows, used = [3, 1, 0, 3, 3], torch.tensor([40, 9, 5, 17, 40])
    cache = make_call(5, 4, 1, 40, kv_heads=2, value_dim=16, seqused_k=used, right=0, bottom_right=True)
    query = make_call(1, 4, 10, 1).query
    packing = Packing(cu_seq_q=starts(rows), cu_seq_k=None, max_q=3, max_k=40)
    out, lse = by_backend(paged(cache, 4)._replace(query=query, packing=packing))
    pieces = zip(*(tensor.split(rows, 2) for tensor in (query, out, lse)), strict=True)
    for index, (own_query, *actual) in enumerate(pieces):
        key, value, own_used = (tensor[index : index + 1] for tensor in (cache.key, cache.value, used))
        assert_same_attention(
            actual, cache._replace(query=own_query, key=key, value=value, seqused_k=own_used)
        )


CODED = [(kind, dtype) for kind in KINDS for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize(
    ("kind", "dtype", "group_size", "page_size"),
    [
        *((kind, dtype, group_size, None) for kind, dtype in CODED for group_size in (None, 8)),
        *((kind, (torch.float32, torch.bfloat16)[index % 2], 8, 16) for index, kind in enumerate(KINDS)),
    ],
)
def test_codes_read_as_their_values(kind, dtype, group_size, page_size):
    call = make_call(2, 4, 2, 1500, kv_heads=2, dtype=dtype, seqused_k=torch.tensor([1500, 801]))
    stored = call if page_size is None else paged(call, page_size)
    key, value = (quantize(x, kind, group_size) for x in (stored.key, stored.value))
    actual = by_backend(stored._replace(key=key, value=value))
    key, value = (quantize(x, kind, group_size).dequantize() for x in (call.key, call.value))
    assert_same_attention(actual, call._replace(key=key, value=value))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 2, 1, 1), (1, 1, 1, 32), (2, 1, 900, 4)])
def test_shared_scales_beside_a_mask_and_plain_keys(shape):
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(2, 1, 3, 900, generator=generator) < 0.5
    call = make_call(2, 4, 3, 900, kv_heads=2, mask=mask)
    codes = torch.randint(256, call.value.shape, generator=generator, dtype=torch.uint8)
    scales = torch.rand(shape, generator=generator) / 100
    value = QuantizedTensor(codes, scales, torch.full((1,), 128, dtype=torch.uint8), kind="uint8")
    actual = by_backend(call._replace(value=value))
    assert_same_attention(actual, call._replace(value=value.dequantize()))


def test_packed_codes():
    call = packed(ROWS, KEYS, right=0, bottom_right=True)
    key, value = quantize(call.key, "uint4"), quantize(call.value, "int8", 4)
    expected = by_backend(call._replace(key=key.dequantize(), value=value.dequantize()))
    torch.testing.assert_close(by_backend(call._replace(key=key, value=value)), expected)
