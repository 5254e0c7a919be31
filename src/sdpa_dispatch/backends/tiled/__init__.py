"""The tiled backend: the cpu backend's tiles, which are plain torch operations, on any other device."""

from ...core.backend import Memory, Rank, fused_saved_bytes
from ...core.spec import Spec
from .. import cpu
from ..autograd import preparing
from ..cpu import engine
from ..cpu.workspace import tiled_bytes


def device(spec: Spec) -> str | None:
    """Any device but meta."""
    return "got meta, needs a device that holds values" if spec.device.kind == "meta" else None


BACKEND = cpu.BACKEND._replace(
    summary="Matrix products tile by tile, in linear memory, for what no fused kernel on the device takes.",
    checks=(device, *cpu.BACKEND.checks[1:]),
    rank=lambda spec: Rank(90),
    prepare=preparing("tiled", lambda device, tiles: engine.ANYWHERE),
    memory=lambda spec: Memory(tiled_bytes(spec), fused_saved_bytes(spec, 3)),
    lowered=(),
    torch_members=(),
)
