"""Sees the gradients that enter and leave one call. It adds nothing to autograd's graph, where one more node could
change the order in which a shared input's gradients are summed."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


class GradientPart(NamedTuple):
    """A backend made of several operations may hand an input its gradient in parts, which autograd adds up."""

    name: str
    gradient: Tensor | None
    is_last: bool
    upstream: dict[str, Tensor | None]  # what has arrived for each output


Listener = Callable[[GradientPart], None]


class GradientWatch:
    """It lasts for one backward pass. The graph holds it, and it holds no node."""

    def __init__(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor], listener: Listener) -> None:
        """All of these tensors require a gradient."""
        self._upstream: dict[str, Tensor | None] = {}
        self._listener: Listener | None = listener
        self._parts_to_come: Counter[str] = Counter()

        names: dict[tuple[Node, int], list[str]] = {}
        for name, tensor in inputs.items():
            names.setdefault(_edge_of(tensor), []).append(name)
        boundary, roots = {node for node, _ in names}, {name: _edge_of(x) for name, x in outputs.items()}
        inside = {name: set(_nodes_from(node, boundary)) for name, (node, _) in roots.items()}
        # Otherwise what reaches one output is in part the other's gradient.
        self.has_separate_outputs = not any(
            node in nodes and node is not roots[name][0]
            for node, _ in roots.values()
            for name, nodes in inside.items()
        )
        for name, (node, position) in roots.items():
            node.register_prehook(partial(self._entering, name, position))
        for node in set().union(*inside.values()):
            edges = enumerate(node.next_functions)
            # A tensor that was passed twice has one gradient, under both names.
            if leaving := {at: " and ".join(names[edge]) for at, edge in edges if edge in names}:
                self._parts_to_come.update(leaving.values())
                node.register_hook(partial(self._leaving, leaving))

    def _entering(self, name: str, position: int, gradients: tuple[Any, ...]) -> None:
        if self._listener is not None:
            self._upstream[name] = gradients[position]

    def _leaving(self, names: dict[int, str], gradients: tuple[Any, ...], _: Any) -> None:
        if self._listener is None:
            return
        for position, name in names.items():
            self._parts_to_come[name] -= 1
            self._listener(
                GradientPart(name, gradients[position], not self._parts_to_come[name], self._upstream)
            )
        if not +self._parts_to_come:
            # This lets go of every tensor, since a program may keep its graph for long.
            self._listener, self._upstream = None, {}


def _edge_of(tensor: Tensor) -> tuple[Node, int]:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _nodes_from(root: Node, boundary: set[Node]) -> Iterator[Node]:
    waiting, seen = [root], {*boundary, None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]  # type: ignore[misc]
