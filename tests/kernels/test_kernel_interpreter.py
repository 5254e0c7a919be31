"""The checks that stand in for a GPU can fail."""

import pytest
import torch
import triton
import triton.language as tl
from harness import interpreted_only
from triton.runtime.errors import InterpreterError

from support.interpreter import checked_memory

pytestmark = interpreted_only


@triton.jit
def touch(pointer, first, count, KIND: tl.constexpr):
    lanes = tl.arange(0, 16)
    if KIND == "load":
        tl.load(pointer + first + lanes, mask=lanes < count)
    elif KIND == "store":
        tl.store(pointer + first + lanes, 1, mask=lanes < count)
    else:
        tl.atomic_add(pointer + first + lanes, 1, mask=lanes < count)


@triton.jit
def square_and_negate(pointer):
    numbers = tl.load(pointer + tl.arange(0, 16))
    tl.store(pointer + tl.arange(0, 16), -(numbers * numbers))


@pytest.mark.parametrize("kind", ["load", "store", "atomic"])
@pytest.mark.parametrize(("first", "count"), [(-1, 2), (0, 9), (16, 9)], ids=["before", "in a gap", "after"])
def test_an_access_outside_a_view_raises(kind, first, count):
    view = torch.zeros(4, 16, dtype=torch.int32)[1:3, :8]
    with checked_memory():
        touch[(1,)](view, 16, 8, kind)
        with pytest.raises(InterpreterError, match=f"out-of-bounds {kind}"):
            touch[(1,)](view, first, count, kind)


def test_fresh_buffers_are_poisoned():
    like = torch.zeros(5)
    with checked_memory():
        assert all(
            fresh.isnan().all() for fresh in (torch.empty(5), torch.empty_like(like), like.new_empty(5))
        )
        assert like.new_empty(5, dtype=torch.int32).gt(10**8).all()


def test_bfloat16_arithmetic_rounds_as_torch_does():
    numbers = torch.randn(16, dtype=torch.bfloat16)
    expected = -(numbers * numbers)
    square_and_negate[(1,)](numbers)
    assert torch.equal(numbers, expected)
