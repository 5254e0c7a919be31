"""Host side of the mask survey. Nothing here waits for the device or outlives a pass."""

import torch
from torch import Tensor

from ..common.arguments import disguised
from ..common.launcher import Launcher, ceil_div
from ..request import Request
from ..tiles import Tile, survey_pays
from .survey import Survey, list_tiles, survey_cells

_LISTED_AT_ONCE = 32


class Prepass:
    """Surveys the mask once, in cells that fit each of a pass's `tiles`."""

    def __init__(self, launcher: Launcher, *tiles: Tile) -> None:
        self.launcher = launcher
        self.cell = Tile(
            min(tile.rows for tile in tiles), min(tile.keys for tile in tiles), warps=4, stages=1
        )
        self.survey: Survey | None = None
        request, mask = launcher.request, launcher.inputs.mask
        if mask is None or not survey_pays(launcher.queries, launcher.keys):
            return

        has_band = request.left is not None or request.right is not None
        batches = launcher.batches if mask.batch_stride or request.seqused_k is not None else 1
        heads = launcher.heads if mask.head_stride else 1
        self.rows = launcher.queries if mask.row_stride or has_band else 1
        self.slices = batches * heads
        cells = self.slices * ceil_div(self.rows, self.cell.rows) * ceil_div(launcher.keys, self.cell.keys)
        row_tops = spread = None
        if mask.ptr.is_floating_point():
            row_tops = mask.ptr.new_full((self.slices, self.rows), -torch.inf, dtype=torch.float32)
            spread = _score_spread(request)
        self.survey = Survey(
            mask.ptr.new_empty(cells, dtype=torch.float32),
            mask.ptr.new_empty(cells, dtype=torch.int8),
            row_tops,
            spread,
            *disguised(batches, heads, self.rows),
        )
        launcher.launch(survey_cells, (cells,), self.cell, launcher.inputs, launcher.sizes(), self.survey)

    def lists(self, tile: Tile, by_keys: bool = False) -> Tensor | None:
        if self.survey is None:
            return None
        launcher = self.launcher
        lines, length = ceil_div(self.rows, tile.rows), ceil_div(launcher.keys, tile.keys)
        if by_keys:
            lines, length = length, ceil_div(launcher.queries, tile.rows)
        lists = self.survey.tops.new_empty((self.slices * lines, length + 2), dtype=torch.int32)
        launcher.launch(
            list_tiles,
            (self.slices * lines,),
            tile._replace(warps=4, stages=1),
            launcher.inputs,
            launcher.sizes(),
            self.survey,
            lists,
            CELL_ROWS=self.cell.rows,
            CELL_KEYS=self.cell.keys,
            BY_KEYS=by_keys,
            CHUNK=_LISTED_AT_ONCE,
        )
        return lists


def _score_spread(request: Request) -> Tensor:
    """A bound on the difference between two scores, by Cauchy-Schwarz, with 1% to spare for rounding."""
    query_norms, key_norms = (
        torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32)
        for tensor in (request.query, request.key)
    )
    keys = request.key.shape[2]
    if request.seqused_k is not None:
        unused = torch.arange(keys, device=key_norms.device) >= request.seqused_k.view(-1, 1, 1)
        key_norms = key_norms.masked_fill(unused, 0)
    spread = query_norms.amax() * key_norms.amax() * (2.02 * abs(request.scale))
    if request.alibi_slopes is not None:
        spread = spread + request.alibi_slopes.float().abs().amax() * (2.02 * (request.query.shape[2] + keys))
    return spread
