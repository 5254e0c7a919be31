"""The passes of the cpu backend: from a call to its compiled kernel and the block of arguments for it."""

import functools
import hashlib
import importlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Gradients, Quantized, Result, Wanted, dropout_terms, empty_output
from ..tiles import LONGEST
from . import host
from .arguments import NO_OPTIONALS, REQUIRED, pack_optionals
from .variant import MAX_DECODE_Q_LEN, Coding, Variant
from .vector import compiler
from .vector.target import Target

_OPEN = 2 * LONGEST  # a side of the band that hides nothing


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def write_ir(name: str, variant: Variant, target: Target) -> str:
    """`name` is "forward", "backward" or "decode". A kernel that is on disk needs none of these modules."""
    from . import schedule

    return schedule.write_ir(importlib.import_module(f".{name}", __package__).KERNEL, variant, target)


class CpuPasses:
    """Small calls take microseconds, so the way to a kernel that is already loaded does little."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._entries: dict[tuple[Any, ...], compiler.Entry] = {}

    def forward(self, call: Call, keep_stats: bool) -> Result:
        query, packing = call.query, call.packing
        out = empty_output(query, call.value.shape[3])
        lse = stats = None
        written = {}
        if keep_stats:
            by_row, wide = query.shape[:3], _wide_dtype(call)
            written["lse"] = lse = query.new_empty(by_row, dtype=wide)
            written["stats"] = stats = query.new_empty((*by_row, 2), dtype=wide)
        if packing is None:
            is_decode = query.size(2) <= MAX_DECODE_Q_LEN or call.key_indices is not None
            self._launch("decode" if is_decode else "forward", call, out, written)
            return Result(out, lse, stats)
        # No kernel writes a token that is in no sequence.
        out.zero_()
        if keep_stats:
            written["lse"].fill_(-math.inf)
            written["stats"].zero_()
        # Each sequence goes to the kernel that it would get alone.
        self._launch("decode", call, out, written)
        if packing.max_q > MAX_DECODE_Q_LEN:
            self._launch("forward", call, out, written)
        return Result(out, lse, stats)

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        _check_saved(call, result, grad_out)
        # A saved-tensor hook may hand back another layout.
        query, key, value = map(_with_unit_stride, call.qkv)
        if query is not call.query or key is not call.key or value is not call.value:
            call = call._replace(query=query, key=key, value=value)

        def blank(like: Tensor) -> Tensor:
            gradient = empty_output(like, like.shape[3])
            return gradient if call.packing is None else gradient.zero_()

        mask, wide = call.attn_mask, _wide_dtype(call)
        gradients = Gradients(
            query=blank(call.query) if wanted.query else None,
            key=blank(call.key) if wanted.key else None,
            value=blank(call.value) if wanted.value else None,
            attn_mask=mask.new_zeros(mask.shape, dtype=wide)
            if wanted.attn_mask and mask is not None
            else None,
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
        self._launch("backward", call, _in_memory(_with_unit_stride(result.out)), given)
        if gradients.attn_mask is None or mask is None:
            return gradients
        return gradients._replace(attn_mask=gradients.attn_mask.to(mask.dtype))

    def _launch(self, name: str, call: Call, out: Tensor, tensors: dict[str, Tensor]) -> None:
        """`tensors` are the optional ones that belong to this pass."""
        query, key, value, options = call.query, call.key, call.value, call.options
        batches, heads, rows, dim = query.shape
        pages, kv_heads, keys, value_dim = value.shape
        numbers = _gather_optionals(call, tensors)
        optionals, features = NO_OPTIONALS, ()
        if tensors or numbers:
            # These copies, if there are any, must outlive the launch.
            tensors = {name: _in_memory(tensor) for name, tensor in tensors.items()}
            optionals, features = pack_optionals(numbers, tensors), _features(call, "grad_mask" in tensors)
            key, value = (each if isinstance(each, Tensor) else each.data for each in (key, value))
            batches = batches if call.packing is None else call.packing.cu_seq_q.shape[0] - 1
        query, key, value = _in_memory(query), _in_memory(key), _in_memory(value)
        kernel = (name, query.dtype, dim, value_dim, features)
        entry = self._entries.get(kernel) or self._load(*kernel)

        left, right, scale = options.left, options.right, options.scale
        scratch, scratch_bytes = host.kept_scratch.address, host.KEPT_SCRATCH_BYTES
        while needed := entry(
            REQUIRED.pack(
                scratch, scratch_bytes, host.PARALLEL_FOR, host.YIELD_THREAD, torch.get_num_threads(),
                batches, heads, rows, pages, kv_heads, keys,
                _OPEN if left is None else min(left, _OPEN), _OPEN if right is None else min(right, _OPEN),
                options.bottom_right, dim**-0.5 if scale is None else scale,
                query.data_ptr(), *query.stride(), key.data_ptr(), *key.stride(),
                value.data_ptr(), *value.stride(), out.data_ptr(), *out.stride(),
            )
            + optionals
        ):  # fmt: skip
            if needed < 0:
                raise RuntimeError("torch could not run the attention kernel on its threads")
            memory = query.new_empty(needed, dtype=torch.uint8)
            scratch, scratch_bytes = memory.data_ptr(), needed

    def _load(self, name: str, dtype: torch.dtype, dim: int, value_dim: int, features: Any) -> compiler.Entry:
        variant = Variant(dtype, dim, value_dim, *features)
        label = repr((name, variant, _source_digest()))
        entry = compiler.load(label, self._target, functools.partial(write_ir, name, variant, self._target))
        self._entries[name, dtype, dim, value_dim, features] = entry
        return entry


def _wide_dtype(call: Call) -> torch.dtype:
    return torch.float64 if call.query.dtype == torch.float64 else torch.float32


def _check_saved(call: Call, result: Result, grad_out: Tensor) -> None:
    """A saved-tensor hook, or an assignment to `.data`, can put any tensor in the place of forward's."""
    assert result.stats is not None
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    (batches, heads, rows, dim), (_, kv_heads, keys, value_dim) = query.shape, value.shape
    fits = (
        query.dtype == key.dtype == value.dtype == result.out.dtype == grad_out.dtype
        and result.stats.dtype == _wide_dtype(call)
        and key.shape == (value.shape[0], kv_heads, keys, dim) == (batches, kv_heads, keys, dim)
        and heads % kv_heads == 0
        and result.out.shape == grad_out.shape == (batches, heads, rows, value_dim)
        and result.stats.shape == (batches, heads, rows, 2)
        and (
            mask is None
            or all(
                own in (1, full) for own, full in zip(mask.shape, (batches, heads, rows, keys), strict=True)
            )
        )
    )
    if not fits:
        raise RuntimeError(
            "a tensor that attention saved for backward has come back with another shape or dtype"
        )


