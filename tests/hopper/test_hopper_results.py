"""What the shared suites are too small to reach: long pipelines, every variant, and TMA's edges.

They run on an H100 or else in the simulator, where each test has a schedule of its own.
"""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sdpa_dispatch as sd
from sdpa_dispatch.backends.triton import common
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import find_device
from sdpa_dispatch_kernels.call import Call, Options, Packing, Wanted
from sdpa_dispatch_kernels.hopper import variants
from sdpa_dispatch_kernels.tiles import Tile
from support import reference
from support.conformance import assert_close, checked, conform, device_of, operands, prepared, results
from support.hopper import HAS_HOPPER
from support.simulator import scheduled_by

pytestmark = pytest.mark.parametrize("backend", ["hopper"])
on_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs compute capability 9.0")

DEVICE = device_of("hopper")
QKV = ("query", "key", "value")
VARIANTS = [
    (width, tiles)
    for width in variants.FORWARD
    for tiles in (variants.tiles_for(width), *variants.other_tiles(width, width <= variants.WIDEST_BACKWARD))
]


def launched(call, grad_out=None, tiles=None, overlap=None):
    """The output, the lse and, given `grad_out`, the gradients."""
    passes = common.passes_factory("hopper")(find_device(DEVICE).gpu._replace(tiles=tiles), overlap)
    with checked("hopper"):
        result = passes.forward(call, True)
        if grad_out is None:
            return result.out, result.lse
        found = passes.backward(
            call, result, grad_out, None, Wanted(query=True, key=True, value=True, attn_mask=False)
        )
        return result.out, result.lse, found.query, found.key, found.value


def assert_defined(got, arguments, grad_out):
    def defined(dtype):
        tensors = {name: arguments[name].to(dtype) for name in QKV}
        upstream = {"out": grad_out, "lse": torch.zeros_like(got[1])}
        return results(
            lambda **given: reference.attention(**given, dtype=dtype),
            arguments | tensors,
            QKV if len(got) > 2 else (),
            lambda name, like: upstream[name].to(like.dtype),
        )

    exact, plain = defined(torch.float64), defined(got[0].dtype)
    for name, tensor in zip(exact, got, strict=True):
        assert_close(name, tensor, exact[name], plain[name], got[0].dtype)


BANDS = [{}, {"is_causal": True, "align": "bottom_right"}, {"window_size": (330, 20), "softcap": 30.0}]


@pytest.mark.parametrize(
    ("variant", "band"),
    [(n, band) for n in range(len(VARIANTS)) for band in range(3) if HAS_HOPPER or band != n % 3],
)
def test_every_variant_wraps_around_its_pipelines(backend, variant, band):
    width, tiles = VARIANTS[variant]
    arguments = prepared(operands(1, 2, 330, 650, width, kv_heads=1) | BANDS[band], backend, torch.float16)
    grad_out = torch.randn_like(arguments["query"]) if width <= variants.WIDEST_BACKWARD else None
    assert_defined(launched(as_call(**arguments), grad_out, tiles), arguments, grad_out)


