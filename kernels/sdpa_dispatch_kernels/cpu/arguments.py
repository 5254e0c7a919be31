"""The block of int64 and float64 words that a kernel is launched with."""

import struct
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .graph import Fused, Graph

# Packed at every launch. With a block table, `keys` is the page size.
_INTEGERS = ("scratch", "scratch_bytes", "threads", "pages", "keys")
_OPERANDS = ("query", "key", "value", "out")  # each an address and four strides
CHANGING = struct.Struct(f"{len(_INTEGERS) + 5 * len(_OPERANDS)}q")

# The rest follow, and a repeated plain call packs them only once. Whatever a call lacks is 0.
# `table_width` is the last size of the block table or of the key indices.
_NAMED_INTEGERS = (
    "parallel_for",
    "yield_thread",
    "batches",
    "heads",
    "rows",
    "kv_heads",
    "left",
    "right",
    "bottom_right",
    "table_width",
    "dropout_threshold",
    "seed_0",
    "seed_1",
    "first_flat_head",
    "block_height",
    "block_width",
)
_NAMED_FLOATS = ("scale", "softcap", "dropout_scale")
_NAMED_TENSORS = (
    "attn_mask",
    "seqused_k",
    "alibi_slopes",
    "sinks",
    "cu_seq_q",
    "cu_seq_k",
    "block_table",
    "key_indices",
    "key_scales",
    "key_zero_points",
    "value_scales",
    "value_zero_points",
    "lse",
    "stats",
    "grad_out",
    "grad_lse",
    "grad_query",
    "grad_key",
    "grad_value",
    "grad_mask",
    "block_states",
    "fault",
)
_NUMBERS = struct.Struct(f"{len(_NAMED_INTEGERS)}q {len(_NAMED_FLOATS)}d")
_NO_NUMBERS = dict.fromkeys((*_NAMED_INTEGERS, *_NAMED_FLOATS), 0)
_TENSOR = struct.Struct("6q")  # an address, four strides and the size of an element
_TENSOR_OFFSETS = {name: index * _TENSOR.size for index, name in enumerate(_NAMED_TENSORS)}

# The offset of each argument in the block, in words.
WORDS = (
    {name: index for index, name in enumerate(_INTEGERS)}
    | {name: len(_INTEGERS) + 5 * index for index, name in enumerate(_OPERANDS)}
    | {name: CHANGING.size // 8 + index for index, name in enumerate(_NO_NUMBERS)}
    | {name: (CHANGING.size + _NUMBERS.size + offset) // 8 for name, offset in _TENSOR_OFFSETS.items()}
)
# Last come the functions that the call has, in this order: for each its numbers, and then its loads.
FUNCTIONS = ("score_mod", "mask_mod", "block_mask")
FIRST_FUNCTION_WORD = (CHANGING.size + _NUMBERS.size + len(_NAMED_TENSORS) * _TENSOR.size) // 8


def load_words(graph: Graph, node: int) -> int:
    """Where a load's arguments start: the addresses of its tensor and of its gradient, its sizes and its strides."""
    numbers = sum(each.op == "number" for each in graph.nodes)
    return numbers + sum(2 + 2 * len(graph.nodes[load].operands) for load in graph.loads if load < node)


def pack_function(fused: Fused, tensors: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> bytes:
    words = list(fused.numbers)
    for load in fused.graph.loads:
        number = fused.graph.nodes[load].detail
        tensor, gradient = tensors[number], gradients[number]
        words += [
            tensor.data_ptr(),
            0 if gradient is None else gradient.data_ptr(),
            *tensor.shape,
            *tensor.stride(),
        ]
    return struct.pack("".join("d" if type(each) is float else "q" for each in words), *words)


def pack_named(numbers: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    """A tensor's dimensions of size 1 get a stride of 0, which makes them broadcast."""
    block = bytearray(len(_NAMED_TENSORS) * _TENSOR.size)
    for name, tensor in tensors.items():
        strides = [0, 0, 0, 0]
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            if size > 1:
                strides[axis] = stride
        _TENSOR.pack_into(block, _TENSOR_OFFSETS[name], tensor.data_ptr(), *strides, tensor.itemsize)
    return _NUMBERS.pack(*(_NO_NUMBERS | numbers).values()) + block
