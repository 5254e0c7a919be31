"""The cpu backend's two entry points, and the choice of a path for each call."""

import math

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted

from ...quantization import QuantizedTensor
from ..autograd.kernel import stats_of
from . import aten, blockwise, parts, tiled, whole
from .band import Band
from .budgets import DECODE_ROWS, is_small
from .results import blank_gradients, blank_result, rounded


def forward(call: Call, keep_stats: bool) -> Result:
    """The output, laid out as `empty_output` does, and with `keep_stats` the log-sum-exp."""
    if call.seqused_k is None and call.packing is None:
        return _forward(call, None, keep_stats)
    pieces = list(parts.split(call))
    if call.packing is None and len(pieces) == 1:
        return _forward(pieces[0].call(call), pieces[0], keep_stats)
    result = blank_result(call, keep_stats)
    if result.lse is not None and call.sinks is not None:
        result.lse.fill_(-math.inf)  # a token of no sequence has no sink either
    for part in pieces:
        own = _forward(part.call(call), part, keep_stats)
        part.rows.put(result.out, own.out)
        if result.lse is not None and own.lse is not None:
            part.rows.put(result.lse, own.lse)
        if result.stats is not None:
            part.rows.put(result.stats, stats_of(own))
    return result


def backward(
    call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    """Each wanted gradient, in the shape and dtype of its input."""
    if call.seqused_k is None and call.packing is None:
        return rounded(_backward(call, 0, result, grad_out, grad_lse, wanted), call)
    totals = blank_gradients(call, wanted)
    for part in parts.split(call):
        if part.keys.length:
            take = part.rows.take
            lse, own_grad_lse = (None if rows is None else take(rows) for rows in (result.lse, grad_lse))
            own_result = Result(take(result.out), lse, None)
            own = _backward(
                part.call(call), part.first_batch, own_result, take(grad_out), own_grad_lse, wanted
            )
            part.put_gradients(totals, own)
    return rounded(totals, call)


def _forward(call: Call, part: parts.Part | None, keep_stats: bool) -> Result:
    """For sequences of one length: the whole of a call, or a part of one."""
    if part is not None and not part.keys.length:
        return blank_result(call, keep_stats)
    if _needs_tiles(call):
        band = Band.of(call, call.key.shape[2] if part is None else part.keys.length)
        return tiled.forward(call, band, 0 if part is None else part.first_batch, keep_stats)
    return whole.forward(call, keep_stats) or _planned_forward(call, keep_stats)


def _planned_forward(call: Call, keep_stats: bool) -> Result:
    batches, heads, rows, dim = call.query.shape
    band = Band.of(call, call.key.shape[2])
    is_long_decode = rows <= DECODE_ROWS and not is_small(batches, heads, rows, band.keys, dim)
    if is_long_decode and blockwise.copies_keys(call):
        return tiled.forward(call, band, 0, keep_stats)  # which converts a chunk at a time, in cache
    return blockwise.forward(call, band, keep_stats)


def _backward(
    call: Call,
    first_batch: int,
    result: Result,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Wanted,
) -> Gradients:
    keys = call.key.shape[2]
    if wanted.attn_mask or grad_lse is not None or _needs_tiles(call):
        return tiled.backward(call, Band.of(call, keys), first_batch, grad_out, grad_lse, wanted)
    return whole.backward(call, result, grad_out, wanted) or blockwise.backward(
        call, Band.of(call, keys), result, grad_out, wanted
    )


def _needs_tiles(call: Call) -> bool:
    return bool(
        call.options.dropout_p
        or call.options.softcap
        or call.alibi_slopes is not None
        or call.block_table is not None
        or type(call.key) is QuantizedTensor
        or type(call.value) is QuantizedTensor
        # The operator's log-sum-exp is too coarse to weigh keys against so large a sink.
        or (call.sinks is not None and call.sinks.nan_to_num(neginf=0).abs().max() > aten.STEEP)
    )
