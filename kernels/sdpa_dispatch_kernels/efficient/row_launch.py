"""Host side of the kernels that take one row for each program."""

import torch
from torch import Tensor

from ..call import Call, Gradients, Result, Wanted, is_prefix_of
from ..common.arguments import encode_unspecialized
from ..common.launcher import Launcher, Plan, Settings
from ..common.passes import BackwardPass, ForwardPass
from ..tiles import MAIN_DIM, Table, Tiles, ceil_div, for_one_row, for_pages, row_table
from .row_kernels import ScatteredGrads, row_forward, row_key_grad, row_query_grad

_STORED_BYTES = 2**28  # of partial dK and dV at a time, in deterministic mode


def goes_by_row(call: Call) -> bool:
    return call.key_indices is not None or call.query.shape[3] > MAIN_DIM


def _row_plan(launcher: Launcher, table: Table) -> Plan:
    config, tiles, kernels = Launcher.make_plan(launcher, table)
    if launcher.dim > MAIN_DIM:  # padded as a whole, it would take 1,024 channels
        tail = launcher.dim - MAIN_DIM
        padded = max(16, 1 << (tail - 1).bit_length())
        config = config._replace(dim=MAIN_DIM, padded_dim=MAIN_DIM, tail_dim=tail, padded_tail_dim=padded)
    mask_per_key = launcher.mask is not None and launcher.mask.strides[1:3] == (0, 0)
    fitted = Tiles(*(for_one_row(tile, launcher.heads // launcher.kv_heads) for tile in tiles))
    if launcher.page_size or launcher.key_indices:
        fitted = Tiles(*map(for_pages, fitted))
    return Plan(config._replace(pack_gqa=True, mask_per_key=mask_per_key), fitted, kernels)


class RowForward(ForwardPass):
    by_row = True

    def __init__(self, settings: Settings, call: Call, keep_stats: bool) -> None:
        self._values_are_keys = is_prefix_of(call.value, call.key)
        super().__init__(row_table(call.query.element_size()), row_forward, settings, call, keep_stats)

    def find_plan(self, table: Table, *facts: object) -> Plan:
        return super().find_plan(table, *facts, self._values_are_keys)

    def make_plan(self, table: Table) -> Plan:
        config, tiles, kernels = _row_plan(self, table)
        reuses_keys = self._values_are_keys and config.padded_value_dim == config.padded_dim
        return Plan(config._replace(values_are_keys=reuses_keys), tiles, kernels)


class RowBackward(BackwardPass):
    by_row = True

    def __init__(
        self,
        settings: Settings,
        call: Call,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Wanted,
    ) -> None:
        kernels = row_table(call.query.element_size()), row_query_grad, row_key_grad
        super().__init__(*kernels, settings, call, result, grad_out, grad_lse, wanted)
        kv_rows, group = self.batches * self.kv_heads * self.queries, self.heads // self.kv_heads
        _, query_tile, self.key_tile = self.plan.tiles
        self.query_grid = kv_rows * ceil_div(group, query_tile.rows), 1, 1
        self.programs, self.wanted, self.key_grads = kv_rows * ceil_div(group, self.key_tile.rows), wanted, []
        self.buffers[1:] = None, None

    def find_plan(self, table: Table, *facts: object) -> Plan:
        return super().find_plan(table, *facts, (self.heads // self.kv_heads - 1).bit_length())

    def make_plan(self, table: Table) -> Plan:
        return _row_plan(self, table)

    def run(self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        arguments = self.start(call, result, grad_out, grad_lse)
        gradients = self.input_grads(call, arguments, (), ())
        grads = [
            operand.new_zeros(operand.shape, dtype=torch.float32) if is_wanted else None
            for operand, is_wanted in ((call.key, self.wanted.key), (call.value, self.wanted.value))
        ]
        if self.wanted.key or self.wanted.value:
            self._add_key_grads(grad_out, arguments, grads)
        key, value = (None if grad is None else grad.to(grad_out.dtype) for grad in grads)
        return gradients._replace(key=key, value=value)

    def _add_key_grads(self, like: Tensor, arguments: tuple[object, ...], grads: list[Tensor | None]) -> None:
        """Many rows may list one key. Atomics sum their partials in a varying order, and `index_add_` in a
        fixed one."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        flags = {"needs_dk": self.wanted.key, "needs_dv": self.wanted.value}
        kernel = self.kernel(row_key_grad, self.key_tile, stores_partials=deterministic, **flags)
        if not deterministic:
            kernel(
                like.get_device(),
                (self.programs, 1, 1),
                *arguments,
                ScatteredGrads._make((*grads, None, *encode_unspecialized(0))),
            )
            return
        step = max(_STORED_BYTES // (4 * self.topk * (self.dim + self.value_dim)), 1)
        for first in range(0, self.programs, step):
            count = min(step, self.programs - first)
            targets = like.new_empty(count * self.topk, dtype=torch.int64)
            partials = [
                None if grad is None else grad.new_empty(len(targets), grad.shape[3]) for grad in grads
            ]
            kernel(
                like.get_device(),
                (count, 1, 1),
                *arguments,
                ScatteredGrads._make((*partials, targets, *encode_unspecialized(first))),
            )
            for grad, partial in zip(grads, partials, strict=True):
                if grad is not None and partial is not None:
                    grad.flatten(0, 2).index_add_(0, targets, partial)
