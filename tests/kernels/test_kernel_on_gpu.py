"""What the interpreter cannot show: large grids, full-size tiles in flight, streams and devices."""

import pytest
import torch
from harness import (
    DEVICE,
    FORWARD_ONLY,
    GPU,
    by_definition,
    check,
    every_gradient,
    integers,
    randn,
    random_call,
)

from sdpa_dispatch_kernels.call import Call
from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from support.conformance import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]
both_launchers = pytest.mark.parametrize("launcher", [flash, efficient], ids=["flash", "efficient"])

LONG = 2000
MANY = 70_000  # more than the second and third axes of a grid take


def training_call(launcher, dim=128):
    """Many programs, each with many tiles. The mask leaves full, mixed and empty ones."""
    call = random_call(LONG, LONG, heads=4, kv_heads=2, dim=dim, dtype=torch.bfloat16, right=0)
    if launcher is flash:
        return call
    mask = torch.zeros(1, 1, LONG, LONG, dtype=torch.bfloat16, device=DEVICE)
    mask[..., 200:500] = -torch.inf
    mask[..., 900:1100] = randn(LONG, 200)
    return call._replace(attn_mask=mask)


def both_passes(launcher, call):
    result = launcher.make_passes(GPU).forward(call, True)
    gradients = launcher.make_passes(GPU).backward(call, result, result.out, None, every_gradient(call))
    return [tensor for tensor in (*result, *gradients) if tensor is not None]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@both_launchers
@pytest.mark.parametrize("dim", [16, 64, 72, 128, 256])
def test_long_pipelines_are_right_and_repeat_exactly(launcher, dim):
    call = training_call(launcher, dim)
    check(launcher, call)
    first = both_passes(launcher, call)
    for _ in range(10):
        assert_identical(both_passes(launcher, call), first)


@both_launchers
@pytest.mark.parametrize("queries", [1, 33])
@pytest.mark.parametrize("axis", ["batches", "heads"])
def test_more_slices_than_a_grid_axis_takes(launcher, queries, axis):
    check(launcher, random_call(queries, 5, dim=16, **{axis: MANY}))


@pytest.mark.parametrize("num_splits", [None, 1, 64])
def test_decode_over_a_long_cache(num_splits):
    call = random_call(1, 2**17 + 3, heads=4, kv_heads=1, dim=128, num_splits=num_splits)
    check(flash, call, FORWARD_ONLY)


def test_outputs_and_gradients_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    small = random_call(64, 8, dim=128)
    copies = 2**31 // small.query.numel() + 1
    query, key, value = (tensor.expand(copies, -1, -1, -1) for tensor in small[:3])
    large = both_passes(flash, Call(query=query, key=key, value=value))
    assert large[0].numel() > 2**31
    torch.testing.assert_close([tensor[-1:] for tensor in large], both_passes(flash, small))


def test_a_mask_of_more_than_two_to_the_31_entries():
    length = 47_000
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=DEVICE).tril_()
    call = random_call(length, length, attn_mask=mask)
    out = efficient.make_passes(GPU).forward(call, False).out
    last = call._replace(query=call.query[:, :, -200:], attn_mask=mask[:, :, -200:])
    exact, plain = (by_definition(last, dtype)[0] for dtype in (torch.float64, out.dtype))
    assert_close("out", out[:, :, -200:], exact, plain, out.dtype)


@both_launchers
def test_a_graph_replays_both_passes_on_new_data(launcher):
    """Capture fails if the host waits for the device, and misses a launch on another stream."""
    call = training_call(launcher)._replace(seqused_k=integers(600))
    both_passes(launcher, call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = both_passes(launcher, call)
    call.query.normal_()
    call.seqused_k.fill_(LONG - 1)
    graph.replay()
    assert_identical(captured, both_passes(launcher, call))


@both_launchers
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_a_device_that_is_not_current(launcher):
    call = training_call(launcher)
    moved = call._replace(
        **{name: x.to("cuda:1") for name, x in call._asdict().items() if torch.is_tensor(x)}
    )
    assert_identical(both_passes(launcher, moved), both_passes(launcher, call))
    assert torch.cuda.current_device() == 0
