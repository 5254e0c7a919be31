"""The layouts that cuDNN's backward gets.

torch 2.11 finds its plan by Q, K and V alone, and then reads the output and its gradient with the strides of the
call that built that plan. torch's own function and compiled graphs share those plans with us. So the first call
passes both tensors as they would, and later calls keep to that.
"""

from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ..._compat import cudnn_forward, disable_tracing

_ALIGNMENT = 8  # elements
CudnnCacheKey = tuple[tuple[torch.Size, tuple[int, ...]], ...]
# Never evicted, like torch's own cuDNN plans, each of which is far larger.
_gradient_strides: dict[CudnnCacheKey, tuple[int, ...]] = {}


def cudnn_cache_key(call: Call) -> CudnnCacheKey:
    return tuple((operand.shape, _strides(operand)) for operand in call.qkv)


def with_cached_output_layout(out: Tensor, key: CudnnCacheKey) -> Tensor:
    return _with_strides(out, _output_strides(key))


def with_cached_grad_layout(grad_out: Tensor, key: CudnnCacheKey) -> Tensor:
    strides = _gradient_strides.get(key)
    if strides is None:
        first = _strides(grad_out) if _can_hold_any_values(grad_out) else _output_strides(key)
        strides = _gradient_strides.setdefault(key, first)
    return _with_strides(grad_out, strides)


@cache
def _output_strides(key: CudnnCacheKey) -> tuple[int, ...]:
    with disable_tracing(has_fake_tensors=False):
        operands: Any = (torch.empty_strided(*each, dtype=torch.float16, device="meta") for each in key)
        return _strides(cudnn_forward(*operands, None, True)[0])


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """The stride of a dimension of size 1 means nothing, and gets a value that cuDNN accepts."""
    return tuple(
        stride if size > 1 else tensor.numel()
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _can_hold_any_values(tensor: Tensor) -> bool:
    """Whether its rows are aligned, and no two elements share an address."""
    axes = sorted(
        (stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    )
    return tensor.stride(3) == 1 and all(
        0 < stride * size <= outer and outer % _ALIGNMENT == 0
        for (stride, size), (outer, _) in pairwise(axes)
    )


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if _strides(tensor) == strides and tensor.storage_offset() % _ALIGNMENT == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
