"""The efficient backend's declaration."""

import torch

from sdpa_dispatch_kernels import tiles

from ...core import checks
from ...core.backend import Backend, Rank
from ...core.checks import HALF
from ...core.spec import Spec
from ...errors import dtype_name
from . import common

_DTYPES = (*HALF, torch.float32)


def dtype(spec: Spec) -> str | None:
    """float16, bfloat16 or float32; the stock interpreter takes no bfloat16."""
    return common.dtype_among(spec, _DTYPES)


def head_dim(spec: Spec) -> str | None:
    """Any head dims from 1 to 512. In float32, 256 is the limit except on Hopper and B200."""
    widest = tiles.widest_head(tiles.efficient_table(spec.dtype.itemsize), spec.device.gpu.family)
    return checks.head_dims_within(spec, widest, f" in {dtype_name(spec.dtype)} on {spec.device.label}")


BACKEND = Backend(
    "Our Triton kernels for any mask tensor, whose empty tiles they skip; mask gradients, float32, wide heads.",
    _DTYPES,
    checks=(
        common.device,
        dtype,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        checks.mask_shape,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        common.seq_len,
        checks.gradient,
    ),
    rank=lambda spec: Rank(40),
    prepare=common.launching("efficient"),
    memory=lambda spec: common.memory(spec, tiles.efficient_table(spec.dtype.itemsize)),
    features=(
        "align", "window_size", "seqused_k", "softcap", "alibi_slopes", "sinks", "return_lse", "packed",
        "block_table",
    ),
    torch_members=("EFFICIENT_ATTENTION",),
)  # fmt: skip