def test_no_schedule_or_overlap_changes_a_bit(backend):
    arguments = operands(1, 2, 390, 390, 128, kv_heads=1) | {"is_causal": True}
    call = as_call(**prepared(arguments, backend, torch.bfloat16))
    first = launched(call, call.query)
    for seed, overlap in enumerate([None, None, *variants.OTHER_OVERLAPS], 1):
        with scheduled_by(seed):
            torch.testing.assert_close(launched(call, call.query, overlap=overlap), first, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_drawn_bands_over_many_tiles(backend, seed):
    rng = random.Random(seed)
    rows, keys = (rng.choice([128, 191, 257, 384, 530]) for _ in range(2))
    used = [rng.choice([0, 1, 128, keys // 2, keys]), keys - rng.choice([0, 1])]
    sides = [None, 0, 63, 127, 128, 300]
    arguments = operands(2, 1, rows, keys, rng.choice([64, 80, 128])) | {
        "window_size": (rng.choice(sides), rng.choice(sides)),
        "align": rng.choice(["top_left", "bottom_right"]),
        "seqused_k": torch.tensor(used),
        "return_lse": True,
    }
    for batch, count in enumerate(used):
        arguments["key"][batch, :, count:] = arguments["value"][batch, :, count:] = torch.nan
    conform(backend, rng.choice([torch.float16, torch.bfloat16]), arguments)


@pytest.mark.parametrize("right", [None, 0], ids=["full", "causal"])
def test_packed_sequences_get_the_bits_that_they_would_alone(backend, right):
    """NaN lies before the first sequence, after the last, and behind each one's keys in use."""
    rows, keys, used = [130, 0, 400, 1, 128, 7], [200, 9, 400, 300, 128, 5], [131, 9, 400, 257, 0, 5]
    cu_seq_q, cu_seq_k = (torch.tensor([*itertools.accumulate([3, *each])]) for each in (rows, keys))
    query, key, value, grad_out = (
        torch.randn(1, sum(lengths) + 8, heads, 64).half().transpose(1, 2)
        for lengths, heads in ((rows, 2), (keys, 1), (keys, 1), (rows, 2))
    )
    spans = [
        (slice(row, row + count), slice(first, first + in_use))
        for row, count, first, in_use in zip(cu_seq_q, rows, cu_seq_k, used, strict=False)
    ]
    is_row, is_key = torch.zeros(query.shape[2], dtype=bool), torch.zeros(key.shape[2], dtype=bool)
    for own_rows, own_keys in spans:
        is_row[own_rows] = is_key[own_keys] = True
    query[:, :, ~is_row] = grad_out[:, :, ~is_row] = key[:, :, ~is_key] = value[:, :, ~is_key] = torch.nan
    query, key, value, grad_out = (each.to(DEVICE) for each in (query, key, value, grad_out))

    options = Options(right=right, bottom_right=True, enable_gqa=True)
    packing = Packing(
        cu_seq_q=cu_seq_q.to(DEVICE), cu_seq_k=cu_seq_k.to(DEVICE), max_q=max(rows), max_k=max(keys)
    )
    call = Call(
        query=query,
        key=key,
        value=value,
        attn_mask=None,
        options=options,
        seqused_k=torch.tensor(used, device=DEVICE),
        packing=packing,
    )
    together = launched(call, grad_out)
    expected = [torch.zeros_like(each) for each in together]
    expected[1].fill_(-torch.inf)
    for own_rows, own_keys in spans:
        alone = Call(
            query=query[:, :, own_rows], key=key[:, :, own_keys], value=value[:, :, own_keys], options=options
        )
        if alone.query.numel() and alone.key.numel():
            parts = launched(alone, grad_out[:, :, own_rows])
            for whole, part, span in zip(expected, parts, [own_rows] * 3 + [own_keys] * 2, strict=True):
                whole[:, :, span] = part
    torch.testing.assert_close(list(together), expected, rtol=0, atol=0)


def test_offsets_and_lengths_that_no_host_has_checked_stay_in_bounds(backend):
    query = torch.randn(1, 2, 200, 64, device=DEVICE).half()

    def packed(offsets, used):
        offsets, used = (torch.tensor(each, device=DEVICE) for each in (offsets, used))
        return launched(
            Call(
                query=query,
                key=query,
                value=query,
                seqused_k=used,
                packing=Packing(cu_seq_q=offsets, cu_seq_k=offsets, max_q=200, max_k=200),
            ),
            query,
        )

    out, lse, *_ = packed([-(2**40), 70, 150, 2**40], [2**33, -5, 51])
    assert out.isnan().all() and lse.isnan().all()


LAYOUTS = {
    "transposed": lambda: torch.randn(2, 140, 2, 64).transpose(1, 2),
    "part of a fused projection": lambda: torch.randn(2, 140, 3, 2, 64)[:, :, 1].transpose(1, 2),
    "start of a cache": lambda: torch.randn(2, 2, 500, 64)[:, :, :140],
    "one for all batches": lambda: torch.randn(1, 2, 140, 64).expand(2, -1, -1, -1),
    "one for all heads": lambda: torch.randn(2, 1, 140, 64).expand(-1, 2, -1, -1),
}


@pytest.mark.parametrize("keywords", [{}, {"seqused_k": torch.tensor([140, 77])}], ids=["whole", "ragged"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_usual_layouts_are_read_in_place(backend, layout, keywords):
    arguments = operands(rows=40, dim=64) | {"key": LAYOUTS[layout](), "value": LAYOUTS[layout]()} | keywords
    conform(backend, torch.float16, arguments)
    call = as_call(**prepared(arguments, backend, torch.float16))
    with mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError("it made a copy")):
        launched(call, call.query)


def test_a_ragged_cache_with_its_batches_inside_its_rows_is_copied(backend):
    key = torch.randn(140, 2, 2, 64).permute(1, 2, 0, 3)
    arguments = operands(dim=64) | {"key": key, "value": key, "seqused_k": torch.tensor([140, 77])}
    conform(backend, torch.float16, arguments)


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 128), (96, 96), (192, 128), (64, 256)])
def test_head_dims_that_leave_a_tile_part_empty(backend, dim, value_dim):
    arguments = operands(1, 1, 70, 140, dim, value_dim=value_dim) | {"is_causal": True}
    conform(backend, torch.bfloat16, arguments, None if max(dim, value_dim) <= 128 else [])


@pytest.mark.parametrize("sink", [-torch.inf, torch.finfo(torch.float32).min, 0.0, 1e30])
def test_a_sink_beside_rows_with_no_key(backend, sink):
    keywords = {"is_causal": True, "align": "bottom_right", "sinks": torch.tensor([sink]), "return_lse": True}
    conform(backend, torch.float16, operands(1, 1, 30, 20) | keywords, QKV)


@pytest.mark.parametrize(("factor", "gradients"), [(30, QKV), (10_000, ())], ids=["1e3", "1e8"])
def test_huge_logits(backend, factor, gradients):
    arguments = operands(1, 1, 150, 150, 64)
    arguments |= {name: arguments[name] * factor for name in ("query", "key")}
    conform(
        backend,
        torch.float16 if gradients else torch.bfloat16,
        arguments,
        gradients,
        allows_for_delta=bool(gradients),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("softcap", "spread"), [(0.7, 1), (16.0, 20), (16.0, 60), (50.0, 1), (50.0, 60)])
def test_scores_below_and_beyond_the_soft_cap(backend, softcap, spread, dtype):
    conform(backend, dtype, operands(1, 1, 100, 100, 64) | {"softcap": softcap, "scale": spread / 8})


@pytest.mark.parametrize(("first", "again"), [("hopper", "flash"), ("flash", "hopper")])
def test_a_checkpoint_may_be_recomputed_on_flash(backend, first, again):
    if device_of("flash") != DEVICE:
        pytest.skip("they run on different devices")
    leaves = [each.requires_grad_() for each in prepared(operands(), backend, torch.float16).values()]
    with sd.sdpa_kernel(first):
        expected = torch.autograd.grad(sd.scaled_dot_product_attention(*leaves).sum(), leaves)
        out = checkpoint(sd.scaled_dot_product_attention, *leaves, use_reentrant=False)
    with sd.sdpa_kernel(again):
        torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), expected, rtol=0, atol=0)


