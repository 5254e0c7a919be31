"""A call as flat tensors and a frame, which is what autograd and torch's operators can carry.

The schemas are a stored format: exported programs name these arguments.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sdpa_dispatch_kernels.call import Call, Options, Packing

from ...quantization import QuantizedTensor

# The dropout seed follows them. A dense call has no block table, and keeps its `key_indices` in that place.
TENSORS = (
    "query", "key", "value", "attn_mask", "sinks", "seqused_k", "alibi_slopes",
    "key_scales", "key_zero_points", "value_scales", "value_zero_points", "cu_seq_q", "cu_seq_k", "block_table",
)  # fmt: skip
FLAT_COUNT = len(TENSORS) + 1
DIFFERENTIABLE = 5  # the first so many
TENSOR_SCHEMA = ", ".join(f"Tensor{'?' if index > 2 else ''} {name}" for index, name in enumerate(TENSORS))
SCALAR_SCHEMA = (
    "float dropout_p, bool is_causal, float? scale, bool enable_gqa, bool return_lse, bool bottom_right, "
    "SymInt? left, SymInt? right, float? softcap, "
    "str? key_kind, str? value_kind, SymInt max_q, SymInt max_k, int? num_splits"
)
SCALARS = tuple(each.split()[1] for each in SCALAR_SCHEMA.split(","))


class Frame(NamedTuple):
    """A call without its tensors."""

    options: Options
    key_kind: str | None
    value_kind: str | None
    max_q: int
    max_k: int


def split(call: Call) -> tuple[tuple[Any, ...], Frame]:
    (key, *key_terms, key_kind), (value, *value_terms, value_kind) = _parts(call.key), _parts(call.value)
    cu_seq_q, cu_seq_k, max_q, max_k = call.packing or (None, None, 0, 0)
    table = call.key_indices if call.packing is None else call.block_table
    tensors = (
        call.query, key, value, call.attn_mask, call.sinks, call.seqused_k, call.alibi_slopes,
        *key_terms, *value_terms, cu_seq_q, cu_seq_k, table, call.seed,
    )  # fmt: skip
    return tensors, Frame(call.options, key_kind, value_kind, max_q, max_k)


def join(tensors: Sequence[Any], frame: Frame) -> Call:
    query, key, value, mask, sinks, seqused_k, slopes, *terms, cu_seq_q, cu_seq_k, table, seed = tensors
    if frame.key_kind is not None:
        key = QuantizedTensor(key, *terms[:2], kind=frame.key_kind)
    if frame.value_kind is not None:
        value = QuantizedTensor(value, *terms[2:], kind=frame.value_kind)
    if cu_seq_q is None:
        return Call(query, key, value, mask, frame.options, seqused_k, slopes, sinks, None, None, seed, table)
    packing = Packing(cu_seq_q, cu_seq_k, frame.max_q, frame.max_k)
    return Call(query, key, value, mask, frame.options, seqused_k, slopes, sinks, packing, table, seed)


def to_scalars(frame: Frame) -> list[Any]:
    """In the schema's order. An option that the schema lacks would be dropped, so it is refused."""
    options = frame.options
    for name in Options._fields:
        if name not in SCALARS and getattr(options, name) is not Options._field_defaults[name]:
            raise NotImplementedError(f"a traced graph cannot hold the option {name}")
    return [getattr(frame if name in Frame._fields else options, name) for name in SCALARS]


def to_frame(scalars: Sequence[Any]) -> Frame:
    named = dict(zip(SCALARS, scalars, strict=True))
    if named.pop("is_causal"):
        named["right"] = 0
    own = {name: named.pop(name) for name in Frame._fields[1:]}
    return Frame(Options(**named), **own)


def from_schema(tensors: Sequence[Any], scalars: Sequence[Any]) -> Call:
    return join(tensors, to_frame(scalars))


def _parts(operand: Any) -> tuple[Any, ...]:
    if isinstance(operand, QuantizedTensor):
        return operand.data, operand.scales, operand.zero_points, operand.kind
    return operand, None, None, None
