"""The cpu backend's declaration. `engine` runs it."""

from sdpa_dispatch_kernels.call import Passes

from ...core import checks
from ...core.backend import Backend, Memory, Rank, Runner, fused_saved_bytes
from ...core.devices import Device
from ...core.spec import Spec, TileChoice
from ...core.validate import FLOATS
from ..autograd import preparing
from . import engine, whole
from .workspace import workspace_bytes


def device(spec: Spec) -> str | None:
    """The CPU."""
    return None if spec.device.kind == "cpu" else f"got {spec.device.kind}, needs cpu"


def head_dim(spec: Spec) -> str | None:
    """Any head dims above 0."""
    return checks.head_dims_within(spec)


def _load(device: Device, tiles: TileChoice) -> Passes:
    return engine.ON_THE_CPU


_prepare_engine = preparing("cpu", _load)


def _prepare(spec: Spec) -> Runner:
    return whole.shortcut(spec, _prepare_engine(spec))


BACKEND = Backend(
    "Our tiling over torch's CPU operators. It skips what a mask hides, in linear memory.",
    FLOATS,
    checks=(
        device, checks.nested, checks.tensor_shapes, checks.batch_and_heads, head_dim, checks.mask_shape,
        checks.nonzero_seq_len, checks.last_dim_stride, checks.gradient,
    ),
    rank=lambda spec: Rank(0 if spec.device.kind == "cpu" else 60),
    prepare=_prepare,
    memory=lambda spec: Memory(workspace_bytes(spec), fused_saved_bytes(spec, 3)),
    features=(
        "align", "window_size", "seqused_k", "softcap", "alibi_slopes", "sinks", "return_lse", "packed",
        "block_table", "quantized", "key_indices",
    ),
    torch_members=("FLASH_ATTENTION",),
)  # fmt: skip
