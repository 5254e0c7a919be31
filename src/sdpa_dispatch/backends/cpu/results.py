"""The tensors that a pass fills in, holding what a row with no key gets."""

import math

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted, empty_output, stats_from_lse

from .precision import wide_dtype


def _blank(like: Tensor, dim: int, is_filled: bool) -> Tensor:
    return empty_output(like, dim) if is_filled else empty_output(like, dim).zero_()


def blank_result(call: Call, keep_stats: bool, is_filled: bool = False) -> Result:
    """With `is_filled`, the caller will write every row of the output."""
    query = call.query
    out = _blank(query, call.value.shape[3], is_filled)
    if not keep_stats:
        return Result(out=out, lse=None, stats=None)
    lse = query.new_full(query.shape[:3], -math.inf, dtype=wide_dtype(query.dtype))
    if call.sinks is not None:
        lse.copy_(call.sinks[:, None])
    return Result(out=out, lse=lse, stats=stats_from_lse(lse))


def laid_out(out: Tensor, query: Tensor) -> Tensor:
    """The output in the query's dtype and in `empty_output`'s layout, copied only if it is not."""
    if out.dtype is query.dtype:
        _, head_stride, row_stride, _ = query.stride()
        has_heads_inside = 0 < head_stride < row_stride and out.shape[2] > 1
        if (out.transpose(1, 2) if has_heads_inside else out).is_contiguous():
            return out
    return empty_output(query, out.shape[3]).copy_(out)


def zero_gradients(call: Call, wanted: Wanted) -> Gradients:
    """Contiguous, and wide enough to add up in."""
    dtype = wide_dtype(call.query.dtype)
    return Gradients(
        *(
            tensor.new_zeros(tensor.shape, dtype=dtype) if is_wanted and tensor is not None else None
            for tensor, is_wanted in zip(_inputs(call), wanted, strict=True)
        )
    )


def blank_gradients(call: Call, wanted: Wanted, is_filled: bool) -> Gradients:
    """For parts that share no token: in the inputs' own dtypes and layouts. The mask's is still a sum."""
    query, key, value = (
        _blank(tensor, tensor.shape[3], is_filled) if is_wanted else None
        for tensor, is_wanted in zip(call.qkv, wanted, strict=False)
    )
    return Gradients(
        query, key, value, zero_gradients(call, Wanted(False, False, False, wanted.attn_mask)).attn_mask
    )


def rounded(gradients: Gradients, call: Call) -> Gradients:
    """Each gradient in the dtype of its input."""
    if gradients.attn_mask is None and call.query.dtype.itemsize > 2:
        return gradients
    return Gradients(
        *(
            None if gradient is None or tensor is None else gradient.to(tensor.dtype)
            for gradient, tensor in zip(gradients, _inputs(call), strict=True)
        )
    )


def _inputs(call: Call) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    return call.query, call.key, call.value, call.attn_mask
