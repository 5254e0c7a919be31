"""On a device nothing can raise for a length, offset, page or key index out of range, so the result is NaN."""

import contextlib
from unittest import mock

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core import device_metadata
from sdpa_dispatch.flash_attn import flash_attn_with_kvcache, kvcache
from sdpa_dispatch.runtime import plans
from support.conformance import HAS_GPU, checked, device_of
from support.hopper import HAS_HOPPER

KERNELS = ("flash", "efficient", "hopper")
GOOD = {"cu_seq_q": [0, 2, 5, 45], "cu_seq_k": [0, 20, 50, 90], "max_q": 40, "max_k": 40}
# What is changed, and the rows that the kernels must leave as they were.
BAD_PACKINGS = {
    "a negative first offset": ({"cu_seq_k": [-3, 20, 50, 90]}, slice(2, None)),
    "keys past the end": ({"cu_seq_k": [0, 20, 50, 91], "max_k": 50}, slice(5)),
    "rows past the end": ({"cu_seq_q": [0, 2, 5, 2**40]}, slice(5)),
    "decreasing rows": ({"cu_seq_q": [0, 5, 2, 42]}, slice(0)),
    "decreasing keys": ({"cu_seq_k": [0, 40, 20, 60]}, slice(0)),
    "max_q too small": ({"max_q": 39}, slice(5)),
    "max_k too small": ({"max_k": 39}, slice(5)),
    "more keys used than stored": ({"seqused_k": [21, 30, 40]}, slice(2, None)),
}


@pytest.fixture(autouse=True)
def as_on_a_device():
    with contextlib.ExitStack() as stack:
        for module in () if HAS_GPU else (plans, device_metadata):
            stack.enter_context(mock.patch.object(module, "has_checked_metadata", lambda call: False))
        stack.enter_context(mock.patch.object(kvcache, "is_readable", lambda tensor: False))
        plans.clear()
        yield
    plans.clear()


def halves(backend, *shapes):
    return [torch.randn(shape).half().to(device_of(backend)) for shape in shapes]


def attend(backend, function, *operands, **keywords):
    device = operands[0].device
    keywords = {
        name: torch.tensor(x, device=device) if type(x) is list else x for name, x in keywords.items()
    }
    # A lowering of math reads the lengths on the host, and so raises.
    with sd.sdpa_kernel(backend, repair=backend != "math"), checked(backend):
        return function(*operands, **keywords)


def assert_marked(backend, bad, good, spared):
    """`spared` indexes rows that the fault does not concern."""
    assert good.isfinite().all() and bad.isnan().any()
    if backend in KERNELS:
        assert torch.equal(bad[spared], good[spared])
        concerned = torch.ones_like(bad, dtype=torch.bool)
        concerned[spared] = False
        bad = bad[concerned & (bad != 0)]  # A row that no sequence reaches has zeros.
    assert bad.isnan().all()


@pytest.mark.parametrize("backend", [*KERNELS, "math", "native"])
@pytest.mark.parametrize("length", [-1, 41, 2**40])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_length_outside_the_keys(backend, length, rows):
    query, key = halves(backend, (2, 2, rows, 16), (2, 2, 40, 16))

    def out_and_gradient(lengths):
        leaf = query.clone().requires_grad_()
        out = attend(backend, sd.scaled_dot_product_attention, leaf, key, key, seqused_k=lengths)
        return out.detach(), torch.autograd.grad(out, leaf, torch.ones_like(out))[0]

    (out, gradient), (good_out, good_gradient) = out_and_gradient([length, 7]), out_and_gradient([40, 7])
    assert out[0].isnan().all()
    assert_marked(backend, out, good_out, 1)
    if length > 0:
        assert_marked(backend, gradient, good_gradient, 1)


@pytest.mark.parametrize("backend", [*KERNELS, "math"])
@pytest.mark.parametrize("fault", BAD_PACKINGS)
def test_bad_offsets(backend, fault):
    if (backend, fault) == ("hopper", "decreasing rows") and not HAS_HOPPER:
        pytest.skip("two sequences write NaN to one row, which the simulator reports as a race")
    query, key = halves(backend, (45, 2, 16), (90, 2, 16))
    changes, spared = BAD_PACKINGS[fault]
    bad, good = (attend(backend, sd.varlen_attn, query, key, key, **GOOD | x) for x in (changes, {}))
    assert_marked(backend, bad, good, spared)


@pytest.mark.parametrize("backend", ["flash", "efficient", "math"])
@pytest.mark.parametrize("page", [-1, 9, 2**32 + 1])
@pytest.mark.parametrize(("column", "num_splits"), [(0, 1), (1099, 2)])
def test_a_page_outside_the_pool(backend, page, column, num_splits):
    query, pool = halves(backend, (2, 2, 16), (9, 1, 2, 16))
    table = torch.randint(9, (2, 1100), device=query.device)
    keywords = {"cu_seq_q": [0, 1, 2], "cu_seq_k": None, "max_q": 1, "max_k": 1100, "seqused_k": [1100, 3]}

    def run():
        own = {"block_table": table, "num_splits": num_splits, "return_lse": True}
        return attend(backend, sd.varlen_attn, query, pool, pool, **keywords, **own)

    table[1, 3:] = page  # No row reaches these.
    good, _ = run()
    table[0, column] = page
    out, lse = run()
    assert out[0].isnan().all() and lse[:, 0].isnan().all()
    assert_marked(backend, out, good, 1)


@pytest.mark.parametrize("backend", ["efficient", "math", "tiled"])
@pytest.mark.parametrize("index", [-2, 40, 2**32])
def test_a_key_index_outside_the_keys(backend, index):
    query, key = halves(backend, (1, 2, 3, 16), (1, 2, 40, 16))
    indices = torch.tensor([[[[0, 39, -1], [5, 6, 7], [1, -1, 2]]]], device=query.device)
    good = attend(backend, sd.scaled_dot_product_attention, query, key, key, key_indices=indices)
    indices[0, 0, 2, 1] = index
    bad = attend(backend, sd.scaled_dot_product_attention, query, key, key, key_indices=indices)
    assert bad[:, :, 2].isnan().all()
    assert_marked(backend, bad, good, (..., slice(2), slice(None)))


@pytest.mark.parametrize(("length", "pad"), [(10, 2), (5, -1), (5, 6)])
def test_a_left_padded_cache_that_is_overrun(length, pad):
    query, cache = halves("flash", (2, 1, 2, 16), (2, 8, 2, 16))
    bad, good = (
        attend(
            "flash", flash_attn_with_kvcache, query, cache, cache, cache_seqlens=[x, 5], cache_leftpad=[y, 3]
        )
        for x, y in ((length, pad), (8, 2))
    )
    assert bad[0].isnan().all()
    assert_marked("flash", bad, good, 1)
