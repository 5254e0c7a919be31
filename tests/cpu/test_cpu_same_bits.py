"""A sequence's results have the same bits on any number of threads and in any company."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch

from sdpa_dispatch_kernels.call import Options
from sdpa_dispatch_kernels.cpu import host

from . import direct
from .direct import Features, assert_same, draw_call, packed, paged, passes_with, run, upstream_of

PLAIN, HALF = Features(), Features(torch.bfloat16)
BIASED = Features(mask_dtype=torch.float32)
FEATURES = {
    "plain": PLAIN,
    "half": HALF,
    "bool mask": Features(mask_dtype=torch.bool),
    "float mask": BIASED,
    "listed": Features(is_listed=True),
    "codes": Features(codes=(("int8", None), ("int8", None))),
}
BANDS = {
    "dense": Options(),
    "causal": Options(right=0, bottom_right=True),
    "window": Options(left=150, right=3, bottom_right=True),
}
KEY_COUNTS = [1, 700, 127, 2300, 129]


def assert_same_on_any_threads(call):
    upstream = upstream_of(call)
    with direct.threads(1):
        expected = run(passes_with(), call, upstream)
    for count in (2, 3, 7, 7, 24):
        with direct.threads(count):
            assert_same(run(passes_with(), call, upstream), expected)


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 500, 400), (3, 2, 3, 70, 300), (1, 1, 4, 1, 5000), (2, 6, 2, 2, 700)]
)
def test_any_number_of_threads(name, sizes):
    random = Random(f"{name} {sizes}")
    call = draw_call(FEATURES[name], random, *sizes)
    assert_same_on_any_threads(call)
    assert_same_on_any_threads(call._replace(options=Options(), seqused_k=None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 210, 300), (1, 4, 210, 300), (3, 1, 1, 300), (1, 1, 210, 1)])
def test_a_mask_gradient_that_heads_or_batches_share(dtype, shape):
    call = draw_call(BIASED._replace(dtype=dtype), Random(0), 3, 2, 2, 210, 300)
    assert_same_on_any_threads(call._replace(attn_mask=torch.randn(shape), options=BANDS["window"]))


def test_callers_on_several_threads():
    calls = [draw_call(PLAIN, Random(rows), 2, 2, 2, rows, 300) for rows in (1, 2, 5, 60)]
    work = [(passes_with(), call, upstream_of(call)) for call in calls] * 5
    with ThreadPoolExecutor(4) as pool:
        for found, own in zip(list(pool.map(lambda own: run(*own), work)), work, strict=True):
            assert_same(found, run(*own))


def test_a_call_from_inside_a_parallel_region():
    """There torch runs every share on the calling thread, so no job may wait for a later one."""
    call = draw_call(BIASED, Random(0), 2, 1, 1, 400, 300)
    call = call._replace(attn_mask=torch.randn(1, 1, 400, 300), options=Options(), seqused_k=None)
    upstream, found, int64 = upstream_of(call), [], ctypes.c_int64
    share_type = ctypes.CFUNCTYPE(None, int64, int64, ctypes.c_void_p)
    parallel_for = ctypes.CFUNCTYPE(ctypes.c_int32, int64, int64, int64, share_type, ctypes.c_void_p)
    share = share_type(lambda *_: found.append(run(passes_with(), call, upstream)))
    with direct.threads(2):
        expected = run(passes_with(), call, upstream)
        assert parallel_for(host.PARALLEL_FOR)(0, 2, 1, share, None) == 0
    assert len(found) == 2
    for each in found:
        assert_same(each, expected)


def _batch(features, rows, options):
    call = draw_call(features, Random(rows), len(KEY_COUNTS), 2, 2, rows, max(KEY_COUNTS) + 200)
    return call._replace(options=options, seqused_k=torch.tensor(KEY_COUNTS))


def _alone(call, index, rows):
    own, keys = slice(index, index + 1), KEY_COUNTS[index]
    return call._replace(
        query=call.query[own, :, :rows].contiguous(),
        key=call.key[own, :, :keys].contiguous(),
        value=call.value[own, :, :keys].contiguous(),
        seqused_k=None,
    )


@pytest.mark.parametrize("features", [PLAIN, HALF], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("rows", [1, 8, 50])
def test_padded_by_lengths_or_paged(features, band, rows):
    passes, call = passes_with(), _batch(features, rows, BANDS[band])
    upstream = upstream_of(call)
    together = run(passes, call, upstream)
    for page_size in (1, 16, 200):
        assert_same(run(passes, paged(call, page_size)), together[:2])
    for index, keys in enumerate(KEY_COUNTS):
        out, lse, grad_query, grad_key, grad_value = (each[index, None] for each in together)
        alone = run(passes, _alone(call, index, rows), [each[index, None] for each in upstream])
        assert_same([out, lse, grad_query, grad_key[:, :, :keys], grad_value[:, :, :keys]], alone)


@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("rows", [1, 8, 50])
def test_padded_on_the_right_by_a_mask(hidden, rows):
    passes, call = passes_with(), _batch(PLAIN, rows, Options())
    mask = torch.arange(call.key.shape[2]) < call.seqused_k.view(-1, 1, 1, 1)
    if hidden is not False:
        mask = torch.where(mask, 0.0, hidden)
    together = run(passes, call._replace(attn_mask=mask, seqused_k=None))
    for index in range(len(KEY_COUNTS)):
        assert_same([each[index, None] for each in together], run(passes, _alone(call, index, rows)))


@pytest.mark.parametrize("features", [PLAIN, HALF], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("band", BANDS)
def test_decode_packed_beside_prefill(features, band):
    passes, call, row_counts = passes_with(), _batch(features, 130, BANDS[band]), [9, 1, 130, 8, 0]
    joined = packed(call, row_counts)
    upstream = upstream_of(joined)
    out, lse, grad_query, grad_key, grad_value = run(passes, joined, upstream)
    for index, count in enumerate(row_counts[:-1]):
        first_row, first_key = sum(row_counts[:index]), index * call.key.shape[2]
        rows, keys = slice(first_row, first_row + count), slice(first_key, first_key + KEY_COUNTS[index])
        alone = run(passes, _alone(call, index, count), [each[:, :, rows] for each in upstream])
        by_row = [each[:, :, rows] for each in (out, lse, grad_query)]
        assert_same([*by_row, grad_key[:, :, keys], grad_value[:, :, keys]], alone)
