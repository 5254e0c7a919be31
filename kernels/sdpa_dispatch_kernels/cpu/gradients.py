"""The gradients that several blocks of rows add to: those of the keys, the values and the mask."""

import functools
import operator

from .keys import SPARE_LINES, Tile
from .microkernel import height_for, product
from .panels import Panel, allocate_lines
from .problem import Problem, Sequence, Span
from .rows import Rows
from .schedule import FINISHED
from .variant import PANEL_VECTORS, TILE_KEYS
from .vector import formats, ir, lanes
from .vector.ir import Number, Value, loop, when, where
from .vector.memory import Buffer, Pointer, Scratch


def sum_bytes(problem: Problem, sequence: Sequence, dim: int) -> Number:
    """A gradient in half precision is added up in float32, one KV head at a time."""
    return 0 if problem.dtype == problem.acc_dtype else sequence.keys * (4 * dim)


class KeyGradient:
    """dK or dV of one KV head. A block accumulates its part of a tile privately, then adds it in block order."""

    def __init__(self, rows: Rows, scratch: Scratch, name: str, dim: int, slot: Pointer) -> None:
        problem, sequence = rows.problem, rows.sequence
        self._problem, self._sequence, self._dim = problem, sequence, dim
        view = problem.tensor(name)
        self._is_wanted = view.is_given
        self._result, self._result_stride = (
            view.at(sequence.batch, rows.kv_head, sequence.first_key),
            view.strides[2],
        )
        self._is_in_place = problem.dtype == problem.acc_dtype
        self._sums = self._result if self._is_in_place else slot.view(problem.acc_type)
        self._sum_stride = self._result_stride if self._is_in_place else dim
        self._tile = allocate_lines(rows, scratch, TILE_KEYS + SPARE_LINES, dim)

    def _zero(self, first: Pointer, stride: Number, keys: Span) -> None:
        for key in loop(*keys):
            for channel, count in ir.chunks(self._dim, self._problem.lanes, unroll=4):
                (first + key * stride)[channel] = ir.constant(0, first.element.times(count))

    def clear(self) -> None:
        with when(self._is_wanted):
            self._zero(self._sums, self._sum_stride, Span(0, self._sequence.keys))
            self._zero(
                self._result, self._result_stride, Span(self._sequence.keys, self._sequence.stored_keys)
            )

    def start_tile(self, lines: Span) -> None:
        self._tile.fill(*lines, self._dim, 0)

    def add_panel(self, panel: Panel, lhs: Buffer, rows: Buffer) -> None:
        """tile[key, :] += lhs[key, :] . rows"""
        size, rows = self._problem.lanes, rows.at(panel.span.start, 0)
        with when(self._is_wanted), ir.outlined():
            # The matmul takes a few keys at a time, and those past the end must add nothing.
            lhs.fill(panel.lines.stop, panel.lines.stop + SPARE_LINES, lhs.stride, 0)
            for first_vector, width in ir.chunks(ir.ceil_div(self._dim, size), PANEL_VECTORS):
                for first in loop(*panel.lines, height_for(width)):
                    lhs_rows, into = lhs.at(first, 0), self._tile.at(first, first_vector * size)
                    for line, column, dot in product(
                        self._problem.vector,
                        (height_for(width), width),
                        Span(0, panel.span.length),
                        lhs_rows.scalar,
                        lambda row, column: rows[row, (first_vector + column) * size],
                    ):
                        into[line, column * size] += dot

    def add_tile(self, tile: Tile, lines: Span) -> None:
        with when(self._is_wanted):
            for line in loop(*lines):
                sums = self._sums + tile.key(line) * self._sum_stride
                for channel, count in ir.chunks(self._dim, self._problem.lanes, unroll=4):
                    sums[channel] = (sums + channel).load(count) + self._tile.pointer(line, channel).load(
                        count
                    )

    def finish(self) -> None:
        if self._is_in_place:
            return
        problem = self._problem
        with when(self._is_wanted):
            for key in loop(0, self._sequence.keys):
                sums, result = self._sums + key * self._sum_stride, self._result + key * self._result_stride
                for channel, count in ir.chunks(self._dim, problem.lanes, unroll=4):
                    total = formats.read(sums + channel, problem.acc_dtype, count, problem.lanes)
                    formats.write(result + channel, problem.dtype, count, total)


def shares_mask_gradient(problem: Problem) -> Number:
    """Whether different batches or KV heads add to the same entries."""
    if not problem.variant.has_mask_grad:
        return False
    by_batch, by_head, _, _ = problem.tensor("grad_mask").strides
    return ((by_batch == 0) & (problem.batches > 1)) | ((by_head == 0) & (problem.kv_heads > 1))


class MaskGradient:
    """dS, added to a contiguous tensor of zeros in the mask's shape."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int) -> None:
        self._rows, self._view = rows, rows.problem.tensor("grad_mask", rows.problem.acc_dtype)
        self._by_row = scratch.allocate(rows.problem.acc_type, TILE_KEYS, capacity)

    def stage(self, stage: Value) -> Value:
        """If all keys add to one entry, a block has to wait until the previous block has finished."""
        return where(self._view.strides[3] == 0, FINISHED - 1, stage)

    def start_tile(self, lines: Span) -> None:
        self._by_row.fill(0, self._rows.count, TILE_KEYS, 0)

    def add_panel(self, panel: Panel, ds: Buffer) -> None:
        (start, stop), size = panel.lines, ds.lanes
        ds.fill(start - start % size, start, ds.stride, 0)
        ds.fill(stop, ir.round_up(stop, size), ds.stride, 0)
        for column, row in panel.columns():
            lanes.transpose_back(self._by_row.at(row, 0), ds.at(0, column), start, stop)

    def add_tile(self, tile: Tile, lines: Span) -> None:
        """Sums what goes to one entry first. Added one by one, thousands of terms would lose digits."""
        rows, by_row, size = self._rows, self._by_row, self._by_row.lanes
        _, head_stride, row_stride, key_stride = self._view.strides
        distinct = where(row_stride == 0, where(head_stride == 0, 1, rows.problem.group), rows.count)
        for row in loop(distinct, rows.count):
            for line in by_row.columns(TILE_KEYS):
                by_row[row % distinct, line] += by_row[row, line]
        in_vectors = lines.length - lines.length % size if tile.indices is None else 0
        for row in loop(0, ir.minimum(distinct, rows.count)):
            sums = rows.of(self._view, row)
            with when(key_stride == 0):
                total = functools.reduce(
                    operator.add, (by_row[row, line] for line in range(0, TILE_KEYS, size))
                )
                sums[0] += lanes.reduced([total]).lane(0)
            with when(key_stride != 0):
                for line in loop(lines.start, lines.start + in_vectors, size):
                    sums[tile.key(line)] = (sums + tile.key(line)).load(size) + by_row[row, line]
                for line in loop(lines.start + in_vectors, lines.stop):
                    sums[tile.key(line)] += by_row.scalar(row, line)
