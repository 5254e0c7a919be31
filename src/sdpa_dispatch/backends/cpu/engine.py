"""The passes of the cpu and tiled backends, and the choice of a path for each call."""

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted, stats_from_lse

from ...core.band import Band
from ...core.functions import mask_functions
from ...quantization import QuantizedTensor
from ..tiled.passes import PASSES
from ..tiled.ragged import Ragged
from . import aten, blockwise, chunked, whole
from .budgets import DECODE_ROWS, is_small

_tiled_forward, _tiled_backward = PASSES


def _forward(call: Call, keys: int, keep_stats: bool) -> Result:
    if _needs_tiles(call):
        return _tiled_forward(call, keys, keep_stats)
    if call.block_table is None and QuantizedTensor not in (type(call.key), type(call.value)):
        if result := whole.forward(call, keep_stats):
            return result
        batches, heads, rows, dim = call.query.shape
        if rows > DECODE_ROWS or is_small(batches, heads, rows, keys, dim) or not blockwise.copies_keys(call):
            return blockwise.forward(call, Band.of(call, keys), keep_stats)
    # Both of these read the cache a chunk at a time.
    if chunked.takes(call) and not mask_functions(call):
        return chunked.forward(call, Band.of(call, keys), keep_stats)
    return _tiled_forward(call, keys, keep_stats)


def _backward(
    call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    if wanted.attn_mask or grad_lse is not None or _needs_tiles(call):
        return _tiled_backward(call, result, grad_out, grad_lse, wanted)
    return whole.backward(call, result, grad_out, wanted) or blockwise.backward(
        call, Band.of(call, call.key.shape[2]), result, grad_out, wanted
    )


def _needs_tiles(call: Call) -> bool:
    return bool(
        call.options.dropout_p
        or call.options.softcap
        or not call.key_indices is call.score_mod is None
        or (call.alibi_slopes is not None and (call.attn_mask is not None or mask_functions(call)))
        # The operator's log-sum-exp is too coarse to weigh keys against so large a sink.
        or (call.sinks is not None and call.sinks.nan_to_num(neginf=0).abs().max() > aten.STEEP)
    )


def _forward_with_stats(call: Call, keys: int, keep_stats: bool) -> Result:
    result = _forward(call, keys, keep_stats)
    if result.lse is None or result.stats is not None:
        return result
    return result._replace(stats=stats_from_lse(result.lse))


ON_THE_CPU = Ragged(_forward_with_stats, _backward)
