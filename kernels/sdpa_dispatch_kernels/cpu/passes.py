"""The cpu backend's two passes: which kernels run, and the tensors that they fill in."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..call import Call, Gradients, Result, Wanted, empty_output
from .launch import Launcher, acc_dtype, in_memory, with_unit_stride
from .variant import MAX_DECODE_Q_LEN
from .vector.target import Target


def _kernel_names(call: Call) -> tuple[str, ...]:
    """Each packed sequence goes to the kernel that it would get alone, and the other kernel skips it."""
    if call.packing is not None:
        return ("decode", "forward") if call.packing.max_q > MAX_DECODE_Q_LEN else ("decode",)
    is_decode = call.query.shape[2] <= MAX_DECODE_Q_LEN or call.key_indices is not None
    return ("decode",) if is_decode else ("forward",)


def _allocate(call: Call, like: Tensor, dim: int) -> Tensor:
    """No kernel writes a packed token that is in no sequence."""
    return empty_output(like, dim) if call.packing is None else empty_output(like, dim).zero_()


class CpuPasses:
    def __init__(self, target: Target) -> None:
        self._target = target

    def forward(self, call: Call, keep_stats: bool) -> Result:
        query, out = call.query, _allocate(call, call.query, call.value.shape[3])
        lse = stats = None
        written = {}
        if keep_stats:
            by_row, dtype_of_stats = query.shape[:3], acc_dtype(call)
            written["lse"] = lse = query.new_empty(*by_row, dtype=dtype_of_stats)
            written["stats"] = stats = query.new_empty(*by_row, 2, dtype=dtype_of_stats)
            if call.packing is not None:
                lse.fill_(-math.inf)
                stats.zero_()
        key, value = (each if isinstance(each, Tensor) else each.data for each in (call.key, call.value))
        for name in _kernel_names(call):
            Launcher(name, call, written, self._target).run(query, key, value, out)
        return Result(out=out, lse=lse, stats=stats)

    def repeater(self, call: Call) -> Callable[[Call], tuple[Tensor, None]]:
        """A fast forward for calls with only Q, K and V, which differ from this one in key length and strides
        at most."""
        (name,), value_dim = _kernel_names(call), call.value.shape[3]
        launch, shape = Launcher(name, call, {}, self._target).run, (*call.query.shape[:3], value_dim)

        def repeat(call: Call) -> tuple[Tensor, None]:
            query = call.query
            out = query.new_empty(*shape) if query.is_contiguous() else empty_output(query, value_dim)
            launch(query, call.key, call.value, out)
            return out, None

        return repeat

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        _check_saved(call, result, grad_out)
        # First, since gradients are allocated like these, and a wrapper's would have no memory either.
        query, key, value, out = (with_unit_stride(in_memory(each)) for each in (*call.qkv, result.out))
        mask = in_memory(call.attn_mask) if wanted.attn_mask and call.attn_mask is not None else None
        if mask is not None and mask.shape[3] == 1 and call.sinks is None:
            others = self.backward(call, result, grad_out, grad_lse, wanted._replace(attn_mask=False))
            return others._replace(attn_mask=_row_bias_gradient(mask, result, grad_lse))
        gradients = Gradients(
            query=_allocate(call, query, query.shape[3]) if wanted.query else None,
            key=_allocate(call, key, key.shape[3]) if wanted.key else None,
            value=_allocate(call, value, value.shape[3]) if wanted.value else None,
            attn_mask=None if mask is None else mask.new_zeros(mask.shape, dtype=acc_dtype(call)),
        )
        tensors = {
            "stats": result.stats,
            "grad_out": with_unit_stride(grad_out),
            "grad_lse": grad_lse,
            "grad_query": gradients.query,
            "grad_key": gradients.key,
            "grad_value": gradients.value,
            "grad_mask": gradients.attn_mask,
        }
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        Launcher("backward", call, given, self._target).run(query, key, value, out)
        return gradients if mask is None else gradients._replace(attn_mask=given["grad_mask"].to(mask.dtype))


def _row_bias_gradient(mask: Tensor, result: Result, grad_lse: Tensor | None) -> Tensor:
    """A bias on a whole row changes only its lse. Summing dS over the keys would add their rounding errors."""
    assert result.lse is not None
    by_row = result.lse * 0 + (0 if grad_lse is None else grad_lse)  # NaN where the row's scores are
    return by_row.masked_fill(result.lse == -math.inf, 0)[..., None].sum_to_size(mask.shape).to(mask.dtype)


def _check_saved(call: Call, result: Result, grad_out: Tensor) -> None:
    """A saved-tensor hook, or an assignment to `.data`, can put any tensor in the place of forward's."""
    assert result.stats is not None
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    (batches, heads, rows, dim), (value_batches, kv_heads, keys, value_dim) = query.shape, value.shape
    scores = (batches, heads, rows, keys)
    fits = (
        query.dtype == key.dtype == value.dtype == result.out.dtype == grad_out.dtype
        and result.stats.dtype == acc_dtype(call)
        and key.shape == (batches, kv_heads, keys, dim)
        and value_batches == batches
        and heads % kv_heads == 0
        and result.out.shape == grad_out.shape == (batches, heads, rows, value_dim)
        and result.stats.shape == (batches, heads, rows, 2)
        and (mask is None or all(size in (1, full) for size, full in zip(mask.shape, scores, strict=True)))
        and _is_metadata_intact(call)
    )
    if not fits:
        raise RuntimeError(
            "a tensor that attention saved for backward has come back with another shape or dtype"
        )


def _is_metadata_intact(call: Call) -> bool:
    """Whether lengths, offsets, key indices, slopes and sinks still have an entry wherever a kernel reads one."""
    (batches, heads, rows, _), packing, indices = call.query.shape, call.packing, call.key_indices
    starts = (None, None) if packing is None else (packing.cu_seq_q, packing.cu_seq_k)
    sequences = batches if packing is None else packing.cu_seq_q.numel() - 1
    integers: list[tuple[Tensor | None, tuple[int, ...]]] = [(call.seqused_k, (sequences,))]
    integers += [(each, (sequences + 1,)) for each in starts]
    if indices is not None:
        integers.append((indices, (batches, call.key.shape[1], rows, indices.shape[-1])))
    floats = [(call.alibi_slopes, (sequences, heads)), (call.sinks, (heads,))]
    return all(each is None or each.dtype in (torch.int32, torch.int64) for each, _ in integers) and all(
        each is None or _broadcasts(each, shape) for each, shape in integers + floats
    )


def _broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, full) for size, full in pairs)
