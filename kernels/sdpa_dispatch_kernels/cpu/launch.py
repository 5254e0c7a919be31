"""From a call to its compiled kernel and the block of arguments for it."""

import functools
import hashlib
import importlib
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..call import Call, Quantized, dropout_terms
from ..tiles import MAX_LENGTH
from . import host
from .arguments import CHANGING, FUNCTIONS, pack_function, pack_named
from .graph import Function, Graph
from .host import KEPT_SCRATCH_BYTES, kept_scratch
from .variant import QuantFormat, Variant
from .vector import compiler
from .vector.formats import STORED
from .vector.target import Target

_NO_WINDOW = 2 * MAX_LENGTH  # a window side that hides nothing
# A tensor with no storage has its offset as its address. Comparing with this is quicker than `in_memory`.
_MIN_REAL_ADDRESS = 2**40
_pack = CHANGING.pack


def write_ir(name: str, variant: Variant, target: Target) -> str:
    """`name` is "forward", "backward" or "decode". The imports are lazy: a cached kernel needs none of them."""
    from . import entry

    return entry.write_ir(importlib.import_module(f".{name}", __package__).KERNEL, variant, target)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    if not sources:  # as in a frozen program. Nothing on disk can then be known to be this version's.
        return uuid.uuid4().hex
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@functools.cache
def _entry(name: str, variant: Variant, target: Target) -> compiler.Entry:
    label = repr((name, variant, _source_digest(), MAX_LENGTH))
    return compiler.load(label, target, functools.partial(write_ir, name, variant, target))


