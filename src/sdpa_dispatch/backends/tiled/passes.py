"""The two passes of the tiled backend."""

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted

from ...core.band import Band
from .listed import ListedTiling
from .ragged import VarlenPasses
from .tiling import Tiling


def _tiling(call: Call, keys: int) -> Tiling:
    return (Tiling if call.key_indices is None else ListedTiling)(
        call, Band.of(call.options, call.query.shape[2], keys)
    )


def _forward(call: Call, keys: int, keep_stats: bool) -> Result:
    return _tiling(call, keys).forward(keep_stats)


def _backward(
    call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    return _tiling(call, call.key.shape[2]).backward(grad_out, grad_lse, wanted)


PASSES = VarlenPasses(_forward, _backward)
