"""The tensors that a pass fills in, holding what a row with no key gets."""

import math

from torch import Tensor

from sdpa_dispatch_kernels.request import Gradients, Request, Result, Wanted, empty_output

from .precision import wide_dtype


def value_dim(request: Request) -> int:
    return request.value.shape[3] if request.value_quantization is None else request.value_quantization.dim


def blank_result(request: Request, keep_stats: bool) -> Result:
    query = request.query
    out = empty_output(query, value_dim(request)).zero_()
    if not keep_stats:
        return Result(out, None, None)
    lse = query.new_full(query.shape[:3], -math.inf, dtype=wide_dtype(query.dtype))
    return Result(out, lse if request.sinks is None else lse.copy_(request.sinks[:, None]), None)


def laid_out(out: Tensor, query: Tensor) -> Tensor:
    """The output in the query's dtype and in `empty_output`'s layout, copied only if it is not."""
    if out.dtype is query.dtype:
        _, head_stride, row_stride, _ = query.stride()
        has_heads_inside = 0 < head_stride < row_stride and out.shape[2] > 1
        if (out.transpose(1, 2) if has_heads_inside else out).is_contiguous():
            return out
    return empty_output(query, out.shape[3]).copy_(out)


def zero_gradients(request: Request, wanted: Wanted) -> Gradients:
    """Contiguous, and wide enough to add up in."""
    dtype = wide_dtype(request.query.dtype)
    return Gradients(
        *(
            tensor.new_zeros(tensor.shape, dtype=dtype) if is_wanted and tensor is not None else None
            for tensor, is_wanted in zip(_inputs(request), wanted, strict=True)
        )
    )


def blank_gradients(request: Request, wanted: Wanted) -> Gradients:
    """For parts that share no token: in the inputs' own dtypes and layouts. The mask's is still a sum."""
    query, key, value = (
        empty_output(tensor, tensor.shape[3]).zero_() if is_wanted else None
        for tensor, is_wanted in zip(request[:3], wanted, strict=False)
    )
    return Gradients(
        query, key, value, zero_gradients(request, Wanted(False, False, False, wanted.mask)).mask
    )


def rounded(gradients: Gradients, request: Request) -> Gradients:
    """Each gradient in the dtype of its input."""
    if gradients.mask is None and request.query.dtype.itemsize > 2:
        return gradients
    return Gradients(
        *(
            None if gradient is None or tensor is None else gradient.to(tensor.dtype)
            for gradient, tensor in zip(gradients, _inputs(request), strict=True)
        )
    )


def _inputs(request: Request) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    return request.query, request.key, request.value, request.mask
