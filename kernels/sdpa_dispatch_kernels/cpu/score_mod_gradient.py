"""Backward through a `score_mod`: the gradient of the scores before it, and of the tensors that it learns.

Any score may add to any entry of such a tensor. So a task adds up its own terms privately, in float64, and the tasks
then add those in a fixed order. The gradient has the same bits on any number of threads.
"""

import math
from collections.abc import Iterator

from .expression import Load, Scope
from .functions import scope_of
from .panels import Panel, Saved
from .problem import Problem, Sequence
from .rows import Rows
from .vector import ir
from .vector.ir import F64, I64, Number, Value, Variable, loop, when, where
from .vector.memory import Buffer, Pointer


def _max_terms(problem: Problem, sequence: Sequence) -> Value:
    """The scores of one task."""
    rows = ir.minimum(sequence.rows * problem.group, problem.tiling.backward_rows)
    keys = ir.minimum(sequence.keys, problem.left + problem.right + rows)
    keys = problem.integer("table_width") if problem.variant.has_key_indices else keys
    return ir.round_up(rows, problem.lanes) * keys


def _learned(problem: Problem, sequence: Sequence) -> Iterator[tuple[int, Load, Value, Value]]:
    """Each load of a learned tensor, with the entries of that tensor and the words that a task needs for it."""
    graph = problem.variant.score_mod
    for node in graph.learned_loads if graph else ():
        assert graph is not None
        load = Scope(problem, graph, problem.function_words("score_mod"), ()).load(node)
        entries = ir.as_value(math.prod(load.sizes))
        yield node, load, entries, ir.minimum(entries, 2 * _max_terms(problem, sequence))


def captured_sum_bytes(problem: Problem, sequence: Sequence) -> Number:
    return 8 * sum(words for *_, words in _learned(problem, sequence))


class _Sums:
    """A sum for each entry of a small tensor. For one larger than the task, a list of its terms and their entries."""

    def __init__(self, problem: Problem, load: Load, entries: Value, words: Value, memory: Pointer) -> None:
        self._total, self._entries, self._lanes = load.gradient.view(problem.acc_type), entries, problem.lanes
        self._is_dense, self._sums, self._places = (
            entries == words,
            memory.view(F64),
            memory.view(I64) + words // 2,
        )
        self._listed = Variable(0)
        for entry, count in self._dense_runs():
            self._sums[entry] = ir.constant(0, F64.times(count))

    def _dense_runs(self) -> Iterator[tuple[Value, int]]:
        entries = where(self._is_dense, self._entries, 0)
        in_vectors = entries - entries % self._lanes
        yield from ((entry, self._lanes) for entry in loop(0, in_vectors, self._lanes))
        yield from ((entry, 1) for entry in loop(in_vectors, entries))

    def add(self, places: Value, terms: Value) -> None:
        places, terms = ir.splat(places, self._lanes), terms.to(F64)
        with when(self._is_dense):
            for lane in range(self._lanes):
                self._sums[places.lane(lane)] += terms.lane(lane)
        with when(~self._is_dense):
            self._sums[self._listed.value], self._places[self._listed.value] = terms, places
            self._listed.value += self._lanes

    def finish(self) -> None:
        for entry, count in self._dense_runs():
            self._total[entry] = (self._sums + entry).load(count) + (self._total + entry).load(count)
        for term in loop(0, self._listed.value):
            self._total[self._places[term]] += self._sums[term]


class ScoreModGradient:
    def __init__(self, rows: Rows, memory: Pointer) -> None:
        graph = rows.problem.variant.score_mod
        assert graph is not None
        self._rows, self._gradient_of, self._sums = rows, dict(graph.gradients), {}
        self._of_score = next(
            (each for leaf, each in graph.gradients if graph.nodes[leaf].op == "score"), None
        )
        for node, load, entries, words in _learned(rows.problem, rows.sequence):
            self._sums[node] = _Sums(rows.problem, load, entries, words, memory)
            memory += 8 * words

    def differentiate(self, panel: Panel, grads: Buffer, saved: Saved) -> None:
        """Turns the gradient of the modified scores into that of the function's inputs."""
        rows, lanes, zero = self._rows, grads.lanes, ir.constant(0, self._rows.problem.vector)
        for column, row in panel.columns():
            of_rows = scope_of(rows, "score_mod", row, lanes, [*self._sums, *self._gradient_of.values()])
            is_real = ir.constants(range(lanes)) + row < rows.count  # The rest repeat the last row.
            # What does not depend on the key is summed in registers first.
            by_row = {node: Variable(zero.to(F64)) for node in self._sums if node in of_rows}
            for line in loop(*panel.lines):
                scope = of_rows.bound(
                    j=panel.tile.key(line),
                    score=saved.score_mod_inputs[line, column],
                    grad=grads[line, column],
                )
                # On a hidden score the derivative may be NaN, which a gradient of 0 would not cancel.
                is_visible = is_real & (saved.final_scores[line, column] != -math.inf)
                grad = zero if self._of_score is None else scope[self._of_score].to(zero.type)
                grads[line, column] = where(is_visible, grad, 0)
                for node, sums in self._sums.items():
                    terms = where(is_visible, scope[self._gradient_of[node]], 0)
                    if node in by_row:
                        by_row[node].value += terms
                    else:
                        sums.add(scope.flat_index(node), terms)
            for node, terms_by_row in by_row.items():
                self._sums[node].add(of_rows.flat_index(node), terms_by_row.value)

    def finish(self) -> None:
        for sums in self._sums.values():
            sums.finish()
