"""The efficient backend's declaration. Its kernels are imported on first use."""

import functools

import torch

from sdpa_dispatch_kernels import tiles

from ..errors import dtype_name
from ..selection import checks
from ..selection.checks import HALF, Backend
from ..selection.names import SDPBackend
from ..selection.spec import FEATURES, Spec
from . import triton
from .fused import fused_runner

_DTYPES = (*HALF, torch.float32)


def dtype(spec: Spec) -> str | None:
    """float16, bfloat16 or float32; the stock interpreter takes no bfloat16."""
    return triton.dtype_among(spec, _DTYPES)


def head_dim(spec: Spec) -> str | None:
    """Any head dims from 1 to 512. In float32, 256 is the limit except on Hopper and B200."""
    widest = tiles.widest_head(tiles.efficient_table(spec.dtype.itemsize), spec.device.gpu.family)
    return checks.head_dims_within(spec, widest, f" in {dtype_name(spec.dtype)} on {spec.device.label}")


EFFICIENT = Backend(
    SDPBackend.EFFICIENT_ATTENTION,
    "Our Triton kernels for any mask tensor, whose empty tiles they skip; mask gradients, float32, wide heads.",
    _DTYPES,
    checks=(
        triton.device,
        dtype,
        checks.not_nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        checks.mask_shape,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.gradient,
    ),
    features=frozenset(FEATURES) - {"packed", "block_table", "quantized"},
    runner=functools.partial(fused_runner, "efficient"),
    memory=lambda spec: triton.memory(spec, tiles.efficient_table(spec.dtype.itemsize)),
)
