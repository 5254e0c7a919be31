"""Elements more than 2**31 from the start of their tensor. Few are touched, so the interpreter can run these."""

import pytest
import torch
from codes import Codes
from harness import DEVICE, GPU, every_gradient, integers, randn, random_call

from sdpa_dispatch_kernels.call import Packing
from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from sdpa_dispatch_kernels.tiles import MAX_LENGTH

# Each reserves gigabytes, so they take turns.
pytestmark = [pytest.mark.xdist_group("large"), pytest.mark.usefixtures("small_masks_are_listed")]
each_outer_axis = pytest.mark.parametrize("axis", range(3), ids=["slots", "heads", "rows"])


def spread(tensor, axis):
    """A copy whose last index along `axis` lies past 2**31 elements, by strides that fit in 32 bits."""
    inner = tensor.select(axis, 0).contiguous()
    step = (2**31 // (tensor.shape[axis] - 1) // 16 + 1) * 16
    assert inner.numel() <= step < 2**31
    strides = [*inner.stride()[:axis], step, *inner.stride()[axis:]]
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor)


def results(launcher, call, grad_out=None):
    passes = launcher.make_passes(GPU)
    result = passes.forward(call, True)
    if grad_out is None:
        return result.out, result.lse
    return result.out, result.lse, *passes.backward(call, result, grad_out, None, every_gradient(call))


@pytest.mark.parametrize("name", ["query", "key", "value", "grad_out"])
@each_outer_axis
def test_a_far_operand(name, axis):
    call = random_call(40, 70, batches=3 if axis == 0 else 1, heads=3 if axis == 1 else 1)
    grad_out = torch.randn_like(call.query)
    if name == "grad_out":
        far = results(flash, call, spread(grad_out, axis))
    else:
        far = results(flash, call._replace(**{name: spread(getattr(call, name), axis)}), grad_out)
    torch.testing.assert_close(far, results(flash, call, grad_out))


@pytest.mark.parametrize("axis", range(4))
def test_a_far_mask(axis):
    shape = [3 if axis == 0 else 1, 3 if axis == 1 else 1, 65, 260]
    call = random_call(65, 260, batches=shape[0], heads=shape[1], attn_mask=randn(*shape).half())
    grad_out = torch.randn_like(call.query)
    far = results(efficient, call._replace(attn_mask=spread(call.attn_mask, axis)), grad_out)
    torch.testing.assert_close(far, results(efficient, call, grad_out))


def test_far_packed_sequences():
    offsets = integers(0, 40, 79, 80)
    call = random_call(80, 80, packing=Packing(cu_seq_q=offsets, cu_seq_k=offsets, max_q=40, max_k=40))
    grad_out = torch.randn_like(call.query)
    far = call._replace(query=spread(call.query, 2), value=spread(call.value, 2))
    torch.testing.assert_close(results(flash, far, grad_out), results(flash, call, grad_out))


@each_outer_axis
def test_far_pages_of_codes_and_scales(axis):
    codes = torch.randint(-128, 128, (5, 3, 16, 32), dtype=torch.int8, device=DEVICE)
    scales = (randn(5, 3, 16, 1) / 128).half()
    call = random_call(
        1, 16, heads=3, block_table=integers(4, 0, 3)[None], seqused_k=integers(48), num_splits=2
    )

    def decoded(codes, scales):
        cache = Codes("int8", codes, scales)
        return results(flash, call._replace(key=cache, value=cache))

    torch.testing.assert_close(decoded(spread(codes, axis), spread(scales, axis)), decoded(codes, scales))


def test_a_length_whose_positions_could_wrap_is_refused():
    call = random_call(1, 1)
    cache = call.key.expand(-1, -1, MAX_LENGTH + 1, -1)
    with pytest.raises(ValueError, match="at most 268435456 rows"):
        flash.make_passes(GPU).forward(call._replace(key=cache, value=cache), False)
