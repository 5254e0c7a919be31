"""What `tune` tries: the standard calls, and for each call the backends and tiles."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from sdpa_dispatch_kernels import tiles
from sdpa_dispatch_kernels.hopper import variants

from ..core.spec import Spec, TileChoice
from ..diagnostics.workload import Workload, simple
from ..selection.decision import Decision

_LARGEST_SCORES = 2**30  # bytes that math may take while it is timed


class Candidate(NamedTuple):
    backend: str
    tiles: TileChoice = ()

    def __str__(self) -> str:
        passes = ["x".join(map(str, self.tiles[start : start + 4])) for start in range(0, len(self.tiles), 4)]
        return " ".join([self.backend, *passes])


def standard_workloads(device: str, quick: bool) -> list[Workload]:
    on_cpu = device == "cpu"
    dtype, batch, heads = (torch.float32, 1, 8) if on_cpu else (torch.bfloat16, 4, 16)
    lengths = (128,) if quick else (256, 1024) if on_cpu else (512, 2048, 8192)
    dims = (64,) if quick else (64, 128)
    prefill = [
        simple((batch, heads, length, length, dim), dtype, train=train, is_causal=is_causal)
        for length in lengths
        for dim in dims
        for is_causal in (False, True)
        for train in (False, True)
    ]
    return prefill + [simple((batch, 32, 1, 4 * length, dims[-1]), dtype, kv_heads=8) for length in lengths]


def candidates(default: Decision, decision: Decision) -> Iterator[Candidate]:
    """The default comes first. `decision` is the one with every backend allowed."""
    spec = decision.spec
    order = dict.fromkeys([default.backend, *decision.order])
    eligible = [backend.value for backend in order if backend and not decision.rejections[backend]]
    # What skipping gains depends on the mask's values, which a table does not see.
    if spec.mask is not None and spec.queries > tiles.MAX_DECODE_Q_LEN:
        eligible = eligible[:1]
    for name in eligible:
        is_too_large = name == "math" and spec.score_bytes > _LARGEST_SCORES
        if name != eligible[0] and (
            is_too_large or name == "tiled" or (name in ("flash", "efficient") and spec.device.interpreted)
        ):
            continue
        yield Candidate(name)
    for name in eligible:
        if name in ("flash", "efficient") and spec.device.kind == "cuda":
            yield from (Candidate(name, choice) for choice in neighbouring_tiles(name, spec))
            break
    if "hopper" in eligible:
        others = variants.other_tiles(variants.width_for(spec.dim, spec.value_dim), bool(spec.gradients))
        yield from (Candidate("hopper", sum(each, ())) for each in others)


def neighbouring_tiles(name: str, spec: Spec) -> Iterator[TileChoice]:
    """The built-in tiles with one pass changed in one way."""
    table = tiles.FLASH if name == "flash" else tiles.efficient_table(spec.dtype.itemsize)
    built_in = tiles.lookup(table, spec.device.gpu.family, max(spec.dim, spec.value_dim))
    for index, tile in enumerate(built_in if spec.gradients else built_in[:1]):
        for changed in (
            tile._replace(keys=tile.keys // 2),
            tile._replace(keys=tile.keys * 2),
            tile._replace(rows=tile.rows // 2, warps=4),
            tile._replace(rows=tile.rows * 2, warps=8),
            tile._replace(stages=tile.stages - 1),
            tile._replace(stages=tile.stages + 1),
        ):
            if (
                min(changed.rows, changed.keys) >= 16
                and max(changed.rows, changed.keys) <= 256
                and 1 <= changed.stages <= 5
            ):
                yield tuple(
                    number for each in (*built_in[:index], changed, *built_in[index + 1 :]) for number in each
                )
