"""What the two Triton backends have in common."""

import torch

from sdpa_dispatch_kernels import tiles

from ..call import heads_of
from ..errors import dtype_name
from ..selection import checks
from ..selection.checks import Memory
from ..selection.spec import Spec

_OLDEST_TRITON = (3, 6)
_AMD = ("gfx90a", "gfx942", "gfx950")
# The interpreter's bfloat16 arithmetic is silently wrong. The tests mend it, and add it here.
interpreted_dtypes = {torch.float16, torch.float32}


def device(spec: Spec) -> str | None:
    """Triton 3.6 or later, on NVIDIA from compute capability 8.0 or AMD CDNA; or under `TRITON_INTERPRET=1`."""
    facts = spec.device
    if facts.kind != "cuda" and not (facts.kind == "cpu" and facts.interpreted):
        hint = " (or TRITON_INTERPRET=1, set before Triton is imported)" if facts.kind == "cpu" else ""
        missing = "; Triton is not installed" if facts.triton is None else ""
        return f"got {facts.kind}, needs cuda{hint}{missing}"
    if facts.triton is None:
        return "Triton is not installed, needs Triton 3.6 or later"
    if facts.triton < _OLDEST_TRITON:
        return "got Triton {}.{}, needs 3.6 or later".format(*facts.triton)
    if facts.amd_arch is not None:
        return None if facts.amd_arch in _AMD else f"got {facts.amd_arch}, needs {' or '.join(_AMD)}"
    if facts.kind == "cuda" and (facts.capability or (0, 0)) < (8, 0):
        return "got compute capability {}.{}, needs 8.0 or later".format(*facts.capability or (0, 0))
    return None


def dtype_among(spec: Spec, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if spec.dtype in dtypes and spec.device.interpreted and spec.dtype not in interpreted_dtypes:
        return f"got {dtype_name(spec.dtype)}, which Triton's interpreter computes wrongly; needs float16"
    return checks.dtype_among(spec, dtypes)


def memory(spec: Spec, table: tiles.Table) -> Memory:
    gpu = spec.device.gpu
    tile = tiles.lookup(table, gpu.family, max(spec.dim, spec.value_dim)).forward
    workspace = 0
    if spec.queries <= tiles.FEW_ROWS:
        kv_heads = heads_of(spec.key.shape)
        rows = spec.queries * spec.heads // kv_heads
        programs = spec.batches * kv_heads * -(-rows // tiles.for_few_rows(tile, rows).rows)
        splits = tiles.key_splits(programs, spec.keys, gpu)
        workspace = spec.rows * splits * (spec.value_dim + 2) * 4 if splits > 1 else 0
    elif spec.mask is not None and tiles.survey_pays(spec.queries, spec.keys):
        batches, heads, rows, _ = spec.mask.shape
        rows = spec.queries if spec.is_causal or "window_size" in spec.features else rows
        # For each tile, a maximum, a flag and its place in a list. A float mask adds norms and row maxima.
        workspace = batches * heads * -(-rows // tile.rows) * (9 * -(-spec.keys // tile.keys) + 8)
        if spec.mask.dtype.is_floating_point:
            workspace += 4 * (
                spec.rows + spec.batches * heads_of(spec.key.shape) * spec.keys + batches * heads * rows
            )
    return Memory(workspace, checks.fused_saved_bytes(spec, 3))
