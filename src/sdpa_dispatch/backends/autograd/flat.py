"""A call as flat tensors and static arguments, which is what autograd and torch's operators can carry."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options, Packing

from ...core.functions import functions_of
from ...quantization import QuantizedTensor

# Gradients, and the flags that ask for them, come in this order. These lead the flat tensors.
DIFFERENTIABLE = ("query", "key", "value", "attn_mask", "sinks")


_FUNCTIONS = ("score_mod", "mask_mod", "block_mask")
# Any other field of a call is a tensor or None, so a new one needs nothing here.
_TENSOR_FIELDS = (
    *DIFFERENTIABLE,
    *(name for name in Call._fields if name not in (*DIFFERENTIABLE, *_FUNCTIONS, "options", "packing")),
)
_INNER_TENSORS = (
    "key_scales",
    "key_zero_points",
    "value_scales",
    "value_zero_points",
    "cu_seq_q",
    "cu_seq_k",
)

# The fixed tensors, with codes for a quantised key or value. The tensors that functions hold follow them.
Tensors: Any = namedtuple("Tensors", (*_TENSOR_FIELDS, *_INNER_TENSORS))  # type: ignore[misc]
FIXED_TENSORS = len(Tensors._fields)


class StaticArgs(NamedTuple):
    """A call without its tensors."""

    options: Options
    key_kind: str | None
    value_kind: str | None
    max_q: int
    max_k: int
    functions: tuple[tuple[str, Any], ...] = ()  # by field, with None for each tensor that they hold


def flatten(call: Call) -> tuple[tuple[Any, ...], StaticArgs]:
    query, key, value, *others = [getattr(call, name) for name in _TENSOR_FIELDS]
    key, key_scales, key_zero_points, key_kind = _parts(key)
    value, value_scales, value_zero_points, value_kind = _parts(value)
    cu_seq_q, cu_seq_k, max_q, max_k = call.packing or (None, None, 0, 0)
    inner = key_scales, key_zero_points, value_scales, value_zero_points, cu_seq_q, cu_seq_k
    held: list[Tensor] = []
    functions = [(name, each.with_tensors(held.append)) for name, each in functions_of(call).items()]
    static = StaticArgs(call.options, key_kind, value_kind, max_q, max_k, tuple(functions))
    return (query, key, value, *others, *inner, *held), static


def differentiable_indices(static: StaticArgs) -> list[int]:
    """Where `DIFFERENTIABLE` and the tensors that a `score_mod` has captured lie among the flat tensors."""
    score_mod = dict(static.functions).get("score_mod")
    captured = 0 if score_mod is None else len(score_mod.captured)
    return [*range(len(DIFFERENTIABLE)), *range(FIXED_TENSORS, FIXED_TENSORS + captured)]


def by_field(tensors: Sequence[Any]) -> Any:
    return Tensors(*tensors[:FIXED_TENSORS])


def unflatten(tensors: Sequence[Any], static: StaticArgs) -> Call:
    own, held = by_field(tensors), iter(tensors[FIXED_TENSORS:])
    fields = dict(zip(_TENSOR_FIELDS, own, strict=False))
    if static.key_kind is not None:
        fields["key"] = QuantizedTensor(own.key, own.key_scales, own.key_zero_points, kind=static.key_kind)
    if static.value_kind is not None:
        fields["value"] = QuantizedTensor(
            own.value, own.value_scales, own.value_zero_points, kind=static.value_kind
        )
    if own.cu_seq_q is not None:
        fields["packing"] = Packing(own.cu_seq_q, own.cu_seq_k, static.max_q, static.max_k)
    for name, function in static.functions:
        fields[name] = function.with_tensors(lambda _: next(held))
    return Call(**fields, options=static.options)


def map_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    tensors, static = flatten(call)
    return unflatten([None if each is None else change(each) for each in tensors], static)


def _parts(operand: Any) -> tuple[Any, ...]:
    if isinstance(operand, QuantizedTensor):
        return operand.data, operand.scales, operand.zero_points, operand.kind
    return operand, None, None, None
