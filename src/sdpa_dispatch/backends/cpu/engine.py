"""The cpu backend's two entry points, and the choice of a path for each request."""

from torch import Tensor

from sdpa_dispatch_kernels.request import Gradients, Request, Result, Wanted

from . import fused, parts, straight, tiled
from .band import Band
from .budgets import FEW_ROWS, is_small
from .results import blank_gradients, blank_result, rounded


def forward(request: Request, keep_stats: bool) -> Result:
    """The output, laid out as `empty_output` does, and with `keep_stats` the log-sum-exp."""
    if request.seqused_k is None and request.packing is None:
        return _forward(request, None, keep_stats)
    pieces = list(parts.split(request))
    if request.packing is None and len(pieces) == 1:
        return _forward(pieces[0].request(request), pieces[0], keep_stats)
    # A token of no sequence has no sink either.
    result = blank_result(request._replace(sinks=None), keep_stats)
    for part in pieces:
        out, lse, _ = _forward(part.request(request), part, keep_stats)
        part.rows.put(result.out, out)
        if result.lse is not None and lse is not None:
            part.rows.put(result.lse, lse)
    return result


def backward(
    request: Request, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    """Each wanted gradient, in the shape and dtype of its input."""
    if request.seqused_k is None and request.packing is None:
        return rounded(_backward(request, 0, result, grad_out, grad_lse, wanted), request)
    totals = blank_gradients(request, wanted)
    for part in parts.split(request):
        if part.keys.length:
            take = part.rows.take
            lse, own_grad_lse = (None if rows is None else take(rows) for rows in (result.lse, grad_lse))
            own_result = Result(take(result.out), lse, None)
            own = _backward(
                part.request(request), part.first_batch, own_result, take(grad_out), own_grad_lse, wanted
            )
            part.put_gradients(totals, own)
    return rounded(totals, request)


def _forward(request: Request, part: parts.Part | None, keep_stats: bool) -> Result:
    """For sequences of one length: the whole of a request, or a part of one."""
    if part is not None and not part.keys.length:
        return blank_result(request, keep_stats)
    if _needs_tiles(request):
        band = Band.of(request, request.key.shape[2] if part is None else part.keys.length)
        return tiled.forward(request, band, 0 if part is None else part.first_batch, keep_stats)
    return straight.forward(request, keep_stats) or _planned_forward(request, keep_stats)


def _planned_forward(request: Request, keep_stats: bool) -> Result:
    batches, heads, rows, dim = request.query.shape
    band = Band.of(request, request.key.shape[2])
    is_long_decode = rows <= FEW_ROWS and not is_small(batches, heads, rows, band.keys, dim)
    if is_long_decode and fused.copies_keys(request):
        return tiled.forward(request, band, 0, keep_stats)  # which converts a chunk at a time, in cache
    return fused.forward(request, band, keep_stats)


def _backward(
    request: Request,
    first_batch: int,
    result: Result,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Wanted,
) -> Gradients:
    keys = request.key.shape[2]
    if wanted.mask or grad_lse is not None or _needs_tiles(request):
        return tiled.backward(request, Band.of(request, keys), first_batch, grad_out, grad_lse, wanted)
    return straight.backward(request, result, grad_out, wanted) or fused.backward(
        request, Band.of(request, keys), result, grad_out, wanted
    )


def _needs_tiles(request: Request) -> bool:
    return bool(
        request.dropout_p
        or request.softcap
        or request.alibi_slopes is not None
        or request.block_table is not None
        or request.key_quantization
        or request.value_quantization
    )
