"""A kernel's passes on one GPU: finds the launcher for a call, or makes it."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Gradients, Packing, Result, Wanted, is_prefix_of
from ..tiles import MAIN_DIM, Gpu
from .launcher import Settings
from .passes import BackwardPass, ForwardPass

# A growing cache or a changing scale leaves a launcher behind at each step. Making one again compiles nothing.
_MOST_LAUNCHERS = 256


def _describe(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0


def _describe_cache(stored: Any) -> Hashable:
    if isinstance(stored, Tensor):
        return _describe(stored)
    zero_points = stored.zero_points is None or _describe(stored.zero_points)
    return stored.kind, _describe(stored.data), _describe(stored.scales), zero_points


def _describe_packing(packing: Packing) -> Hashable:
    key_offsets = packing.cu_seq_k is None or _describe(packing.cu_seq_k)
    return _describe(packing.cu_seq_q), key_offsets, packing.max_q, packing.max_k


def _signature(call: Call) -> Hashable:
    """All that a launcher reads of a call when it is made. Every call pays for this, so the usual one calls little."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    seqused_k, slopes, sinks, seed = call.seqused_k, call.alibi_slopes, call.sinks, call.seed
    packing, block_table, indices = call.packing, call.block_table, call.key_indices
    shape, dtype = query.shape, query.dtype
    is_usual = (
        type(key) is type(value) is Tensor and not (query.data_ptr() | key.data_ptr() | value.data_ptr()) % 16
    )
    return (
        (shape, query.stride(), dtype, key.stride(), value.shape, value.stride())
        if is_usual
        else (_describe(query), _describe_cache(key), _describe_cache(value)),
        call.options,
        mask is None or _describe(mask),
        (indices is None and shape[3] <= MAIN_DIM)
        or (indices is None or _describe(indices), is_prefix_of(value, key)),
        seqused_k is slopes is sinks is block_table is seed is None
        or tuple([each is None or _describe(each) for each in (seqused_k, slopes, sinks, block_table, seed)]),
        packing and _describe_packing(packing),
        dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision,
    )


class PreparedPasses:
    """Launchers never change once made, so threads may share them."""

    def __init__(
        self,
        gpu: Gpu,
        forward: Callable[..., ForwardPass],
        backward: Callable[..., BackwardPass],
    ) -> None:
        self._settings = Settings(gpu)
        self._make_forward, self._make_backward = forward, backward
        self._launchers: dict[Hashable, Any] = {}

    def forward(self, call: Call, keep_stats: bool) -> Result:
        key = _signature(call), keep_stats
        launcher = self._launchers.get(key) or self._keep(
            key, self._make_forward(self._settings, call, keep_stats)
        )
        return launcher.run(call)

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        assert result.stats is not None, "forward must keep its statistics"
        if grad_out.stride(3) != 1:
            grad_out = grad_out.contiguous()
        saved = _describe(result.out), _describe(result.stats)
        key = _signature(call), saved, _describe(grad_out), grad_lse is None or _describe(grad_lse), wanted
        launcher = self._launchers.get(key) or self._keep(
            key, self._make_backward(self._settings, call, result, grad_out, grad_lse, wanted)
        )
        return launcher.run(call, result, grad_out, grad_lse)

    def _keep(self, key: Hashable, launcher: Any) -> Any:
        if len(self._launchers) >= _MOST_LAUNCHERS:
            self._launchers.clear()
        self._launchers[key] = launcher
        return launcher
