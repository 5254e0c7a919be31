"""A `score_mod` or a `mask_mod` as the kernels take it: typed operations on scalars."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

MAX_NODES = 1024  # A kernel with more would take too long to compile.
MAX_NARROW = 2**28  # Sums of a few indices and such numbers fit in an int32, which is twice as quick.
INPUTS = ("score", "grad", "b", "h", "i", "j")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def _on(kinds: str, names: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(names.split(), tuple(kinds.split()))


# By torch's names and with its meanings, and the kinds of dtype that each takes.
OPERATIONS = (
    _on("float int", "add sub mul neg abs sign pow maximum minimum eq ne lt le gt ge")
    | _on("float", "div sqrt exp exp2 expm1 log log2 log10 log1p tanh sigmoid floor ceil round trunc")
    | _on("int", "floor_divide trunc_divide remainder fmod shift_left shift_right")
    | _on("int bool", "and or xor not")
    | _on("float int bool", "where")
)


class Node(NamedTuple):
    """One of `INPUTS` or `OPERATIONS`, or "cast", "number" or "load". Operands come earlier, and share a dtype."""

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...]  # of a load, an int64 index for each dimension
    # Of a load, which captured tensor. Of a number, which one, and whether it is at most `MAX_NARROW`.
    detail: Any = None


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    result: int
    gradients: tuple[tuple[int, int], ...] = ()  # pairs of the score or a load, and its gradient

    @property
    def loads(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.op == "load"]

    @property
    def learned_loads(self) -> list[int]:
        return [leaf for leaf, _ in self.gradients if self.nodes[leaf].op == "load"]

    def reads(self, name: str) -> bool:
        return any(node.op == name for node in self.nodes)


class Fused(NamedTuple):
    graph: Graph  # selects the compiled kernel
    numbers: tuple[Any, ...]  # its arguments: an int or a float each


class Function(Protocol):
    captured: Sequence[Tensor]

    def fused(self, learned: tuple[bool, ...] | None = None) -> Fused:
        """With `learned`, the graph also has the gradients of the score and of these captured tensors."""

    @staticmethod
    def failure(suspects: Sequence[Any]) -> Exception:
        """What to raise when one of these has failed on a visible score."""
