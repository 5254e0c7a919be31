"""The block of int64 and float64 words that a kernel is launched with."""

import struct

from torch import Tensor

# Every launch packs these, so they come first and in one step.
INTEGERS = (
    "scratch", "scratch_bytes", "parallel_for", "yield_thread", "threads",
    "batches", "heads", "rows", "pages", "kv_heads", "keys", "left", "right", "bottom_right",
)  # fmt: skip
OPERANDS = ("query", "key", "value", "out")  # each an address and four strides, after the scale
REQUIRED = struct.Struct(f"{len(INTEGERS)}q d {5 * len(OPERANDS)}q")

# The rest is zeros in a plain call.
OPTIONAL_INTEGERS = ("table_width", "keep_from", "seed_0", "seed_1", "first_flat_head")
OPTIONAL_FLOATS = ("softcap", "kept_factor")
OPTIONAL_TENSORS = (
    "attn_mask", "seqused_k", "alibi_slopes", "sinks", "cu_seq_q", "cu_seq_k", "block_table", "key_indices",
    "key_scales", "key_zero_points", "value_scales", "value_zero_points",
    "lse", "stats", "grad_out", "grad_lse", "grad_query", "grad_key", "grad_value", "grad_mask",
)  # fmt: skip
_TENSOR = struct.Struct("6q")  # an address, the size of an element and four strides
_FORMATS = (
    dict.fromkeys(OPTIONAL_INTEGERS, struct.Struct("q"))
    | dict.fromkeys(OPTIONAL_FLOATS, struct.Struct("d"))
    | dict.fromkeys(OPTIONAL_TENSORS, _TENSOR)
)


def _offsets() -> tuple[dict[str, int], int]:
    offsets, size = {}, 0
    for name, form in _FORMATS.items():
        offsets[name], size = size, size + form.size
    return offsets, size


OFFSETS, _OPTIONAL_BYTES = _offsets()
NO_OPTIONALS = bytes(_OPTIONAL_BYTES)


def pack_optionals(numbers: dict[str, float], tensors: dict[str, Tensor]) -> bytes:
    """A tensor's dimensions of size 1 get a stride of 0, which makes them broadcast."""
    block = bytearray(NO_OPTIONALS)
    for name, number in numbers.items():
        _FORMATS[name].pack_into(block, OFFSETS[name], number)
    for name, tensor in tensors.items():
        shape, strides = tensor.shape, tensor.stride()
        if 1 in shape:
            strides = tuple([stride * (size > 1) for size, stride in zip(shape, strides, strict=True)])
        _TENSOR.pack_into(block, OFFSETS[name], tensor.data_ptr(), tensor.itemsize, *(*strides, 0, 0, 0)[:4])
    return bytes(block)
