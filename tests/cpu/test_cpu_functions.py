"""Fused functions at the edges of panels, blocks and tiles: their bits, their memory and what they compile."""

import functools
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.adapters.functions import with_block_mask, with_recorded_mods
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch_kernels.call import Wanted
from sdpa_dispatch_kernels.cpu import launch
from support.child import run_in_child
from support.placement import allocating, guarded_bytes, laid_out_like, moved, spread_like
from support.processors import with_lanes

from . import direct
from .test_cpu_guard_pages import _fenced_scratch, fence_buffers

# Batches, KV heads, group, rows and keys.
SIZES = [(1, 1, 1, 1, 1), (2, 2, 3, 5, 300), (2, 2, 1, 9, 3), (1, 1, 1, 197, 256), (2, 2, 3, 67, 385)]


def draw(batches, kv_heads, group, rows, keys, stretch=1):
    """The arguments of a call, and its leaves. Hidden scores index outside the table, and divide by 0."""
    heads = kv_heads * group
    sizes = [(heads, rows), (kv_heads, keys), (kv_heads, keys)]
    query, key, value = (torch.randn(batches, *each, 8, requires_grad=True) for each in sizes)
    table, slopes = (torch.randn(shape, requires_grad=True) for shape in ((heads, rows + keys), (heads,)))
    bias, ids = (
        torch.randn(batches, heads, rows, keys, requires_grad=True),
        torch.arange(max(rows, keys)) // 150,
    )

    def score_mod(s, b, h, i, j):
        distance = i - j + keys - rows
        entry = table[h, distance + distance.clamp(max=0) * stretch]
        return s * slopes[h] + entry + bias[b, h, i, j] + 9 // (distance + 1)

    blocks = create_block_mask(
        lambda b, h, i, j: (j < 40 * b + 9) | (j // 50 != h), batches, heads, rows, keys, "cpu", (16, 50)
    )
    arguments = {"query": query, "key": key, "value": value, "attn_mask": blocks, "enable_gqa": True}
    arguments |= {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: (ids[i] <= ids[j]) | (j % 7 == 0)}
    return arguments | {"is_causal": True, "align": "bottom_right"}, [query, key, value, table, slopes, bias]


def results(backend, arguments, leaves):
    with sd.sdpa_kernel(backend):
        out = sd.scaled_dot_product_attention(**arguments)
    return [out.detach(), *torch.autograd.grad(out.sin().sum(), leaves)]


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_results_repeat_bit_for_bit_on_any_number_of_threads(lanes):
    with with_lanes(lanes):
        for sizes in SIZES:
            arguments, leaves = draw(*sizes, stretch=1000)
            with direct.threads(1):
                alone = results("cpu", arguments, leaves)
            for found, expected in zip(alone, results("math", arguments, leaves), strict=True):
                torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * max(expected.abs().max(), 1))
            for count in (2, 5):
                with direct.threads(count):
                    assert all(map(torch.equal, results("cpu", arguments, leaves), alone))


def test_no_size_value_or_number_compiles_anything(monkeypatch):
    asked, entry = set(), launch._entry
    monkeypatch.setattr(launch, "_entry", lambda *key: asked.add(key) or entry(*key))
    with with_lanes(8):
        for stretch, sizes in enumerate(SIZES):
            results("cpu", *draw(*sizes, stretch))
    assert sorted(name for name, *_ in asked) == ["backward", "decode", "forward"]


def run_against_guard_pages():
    fence_buffers()
    passes = direct.passes_with(8)
    for sizes in [
        *SIZES[:3],
        (1, 1, 1, 197, 131),
        (2, 2, 3, 11, 257),
    ]:  # whose dynamic scratch fits in one cell
        arguments, leaves = draw(*sizes, stretch=2**27)
        expected = results("tiled", arguments, leaves)
        call = with_recorded_mods(with_block_mask(as_call(**arguments)))
        for side, threads in (("end", 1), ("start", 3)):
            empty_like = functools.partial(
                laid_out_like, take_bytes=functools.partial(guarded_bytes, side=side)
            )
            scratch = functools.partial(_fenced_scratch, side=side)
            with torch.no_grad(), direct.threads(threads), allocating(empty_like, scratch):
                own = moved(call, empty_like)
                result = passes.forward(own, True)
                found = passes.backward(
                    own, result, result.out.cos(), None, Wanted(True, True, True, False, (True,) * 3)
                )
                with pytest.raises(sd.InvalidArgumentError) if sizes[3] > 1 else torch.no_grad():
                    passes.forward(own._replace(options=own.options._replace(right=None)), False)
            for one, other in zip((result.out, *found[:3], *found.captured), expected, strict=True):
                torch.testing.assert_close(one, other, rtol=0, atol=2e-5 * max(other.abs().max(), 1))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_index_reads_or_writes_stray_memory():
    run_in_child(run_against_guard_pages)


@pytest.mark.skipif(sys.platform != "linux", reason="maps gigabytes that it never touches")
def test_a_captured_tensor_whose_offsets_need_64_bits():
    query, bias = torch.randn(1, 2, 20, 8), torch.randn(1, 2, 20, 20)
    spread = moved(bias, functools.partial(spread_like, axis=2))
    with sd.sdpa_kernel("cpu"):
        out = sd.scaled_dot_product_attention(query, query, query, score_mod=lambda s, *at: s + spread[at])
    torch.testing.assert_close(
        out, torch.nn.functional.scaled_dot_product_attention(query, query, query, bias)
    )


@pytest.mark.usefixtures("scratch_on_record")
def test_a_block_mask_takes_a_few_times_its_size():
    from torch.nn.attention.flex_attention import BlockMask

    diagonal = torch.arange(1024, dtype=torch.int32).view(1, 1, -1, 1).repeat(1, 1, 1, 1024)
    blocks = BlockMask.from_kv_blocks(
        torch.ones_like(diagonal[..., 0]), diagonal, BLOCK_SIZE=16, compute_q_blocks=False
    )
    query = torch.randn(1, 1, 2**14, 8)
    assert (
        peak_bytes(lambda: sd.scaled_dot_product_attention(query, query, query, blocks), "cpu")
        < diagonal.nbytes
    )
