"""What the Triton backends have in common."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from sdpa_dispatch_kernels import tiles
from sdpa_dispatch_kernels.call import Call, Passes

from ...core import checks
from ...core.backend import Memory, Runner, SelfTest, fused_saved_bytes
from ...core.devices import Device
from ...core.shapes import heads_of
from ...core.spec import Spec, TileChoice
from ...errors import dtype_name
from ..autograd import make_prepare
from . import self_test

_OLDEST_TRITON = (3, 6)
_FIRST_TRITON_FOR = {
    **dict.fromkeys(
        [(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)], _OLDEST_TRITON
    ),
    (11, 0): (3, 8),
    (10, 7): (3, 9),
}
_AMD = ("gfx90a", "gfx942", "gfx950")
# The interpreter's bfloat16 arithmetic is silently wrong.
_INTERPRETED_DTYPES = (torch.float16, torch.float32)


def passes_factory(name: str) -> Callable[..., Passes]:
    """`make_passes` of flash/launch.py, efficient/launch.py or hopper/launch.py. It imports Triton."""
    return importlib.import_module(f"sdpa_dispatch_kernels.{name}.launch").make_passes


def _gpu(device: Device, choice: TileChoice) -> tiles.Gpu:
    if not choice:
        return device.gpu
    return device.gpu._replace(tiles=tiles.Tiles(*(tiles.Tile(*choice[at : at + 4]) for at in (0, 4, 8))))


def make_prepare_for(name: str, is_self_tested: bool = False) -> Callable[[Spec], Runner]:
    """The `prepare` for the kernels of `sdpa_dispatch_kernels.<name>`."""

    def load(device: Device, choice: TileChoice) -> Passes:
        make_passes, gpu = passes_factory(name), _gpu(device, choice)
        passes: Any = make_passes(gpu)
        if is_self_tested:
            passes.gate = self_test.Gate(name, make_passes, gpu, device, passes)
        return passes

    return make_prepare(name, load)


def self_test_for(name: str) -> SelfTest:
    def rejection(call: Call, spec: Spec, may_run: bool) -> str | None:
        if not self_test.is_on(spec.device):
            return None
        return self_test.rejection(
            name, passes_factory(name), _gpu(spec.device, spec.tiles), call, spec, may_run
        )

    return rejection


def device(spec: Spec) -> str | None:
    """Triton 3.6 or later, able to build for this NVIDIA card from 8.0 or AMD CDNA; or `TRITON_INTERPRET=1`."""
    facts = spec.device
    if facts.kind != "cuda" and not (facts.kind == "cpu" and facts.interpreted):
        hint = " (or TRITON_INTERPRET=1, set before Triton is imported)" if facts.kind == "cpu" else ""
        missing = "; Triton is not installed" if facts.triton is None else ""
        return f"got {facts.kind}, needs cuda{hint}{missing}"
    if facts.triton is None:
        return "Triton is not installed, needs Triton 3.6 or later"
    if facts.triton < _OLDEST_TRITON:
        return "got Triton {}.{}, needs 3.6 or later".format(*facts.triton)
    if facts.missing_build_tool and not facts.interpreted:
        return f"Triton builds its launcher on first use, which needs {facts.missing_build_tool}"
    if facts.amd_arch is not None:
        return None if facts.amd_arch in _AMD else f"got {facts.amd_arch}, needs {' or '.join(_AMD)}"
    return _unknown_card(facts.capability or (0, 0), facts.triton) if facts.kind == "cuda" else None


def _unknown_card(capability: tuple[int, int], triton: tuple[int, int]) -> str | None:
    """Triton's LLVM ends the process on a target that it does not know."""
    got = _dotted(capability)
    if capability < (8, 0):
        return f"got compute capability {got}, needs 8.0 or later"
    if capability not in _FIRST_TRITON_FOR:
        known = ", ".join(
            _dotted(each) for each, first in sorted(_FIRST_TRITON_FOR.items()) if first <= triton
        )
        return f"got compute capability {got}, needs one that Triton {_dotted(triton)} is known to build for: {known}"
    if triton < (first := _FIRST_TRITON_FOR[capability]):
        return f"got Triton {_dotted(triton)}, needs {_dotted(first)} or later to build for compute capability {got}"
    return None


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


def dtype_among(spec: Spec, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if spec.dtype in dtypes and spec.device.interpreted and spec.dtype not in _INTERPRETED_DTYPES:
        return f"got {dtype_name(spec.dtype)}, which Triton's interpreter computes wrongly; needs float16"
    return checks.dtype_among(spec, dtypes)


def memory(spec: Spec, table: tiles.Table) -> Memory:
    tile = tiles.lookup(table, spec.device.gpu.family, max(spec.dim, spec.value_dim)).forward
    return Memory(_split_bytes(spec, tile) + _mask_scan_bytes(spec, tile), fused_saved_bytes(spec, 3))


def _split_bytes(spec: Spec, tile: tiles.Tile) -> int:
    """Each share of the keys leaves a row its output, maximum and sum."""
    programs = None
    if spec.queries <= tiles.MAX_DECODE_Q_LEN:
        kv_heads = heads_of(spec.key.shape)
        rows = spec.queries * spec.heads // kv_heads
        tile = tiles.for_decode(tile, rows)
        programs = spec.batches * kv_heads * tiles.ceil_div(rows, tile.rows)
    splits = tiles.key_splits(
        programs,
        spec.indices.shape[3] if spec.indices else spec.keys,
        tile,
        spec.options.num_splits,
        spec.device.gpu,
    )
    return spec.rows * splits * (spec.value_dim + 2) * 4 if splits > 1 else 0


def _mask_scan_bytes(spec: Spec, tile: tiles.Tile) -> int:
    if spec.mask is None or spec.indices or not tiles.mask_scan_pays(spec.queries, spec.keys):
        return 0
    batches, heads, rows, _ = spec.mask.shape
    batches = spec.batches if "seqused_k" in spec.features else batches
    rows = spec.queries if spec.is_causal or "window_size" in spec.features else rows
    # Each tile has a maximum, a flag and a place in a list; each list, six more words.
    words = batches * heads * tiles.ceil_div(rows, tile.rows) * (3 * tiles.ceil_div(spec.keys, tile.keys) + 6)
    if spec.mask.dtype.is_floating_point:
        words += 3 * tiles.bounding_programs(
            max(spec.rows, spec.batches * heads_of(spec.key.shape) * spec.keys)
        )
    return 4 * words
