"""The tiled backend's declaration. It is plain torch operations, so it runs on any device."""

from ...core import checks
from ...core.backend import Backend, Memory, fused_saved_bytes
from ...core.functions import FUNCTION_FEATURES
from ...core.spec import Spec
from ...core.validate import FLOATS
from ..autograd import make_prepare
from .passes import PASSES
from .workspace import workspace_bytes


def device(spec: Spec) -> str | None:
    """Any device but meta."""
    return "got meta, needs a device that holds values" if spec.device.kind == "meta" else None


BACKEND = Backend(
    "Matrix products tile by tile, in linear memory, for what no fused kernel on the device takes.",
    FLOATS,
    checks=(
        device,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        checks.head_dim,
        checks.mask_shape,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.gradient,
        checks.functions,
    ),
    prepare=make_prepare("tiled", lambda device, tiles: PASSES),
    memory=lambda spec: Memory(workspace_bytes(spec), fused_saved_bytes(spec, 3)),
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
        "key_indices",
        "score_mod",
        "mask_mod",
        "block_mask",
        *FUNCTION_FEATURES,
    ),
    lowered=("key_indices",),
)
