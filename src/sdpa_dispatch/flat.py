"""A call as flat tensors and plain options, which is what autograd and torch's operators can carry."""

from collections.abc import Sequence
from typing import Any

from sdpa_dispatch_kernels.request import Packing

from .call import Call
from .quantization import QuantizedTensor

# The first five can have gradients.
TENSORS = (
    "query", "key", "value", "attn_mask", "sinks", "seqused_k", "alibi_slopes",
    "key_scales", "key_zero_points", "value_scales", "value_zero_points", "cu_seq_q", "cu_seq_k", "block_table",
)  # fmt: skip
TENSOR_SCHEMA = ", ".join(f"Tensor{'?' if index > 2 else ''} {name}" for index, name in enumerate(TENSORS))
OPTION_SCHEMA = (
    "float dropout_p, bool is_causal, float? scale, bool enable_gqa, bool return_lse, bool bottom_right, "
    "SymInt? left, SymInt? right, float? softcap, "
    "str? key_kind, str? value_kind, SymInt max_q, SymInt max_k, int? num_splits"
)
OPTION_COUNT = OPTION_SCHEMA.count(",") + 1


def flatten(call: Call) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    (key, *key_terms, key_kind), (value, *value_terms, value_kind) = _parts(call.key), _parts(call.value)
    cu_seq_q, cu_seq_k, max_q, max_k = call.packing or (None, None, 0, 0)
    tensors = (
        call.query, key, value, call.attn_mask, call.sinks, call.seqused_k, call.alibi_slopes,
        *key_terms, *value_terms, cu_seq_q, cu_seq_k, call.block_table,
    )  # fmt: skip
    return tensors, (*call[4:13], key_kind, value_kind, max_q, max_k, call.num_splits)


def unflatten(tensors: Sequence[Any], options: Sequence[Any]) -> Call:
    query, key, value, mask, sinks, seqused_k, slopes = tensors[:7]
    cu_seq_q, cu_seq_k, block_table = tensors[11:14]
    key_kind, value_kind, max_q, max_k, num_splits = options[9:]
    if key_kind is not None:
        key = QuantizedTensor(key, tensors[7], tensors[8], kind=key_kind)
    if value_kind is not None:
        value = QuantizedTensor(value, tensors[9], tensors[10], kind=value_kind)
    packing = None if cu_seq_q is None else Packing(cu_seq_q, cu_seq_k, max_q, max_k)
    return Call._make(
        (query, key, value, mask, *options[:9], seqused_k, slopes, sinks, packing, block_table, num_splits)
    )


def _parts(operand: Any) -> tuple[Any, ...]:
    if isinstance(operand, QuantizedTensor):
        return operand.data, operand.scales, operand.zero_points, operand.kind
    return operand, None, None, None
