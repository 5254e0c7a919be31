"""Elements more than 2**31 from the start of their tensor. Few are touched, so the interpreter can run these."""

import numpy as np
import pytest
import torch
from harness import DEVICE, GPU, every_gradient, integers, randn, random_request

from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from sdpa_dispatch_kernels.request import Packing, Quantization

# Each reserves gigabytes, so they take turns.
pytestmark = pytest.mark.xdist_group("large")
each_outer_axis = pytest.mark.parametrize("axis", range(3), ids=["slots", "heads", "rows"])


def spread(tensor, axis):
    """A copy whose last index along `axis` lies past 2**31 elements, by strides that fit in 32 bits."""
    inner = tensor.select(axis, 0).contiguous()
    step = (2**31 // (tensor.shape[axis] - 1) // 16 + 1) * 16
    assert inner.numel() <= step < 2**31
    strides = [*inner.stride()[:axis], step, *inner.stride()[axis:]]
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor)


def results(launcher, request, grad_out=None):
    with np.errstate(all="ignore"):
        result = launcher.forward(request, GPU, True)
        if grad_out is None:
            return result[:2]
        return *result[:2], *launcher.backward(request, GPU, result, grad_out, None, every_gradient(request))


@each_outer_axis
@pytest.mark.parametrize("name", ["query", "key", "value", "grad_out"])
def test_a_far_operand(name, axis):
    request = random_request(40, 70, batches=3, heads=3)
    grad_out = torch.randn_like(request.query)
    if name == "grad_out":
        far = results(flash, request, spread(grad_out, axis))
    else:
        far = results(flash, request._replace(**{name: spread(getattr(request, name), axis)}), grad_out)
    torch.testing.assert_close(far, results(flash, request, grad_out))


@pytest.mark.parametrize("axis", range(4))
def test_a_far_mask(axis):
    shape = [3 if axis == 0 else 1, 3 if axis == 1 else 1, 65, 260]
    request = random_request(65, 260, batches=shape[0], heads=shape[1], mask=randn(*shape).half())
    grad_out = torch.randn_like(request.query)
    far = results(efficient, request._replace(mask=spread(request.mask, axis)), grad_out)
    torch.testing.assert_close(far, results(efficient, request, grad_out))


def test_far_packed_sequences():
    offsets = integers(0, 40, 79, 80)
    request = random_request(80, 80, packing=Packing(offsets, offsets, 40, 40))
    grad_out = torch.randn_like(request.query)
    far = request._replace(query=spread(request.query, 2), value=spread(request.value, 2))
    torch.testing.assert_close(results(flash, far, grad_out), results(flash, request, grad_out))


@each_outer_axis
def test_far_pages_of_codes_and_scales(axis):
    codes = torch.randint(-128, 128, (5, 3, 16, 32), dtype=torch.int8, device=DEVICE)
    scales = (randn(5, 3, 16, 1) / 128).half()
    request = random_request(
        1, 16, heads=3, block_table=integers(4, 0, 3)[None], seqused_k=integers(48), num_splits=2
    )

    def decoded(codes, scales):
        coding = Quantization("int8", scales, None, 32)
        cached = request._replace(key=codes, value=codes, key_quantization=coding, value_quantization=coding)
        return results(flash, cached)

    torch.testing.assert_close(decoded(spread(codes, axis), spread(scales, axis)), decoded(codes, scales))


def test_a_length_whose_positions_could_wrap_is_refused():
    request = random_request(1, 1)
    cache = request.key.expand(-1, -1, 2**28 + 1, -1)
    with pytest.raises(ValueError, match="at most 268435456 rows"):
        flash.forward(request._replace(key=cache, value=cache), GPU, False)
