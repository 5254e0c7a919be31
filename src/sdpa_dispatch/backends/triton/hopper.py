"""The hopper backend's declaration."""

from sdpa_dispatch_kernels.hopper import addressing, variants
from sdpa_dispatch_kernels.tiles import MAX_LENGTH

from ...core import checks
from ...core.backend import Backend, Memory, fused_saved_bytes
from ...core.checks import HALF
from ...core.spec import Spec
from . import common
from .flash import attn_mask

# Calls that share a plan may differ by a factor of 2.
_MOST_TILES = variants.MAX_ROW_TILES // 2


def device(spec: Spec) -> str | None:
    """Compute capability 9.0 (H100, H200), with Triton compiling and a C compiler."""
    facts = spec.device
    if facts.kind != "cuda" or facts.amd_arch is not None:
        return f"got {facts.amd_arch or facts.kind}, needs cuda with compute capability 9.0"
    if facts.capability != (9, 0):
        return "got compute capability {}.{}, needs 9.0".format(*facts.capability or (0, 0))
    if facts.interpreted:
        return "got TRITON_INTERPRET=1, and Triton's interpreter does not run Gluon"
    return common.device(spec)


def triton_version(spec: Spec) -> str | None:
    """Triton 3.6, 3.8 or 3.9. Gluon changes between releases, and the kernels were compiled with these."""
    found = spec.device.triton
    if found is None or found in variants.TRITON_VERSIONS:
        return None
    known = " or ".join("{}.{}".format(*version) for version in variants.TRITON_VERSIONS)
    return f"got Triton {found[0]}.{found[1]}, needs {known}, whose Gluon the kernels were compiled with"


def dtype(spec: Spec) -> str | None:
    """float16 or bfloat16."""
    return checks.dtype_among(spec, HALF)


def head_dim(spec: Spec) -> str | None:
    """Multiples of 8 up to 256, or up to 128 with gradients."""
    if spec.gradients:
        return checks.head_dims_within(
            spec, variants.WIDEST_BACKWARD, " with gradients", addressing.ALIGNMENT
        )
    return checks.head_dims_within(spec, variants.WIDEST_FORWARD, multiple=addressing.ALIGNMENT)


def dropout(spec: Spec) -> str | None:
    """No dropout."""
    return f"got {spec.dropout_p:g}, needs 0" if spec.dropout_p else None


def total_size(spec: Spec) -> str | None:
    """Over all batches and heads, under 2 ** 21 tiles of 128 rows; with `seqused_k`, under 2 ** 28 keys a head."""
    if spec.rows // variants.STATS_ROWS + spec.batches * spec.heads >= _MOST_TILES:
        return f"got {_MOST_TILES} tiles of query rows or more, needs fewer"
    if "seqused_k" in spec.features and spec.sequences is None and spec.batches * spec.keys >= MAX_LENGTH:
        return f"got {MAX_LENGTH} keys or more over all batches, needs fewer with seqused_k"
    return None


BACKEND = Backend(
    "Our Gluon kernels for H100 and H200, built as FlashAttention-3 is. It runs only when named or tuned.",
    HALF,
    checks=(
        device,
        dtype,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        dropout,
        attn_mask,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.alignment,
        checks.seq_len,
        total_size,
        checks.gradient,
        triton_version,
    ),
    prepare=common.make_prepare_for("hopper"),
    memory=lambda spec: Memory(0, fused_saved_bytes(spec, 3)),
    features=("align", "window_size", "seqused_k", "softcap", "sinks", "return_lse", "packed"),
    opt_in="has never run on a GPU, so it needs to be named, or checked and timed by `tune`",
    marks_bad_metadata=True,
)
