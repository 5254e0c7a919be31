"""Calls for the CPU backends, made through the public functions, and their comparison with the reference.

A kernel is compiled for each combination of dtype, head dims, mask dtype and features. So the cases keep to a few of
those, nearly all at one head dim, and vary lengths, strides, windows and patterns freely.
"""

import contextlib

import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core import dropout
from sdpa_dispatch.core.shapes import rearranged
from sdpa_dispatch_kernels.call import Call, Options, Packing, empty_output
from support import reference
from support.conformance import assert_close

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
DIM = 32
QKV = ("query", "key", "value")


def make_call(
    batches, heads, rows, keys, dim=DIM, *, kv_heads=None, value_dim=None, dtype=torch.float32, **fields
):
    generator = torch.Generator().manual_seed(rows * keys + dim)
    shapes = [
        (batches, heads, rows, dim),
        (batches, kv_heads or heads, keys, dim),
        (batches, kv_heads or heads, keys, value_dim or dim),
    ]
    query, key, value = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    options = Options(**{name: fields.pop(name) for name in Options._fields if name in fields})
    return Call(
        query=query, key=key, value=value, attn_mask=fields.pop("mask", None), options=options, **fields
    )


def attend(call, return_lse=True):
    """The public call that `call` stands for, on whichever backend is pinned. Results have a kernel's shapes."""
    options = call.options
    keywords = {
        "dropout_p": options.dropout_p,
        "is_causal": options.is_causal,
        "scale": call.scale,
        "enable_gqa": True,
        "align": "bottom_right" if options.bottom_right else "top_left",
        "window_size": (options.left, None if options.is_causal else options.right),
        "seqused_k": call.seqused_k,
        "softcap": options.softcap,
        "alibi_slopes": call.alibi_slopes,
        "sinks": call.sinks,
        "return_lse": return_lse,
    }
    with _dropout_seeded():
        if call.packing is None and call.block_table is None:
            return sd.scaled_dot_product_attention(*call.qkv, call.attn_mask, **keywords)
        return _attend_packed(call, keywords)


def _attend_packed(call, keywords):
    """A batch on pages goes as sequences of one length."""
    batches, _, rows, _ = call.query.shape
    packing = call.packing
    if packing is None:
        room = call.block_table.shape[1] * call.key.shape[2]
        packing = Packing(cu_seq_q=torch.arange(batches + 1) * rows, cu_seq_k=None, max_q=rows, max_k=room)

    def tokens_first(tensor):
        return tensor.transpose(1, 2) if call.block_table is not None else tensor[0].transpose(0, 1)

    key, value = (rearranged(each, tokens_first) for each in (call.key, call.value))
    query = call.query.transpose(1, 2).flatten(0, 1)
    found = sd.varlen_attn(query, key, value, **packing._asdict(), block_table=call.block_table, **keywords)
    out, lse = found if keywords["return_lse"] else (found, None)
    out = out.unflatten(0, (batches, rows)).transpose(1, 2)
    return out if lse is None else (out, lse.unflatten(1, (batches, rows)).transpose(0, 1))


@contextlib.contextmanager
def _dropout_seeded():
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(7)
        yield


def by_reference(call, grad_out=None, grad_lse=None, dtype=torch.float64, mask_grad=False):
    """The output and the log-sum-exp; given `grad_out`, also the gradients."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in call.qkv]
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


def by_backend(call, grad_out=None, grad_lse=None, mask_grad=False):
    """As `by_reference`."""
    if grad_out is None:
        return attend(call)
    leaves = {
        name: getattr(call, name).detach().requires_grad_() for name in (*QKV, *["attn_mask"] * mask_grad)
    }
    out, lse = attend(call._replace(**leaves))
    outputs, upstream = ([out], [grad_out]) if grad_lse is None else ([out, lse], [grad_out, grad_lse])
    return out.detach(), lse.detach(), *torch.autograd.grad(outputs, list(leaves.values()), upstream)


def output_gradient(call):
    shape = (*call.query.shape[:3], call.value.shape[3])
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(call.query.dtype)


def check(call, *, lse_grad=False, mask_grad=False):
    """Both passes, within a few times the error of plain attention in the same precision."""
    query = call.query
    grad_out = output_gradient(call)
    grad_lse = grad_out[..., 0].to(torch.promote_types(query.dtype, torch.float32)) if lse_grad else None
    actual = by_backend(call, grad_out, grad_lse, mask_grad)
    exact = by_reference(call, grad_out, grad_lse, torch.float64, mask_grad)
    plain = by_reference(call, grad_out, grad_lse, query.dtype, mask_grad)
    names = ["out", "lse", "grad query", "grad key", "grad value", "grad mask"]
    for name, *tensors in zip(names, actual, exact, plain, strict=False):
        assert_near(name, *tensors, query.dtype)

    out, lse, *gradients = actual
    assert out.dtype == query.dtype
    assert _layout(out) == _layout(empty_output(query, out.shape[3]))
    assert lse.is_contiguous() and lse.dtype == torch.promote_types(query.dtype, torch.float32)
    inputs = [*call.qkv, call.attn_mask]
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs[: len(gradients)]]
    torch.testing.assert_close(attend(call, return_lse=False), out, rtol=0, atol=0)


def assert_near(name, actual, exact, plain, dtype):
    """A mask's gradient may be narrower than the call."""
    assert_close(name, actual, exact, plain, max(dtype, actual.dtype, key=lambda each: torch.finfo(each).eps))


def _layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _kept(call):
    batches, heads, rows, _ = call.query.shape
    counts = (batches * heads, rows, call.key.shape[2])
    flat_heads, rows, keys = (torch.arange(count, dtype=torch.int32) for count in counts)
    with _dropout_seeded():
        seed = dropout.draw_seed(call.query.device)
    return dropout.is_kept(
        seed, flat_heads.view(batches, heads, 1, 1), rows[:, None], keys, call.options.dropout_p
    )
