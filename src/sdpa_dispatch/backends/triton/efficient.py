"""The efficient backend's declaration."""

import torch

from sdpa_dispatch_kernels import tiles

from ...core import checks
from ...core.backend import Backend
from ...core.checks import HALF
from ...core.spec import Spec
from ...errors import dtype_name
from . import common

_DTYPES = (*HALF, torch.float32)


def dtype(spec: Spec) -> str | None:
    """float16, bfloat16 or float32; the stock interpreter takes no bfloat16."""
    return common.dtype_among(spec, _DTYPES)


def _table(spec: Spec) -> tiles.Table:
    goes_by_row = spec.indices is not None or (spec.dim > tiles.MAIN_DIM and spec.dtype in HALF)
    return (tiles.row_table if goes_by_row else tiles.efficient_table)(spec.dtype.itemsize)


def head_dim(spec: Spec) -> str | None:
    """Up to 512, and in half-precision inference 576 for the query. In float32, 256 except on Hopper and B200."""
    where = f" in {dtype_name(spec.dtype)} on {spec.device.label}"
    widest = tiles.widest_head(_table(spec), spec.device.gpu.family)
    if spec.gradients and widest > tiles.MAIN_DIM:
        widest, where = (
            tiles.MAIN_DIM if spec.indices is None else tiles.WIDEST_TRAINED_BY_ROW,
            " in training",
        )
    if spec.value_dim > tiles.MAIN_DIM:
        widest = min(widest, tiles.MAIN_DIM)
    return checks.head_dims_within(spec, widest, where)


def listed_keys(spec: Spec) -> str | None:
    """No mask gradient with `key_indices`."""
    if spec.indices is not None and "attn_mask" in spec.gradients:
        return "the mask requires a gradient, which this backend does not compute with key_indices"
    return None


BACKEND = Backend(
    "Our Triton kernels for masks, whose empty tiles they skip; listed keys, float32, wide and latent heads.",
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
        checks.seq_len,
        checks.gradient,
        listed_keys,
    ),
    prepare=common.make_prepare_for("efficient", is_self_tested=True),
    memory=lambda spec: common.memory(spec, _table(spec)),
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
        "key_indices",
    ),
    torch_members=("EFFICIENT_ATTENTION",),
    marks_bad_metadata=True,
    self_test=common.self_test_for("efficient"),
)
