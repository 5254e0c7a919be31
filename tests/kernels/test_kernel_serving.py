"""Packed, paged and quantised calls, each held against the dense call that it stands for."""

import itertools

import pytest
import torch
from codes import Codes
from harness import (
    DEVICE,
    FORWARD_ONLY,
    GPU,
    by_definition,
    check,
    checking,
    every_gradient,
    integers,
    interpreted_only,
    randn,
    random_call,
    traffic,
)

from sdpa_dispatch_kernels.call import Options, Packing
from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash

CAUSAL = {"right": 0, "bottom_right": True}
KINDS = ("int8", "uint8", "int4", "uint4", "fp8_e4m3")
WILD = (-(2**31), -1, 10**6, 2**31 - 1)


def offsets(lengths, start=0):
    return integers(*itertools.accumulate(lengths, initial=start))


def tokens_outermost(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def packed_call(queries, keys, spare=0, **fields):
    """`spare` tokens before the first sequence and after the last belong to none."""
    packing = Packing(
        cu_seq_q=offsets(queries, spare), cu_seq_k=offsets(keys, spare), max_q=max(queries), max_k=max(keys)
    )
    call = random_call(sum(queries) + 2 * spare, sum(keys) + 2 * spare, packing=packing, **fields)
    query, key, value = map(tokens_outermost, call.qkv)
    return call._replace(query=query, key=key, value=value)


def paged(call, page_size, index_dtype=torch.int32):
    """Scatters a dense cache over shuffled pages. Unused slots hold NaN, and unused entries wild numbers."""
    batches, _, keys, _ = call.key.shape
    width = -(-keys // page_size)
    table = torch.randperm(batches * width + 2)[2:].view(batches, width).to(DEVICE, index_dtype)
    batch, key = (torch.arange(keys, device=DEVICE) < call.seqused_k[:, None]).nonzero(as_tuple=True)

    def pool(dense):
        pages = dense.new_full((batches * width + 2, page_size, *dense.shape[1::2]), torch.nan)
        pages[table[batch, key // page_size], key % page_size] = dense[batch, :, key]
        return pages.transpose(1, 2)

    call = call._replace(key=pool(call.key), value=pool(call.value))
    unused = torch.arange(width, device=DEVICE) * page_size >= call.seqused_k[:, None]
    return call._replace(block_table=table.masked_fill(unused, 2**31 - 1))


def quantised(call, side, kind, factor_shape, zero_point_shape=None, factor_dtype=torch.float32):
    """Swaps the call's key or value for random codes of the same shape."""
    *rows, dim = getattr(call, side).shape
    if kind == "fp8_e4m3":
        codes, spread = (randn(*rows, dim) * 50).to(torch.float8_e4m3fn), 100
    else:
        codes = torch.randint(256, (*rows, dim // 2 if "4" in kind else dim), device=DEVICE).to(torch.uint8)
        codes, spread = codes.view(torch.int8) if kind == "int8" else codes, 8 if "4" in kind else 128
    scales = ((torch.rand(factor_shape, device=DEVICE) + 0.5) / spread).to(factor_dtype)
    zero_points = None
    if kind.startswith("u"):
        zero_points = torch.randint(spread // 2, spread, zero_point_shape or factor_shape, device=DEVICE)
        zero_points = zero_points.to(torch.uint8 if zero_point_shape else factor_dtype)
    return call._replace(**{side: Codes(kind, codes, scales, zero_points)})


def dequantised(stored, dtype):
    if torch.is_tensor(stored):
        return stored
    (kind, data, scales, zero_points), dim = stored, stored.shape[3]
    codes = data.float()
    if kind in ("int4", "uint4"):
        codes = torch.stack([data % 16, data // 16], -1).flatten(-2).float()
        codes = torch.where(codes > 7, codes - 16, codes) if kind == "int4" else codes
    if zero_points is not None:
        codes = codes - zero_points.float().repeat_interleave(dim // zero_points.shape[3], 3)
    return (codes * scales.float().repeat_interleave(dim // scales.shape[3], 3)).to(dtype)


def by_sequence(call, dtype):
    """Unpacks, gathers and dequantises the call, then applies the definition to each sequence."""
    key = dequantised(call.key, call.query.dtype)
    value = dequantised(call.value, call.query.dtype)
    if call.block_table is not None:
        pages = call.block_table.clamp(0, len(key) - 1)
        key, value = (pool[pages].transpose(1, 2).flatten(2, 3) for pool in (key, value))
    if call.packing is None:
        return by_definition(call._replace(key=key, value=value), dtype)

    out = key.new_zeros((*call.query.shape[:3], value.shape[3]), dtype=dtype)
    lse = out.new_full(out.shape[:3], -torch.inf, dtype=torch.promote_types(dtype, torch.float32))
    for index, (start, end) in enumerate(itertools.pairwise(call.packing.cu_seq_q.tolist())):
        own = keys = slice(index, index + 1)
        if call.block_table is None:
            keys = (..., slice(*call.packing.cu_seq_k[index : index + 2].tolist()), slice(None))
        single = call._replace(query=call.query[:, :, start:end], key=key[keys], value=value[keys])
        if call.seqused_k is not None:
            single = single._replace(seqused_k=call.seqused_k[own])
        if call.alibi_slopes is not None:
            single = single._replace(alibi_slopes=call.alibi_slopes[own])
        out[:, :, start:end], lse[:, :, start:end] = by_definition(single, dtype, index * out.shape[1])
    return out, lse


def check_forward(call):
    return check(flash, call, FORWARD_ONLY, by_sequence)


@pytest.mark.parametrize("band", [{}, CAUSAL, {"left": 20, "right": 3}], ids=["full", "causal", "window"])
def test_packed_sequences_some_of_them_empty(band):
    call = packed_call([130, 0, 1, 40, 7], [129, 5, 70, 0, 3], heads=2, kv_heads=1, **band)
    check(flash, call, definition=by_sequence)


def test_packed_sequences_take_every_option():
    options = {"softcap": 5.0, "sinks": randn(2), "alibi_slopes": randn(3, 2).abs() / 8, **CAUSAL}
    call = packed_call(
        [50, 3, 64], [140, 9, 64], heads=2, dim=24, value_dim=40, seqused_k=integers(131, 9, 0), **options
    )
    call.key[:, :, 131:140] = call.value[:, :, 149:] = torch.nan
    check(flash, call, definition=by_sequence)


@pytest.mark.parametrize("queries", [[70, 5], [2, 1]], ids=["prefill", "decode"])
def test_tokens_of_no_sequence_get_zeros(queries):
    call = packed_call(queries, [33, 200], spare=3, heads=2, num_splits=2)
    results = check(flash, call, definition=by_sequence)
    spare = [0, 1, 2, -3, -2, -1]
    assert results.pop("lse")[:, :, spare].eq(-torch.inf).all()
    assert not any(tensor[:, :, spare].any() for tensor in results.values())


@interpreted_only
def test_packed_decode_reads_each_key_once_for_all_heads_and_splits_them():
    call = packed_call([1, 0, 3], [1100, 40, 600], heads=4, kv_heads=1, sinks=randn(4), **CAUSAL)
    with traffic(call.key) as loaded:
        check_forward(call)
    assert loaded == {"flash_forward": (1100 + 600) * 32, "merge_splits": 0}


def test_one_split_makes_a_sequence_independent_of_its_batch():
    both = packed_call([2, 100], [1100, 100], heads=2, kv_heads=1, num_splits=1, **CAUSAL)
    alone = both._replace(
        packing=Packing(cu_seq_q=offsets([2]), cu_seq_k=offsets([1100]), max_q=2, max_k=1100)
    )
    assert torch.equal(check_forward(both)["out"][:, :, :2], check_forward(alone)["out"][:, :, :2])


@pytest.mark.parametrize("longest", [-5, 3, 10**9])
@pytest.mark.parametrize("bad", [WILD, WILD[::-1], (30, 10, 45, 20), (2**40, 5, -(2**40), 2**32 + 1)])
def test_bad_offsets_stay_in_bounds(bad, longest):
    bad = integers(*bad, dtype=torch.int32 if max(bad) < 2**31 else torch.int64)
    call = random_call(
        40,
        50,
        packing=Packing(cu_seq_q=bad, cu_seq_k=bad, max_q=longest, max_k=longest),
        num_splits=2,
        **CAUSAL,
    )
    passes = flash.make_passes(GPU)
    with checking():
        result = passes.forward(call, True)
        gradients = passes.backward(call, result, result.out, None, every_gradient(call))
    for tensor in (result.out, gradients.query, gradients.key, gradients.value):
        assert (tensor.isnan() | (tensor == 0)).all()


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("page_size", "index_dtype"), [(1, torch.int32), (7, torch.int64), (16, torch.int32), (256, torch.int64)]
)
def test_paged_cache(page_size, index_dtype, queries):
    used = integers(300, 0, 65)
    call = random_call(queries, 300, batches=3, heads=2, kv_heads=1, seqused_k=used, **CAUSAL)
    check_forward(paged(call, page_size, index_dtype))


@pytest.mark.parametrize("queries", [[1, 0, 4], [50, 1, 0]], ids=["decode", "prefill"])
def test_packed_queries_over_a_paged_cache(queries):
    cache = random_call(1, 1100, batches=3, heads=2, seqused_k=integers(1100, 17, 90), left=700, **CAUSAL)
    query = tokens_outermost(randn(1, 2, sum(queries), 32, dtype=torch.float16))
    packing = Packing(cu_seq_q=offsets(queries), cu_seq_k=None, max_q=max(queries), max_k=1100)
    check_forward(paged(cache, 16)._replace(query=query, packing=packing))


@pytest.mark.parametrize("launcher", [flash, efficient], ids=["flash", "efficient"])
@pytest.mark.parametrize("kind", [None, "uint8"])
@pytest.mark.parametrize(
    ("queries", "band", "seen"),
    [
        (1, {"left": 20, **CAUSAL}, [12, 13, 14]),
        (40, {"left": 8, **CAUSAL}, range(9, 15)),
        (5, {"right": 3}, [0]),
    ],
    ids=["decode in a window", "prefill in a window", "past the edge"],
)
def test_pages_that_no_row_sees_may_hold_anything(launcher, kind, queries, band, seen):
    call = paged(random_call(queries, 120, seqused_k=integers(120), **band), 8)
    if kind is not None:
        for side in ("key", "value"):
            call = quantised(call, side, kind, (*call.key.shape[:3], 1))
    clean = check(launcher, call, FORWARD_ONLY, by_sequence)
    unseen = [entry for entry in range(15) if entry not in seen]
    for stored in (call.key, call.value):
        for floats in [stored] if kind is None else stored[2:]:
            floats[call.block_table[0, unseen].long()] = torch.nan
    call.block_table[0, unseen[::2]] = -1
    with checking():
        result = launcher.make_passes(GPU).forward(call, True)
    assert torch.equal(result.out, clean["out"])
    assert torch.equal(result.lse, clean["lse"])


@interpreted_only
def test_pages_behind_a_window_are_not_looked_up():
    call = paged(random_call(1, 120, seqused_k=integers(120), left=20, **CAUSAL), 1)
    with traffic(call.block_table) as loaded:
        check_forward(call)
    assert loaded == {"flash_forward": 2 * 21}  # to fetch its keys, and to check it


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 32), (torch.float16, 320)])
def test_efficient_takes_packed_and_paged_calls(dtype, dim):
    fields = {"heads": 2, "kv_heads": 1, "dim": dim, "dtype": dtype, **CAUSAL}
    check(efficient, packed_call([40, 0, 3], [50, 5, 33], spare=2, **fields), definition=by_sequence)
    for queries in (1, 40):
        call = random_call(queries, 70, batches=2, seqused_k=integers(70, 9), num_splits=2, **fields)
        check(efficient, paged(call, 16), FORWARD_ONLY, by_sequence)


@pytest.mark.parametrize("launcher", [flash, efficient], ids=["flash", "efficient"])
@pytest.mark.parametrize("queries", [[40, 0, 7], [2, 0, 1]], ids=["prefill", "decode"])
def test_packed_dropout_draws_as_a_dense_batch_does(launcher, queries):
    call = packed_call(queries, [70, 5, 33], spare=2, heads=2, kv_heads=1, dropout_p=0.4)
    check(launcher, call, definition=by_sequence)


@pytest.mark.parametrize("huge", [2**31 - 1, 2**31, 2**64, 10**40])
def test_huge_counts_mean_no_limit(huge):
    call = packed_call([40, 3], [70, 9], left=huge, right=huge, bottom_right=True, num_splits=huge)
    call = call._replace(packing=call.packing._replace(max_q=huge, max_k=huge))

    def unlimited(call, dtype):
        return by_sequence(call._replace(options=Options()), dtype)

    check(flash, call, definition=unlimited)


def test_pages_outside_the_pool_and_lengths_past_the_table_stay_in_bounds():
    pool = randn(5, 1, 16, 32, dtype=torch.float16)
    table = integers(WILD, (2**40, 5, -(2**40), 2**32 + 1), dtype=torch.int64)
    call = random_call(1, 1, batches=2, block_table=table, seqused_k=integers(64, 2**31 - 1))
    with checking():
        assert flash.make_passes(GPU).forward(call._replace(key=pool, value=pool), False).out.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("key_kind", "value_kind"), list(itertools.pairwise([None, *KINDS, None])))
def test_each_kind_on_either_side(key_kind, value_kind, dtype):
    call = random_call(3, 150, heads=4, kv_heads=2, dim=48, value_dim=32, dtype=dtype, **CAUSAL)
    for side, kind in (("key", key_kind), ("value", value_kind)):
        if kind is not None:
            call = quantised(call, side, kind, (1, 2, 150, 1), factor_dtype=dtype)
    check_forward(call)


@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
@pytest.mark.parametrize(
    ("varies", "groups"),
    [("", 1), ("h", 1), ("b", 1), ("bht", 1), ("t", 2), ("bh", 96), ("bht", 3), ("bht", 32), ("bht", 96)],
)
def test_each_granularity_of_scales(layout, varies, groups):
    used = integers(140, 61)
    call = random_call(40, 140, batches=2, heads=2, dim=96, seqused_k=used)
    if layout == "packed":
        call = packed_call([40, 2], [150, 70], heads=2, dim=96, seqused_k=used)
    elif layout == "paged":
        call = paged(call, 16)
    sizes = zip("bht", call.key.shape, strict=False)
    shape = (*(size if axis in varies else 1 for axis, size in sizes), groups)
    call = quantised(call, "key", "uint4", shape)
    check_forward(quantised(call, "value", "uint8", shape, zero_point_shape=(1, 2, 1, 4)))


def test_scales_of_unused_slots_are_not_read():
    call = paged(random_call(1, 100, batches=2, seqused_k=integers(100, 21)), 16)
    unused = call.key[..., :1].isnan()
    for side in ("key", "value"):
        call = quantised(call, side, "uint8", unused.shape)
        for factors in getattr(call, side)[2:]:
            factors.masked_fill_(unused, torch.nan)
    assert check_forward(call)["out"].isfinite().all()


@pytest.mark.parametrize("family", [GPU.family, "consumer"])
def test_every_fp8_code_is_decoded_exactly(family):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(torch.float8_e4m3fn).view(1, 1, 1, 256)
    unit = torch.ones(1, 1, 1, 1, device=DEVICE)
    call = random_call(1, 1)._replace(value=Codes("fp8_e4m3", codes, unit))
    with checking():
        out = flash.make_passes(GPU._replace(family=family)).forward(call, False).out
    torch.testing.assert_close(out, codes.half(), rtol=0, atol=0, equal_nan=True)
