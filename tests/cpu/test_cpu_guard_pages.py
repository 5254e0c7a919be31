"""The kernels touch no memory but their own, whatever the call holds, and no junk in it reaches a result."""

import functools
import mmap
import sys
from pathlib import Path
from random import Random

import pytest
import torch

from sdpa_dispatch_kernels.cpu import launch
from sdpa_dispatch_kernels.cpu.vector.memory import Buffer, Scratch
from support.child import run_in_child
from support.placement import allocating, forbid_page, guarded_bytes, laid_out_like, moved, spread_like

from . import direct
from .direct import Features, assert_right, assert_same, draw_call, packed, paged, passes_with, upstream_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

PLAIN = Features(torch.float32, 19, 7)
MASKED = Features(torch.float32, 5, 18, torch.float32)
LISTED = Features(torch.float16, 17, 1, torch.float16, modifies_scores=True, is_listed=True)
CODED = Features(torch.float32, 18, 6, codes=(("int4", None), ("int8", None)))
FEATURES = [
    PLAIN,
    MASKED,
    LISTED,
    CODED,
    Features(torch.float64, 3, 9, torch.bool, modifies_scores=True),
    Features(torch.bfloat16, 10, 12, codes=(("uint4", 2), ("fp8_e4m3", 3))),
    Features(torch.float16, 7, 3, codes=(("uint8", None), ("uint8", 1))),
]
# Batches, KV heads, group, rows and keys: at and beside the edges of vectors, panels, blocks, tiles and splits.
SIZES = [
    (1, 1, 1, 1, 1),
    (2, 5, 1, 1, 129),
    (1, 2, 3, 8, 2200),
    (2, 1, 35, 2, 127),
    (3, 2, 1, 9, 3),
    (1, 1, 1, 197, 256),
    (2, 2, 3, 67, 385),
]
_CELL = 2**18  # bytes: more than any buffer of these kernels, and than all that precedes the buffers


def fence_buffers():
    """From here on each buffer of a thread has a cell to itself, and ends where the cell's last page starts."""

    def allocate(scratch, element, columns, lines=1):
        size = lines * columns * element.bits // 8
        assert size <= _CELL - 2 * mmap.PAGESIZE
        scratch.size += _CELL
        first = scratch._start + (scratch.size - mmap.PAGESIZE - size)
        return Buffer(first.view(element), columns, scratch._lanes)

    label = (
        launch._source_digest() + Path(__file__).read_text()
    )  # These kernels must not be taken for the real ones.
    Scratch.allocate, launch._source_digest = allocate, lambda: label


