"""A call's `score_mod`, `mask_mod` and `BlockMask` on the rows of a task.

A function that fails on a score, by an index or a divisor, goes on with a harmless value. The launch reports it if
no other rule hides that score.
"""

import functools
import math
import operator
from collections.abc import Iterator

import torch

from ..call import FULL, HIDDEN
from .expression import Scope
from .graph import Graph
from .keys import SPARE_LINES, Tile
from .problem import Span
from .rows import Rows
from .variant import TILE_KEYS
from .vector import ir
from .vector.arithmetic import any_lane, divide, lane_bits
from .vector.ir import BOOL, I16, I64, Number, Value, Variable, loop, when, where
from .vector.memory import Buffer, Scratch


def scope_of(rows: Rows, role: str, row: Number, lanes: int, targets: list[int] | None = None) -> Scope:
    """What a function computes for these rows, whatever the key."""
    problem, graph = rows.problem, getattr(rows.problem.variant, role)
    heads, positions = (each.pointer(row).load(lanes) for each in (rows.heads, rows.positions))
    scope = Scope(
        problem, graph, problem.function_words(role), [graph.result] if targets is None else targets
    )
    return scope.bound(
        b=rows.sequence.number, h=heads, i=positions - rows.sequence.q_offset.to(positions.type)
    )


def report(rows: Rows, is_fault: Value) -> None:
    with when(any_lane(is_fault)):
        rows.problem.tensor("fault", torch.uint8).first[0] = 1


def modified(rows: Rows, scope: Scope, keys: Value, scores: Value) -> tuple[Value, Value | None]:
    """The scores after `score_mod`, and where it has failed."""
    graph = rows.problem.variant.score_mod
    assert graph is not None
    scope, lanes = scope.bound(j=keys, score=scores), scores.type.lanes
    result = ir.splat(scope[graph.result].to(scores.type), lanes)
    if scope.fault is None:
        return result, None
    return where(scope.fault, 0, result), ir.splat(scope.fault, lanes)


class RowFlags:
    """A flag for each score of a tile. An int16 has those of one vector of rows, for one key."""

    def __init__(self, rows: Rows, scratch: Scratch, capacity: int) -> None:
        self._lanes = lanes = rows.problem.lanes
        self.planes = scratch.allocate(I16, TILE_KEYS + 2 * SPARE_LINES, ir.ceil_div(capacity, lanes))

    def set(self, plane: Number, line: Number, flags: Value) -> Value:
        """Returns their bits."""
        self.planes[plane, line] = bits = lane_bits(ir.splat(flags, self._lanes)).to(I16, is_signed=False)
        return bits

    def fill(self, plane: Number, lines: Span, is_set: bool) -> None:
        """It may run on past the last line."""
        for line in loop(*lines, self._lanes):
            self.planes[plane, line] = is_set * (2**self._lanes - 1)

    def along_rows(self, line: Number) -> Value:
        """Of the first vector of rows."""
        bits = ir.splat(self.planes.scalar(line).to(ir.I32), self._lanes)
        return bits & ir.constants(1 << lane for lane in range(self._lanes)) != 0

    def along_keys(self, row: Value, line: Number) -> Value:
        return (self.planes[row // self._lanes, line].to(ir.I32) >> row % self._lanes) & 1 != 0


class MaskFunctions:
    def __init__(self, rows: Rows, scratch: Scratch, capacity: int) -> None:
        """For at most `capacity` rows at a time."""
        self._rows, self._problem, variant = rows, rows.problem, rows.problem.variant
        self._graphs: dict[str, Graph] = {
            role: graph for role in ("mask_mod", "block_mask") if (graph := getattr(variant, role))
        }
        self.allowed, self.faults = (RowFlags(rows, scratch, capacity) for _ in range(2))

    @property
    def reads_head(self) -> Value:
        """Whether heads may differ in what they see."""
        by_state = self._problem.tensor("block_states").strides[1] != 0
        return by_state | any(graph.reads("h") for graph in self._graphs.values())

    def evaluate(self, span: Span, tile: Tile) -> Value:
        """Fills in `allowed` and `faults`, from the span's first row. Returns whether there is a fault."""
        failed, lanes = Variable(ir.constant(0, I16)), self._problem.lanes
        for row in loop(*span, lanes):
            plane = (row - span.start) // lanes
            for lines, states in self._runs(row, tile):
                needs_functions: Number = True
                if states is not None:
                    is_hidden = ~any_lane(states != HIDDEN)
                    is_full = ~any_lane(states != FULL) & ("mask_mod" not in self._graphs)
                    needs_functions = ~(is_hidden | is_full)
                    for is_uniform, is_allowed in ((is_hidden, False), (is_full, True)):
                        with when(is_uniform):
                            self.allowed.fill(plane, lines, is_allowed)
                            self.faults.fill(plane, lines, False)
                with when(needs_functions):
                    scopes = {role: scope_of(self._rows, role, row, lanes) for role in self._graphs}
                    for line in loop(*lines):
                        allowed, is_fault = self._ask(scopes, tile.key(line), states)
                        self.allowed.set(plane, line, allowed)
                        failed.value |= self.faults.set(plane, line, is_fault)
        return failed.value != 0

    def _ask(self, scopes: dict[str, Scope], key: Value, states: Value | None) -> tuple[Value, Value]:
        answers, faults = [], [ir.constant(0, BOOL.times(self._problem.lanes))]
        for role, of_rows in scopes.items():
            scope = of_rows.bound(j=key)
            answer, fault = scope[self._graphs[role].result], scope.fault
            answer = answer if fault is None else answer | fault
            if role == "block_mask":
                assert states is not None
                answer = (states == FULL) | (answer & (states != HIDDEN))
                fault = None if fault is None else fault & (states != FULL)
            answers.append(answer)
            faults += [] if fault is None else [fault]
        allowed = functools.reduce(operator.and_, answers)
        return allowed, functools.reduce(operator.or_, faults) & allowed

    def _runs(self, row: Number, tile: Tile) -> Iterator[tuple[Span, Value | None]]:
        """The lines that lie in one block of a `BlockMask`, with that block's state for each row."""
        if "block_mask" not in self._graphs:
            yield tile.lines, None
            return
        problem, rows, line = self._problem, self._rows, Variable(tile.lines.start)
        view, width = problem.tensor("block_states", torch.int8), problem.integer("block_width")
        tokens = rows.positions[row] - rows.sequence.q_offset.to(ir.I32)
        block_rows, _ = divide(tokens, problem.integer("block_height").to(ir.I32), rounds_down=False)
        offsets = rows.heads[row].to(I64) * view.strides[1] + block_rows.to(I64) * view.strides[2]
        with ir.while_loop(lambda: line.value < tile.lines.stop):
            key, start = tile.key(line.value), line.value
            length = width - key % width if tile.indices is None else 1
            line.value = stop = ir.minimum(start + length, tile.lines.stop)
            yield Span(start, stop), view.at(rows.sequence.number, 0, 0, key // width).gather(offsets)

    def hide(self, scores: Buffer, row: Number, tile: Tile) -> None:
        """For one vector of rows, after every other rule."""
        has_fault = self.evaluate(Span(row, row + 1), tile)
        for line in loop(*tile.lines):
            scores[line, 0] = where(self.allowed.along_rows(line), scores[line, 0], -math.inf)
        with when(has_fault):
            report_visible(self._rows, self.faults, scores, tile.lines)


def report_visible(rows: Rows, faults: RowFlags, scores: Buffer, lines: Span) -> None:
    for line in loop(*lines):
        report(rows, faults.along_rows(line) & (scores[line, 0] != -math.inf))
