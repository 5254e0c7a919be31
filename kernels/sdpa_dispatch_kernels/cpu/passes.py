"""The cpu backend's two passes: which kernels run, and the tensors that they fill in."""

import math
from collections.abc import Callable

from torch import Tensor

from ..call import Call, Gradients, Result, Wanted, empty_output
from ..saved import check_saved
from .launch import Launcher, acc_dtype, in_memory, with_unit_stride
from .variant import CPU_MAX_DECODE_Q_LEN
from .vector.target import Target


def _kernel_names(call: Call) -> tuple[str, ...]:
    """Each packed sequence goes to the kernel that it would get alone, and the other kernel skips it."""
    if call.packing is not None:
        return ("decode", "forward") if call.packing.max_q > CPU_MAX_DECODE_Q_LEN else ("decode",)
    is_decode = call.query.shape[2] <= CPU_MAX_DECODE_Q_LEN or call.key_indices is not None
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
        check_saved(call, result, grad_out)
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
            captured=_captured_gradients(call, wanted) if any(wanted.captured) else None,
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
        Launcher("backward", call, given, self._target, gradients.captured or ()).run(query, key, value, out)
        return gradients if mask is None else gradients._replace(attn_mask=given["grad_mask"].to(mask.dtype))


def _captured_gradients(call: Call, wanted: Wanted) -> tuple[Tensor | None, ...]:
    pairs = zip(call.score_mod.captured, wanted.captured, strict=True)
    return tuple(
        call.query.new_zeros(each.shape, dtype=acc_dtype(call)) if is_wanted else None
        for each, is_wanted in pairs
    )


def _row_bias_gradient(mask: Tensor, result: Result, grad_lse: Tensor | None) -> Tensor:
    """A bias on a whole row changes only its lse. Summing dS over the keys would add their rounding errors."""
    assert result.lse is not None
    by_row = result.lse * 0 + (0 if grad_lse is None else grad_lse)  # NaN where the row's scores are
    return by_row.masked_fill(result.lse == -math.inf, 0)[..., None].sum_to_size(mask.shape).to(mask.dtype)
