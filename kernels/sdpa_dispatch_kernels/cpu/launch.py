"""The passes of the cpu backend: from a call to its compiled kernel and the block of arguments for it."""

import functools
import hashlib
import importlib
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Gradients, Result, Wanted, dropout_terms, empty_output
from . import host
from .arguments import NO_OPTIONALS, REQUIRED, pack_optionals
from .variant import MAX_DECODE_Q_LEN, MAX_LENGTH, Coding, Variant
from .vector import compiler
from .vector.target import Target

_OPEN = 2 * MAX_LENGTH  # a side of the band that hides nothing


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def write_ir(name: str, variant: Variant, target: Target) -> str:
    """`name` is "forward", "backward" or "decode". A kernel that is on disk needs none of these modules."""
    from . import schedule

    return schedule.write_ir(importlib.import_module(f".{name}", __package__).KERNEL, variant, target)


class CpuPasses:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._entries: dict[tuple[Any, ...], compiler.Entry] = {}

    def forward(self, call: Call, keep_stats: bool) -> Result:
        query, packing = call.query, call.packing
        out = empty_output(query, call.value.shape[3])
        lse = stats = None
        written = {}
        if keep_stats:
            wide = torch.promote_types(query.dtype, torch.float32)
            lse = query.new_empty(query.shape[:3], dtype=wide)
            stats = query.new_empty((*query.shape[:3], 2), dtype=wide)
            written = {"lse": lse, "stats": stats}
        if packing is None:
            is_decode = query.shape[2] <= MAX_DECODE_Q_LEN or call.key_indices is not None
            self._launch("decode" if is_decode else "forward", call, out, written)
            return Result(out, lse, stats)
        out.zero_()
        if lse is not None and stats is not None:
            lse.fill_(-math.inf)
            stats.zero_()
        self._launch("decode", call, out, written)
        if packing.max_q > MAX_DECODE_Q_LEN:
            self._launch("forward", call, out, written)
        return Result(out, lse, stats)

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        def blank(like: Tensor) -> Tensor:
            gradient = empty_output(like, like.shape[3])
            return gradient if call.packing is None else gradient.zero_()

        mask, wide = call.attn_mask, torch.promote_types(call.query.dtype, torch.float32)
        gradients = Gradients(
            query=blank(call.query) if wanted.query else None,
            key=blank(call.key) if wanted.key else None,
            value=blank(call.value) if wanted.value else None,
            attn_mask=mask.new_zeros(mask.shape, dtype=wide) if wanted.attn_mask and mask is not None else None,
        )
        tensors = {
            "stats": result.stats,
            "grad_out": _with_unit_stride(grad_out),
            "grad_lse": grad_lse,
            "grad_query": gradients.query,
            "grad_key": gradients.key,
            "grad_value": gradients.value,
            "grad_mask": gradients.attn_mask,
        }
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        self._launch("backward", call, _with_unit_stride(result.out), given)
        if gradients.attn_mask is None or mask is None:
            return gradients
        return gradients._replace(attn_mask=gradients.attn_mask.to(mask.dtype))

    def _launch(self, name: str, call: Call, out: Tensor, tensors: dict[str, Tensor]) -> None:
        query, key, value, options = call.query, call.key, call.value, call.options
        batches, heads, rows, dim = query.shape
        pages, kv_heads, keys, value_dim = value.shape
        numbers: dict[str, float] = {}
        key, key_coding = _codes(key, "key", tensors)
        value, value_coding = _codes(value, "value", tensors)
        _add_optionals(call, numbers, tensors)
        if call.packing is not None:
            batches = call.packing.cu_seq_q.shape[0] - 1
        variant = Variant(
            query.dtype, dim, value_dim, None if call.attn_mask is None else call.attn_mask.dtype,
            options.dropout_p > 0, options.softcap is not None, call.alibi_slopes is not None,
            call.key_indices is not None, key_coding, value_coding, "grad_mask" in tensors,
        )
        entry = self._entries.get((name, variant)) or self._compile(name, variant)
        optionals = pack_optionals(numbers, tensors)
        left, right = (_OPEN if side is None else min(side, _OPEN) for side in (options.left, options.right))
        scratch = host.kept_scratch()
        while True:
            status = entry(REQUIRED.pack(
                scratch.data_ptr(), scratch.nbytes, host.PARALLEL_FOR, host.YIELD_THREAD, torch.get_num_threads(),
                batches, heads, rows, pages, kv_heads, keys, left, right, options.bottom_right, call.scale,
                query.data_ptr(), *query.stride(), key.data_ptr(), *key.stride(), value.data_ptr(), *value.stride(),
                out.data_ptr(), *out.stride()) + optionals)
            if not status:
                return
            scratch = query.new_empty(status, dtype=torch.uint8)

    def _compile(self, name: str, variant: Variant) -> compiler.Entry:
        label = repr((name, variant, _source_digest()))
        entry = compiler.load(label, self._target, functools.partial(write_ir, name, variant, self._target))
        self._entries[name, variant] = entry
        return entry


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _codes(operand: Any, name: str, tensors: dict[str, Tensor]) -> tuple[Tensor, Coding | None]:
    if isinstance(operand, Tensor):
        return operand, None
    scales, zero_points = operand.scales, operand.zero_points
    tensors[f"{name}_scales"] = scales if scales.shape[3] == 1 else _with_unit_stride(scales)
    if zero_points is None:
        return operand.data, Coding(operand.kind, scales.shape[3], scales.dtype, 0, None)
    tensors[f"{name}_zero_points"] = zero_points if zero_points.shape[3] == 1 else _with_unit_stride(zero_points)
    return operand.data, Coding(operand.kind, scales.shape[3], scales.dtype, zero_points.shape[3], zero_points.dtype)


def _add_optionals(call: Call, numbers: dict[str, float], tensors: dict[str, Tensor]) -> None:
    options, wide = call.options, torch.promote_types(call.query.dtype, torch.float32)
    if call.attn_mask is not None:
        tensors["attn_mask"] = call.attn_mask
    if call.seqused_k is not None:
        tensors["seqused_k"] = call.seqused_k
    if call.sinks is not None:
        tensors["sinks"] = call.sinks.to(wide)
    if call.alibi_slopes is not None:
        tensors["alibi_slopes"] = torch.atleast_2d(call.alibi_slopes.to(wide))
    if call.packing is not None:
        tensors["cu_seq_q"] = call.packing.cu_seq_q
        if call.packing.cu_seq_k is not None:
            tensors["cu_seq_k"] = call.packing.cu_seq_k
    if call.block_table is not None:
        tensors["block_table"], numbers["table_width"] = call.block_table, call.block_table.shape[1]
    if call.key_indices is not None:
        tensors["key_indices"], numbers["table_width"] = call.key_indices, call.key_indices.shape[3]
    if options.softcap is not None:
        numbers["softcap"] = options.softcap
    if options.dropout_p:
        assert call.seed is not None
        numbers["keep_from"], numbers["kept_factor"] = dropout_terms(options.dropout_p)
        numbers.update(zip(("seed_0", "seed_1", "first_flat_head"), call.seed.tolist(), strict=False))
