"""The flash backend's declaration."""

from sdpa_dispatch_kernels import tiles

from ...core import checks
from ...core.backend import Backend
from ...core.checks import HALF
from ...core.spec import Spec
from . import common


def dtype(spec: Spec) -> str | None:
    """float16 or bfloat16; the stock interpreter takes no bfloat16."""
    return common.dtype_among(spec, HALF)


def head_dim(spec: Spec) -> str | None:
    """Any head dims from 1 to 256."""
    return checks.head_dims_within(spec, tiles.widest_head(tiles.FLASH, spec.device.gpu.family))


def attn_mask(spec: Spec) -> str | None:
    """No mask tensor."""
    if spec.mask is None:
        return None
    return "takes no mask tensor (is_causal, window_size and seqused_k need none)"


BACKEND = Backend(
    "Our Triton kernels for half precision with no mask tensor: training, decode, packed, paged and quantised.",
    HALF,
    checks=(
        common.device,
        dtype,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        attn_mask,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.seq_len,
        checks.gradient,
    ),
    prepare=common.make_prepare_for("flash", is_self_tested=True),
    memory=lambda spec: common.memory(spec, tiles.FLASH),
    features=(
        "align",
        "window_size",
        "seqused_k",
        "softcap",
        "alibi_slopes",
        "sinks",
        "return_lse",
        "packed",
        "block_table",
        "quantized",
    ),
    torch_members=("FLASH_ATTENTION",),
    marks_bad_metadata=True,
    self_test=common.self_test_for("flash"),
)
