"""Calls for the cpu engine, and their comparison with the reference."""

import torch

from sdpa_dispatch.backends.cpu import engine
from sdpa_dispatch.core import dropout
from sdpa_dispatch_kernels.call import Call, Options, Wanted, empty_output
from support import reference
from support.conformance import assert_close

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def make_call(
    batches, heads, rows, keys, dim, *, kv_heads=None, value_dim=None, dtype=torch.float32, **fields
):
    generator = torch.Generator().manual_seed(rows * keys + dim)
    shapes = [
        (batches, heads, rows, dim),
        (batches, kv_heads or heads, keys, dim),
        (batches, kv_heads or heads, keys, value_dim or dim),
    ]
    query, key, value = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    if fields.get("dropout_p"):
        fields["seed"] = torch.tensor([rows, -keys], dtype=torch.int32)
    options = Options(**{name: fields.pop(name) for name in Options._fields if name in fields})
    return Call(query, key, value, fields.pop("mask", None), options, **fields)


def by_reference(call, grad_out=None, grad_lse=None, dtype=torch.float64, mask_grad=False):
    """The output and the log-sum-exp; given `grad_out`, also the gradients."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in call[:3]]
    mask = call.attn_mask
    if mask_grad:
        mask = mask.detach().to(torch.promote_types(mask.dtype, dtype)).requires_grad_()
    out, lse = reference.attention(
        *leaves,
        mask,
        call.options.dropout_p,
        scale=call.scale,
        enable_gqa=True,
        align="bottom_right" if call.options.bottom_right else "top_left",
        window_size=(call.options.left, call.options.right),
        seqused_k=call.seqused_k,
        softcap=call.options.softcap,
        alibi_slopes=call.alibi_slopes,
        sinks=call.sinks,
        kept=_kept(call) if call.options.dropout_p else None,
        dtype=dtype,
    )
    if grad_out is None:
        return out.detach(), lse.detach()
    loss = (out * grad_out.to(dtype)).sum()
    if grad_lse is not None:
        loss = loss + (lse.masked_fill(lse.isinf(), 0) * grad_lse).sum()
    return out.detach(), lse.detach(), *torch.autograd.grad(loss, leaves + [mask] * mask_grad)


def by_engine(call, grad_out=None, grad_lse=None, mask_grad=False):
    result = engine.ON_THE_CPU.forward(call, True)
    if grad_out is None:
        return result.out, result.lse
    gradients = engine.ON_THE_CPU.backward(
        call, result, grad_out, grad_lse, Wanted(True, True, True, mask_grad)
    )
    return result.out, result.lse, *gradients[: 3 + mask_grad]


def output_gradient(call):
    shape = (*call.query.shape[:3], call.value.shape[3])
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(call.query.dtype)


def check(call, *, lse_grad=False, mask_grad=False):
    """Both passes, within a few times the error of plain attention in the same precision."""
    query = call.query
    grad_out = output_gradient(call)
    grad_lse = grad_out[..., 0].to(torch.promote_types(query.dtype, torch.float32)) if lse_grad else None
    actual = by_engine(call, grad_out, grad_lse, mask_grad)
    exact = by_reference(call, grad_out, grad_lse, torch.float64, mask_grad)
    plain = by_reference(call, grad_out, grad_lse, query.dtype, mask_grad)
    names = ["out", "lse", "grad query", "grad key", "grad value", "grad mask"]
    for name, *tensors in zip(names, actual, exact, plain, strict=False):
        assert_near(name, *tensors, query.dtype)

    out, lse, *gradients = actual
    assert out.dtype == query.dtype
    assert _layout(out) == _layout(empty_output(query, out.shape[3]))
    assert lse.is_contiguous() and lse.dtype == torch.promote_types(query.dtype, torch.float32)
    inputs = [*call[:3], call.attn_mask]
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs[: len(gradients)]]
    torch.testing.assert_close(engine.ON_THE_CPU.forward(call, False).out, out, rtol=0, atol=0)


def assert_near(name, actual, exact, plain, dtype):
    """A mask's gradient may be narrower than the call."""
    assert_close(name, actual, exact, plain, max(dtype, actual.dtype, key=lambda each: torch.finfo(each).eps))


def _layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _kept(call):
    batches, heads, rows, _ = call.query.shape
    counts = (batches * heads, rows, call.key.shape[2])
    flat_heads, rows, keys = (torch.arange(count, dtype=torch.int32) for count in counts)
    return dropout.is_kept(
        call.seed, flat_heads.view(batches, heads, 1, 1), rows[:, None], keys, call.options.dropout_p
    )
