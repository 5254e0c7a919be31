"""Host side of the kernels that take one query row per program."""

from typing import Any

import torch
from torch import Tensor

from ..call import Call, Result, Wanted, is_prefix_of
from ..common.arguments import Config, encode_unspecialized
from ..common.kernel_cache import CompiledKernel, KernelCache
from ..common.passes import BackwardArguments, BackwardLauncher, ForwardLauncher
from ..common.strided import StridedLauncher
from ..tiles import MAIN_DIM, Gpu, Tile, Tiles, ceil_div, for_one_row, for_pages, row_table
from .row_kernels import ScatteredGrads, row_forward, row_key_grad, row_query_grad

_STORED_BYTES = 2**28  # of partial dK and dV at a time, in deterministic mode


def goes_by_row(call: Call) -> bool:
    return call.key_indices is not None or call.query.shape[3] > MAIN_DIM


def _fit_tile(launcher: StridedLauncher, tile: Tile) -> Tile:
    tile = for_one_row(tile, launcher.group_size)
    return for_pages(tile) if launcher.page_size or launcher.key_indices else tile


class RowForward(ForwardLauncher):
    by_row = True

    def __init__(self, gpu: Gpu, kernels: KernelCache, call: Call, keep_stats: bool) -> None:
        self._values_are_keys = is_prefix_of(call.value, call.key)
        super().__init__(row_table(call.query.element_size()), row_forward, gpu, kernels, call, keep_stats)

    def fit_tile(self, tile: Tile, rows: int) -> Tile:
        return _fit_tile(self, tile)

    def make_config(self, tile: Tile) -> Config:
        config = super().make_config(tile)
        if self.dim <= MAIN_DIM:
            return config
        tail = self.dim - MAIN_DIM  # Padded as a whole, the head would take 1,024 channels.
        return config._replace(
            dim=MAIN_DIM, padded_dim=MAIN_DIM, tail_dim=tail, padded_tail_dim=self.padded(tail)
        )

    def kernel(self, function: Any, tile: Tile, **constants: Any) -> CompiledKernel:
        is_same_tile = self.padded(self.value_dim) == self.padded(min(self.dim, MAIN_DIM))
        return super().kernel(
            function, tile, values_are_keys=self._values_are_keys and is_same_tile, **constants
        )


class RowBackward(BackwardLauncher):
    by_row = True
    pack_gqa = True

    def __init__(
        self,
        gpu: Gpu,
        kernels: KernelCache,
        call: Call,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        functions = row_table(call.query.element_size()), row_query_grad, row_key_grad
        super().__init__(*functions, gpu, kernels, call, result, grad_out, grad_lse, wanted)
        rows = self.batches * self.kv_heads * self.q_len
        self.dq_grid = rows * ceil_div(self.group_size, self.tiles.query_grad.rows), 1, 1
        self.dk_dv_grid = rows * ceil_div(self.group_size, self.tiles.key_grad.rows), 1, 1
        needs = {"needs_dk": wanted.key, "needs_dv": wanted.value}
        self._key_grad_kernels = {
            is_ordered: self.kernel(row_key_grad, self.tiles.key_grad, stores_partials=is_ordered, **needs)
            for is_ordered in (False, True)
        }

    def fit_tiles(self, tiles: Tiles) -> Tiles:
        return Tiles(*(_fit_tile(self, tile) for tile in tiles))

    def find_dk_dv_kernels(self, function: Any) -> list[tuple[CompiledKernel, bool, bool]]:
        """None: the one to launch depends on torch's deterministic mode, which may change between calls."""
        return []

    def compute_dk_dv(
        self, call: Call, arguments: BackwardArguments, *extra: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        grads = [
            operand.new_zeros(operand.shape, dtype=torch.float32) if is_wanted else None
            for operand, is_wanted in ((call.key, self.wanted.key), (call.value, self.wanted.value))
        ]
        if self.wanted.key or self.wanted.value:
            self._accumulate(call.query, arguments, grads)
        dk, dv = (None if grad is None else grad.to(call.query.dtype) for grad in grads)
        return dk, dv

    def _accumulate(self, like: Tensor, arguments: BackwardArguments, grads: list[Tensor | None]) -> None:
        """Many rows may list one key. Atomics sum their partials in any order, and `index_add_` in a fixed one."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        kernel = self._key_grad_kernels[deterministic]
        if not deterministic:
            kernel(
                self.dk_dv_grid, *arguments, ScatteredGrads._make((*grads, None, *encode_unspecialized(0)))
            )
            return
        programs = self.dk_dv_grid[0]
        step = max(_STORED_BYTES // (4 * self.keys_per_row * (self.dim + self.value_dim)), 1)
        for first in range(0, programs, step):
            count = min(step, programs - first)
            targets = like.new_empty(count * self.keys_per_row, dtype=torch.int64)
            partials = [
                None if grad is None else grad.new_empty(len(targets), grad.shape[3]) for grad in grads
            ]
            kernel(
                (count, 1, 1),
                *arguments,
                ScatteredGrads._make((*partials, targets, *encode_unspecialized(first))),
            )
            for grad, partial in zip(grads, partials, strict=True):
                if grad is not None and partial is not None:
                    grad.flatten(0, 2).index_add_(0, targets, partial)
