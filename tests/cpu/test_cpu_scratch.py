"""The kernels' scratch memory is a few tiles for each thread, whatever the lengths and the batch."""

import math
import tracemalloc

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes

from .cases import DIM

pytestmark = pytest.mark.usefixtures("scratch_on_record")

THREADS = 2
# Batches, heads, rows and keys of a call, those of a far larger one, and their keywords.
CALLS = {
    "a long cache": ((1, 4, 32, 512), (1, 4, 32, 16384), {}),
    "a large batch": ((8, 4, 32, 32), (256, 4, 32, 32), {}),
    "a long window": ((1, 1, 4096, 4096), (1, 1, 2**20, 2**20), {"window_size": (31, 0)}),
}


@pytest.fixture(autouse=True)
def pinned_on_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    with sd.sdpa_kernel("cpu"):
        yield
    torch.set_num_threads(before)


def operands(batches, heads, rows, keys, dtype):
    return [torch.ones(batches, heads, length, DIM, dtype=dtype) for length in (rows, keys, keys)]


def forward_scratch(sizes, dtype, keywords):
    query, key, value = operands(*sizes, dtype)
    peak = peak_bytes(lambda: sd.scaled_dot_product_attention(query, key, value, **keywords), "cpu")
    return peak - query.nbytes


def backward_scratch(sizes, dtype, keywords):
    leaves = [each.requires_grad_() for each in operands(*sizes, dtype)]
    out = sd.scaled_dot_product_attention(*leaves, **keywords)
    peak = peak_bytes(lambda: torch.autograd.grad(out, leaves, leaves[0].detach()), "cpu")
    return peak - sum(each.nbytes for each in leaves)


def assert_a_few_tiles(scratch, name, dtype, bytes_for_each_thread):
    *sizes, keywords = CALLS[name]
    small, large = (scratch(each, dtype, keywords) for each in sizes)
    # Each block of rows has a word for its progress, which comes to a byte for every few rows.
    growth = math.prod(sizes[1][:3]) // 4
    assert 0 < small <= large <= small + growth
    assert small < THREADS * bytes_for_each_thread


@pytest.mark.parametrize("name", CALLS)
def test_forward_converts_no_operand_whole(name):
    assert_a_few_tiles(forward_scratch, name, torch.float16, 160 * 1024)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in CALLS), ("a large batch", torch.float16)], ids=str
)
def test_backward_takes_a_few_tiles(name, dtype):
    """In half precision it also holds float32 sums for all the keys of the heads in hand."""
    assert_a_few_tiles(backward_scratch, name, dtype, 320 * 1024)


def test_a_long_window_is_planned_in_little_memory():
    query = torch.ones(1, 1, 2**20, DIM, dtype=torch.float16)
    sd.scaled_dot_product_attention(*[query[:, :, :64]] * 3)  # compiles
    tracemalloc.start()
    try:
        sd.scaled_dot_product_attention(query, query, query, window_size=(31, 0))
        assert tracemalloc.get_traced_memory()[1] < 2**18
    finally:
        tracemalloc.stop()
