"""Lowers a program, and the backward pass that autograd derives from it, to the graph that the CPU kernels emit."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.cpu.graph import (
    COMPARISONS,
    DTYPES,
    MAX_NARROW,
    MAX_NODES,
    OPERATIONS,
    Fused,
    Graph,
    Node,
)

from .. import _compat
from ..errors import dtype_name
from .program import ARGUMENT, CAST, CONSTANT, DETACH, LOOKUP, Program, Ref, Step, pruned, short_name, to_text
from .replay import Replay
from .tracing import transcribe
from .transcript import Transcript

# On a single element these change nothing.
_IDENTITIES = (DETACH, "view", "_unsafe_view", "unsqueeze", "squeeze", "expand", "select", "t", "permute")
_RENAMED = {
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "not",
    "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right",
    "__lshift__": "shift_left",
    "__rshift__": "shift_right",
    "sgn": "sign",
}
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_ROUNDED_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")
_REWRITTEN = (CAST, "rsub", "reciprocal", "rsqrt", "isnan", "masked_fill", "clamp", "clamp_min", "clamp_max")
_KNOWN = {*OPERATIONS, *_IDENTITIES, *_RENAMED, *_LOGICAL, *_REWRITTEN, "clone", "_to_copy", "scalar_tensor"}
_MAX_MULTIPLIED_POWER = 16


class _LackingError(Exception):
    """Names what the kernels cannot compute."""


@functools.lru_cache(maxsize=1024)
def fused(program: Program, learned: tuple[bool, ...] | None = None) -> Fused | str:
    """Or else what the kernels lack. `learned` asks for gradients: the score's, and those of these tensors."""
    try:
        for step in program.steps:
            if step.operands and any(math.prod(program.steps[each].shape) != 1 for each in step.operands):
                raise _LackingError(f"{step.name} on more than one element")
        needs_retrace = learned is not None or not all(
            step.name in (ARGUMENT, CONSTANT, LOOKUP, *_KNOWN) for step in program.steps[: program.result + 1]
        )
        if not needs_retrace:
            return _Lowering(program, program.result + 1, ()).fused(None)
        joint, numbers = _retraced(program, learned)
        return _Lowering(joint, len(joint.steps), numbers).fused(joint.gradients)
    except _LackingError as error:
        return str(error)


class _Retrace(Replay):
    def __init__(
        self, program: Program, arguments: Any, transcript: Transcript, learned: Sequence[bool]
    ) -> None:
        super().__init__(program, arguments)
        self._transcript, self._learned = transcript, learned

    def look_up(self, step: Step, indices: list[Any]) -> Tensor:
        is_learned = bool(self._learned) and self._learned[step.args[0]]
        return self._transcript.look_up(step.args[0], indices, step.dtype, step.shape, is_learned)


def _retraced(program: Program, learned: tuple[bool, ...] | None) -> tuple[Program, tuple[int, ...]]:
    """With torch's own decompositions and derivatives. Also returns the old number of each captured tensor."""

    def decomposition_for(op: Any) -> Any:
        return None if short_name(op) in _KNOWN else _compat.decomposition_for(op)

    def source(*probes: Tensor) -> Tensor:
        arguments = dict(zip(("score", "b", "h", "i", "j")[-len(probes) :], probes, strict=True))
        return _Retrace(program, arguments, transcript, learned or ()).run()

    has_backward = learned is not None
    with (
        _compat.disable_tracing(False),
        torch.inference_mode(False),
        _compat.autograd_inside_operator() if has_backward else torch.no_grad(),
        _compat.without_autocast(),
    ):
        transcript = Transcript(decomposition_for)
        try:
            found = transcribe(transcript, program.role, source, program.score_dtype, None, has_backward)
        except (RuntimeError, ValueError) as error:
            # torch has no derivative, and will say so if backward runs; or its decomposition reads a value.
            raise _LackingError(f"a step that torch cannot take apart ({error})") from error
    return pruned(to_text(program.role, program.name, transcript.steps, *found))


