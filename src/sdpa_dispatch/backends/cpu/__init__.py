"""The cpu backend's declaration. `engine` runs it."""

from ...call import Runner
from ...selection import checks
from ...selection.checks import Backend, Memory, TileChoice
from ...selection.names import SDPBackend
from ...selection.spec import FEATURES, Spec
from ...validate import FLOATS
from ..fused import fused_runner
from . import one_row
from .workspace import workspace_bytes


def device(spec: Spec) -> str | None:
    """The CPU."""
    return None if spec.device.kind == "cpu" else f"got {spec.device.kind}, needs cpu"


def head_dim(spec: Spec) -> str | None:
    """Any head dims above 0."""
    return checks.head_dims_within(spec)


def _runner(spec: Spec, tiles: TileChoice) -> Runner:
    return fused_runner("cpu", spec, tiles, one_row.run if one_row.fits(spec) else None)


def _memory(spec: Spec) -> Memory:
    return Memory(workspace_bytes(spec), checks.fused_saved_bytes(spec, 1))


CPU = Backend(
    SDPBackend.CPU_ATTENTION,
    "Our tiling over torch's CPU operators. It skips what a mask hides, in linear memory.",
    FLOATS,
    checks=(
        device,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        checks.mask_shape,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.gradient,
    ),
    features=frozenset(FEATURES),
    runner=_runner,
    memory=_memory,
)