class Launcher:
    """A kernel with all its arguments but query, key, value and output, whose strides and key length may change."""

    def __init__(
        self,
        name: str,
        call: Call,
        tensors: dict[str, Tensor],
        target: Target,
        grad_captured: Sequence[Tensor | None] = (),
    ) -> None:
        """`tensors` are the pass's outputs and saved tensors, by their names in the block of arguments."""
        functions = _functions(call)
        self._functions = list(functions.values())
        if functions:
            tensors = tensors | {"fault": torch.zeros(1, dtype=torch.uint8, device="cpu")}
        # Kept alive here, since some may be copies.
        self._tensors = {name: in_memory(each) for name, each in (_tensors(call) | tensors).items()}
        self._captured: list[Tensor] = []
        self._named = pack_named(_numbers(call), self._tensors)
        graphs = {}
        for role, function in functions.items():
            is_differentiated = role == "score_mod" and name == "backward"
            gradients = (grad_captured if is_differentiated else None) or [None] * len(function.captured)
            fused = function.fused(tuple(x is not None for x in gradients) if is_differentiated else None)
            captured = [in_memory(each) for each in function.captured]
            self._captured += captured
            self._named += pack_function(fused, captured, gradients)
            graphs[role] = fused.graph
        variant = _variant(call, "grad_mask" in tensors, graphs, any(map(_is_large, self._captured)))
        self._entry = _entry(name, variant, target)

    def run(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        """Quantised keys and values come as their codes. The smallest calls take microseconds, so this does little."""
        addresses = q_ptr, k_ptr, v_ptr = query.data_ptr(), key.data_ptr(), value.data_ptr()
        if min(addresses) < _MIN_REAL_ADDRESS or query.is_neg() or key.is_neg() or value.is_neg():
            query, key, value = in_memory(query), in_memory(key), in_memory(value)
            q_ptr, k_ptr, v_ptr = query.data_ptr(), key.data_ptr(), value.data_ptr()
        pages, _, keys, _ = key.shape
        scratch, scratch_bytes = kept_scratch.address, KEPT_SCRATCH_BYTES
        while needed := self._entry(
            _pack(
                scratch,
                scratch_bytes,
                get_num_threads(),
                pages,
                keys,
                q_ptr,
                *query.stride(),
                k_ptr,
                *key.stride(),
                v_ptr,
                *value.stride(),
                out.data_ptr(),
                *out.stride(),
            )
            + self._named
        ):
            if needed < 0:
                raise RuntimeError("torch could not run the attention kernel on its threads")
            memory = out.new_empty(needed, dtype=torch.uint8)
            scratch, scratch_bytes = memory.data_ptr(), needed
        if self._functions and self._tensors["fault"].item():
            raise self._functions[0].failure(self._functions)


def _functions(call: Call) -> dict[str, Function]:
    if call.score_mod is None and call.mask_mod is None and call.block_mask is None:
        return {}
    found = call.score_mod, call.mask_mod, call.block_mask and call.block_mask.mask_mod
    return {role: each for role, each in zip(FUNCTIONS, found, strict=True) if each is not None}


def _is_large(tensor: Tensor) -> bool:
    extent = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(extent, tensor.numel()) >= 2**31


def in_memory(tensor: Tensor) -> Tensor:
    """Copies a negated view, a zero tensor or a wrapper, none of which has its values at its address.

    The last two have no storage, so their address is just their offset.
    """
    if tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride()[3] == 1 or tensor.shape[3] == 1 else tensor.contiguous()


def acc_dtype(call: Call) -> torch.dtype:
    return torch.float64 if call.query.dtype == torch.float64 else torch.float32


def _variant(call: Call, has_mask_grad: bool, graphs: dict[str, Graph], has_large_tensor: bool) -> Variant:
    return Variant(
        dtype=call.query.dtype,
        dim=call.query.shape[3],
        value_dim=call.value.shape[3],
        mask_dtype=None if call.attn_mask is None else call.attn_mask.dtype,
        has_dropout=call.options.dropout_p > 0,
        has_softcap=call.options.softcap is not None,
        has_alibi=call.alibi_slopes is not None,
        has_key_indices=call.key_indices is not None,
        key_format=_quant_format(call.key),
        value_format=_quant_format(call.value),
        has_mask_grad=has_mask_grad,
        has_large_tensor=has_large_tensor,
        **graphs,
    )


def _quant_format(operand: Tensor | Quantized) -> QuantFormat | None:
    if isinstance(operand, Tensor):
        return None
    scales, zero_points = operand.scales, operand.zero_points
    if zero_points is None:
        return QuantFormat(operand.kind, scales.shape[3], _supported_dtype(scales))
    return QuantFormat(
        operand.kind,
        scales.shape[3],
        _supported_dtype(scales),
        zero_points.shape[3],
        _supported_dtype(zero_points),
    )


def _supported_dtype(params: Tensor) -> torch.dtype:
    """Scales and zero points of a rare dtype are converted first."""
    return params.dtype if params.dtype in STORED else torch.float32


def _numbers(call: Call) -> dict[str, Any]:
    options, (batches, heads, rows, _) = call.options, call.query.shape
    table = call.block_table if call.key_indices is None else call.key_indices
    numbers = {
        "parallel_for": host.PARALLEL_FOR,
        "yield_thread": host.YIELD_THREAD,
        "batches": batches if call.packing is None else call.packing.cu_seq_q.shape[0] - 1,
        "heads": heads,
        "rows": rows,
        "kv_heads": call.key.shape[1],
        "left": _NO_WINDOW if options.left is None else min(options.left, _NO_WINDOW),
        "right": _NO_WINDOW if options.right is None else min(options.right, _NO_WINDOW),
        "bottom_right": options.bottom_right,
        "table_width": 0 if table is None else table.shape[-1],
        "scale": call.scale,
        "softcap": options.softcap or 0,
    }
    if call.block_mask is not None:
        sides = (min(side, MAX_LENGTH) for side in call.block_mask.block_size)
        numbers["block_height"], numbers["block_width"] = sides
    if options.dropout_p:
        assert call.seed is not None
        numbers["dropout_threshold"], numbers["dropout_scale"] = dropout_terms(options.dropout_p)
        numbers.update(zip(("seed_0", "seed_1", "first_flat_head"), call.seed.tolist(), strict=False))
    return numbers


def _tensors(call: Call) -> dict[str, Tensor]:
    tensors = {
        "attn_mask": call.attn_mask,
        "seqused_k": call.seqused_k,
        "block_table": call.block_table,
        "key_indices": call.key_indices,
        "block_states": call.block_mask and call.block_mask.states,
    }
    if call.sinks is not None:
        tensors["sinks"] = call.sinks.to(acc_dtype(call))
    if call.alibi_slopes is not None:
        tensors["alibi_slopes"] = torch.atleast_2d(call.alibi_slopes.to(acc_dtype(call)))
    if call.packing is not None:
        tensors["cu_seq_q"], tensors["cu_seq_k"] = call.packing.cu_seq_q, call.packing.cu_seq_k
    for name, operand in (("key", call.key), ("value", call.value)):
        if not isinstance(operand, Tensor):
            for part, params in (("scales", operand.scales), ("zero_points", operand.zero_points)):
                if params is not None:
                    tensors[f"{name}_{part}"] = with_unit_stride(params.to(_supported_dtype(params)))
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
