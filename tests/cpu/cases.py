"""Requests for the cpu engine, and their comparison with the reference."""

import torch

from sdpa_dispatch import dropout
from sdpa_dispatch.backends.cpu import engine
from sdpa_dispatch_kernels.request import Request, Wanted, empty_output
from support import reference

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def make_request(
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
    return Request(query, key, value, **{"scale": dim**-0.5, **fields})


def quantized(request, key, value):
    return request._replace(
        key=key.data,
        value=value.data,
        key_quantization=key.quantization,
        value_quantization=value.quantization,
    )


def by_reference(request, grad_out=None, grad_lse=None, dtype=torch.float64, mask_grad=False):
    """The output and the log-sum-exp; given `grad_out`, also the gradients."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in request[:3]]
    mask = request.mask
    if mask_grad:
        mask = mask.detach().to(torch.promote_types(mask.dtype, dtype)).requires_grad_()
    out, lse = reference.attention(
        *leaves,
        mask,
        request.dropout_p,
        scale=request.scale,
        enable_gqa=True,
        align="bottom_right" if request.bottom_right else "top_left",
        window_size=(request.left, request.right),
        seqused_k=request.seqused_k,
        softcap=request.softcap,
        alibi_slopes=request.alibi_slopes,
        sinks=request.sinks,
        kept=_kept(request) if request.dropout_p else None,
        dtype=dtype,
    )
    if grad_out is None:
        return out.detach(), lse.detach()
    loss = (out * grad_out.to(dtype)).sum()
    if grad_lse is not None:
        loss = loss + (lse.masked_fill(lse.isinf(), 0) * grad_lse).sum()
    return out.detach(), lse.detach(), *torch.autograd.grad(loss, leaves + [mask] * mask_grad)


def by_engine(request, grad_out=None, grad_lse=None, mask_grad=False):
    result = engine.forward(request, True)
    if grad_out is None:
        return result.out, result.lse
    gradients = engine.backward(request, result, grad_out, grad_lse, Wanted(True, True, True, mask_grad))
    return result.out, result.lse, *gradients[: 3 + mask_grad]


def output_gradient(request):
    shape = (*request.query.shape[:3], request.value.shape[3])
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(request.query.dtype)


def check(request, *, lse_grad=False, mask_grad=False):
    """Both passes, within a few times the error of plain attention in the same precision."""
    query = request.query
    grad_out = output_gradient(request)
    grad_lse = grad_out[..., 0].to(torch.promote_types(query.dtype, torch.float32)) if lse_grad else None
    actual = by_engine(request, grad_out, grad_lse, mask_grad)
    exact = by_reference(request, grad_out, grad_lse, torch.float64, mask_grad)
    plain = by_reference(request, grad_out, grad_lse, query.dtype, mask_grad)
    names = ["out", "lse", "grad query", "grad key", "grad value", "grad mask"]
    for name, *tensors in zip(names, actual, exact, plain, strict=False):
        assert_near(*tensors, query.dtype, name)

    out, lse, *gradients = actual
    assert out.dtype == query.dtype
    assert _layout(out) == _layout(empty_output(query, out.shape[3]))
    assert lse.is_contiguous() and lse.dtype == torch.promote_types(query.dtype, torch.float32)
    inputs = [*request[:3], request.mask]
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs[: len(gradients)]]
    torch.testing.assert_close(engine.forward(request, False).out, out, rtol=0, atol=0)


def assert_near(actual, exact, plain, dtype, name=""):
    assert actual.shape == exact.shape, name
    dtype = max(dtype, actual.dtype, key=lambda each: torch.finfo(each).eps)
    finite = exact.isfinite()
    assert torch.equal(actual[~finite].double(), exact[~finite]), name
    if finite.any():
        size = exact[finite].abs().clamp(min=1)
        error, yardstick = (((x[finite] - exact[finite]) / size).abs().max() for x in (actual, plain))
        # Half precision sums in float32, so it is allowed only a few roundings.
        roundings = {torch.float64: 1024, torch.float32: 64}.get(dtype, 4)
        assert error <= 4 * yardstick + roundings * torch.finfo(dtype).eps, (name, error, yardstick)


def _layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _kept(request):
    batches, heads, rows, _ = request.query.shape
    counts = (batches * heads, rows, request.key.shape[2])
    flat_heads, rows, keys = (torch.arange(count, dtype=torch.int32) for count in counts)
    return dropout.is_kept(
        request.seed, flat_heads.view(batches, heads, 1, 1), rows[:, None], keys, request.dropout_p
    )
