"""The flash backend's declaration. Its kernels are imported on first use."""

import functools

from sdpa_dispatch_kernels import tiles

from ..selection import checks
from ..selection.checks import HALF, Backend
from ..selection.names import SDPBackend
from ..selection.spec import FEATURES, Spec
from . import triton
from .fused import fused_runner


def dtype(spec: Spec) -> str | None:
    """float16 or bfloat16; the stock interpreter takes no bfloat16."""
    return triton.dtype_among(spec, HALF)


def head_dim(spec: Spec) -> str | None:
    """Any head dims from 1 to 256."""
    return checks.head_dims_within(spec, tiles.widest_head(tiles.FLASH, spec.device.gpu.family))


def attn_mask(spec: Spec) -> str | None:
    """No mask tensor."""
    if spec.mask is None:
        return None
    return "takes no mask tensor (is_causal, window_size and seqused_k need none)"


FLASH = Backend(
    SDPBackend.FLASH_ATTENTION,
    "Our Triton kernels for half precision with no mask tensor: training, decode, packed, paged and quantised.",
    HALF,
    checks=(
        triton.device,
        dtype,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        attn_mask,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.gradient,
    ),
    features=frozenset(FEATURES),
    runner=functools.partial(fused_runner, "flash"),
    memory=lambda spec: triton.memory(spec, tiles.FLASH),
)