def test_sinks_for_each_row_are_added_outside_the_kernel(backend):
    conform(backend, torch.float16, operands() | {"sinks": torch.randn(2, 2, 19), "return_lse": True})


@pytest.mark.parametrize("offset", [0, 1], ids=["in place", "copied"])
def test_a_warm_launcher_keeps_nothing_of_an_earlier_call(backend, offset):
    def drawn():
        key = (
            torch.randn(offset + 140 * 64, device=DEVICE)
            .half()[offset:]
            .view(1, 1, 140, 64)
            .expand(2, 2, -1, -1)
        )
        query, sinks = torch.randn(2, 2, 40, 64, device=DEVICE).half(), torch.randn(2, device=DEVICE)
        return as_call(query, key, key, sinks=sinks)

    passes, call = common.passes_factory("hopper")(find_device(DEVICE).gpu), drawn()
    with checked("hopper"):
        passes.forward(drawn(), True)
        warm = passes.forward(call, True)
    torch.testing.assert_close((warm.out, warm.lse), launched(call), rtol=0, atol=0)


def test_the_launcher_drops_no_argument(backend):
    call = as_call(**prepared(operands() | {"alibi_slopes": torch.ones(2)}, backend, torch.float16))
    with pytest.raises(ValueError, match="hopper takes no alibi_slopes"):
        launched(call)


