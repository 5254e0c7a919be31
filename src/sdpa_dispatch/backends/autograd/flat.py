"""A call as flat tensors and a frame, which is what autograd and torch's operators can carry."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options, Packing

from ...core.functions import functions_of
from ...quantization import QuantizedTensor

# Gradients, and the flags that ask for them, come in this order. These lead the flat tensors.
DIFFERENTIABLE = ("query", "key", "value", "attn_mask", "sinks")


class Tensors(NamedTuple):
    """The flat tensors that every call has a place for. Those that its functions hold follow them."""

    query: Any
    key: Any  # the codes, if it is quantised
    value: Any
    attn_mask: Any
    sinks: Any
    seqused_k: Any
    alibi_slopes: Any
    key_scales: Any
    key_zero_points: Any
    value_scales: Any
    value_zero_points: Any
    cu_seq_q: Any
    cu_seq_k: Any
    block_table: Any
    key_indices: Any
    seed: Any


PLACES = len(Tensors._fields)


class Frame(NamedTuple):
    """A call without its tensors."""

    options: Options
    key_kind: str | None
    value_kind: str | None
    max_q: int
    max_k: int
    functions: tuple[tuple[str, Any], ...] = ()  # by field, with None for each tensor that they hold


def split(call: Call) -> tuple[tuple[Any, ...], Frame]:
    key, key_scales, key_zero_points, key_kind = _parts(call.key)
    value, value_scales, value_zero_points, value_kind = _parts(call.value)
    packing = call.packing
    tensors = Tensors(
        query=call.query,
        key=key,
        value=value,
        attn_mask=call.attn_mask,
        sinks=call.sinks,
        seqused_k=call.seqused_k,
        alibi_slopes=call.alibi_slopes,
        key_scales=key_scales,
        key_zero_points=key_zero_points,
        value_scales=value_scales,
        value_zero_points=value_zero_points,
        cu_seq_q=None if packing is None else packing.cu_seq_q,
        cu_seq_k=None if packing is None else packing.cu_seq_k,
        block_table=call.block_table,
        key_indices=call.key_indices,
        seed=call.seed,
    )
    held: list[Tensor] = []
    functions = [(name, each.with_tensors(held.append)) for name, each in functions_of(call).items()]
    max_q, max_k = (0, 0) if packing is None else (packing.max_q, packing.max_k)
    return (*tensors, *held), Frame(call.options, key_kind, value_kind, max_q, max_k, tuple(functions))


def named(tensors: Sequence[Any]) -> Tensors:
    return Tensors(*tensors[:PLACES])


def join(tensors: Sequence[Any], frame: Frame) -> Call:
    own, held = named(tensors), iter(tensors[PLACES:])
    key, value, packing = own.key, own.value, None
    if frame.key_kind is not None:
        key = QuantizedTensor(key, own.key_scales, own.key_zero_points, kind=frame.key_kind)
    if frame.value_kind is not None:
        value = QuantizedTensor(value, own.value_scales, own.value_zero_points, kind=frame.value_kind)
    if own.cu_seq_q is not None:
        packing = Packing(cu_seq_q=own.cu_seq_q, cu_seq_k=own.cu_seq_k, max_q=frame.max_q, max_k=frame.max_k)
    return Call(
        query=own.query,
        key=key,
        value=value,
        attn_mask=own.attn_mask,
        options=frame.options,
        seqused_k=own.seqused_k,
        alibi_slopes=own.alibi_slopes,
        sinks=own.sinks,
        packing=packing,
        block_table=own.block_table,
        seed=own.seed,
        key_indices=own.key_indices,
        **{name: each.with_tensors(lambda _: next(held)) for name, each in frame.functions},
    )


def map_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    tensors, frame = split(call)
    return join([None if each is None else change(each) for each in tensors], frame)


def _parts(operand: Any) -> tuple[Any, ...]:
    if isinstance(operand, QuantizedTensor):
        return operand.data, operand.scales, operand.zero_points, operand.kind
    return operand, None, None, None
