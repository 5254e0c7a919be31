"""Host side of the kernels that take one row for each program."""

import torch
from torch import Tensor

from ..call import Call, Gradients, Result, Wanted, is_prefix_of
from ..common.arguments import disguised
from ..common.launcher import Launcher, Plan, Settings
from ..common.passes import BackwardPass, ForwardPass
from ..tiles import MAIN_DIM, Table, Tiles, ceil_div, for_one_row, for_pages, row_table
from .row_kernels import Scattered, row_forward, row_key_grad, row_query_grad

_STORED_BYTES = 2**28  # of dK and dV at a time, in deterministic mode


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
    if launcher.page_size or launcher.listing:
        fitted = Tiles(*map(for_pages, fitted))
    return Plan(config._replace(packs_heads=True, mask_per_key=mask_per_key), fitted, kernels)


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
        lines, group = self.batches * self.kv_heads * self.queries, self.heads // self.kv_heads
        _, query_tile, self.key_tile = self.plan.tiles
        self.query_grid = lines * ceil_div(group, query_tile.rows), 1, 1
        self.programs, self.wanted, self.key_grads = lines * ceil_div(group, self.key_tile.rows), wanted, []
        self.buffers[1:] = None, None

    def find_plan(self, table: Table, *facts: object) -> Plan:
        return super().find_plan(table, *facts, (self.heads // self.kv_heads - 1).bit_length())

    def make_plan(self, table: Table) -> Plan:
        return _row_plan(self, table)

    def run(self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        arguments = self.start(call, result, grad_out, grad_lse)
        gradients = self.input_grads(call, arguments, (), ())
        totals = [
            operand.new_zeros(operand.shape, dtype=torch.float32) if is_wanted else None
            for operand, is_wanted in ((call.key, self.wanted.key), (call.value, self.wanted.value))
        ]
        if self.wanted.key or self.wanted.value:
            self._add_key_grads(grad_out, arguments, totals)
        key, value = (None if total is None else total.to(grad_out.dtype) for total in totals)
        return gradients._replace(key=key, value=value)

    def _add_key_grads(
        self, like: Tensor, arguments: tuple[object, ...], totals: list[Tensor | None]
    ) -> None:
        """Many rows list one key. Atomics add their terms in a varying order, and torch can do it in a fixed one."""
        is_ordered = torch.are_deterministic_algorithms_enabled()
        flags = {"wants_key_grad": self.wanted.key, "wants_value_grad": self.wanted.value}
        kernel = self.kernel(row_key_grad, self.key_tile, stores_terms=is_ordered, **flags)
        if not is_ordered:
            kernel(
                like.get_device(),
                (self.programs, 1, 1),
                *arguments,
                Scattered._make((*totals, None, *disguised(0))),
            )
            return
        step = max(_STORED_BYTES // (4 * self.places * (self.dim + self.value_dim)), 1)
        for first in range(0, self.programs, step):
            count = min(step, self.programs - first)
            targets = like.new_empty(count * self.places, dtype=torch.int64)
            terms = [
                None if total is None else total.new_empty(len(targets), total.shape[3]) for total in totals
            ]
            kernel(
                like.get_device(),
                (count, 1, 1),
                *arguments,
                Scattered._make((*terms, targets, *disguised(first))),
            )
            for total, own in zip(totals, terms, strict=True):
                if total is not None and own is not None:
                    total.flatten(0, 2).index_add_(0, targets, own)