def test_a_tile_that_was_never_compiled_is_refused(backend):
    call = as_call(**prepared(operands(dim=128), backend, torch.float16))
    with pytest.raises(ValueError, match=r"forward tile \(128, 256, 8, 2\) for 128 channels, needs"):
        launched(call, tiles=variants.tiles_for(128)._replace(forward=Tile(128, 256, 8, 2)))


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    "keywords", [{}, {"is_causal": True}, {"window_size": (700, 0), "softcap": 9.0}], ids=str
)
@pytest.mark.parametrize("dim", [64, 128])
def test_a_busy_card_is_right_and_repeats_exactly(backend, dim, keywords):
    arguments = prepared(operands(2, 12, 2100, 2100, dim, kv_heads=4) | keywords, backend, torch.bfloat16)
    call, grad_out = as_call(**arguments), torch.randn_like(arguments["query"])
    first = launched(call, grad_out)
    assert_defined(first, arguments, grad_out)
    for _ in range(20):
        torch.testing.assert_close(launched(call, grad_out), first, rtol=0, atol=0)


@on_hopper
@pytest.mark.gpu
def test_a_graph_replays_both_passes_with_new_offsets_and_lengths(backend):
    query = torch.randn(1, 900, 4, 128, device=DEVICE).bfloat16().transpose(1, 2)
    offsets, used = torch.tensor([[0, 300, 900], [300, 600, 0]], device=DEVICE, dtype=torch.int32)
    call = Call(
        query=query,
        key=query,
        value=query,
        attn_mask=None,
        options=Options(right=0),
        seqused_k=used[:2],
        packing=Packing(cu_seq_q=offsets, cu_seq_k=offsets, max_q=900, max_k=900),
    )
    launched(call, query)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = launched(call, query)
    offsets[1], used[0], used[1] = 777, 500, 100
    query.normal_()
    graph.replay()
    torch.testing.assert_close(captured, launched(call, query), rtol=0, atol=0)


@on_hopper
@pytest.mark.gpu
def test_a_warm_call_as_a_threads_first(backend):
    arguments = prepared(operands(dim=64), backend, torch.float16)
    with sd.sdpa_kernel(backend), ThreadPoolExecutor(1) as thread:
        expected = sd.scaled_dot_product_attention(**arguments)
        assert torch.equal(thread.submit(sd.scaled_dot_product_attention, **arguments).result(), expected)


@on_hopper
@pytest.mark.gpu
def test_reduce_overhead(backend):
    def attend(**arguments):
        return sd.scaled_dot_product_attention(**arguments, is_causal=True)

    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    with sd.sdpa_kernel(backend):
        for _ in range(4):  # warm-up, recording and two replays
            torch.compiler.cudagraph_mark_step_begin()
            arguments = prepared(operands(rows=200, keys=200, dim=64), backend, torch.float16)
            got, expected = (
                results(each, arguments, QKV, lambda _, like: like.detach()) for each in (compiled, attend)
            )
            torch.testing.assert_close(got, expected, rtol=0, atol=0)