def _fenced_scratch(count, side):
    """One thread's cells are the end of the scratch. The first page of the first guards all that precedes them."""
    memory = guarded_bytes(count, side)
    if side == "end" and torch.get_num_threads() == 1:
        for cell in range(count // _CELL):
            stop = memory.data_ptr() + count - cell * _CELL
            forbid_page(stop - mmap.PAGESIZE)
            forbid_page(stop - _CELL)
    return memory


def run_guarded(passes, call, upstream=()):
    """Against each side, and the second time on several threads."""
    results = []
    for side, threads in (("end", 1), ("start", 3)):
        empty_like = functools.partial(laid_out_like, take_bytes=functools.partial(guarded_bytes, side=side))
        own_call, *own_upstream = (moved(each, empty_like) for each in (call, *upstream))
        with direct.threads(threads), allocating(empty_like, functools.partial(_fenced_scratch, side=side)):
            results.append(direct.run(passes, own_call, own_upstream))
    return results


def run_every_feature(lanes, seed=0):
    fence_buffers()
    torch.set_num_threads(1)
    passes, random = passes_with(lanes), Random(lanes + seed)
    for features in FEATURES:
        for sizes in SIZES:
            print(features, sizes, flush=True)
            call = draw_call(features, random, *sizes)
            upstream = upstream_of(call)
            found, on_threads = run_guarded(passes, call, upstream)
            assert_right(found, call, upstream)
            assert_same(on_threads, found)
            if features in (PLAIN, CODED):
                _check_other_forms(passes, call, upstream, found, random.choice([1, 5, 16, 200]))


def _check_other_forms(passes, call, upstream, expected, page_size):
    def joined(tensors):
        return [direct.end_to_end(each, [each.shape[2]] * len(each)) for each in tensors]

    for found in run_guarded(passes, paged(call, page_size)):
        assert_same(found, expected[:2])
    for found in run_guarded(passes, packed(call), joined(upstream)):
        assert_same(found, joined(expected))


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_inputs_results_and_every_buffer_against_guard_pages(lanes):
    run_in_child(run_every_feature, lanes)


def _spoilt(integers, limit, random):
    info = torch.iinfo(integers.dtype)
    bad = [
        -1,
        -2,
        limit,
        limit + 1,
        2**28 + 1,
        info.min,
        info.max,
        info.max // 2 + 2,
        min(2**32 + 1, info.max),
    ]
    entries = [random.choice([each, random.choice(bad)]) for each in integers.flatten().tolist()]
    return torch.tensor(entries, dtype=integers.dtype).view(integers.shape)


def run_bad_integers():
    fence_buffers()
    torch.set_num_threads(1)
    passes, random = passes_with(8), Random(0)
    for rows in (1, 20) * 3:
        sizes = batches, _, _, _, keys = 4, 2, 2, rows, 150
        call = draw_call(PLAIN, random, *sizes)
        call = call._replace(seqused_k=_spoilt(direct.key_lengths(call), keys, random))
        upstream = upstream_of(call)
        for found in run_guarded(passes, call, upstream):
            assert_right(found, call, upstream)

        on_pages = paged(draw_call(CODED, random, *sizes), 16)
        pages = on_pages.key.shape[0]
        table, lengths = (
            _spoilt(on_pages.block_table, pages, random),
            _spoilt(on_pages.seqused_k, 160, random),
        )
        clamped = on_pages._replace(block_table=table.clamp(0, pages - 1), seqused_k=lengths.clamp(0, 160))
        for found in run_guarded(passes, on_pages._replace(block_table=table, seqused_k=lengths)):
            assert_same(found, direct.run(passes, clamped))

        joined = packed(call)
        packing = joined.packing._replace(
            cu_seq_q=_spoilt(joined.packing.cu_seq_q, batches * rows, random),
            cu_seq_k=_spoilt(joined.packing.cu_seq_k, batches * keys, random),
            max_q=batches * rows,
        )
        # Sequences may now overlap, so the results mean nothing. But junk would be NaN.
        on_one_thread, _ = run_guarded(passes, joined._replace(packing=packing), upstream_of(joined))
        assert not any(each.isnan().any() for each in on_one_thread)

        listed = draw_call(LISTED, random, *sizes)
        indices, upstream = _spoilt(listed.key_indices, keys, random), upstream_of(listed)
        with_fillers = listed._replace(key_indices=indices.where((indices >= 0) & (indices < keys), -1))
        for found in run_guarded(passes, listed._replace(key_indices=indices), upstream):
            assert_right(found, with_fillers, upstream)


def test_bad_lengths_offsets_pages_and_indices_are_not_followed():
    run_in_child(run_bad_integers)


def run_far_apart():
    fence_buffers()  # only to share the other tests' kernels
    passes, random = passes_with(8), Random(0)
    for axis in range(3):
        empty_like = functools.partial(spread_like, axis=axis)
        for rows in (3, 20):
            calls = [draw_call(each, random, 2, 2, 2, rows, 140) for each in (PLAIN, MASKED, LISTED, CODED)]
            calls = [
                call._replace(seqused_k=None, options=call.options._replace(right=None)) for call in calls
            ]
            for call in (*calls, packed(calls[0]), paged(calls[-1], 16)):
                upstream = upstream_of(call)
                own_call, *own_upstream = (moved(each, empty_like) for each in (call, *upstream))
                with allocating(empty_like, functools.partial(guarded_bytes, side="end")):
                    found = direct.run(passes, own_call, own_upstream)
                assert_same(found, direct.run(passes, call, upstream))


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is not reserved")
def test_offsets_past_2_to_the_31():
    run_in_child(run_far_apart)