def _in_memory(tensor: Tensor) -> Tensor:
    """A negated view, a zero tensor or a wrapper does not have its values at its address."""
    if tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _features(call: Call, has_mask_grad: bool) -> tuple[Any, ...]:
    """The fields of a `Variant` after the head dims."""
    return (
        None if call.attn_mask is None else call.attn_mask.dtype,
        call.options.dropout_p > 0,
        call.options.softcap is not None,
        call.alibi_slopes is not None,
        call.key_indices is not None,
        _coding(call.key),
        _coding(call.value),
        has_mask_grad,
    )


def _coding(operand: Tensor | Quantized) -> Coding | None:
    if isinstance(operand, Tensor):
        return None
    scales, zero_points = operand.scales, operand.zero_points
    if zero_points is None:
        return Coding(operand.kind, scales.shape[3], scales.dtype)
    return Coding(operand.kind, scales.shape[3], scales.dtype, zero_points.shape[3], zero_points.dtype)


def _gather_optionals(call: Call, tensors: dict[str, Tensor]) -> dict[str, float]:
    """Adds the call's optional tensors to `tensors`, and returns its optional numbers."""
    options = call.options
    numbers: dict[str, float] = {}
    if call.attn_mask is not None:
        tensors["attn_mask"] = call.attn_mask
    if call.seqused_k is not None:
        tensors["seqused_k"] = call.seqused_k
    if call.sinks is not None:
        tensors["sinks"] = call.sinks.to(_wide_dtype(call))
    if call.alibi_slopes is not None:
        tensors["alibi_slopes"] = torch.atleast_2d(call.alibi_slopes.to(_wide_dtype(call)))
    if call.packing is not None:
        tensors["cu_seq_q"] = call.packing.cu_seq_q
        if call.packing.cu_seq_k is not None:
            tensors["cu_seq_k"] = call.packing.cu_seq_k
    if call.block_table is not None:
        tensors["block_table"], numbers["table_width"] = call.block_table, call.block_table.shape[1]
    if call.key_indices is not None:
        tensors["key_indices"], numbers["table_width"] = call.key_indices, call.key_indices.shape[3]
    if not (isinstance(call.key, Tensor) and isinstance(call.value, Tensor)):
        tensors |= _quantization_terms("key", call.key) | _quantization_terms("value", call.value)
    if options.softcap is not None:
        numbers["softcap"] = options.softcap
    if options.dropout_p:
        assert call.seed is not None
        numbers["keep_from"], numbers["kept_factor"] = dropout_terms(options.dropout_p)
        numbers.update(zip(("seed_0", "seed_1", "first_flat_head"), call.seed.tolist(), strict=False))
    return numbers


def _quantization_terms(name: str, operand: Tensor | Quantized) -> dict[str, Tensor]:
    if isinstance(operand, Tensor):
        return {}
    terms = {f"{name}_scales": operand.scales, f"{name}_zero_points": operand.zero_points}
    return {
        name: each if each.shape[3] == 1 else _with_unit_stride(each)
        for name, each in terms.items()
        if each is not None
    }
