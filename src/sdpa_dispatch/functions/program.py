"""A function of scalars as a list of typed ATen steps. Its JSON is a stored format: exported programs hold it."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..errors import InvalidArgumentError

VERSION = 1
INDICES = ("b", "h", "i", "j")

# The steps that are no operator, and their arguments.
ARGUMENT = "argument"  # "score", one of `INDICES`, or "grad": the gradient of the result
LOOKUP = "lookup"  # the number of a captured tensor, then an index for each of its leading dimensions
CONSTANT = "constant"  # a number, or nested lists of them
CAST = "cast"
DETACH = "detach"
OUTPUT = "output"  # a step that returns several tensors, and which of them

DIVISIONS = ("div", "floor_divide", "remainder", "fmod")  # they raise on an integer divisor of 0
# Pointwise, though some releases of torch do not tag them so.
_ALSO_POINTWISE = ("floor_divide", "masked_fill", "__lshift__", "__rshift__")


@dataclass(frozen=True)
class Ref:
    """The value of an earlier step."""

    step: int


class Step(NamedTuple):
    op: Any  # an operator's overload, or one of the names above
    name: str  # "add" for `aten.add.Tensor`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: Any  # None if it returns several tensors
    shape: tuple[int, ...]
    operands: tuple[int, ...]  # the steps that its arguments refer to
    is_pointwise: bool  # on scalars, so that whole tensors give what each of their elements would
    reads: frozenset[str]  # the arguments of the function that it depends on


@dataclass(frozen=True, eq=False)
class Program:
    """Equal programs are one object. The operands of a pointwise step are already cast to one dtype."""

    text: str
    role: str  # "score_mod" or "mask_mod"
    name: str
    steps: tuple[Step, ...]
    result: int
    # Pairs of the score or a lookup, and the step after `result` that is its gradient. A call holds them only where
    # differentiating the other steps would give something else, as with an `autograd.Function` or a hook.
    gradients: tuple[tuple[int, int], ...] | None

    def __str__(self) -> str:
        return f"{self.role} {self.name}"

    @cached_property
    def lookups(self) -> tuple[int, ...]:
        """The captured tensor that each lookup of the forward pass reads."""
        return tuple(step.args[0] for step in self.steps[: self.result + 1] if step.op == LOOKUP)

    @cached_property
    def score_dtype(self) -> torch.dtype:
        return next((step.dtype for step in self.steps if step.args == ("score",)), torch.float32)

    @cached_property
    def captured_count(self) -> int:
        return len({step.args[0] for step in self.steps if step.op == LOOKUP})

    @property
    def may_give_infinity(self) -> bool:
        """By a constant or a logarithm. A table's entry may be infinite too, but has a finite derivative."""
        return "Infinity" in self.text or "aten.log" in self.text.replace("aten.logical", "")

    @cached_property
    def has_vector_steps(self) -> bool:
        return any(step.shape or step.dtype is None for step in self.steps)


def short_name(op: Any) -> str:
    """A custom operator keeps its namespace, since it need not mean what torch's of that name does."""
    name = op.overloadpacket.__name__
    return name if op.namespace in ("aten", "prims") else f"{op.namespace}::{name}"


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or short_name(op) in _ALSO_POINTWISE


def mapped(kind: Any, change: Callable[[Any], Any], holder: Any) -> Any:
    """A tenth of the time that torch's pytrees take, which every step of every call would pay."""
    if isinstance(holder, kind):
        return change(holder)
    if isinstance(holder, (tuple, list)):
        return (list if isinstance(holder, list) else tuple)([mapped(kind, change, each) for each in holder])
    if isinstance(holder, dict):
        return {name: mapped(kind, change, each) for name, each in holder.items()}
    return holder


def leaves(kind: Any, holder: Any) -> Iterator[Any]:
    if isinstance(holder, kind):
        yield holder
    elif isinstance(holder, (tuple, list, dict)):
        for each in holder.values() if isinstance(holder, dict) else holder:
            yield from leaves(kind, each)


def to_text(role: str, name: str, steps: list[Any], result: int, gradients: Any) -> str:
    """A step is its operator, arguments, keywords, dtype and shape."""
    return _to_json([VERSION, role, name, steps, result, gradients])


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, Ref):
        return {"$step": value.step}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    raise TypeError(f"it passes a {type(value).__name__} to an operator")


def _decode(fields: dict[str, Any]) -> Any:
    if "$step" in fields:
        return Ref(fields["$step"])
    return getattr(torch, fields["$dtype"]) if "$dtype" in fields else fields


_to_json = json.JSONEncoder(default=_encode, separators=(",", ":"), check_circular=False).encode


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    version, *fields = json.loads(text, object_hook=_decode)
    if version != VERSION:
        raise InvalidArgumentError(f"this function was stored in format {version}, and {VERSION} can be read")
    role, name, stored, result, gradients = fields
    steps: list[Step] = []
    for op, args, kwargs, dtype, shape in stored:
        operands = tuple(ref.step for ref in leaves(Ref, (args, kwargs)))
        reads = frozenset(args if op == ARGUMENT else ()).union(*(steps[each].reads for each in operands))
        own_name, pointwise = op, op in (CAST, DETACH)
        if "." in op:
            op = functools.reduce(getattr, op.split("."), torch.ops)
            own_name = short_name(op)
            pointwise = is_pointwise(op) and dtype is not None and not shape
        steps.append(Step(op, own_name, tuple(args), kwargs, dtype, tuple(shape), operands, pointwise, reads))
    return Program(text, role, name, tuple(steps), result, gradients and tuple(map(tuple, gradients)))


@functools.lru_cache(maxsize=1024)
def pruned(text: str) -> tuple[Program, tuple[int, ...]]:
    """The program without the steps that nothing uses, and which of the captured tensors it still reads."""
    whole = parse(text)
    live = {whole.result, *(step for pair in whole.gradients or () for step in pair)}
    for index in reversed(range(len(whole.steps))):
        if index in live:
            live.update(whole.steps[index].operands)
    place = {old: new for new, old in enumerate(sorted(live))}
    kept = tuple(dict.fromkeys(step.args[0] for old in place if (step := whole.steps[old]).op == LOOKUP))
    steps = []
    for old in place:
        step = whole.steps[old]
        args, kwargs = mapped(Ref, lambda ref: Ref(place[ref.step]), (step.args, step.kwargs))
        args = (kept.index(args[0]), *args[1:]) if step.op == LOOKUP else args
        steps.append((str(step.op), args, kwargs, step.dtype, step.shape))
    gradients = whole.gradients and [(place[leaf], place[gradient]) for leaf, gradient in whole.gradients]
    return parse(to_text(whole.role, whole.name, steps, place[whole.result], gradients)), kept