class _Lowering:
    """Python numbers become arguments of the kernel, so that a new one compiles nothing."""

    def __init__(self, program: Program, count: int, tensor_numbers: Sequence[int]) -> None:
        self._program, self._tensor_numbers = program, tensor_numbers
        self._nodes: list[Node] = []
        self._numbers: list[Any] = []
        self._node_of: list[int] = []
        for step in program.steps[:count]:
            if math.prod(step.shape) != 1 or step.dtype is None:
                raise _LackingError(f"{step.name} of more than one element")
            self._node_of.append(self._lower(step))

    def fused(self, gradients: Sequence[tuple[int, int]] | None) -> Fused:
        pairs = tuple((self._node_of[leaf], self._node_of[gradient]) for leaf, gradient in gradients or ())
        return Fused(
            Graph(tuple(self._nodes), self._node_of[self._program.result], pairs), tuple(self._numbers)
        )

    def _add(self, op: str, dtype: torch.dtype, *operands: int, detail: Any = None) -> int:
        if dtype not in DTYPES:
            raise _LackingError(dtype_name(dtype))
        if len(self._nodes) == MAX_NODES:
            raise _LackingError(f"more than {MAX_NODES} operations")
        self._nodes.append(Node(op, dtype, operands, detail))
        return len(self._nodes) - 1

    def _operand(self, value: Any, dtype: torch.dtype) -> int:
        if isinstance(value, Ref):
            return self._cast(self._node_of[value.step], dtype)
        while isinstance(value, list):
            (value,) = value
        kind = torch.float64 if dtype.is_floating_point or isinstance(value, float) else torch.int64
        is_narrow = kind == torch.int64 and abs(value) <= MAX_NARROW
        self._numbers.append(float(value) if kind == torch.float64 else (int(value) + 2**63) % 2**64 - 2**63)
        return self._cast(self._add("number", kind, detail=(len(self._numbers) - 1, is_narrow)), dtype)

    def _cast(self, node: int, dtype: torch.dtype) -> int:
        return node if self._nodes[node].dtype == dtype else self._add("cast", dtype, node)

    def _apply(self, op: str, dtype: torch.dtype, *values: Any) -> int:
        return self._of_nodes(op, dtype, *(self._operand(each, dtype) for each in values))

    def _of_nodes(self, op: str, dtype: torch.dtype, *nodes: int) -> int:
        op = _ON_BOOLS.get(op, op) if dtype == torch.bool else op
        kind = "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"
        if kind not in OPERATIONS.get(op, ()):
            raise _LackingError(f"{op} of {dtype_name(dtype)}" if op in OPERATIONS else op)
        return self._add(op, torch.bool if op in COMPARISONS else dtype, *nodes)

    def _lower(self, step: Step) -> int:
        name, args, dtype = _RENAMED.get(step.name, step.name), step.args, step.dtype
        if name == ARGUMENT:
            return self._add(args[0], dtype)
        if name == LOOKUP:
            number = self._tensor_numbers[args[0]] if self._tensor_numbers else args[0]
            indices = [self._operand(each, torch.int64) for each in (*args[1:], *[0] * len(step.shape))]
            return self._add("load", dtype, *indices, detail=number)
        if name in (CONSTANT, CAST, *_IDENTITIES) and not any(isinstance(x, torch.dtype) for x in args):
            return self._operand(args[0], dtype)
        if name in _LOGICAL:
            return self._apply(name.removeprefix("logical_"), torch.bool, *args)
        if name in (*COMPARISONS, "isnan"):
            return self._compare(name, *args)
        if name in ("where", "masked_fill"):
            condition, *choices = args if name == "where" else (args[1], args[2], args[0])
            nodes = [self._operand(each, dtype) for each in choices]
            return self._add("where", dtype, self._operand(condition, torch.bool), *nodes)
        if name in ("add", "sub", "rsub"):
            return self._sum(name, dtype, *args, **step.kwargs)
        if name == "div":
            return self._apply(_ROUNDED_DIVISIONS[step.kwargs.get("rounding_mode")], dtype, *args)
        if name in ("clamp", "clamp_min", "clamp_max"):
            return self._clamp(dtype, args[0], *[None] * (name == "clamp_max"), *args[1:])
        if name == "pow" and not isinstance(args[1], Ref):
            return self._power(dtype, *args)
        if name in ("reciprocal", "rsqrt"):
            return self._power(dtype, args[0], -1 if name == "reciprocal" else -0.5)
        if step.kwargs:
            raise _LackingError(f"{name} with {', '.join(step.kwargs)}")
        if name in ("floor", "ceil", "round", "trunc") and not dtype.is_floating_point:
            return self._operand(args[0], dtype)
        if name not in OPERATIONS:
            raise _LackingError(name)
        return self._apply(name, dtype, *args)

    def _compare(self, name: str, first: Ref, second: Any = None) -> int:
        dtype = self._program.steps[first.step].dtype
        if name == "isnan":
            return self._apply("ne", dtype, first, first)
        return self._apply(name, torch.uint8 if dtype == torch.bool else dtype, first, second)

    def _sum(self, name: str, dtype: torch.dtype, first: Any, second: Any, alpha: Any = 1) -> int:
        first, second = (second, first) if name == "rsub" else (first, second)
        term = self._operand(second, dtype) if alpha == 1 else self._apply("mul", dtype, second, alpha)
        return self._of_nodes("add" if name == "add" else "sub", dtype, self._operand(first, dtype), term)

    def _clamp(self, dtype: torch.dtype, value: Ref, low: Any = None, high: Any = None) -> int:
        node = self._operand(value, dtype)
        for op, bound in (("maximum", low), ("minimum", high)):
            node = node if bound is None else self._of_nodes(op, dtype, node, self._operand(bound, dtype))
        return node

    def _power(self, dtype: torch.dtype, base: Any, exponent: float) -> int:
        """A small whole power multiplies, which is far quicker than a logarithm."""
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        node = self._operand(base, wide)
        if abs(exponent) == 0.5:
            power = self._of_nodes("sqrt", wide, node)
        elif 0 < abs(exponent) <= _MAX_MULTIPLIED_POWER and exponent == int(exponent):
            power = node
            for _ in range(int(abs(exponent)) - 1):
                power = self._of_nodes("mul", wide, power, node)
        elif exponent == 0:
            return self._operand(1, dtype)
        else:
            return self._apply("pow", dtype, base, exponent)
        if exponent < 0:
            power = self._of_nodes("div", wide, self._operand(1, wide), power)
        return self._cast(power, dtype)
