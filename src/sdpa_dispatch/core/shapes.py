"""The shapes and layouts that follow from a call's arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sdpa_dispatch_kernels.call import Call, outer_axes

from .._compat import statically_known
from ..quantization import QuantizedTensor

Shape = tuple[int, ...]


def heads_of(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def broadcast_size(*sizes: int) -> int:
    """The common size of dimensions that are known to broadcast."""
    for size in sizes:
        if not statically_known(size == 1):
            return size
    return 1


def batch_shape_of(*shapes: Sequence[int]) -> Shape:
    """The dimensions before the heads, broadcast together."""
    rank = max(len(shape) for shape in shapes)
    return tuple(
        broadcast_size(*(shape[axis] for shape in shapes if len(shape) >= -axis)) for axis in range(-rank, -3)
    )


def lifted(shape: Sequence[int], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def has_row_sinks(call: Call) -> bool:
    """Whether the sinks are anything but one for each head."""
    if call.sinks is None:
        return False
    return call.sinks.dim() != 1 or call.sinks.shape[0] != broadcast_size(
        *(heads_of(x.shape) for x in call.qkv)
    )


def rearranged(operand: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Changes the leading dimensions of a plain or quantised tensor."""
    return operand.rearranged(change) if isinstance(operand, QuantizedTensor) else change(operand)


def map_qkv(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    return call._replace(
        query=change(call.query), key=rearranged(call.key, change), value=rearranged(call.value, change)
    )


def unexpand(tensor: Tensor, dims: int = 4) -> Tensor:
    """Undoes `expand` in the first dimensions, so that no entry is read or copied twice."""
    strides = tensor.stride()[:dims]
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, outermost first. At any rank but 4, only heads and rows may have changed places."""
    if tensor.dim() == 4:
        return [*outer_axes(tensor), 3]
    axes = list(range(tensor.dim()))
    if tensor.dim() > 2 and 0 < tensor.stride(-3) < tensor.stride(-2):
        axes[-3], axes[-2] = axes[-2], axes[-3]
    return axes


def in_query_layout(out: Tensor, query: Tensor) -> Tensor:
    """A query that is a permuted (B, L, H, E) or (L, B, H, E) gets such an output, which its caller can view."""
    if query.dim() == 4 and outer_axes(query) == (0, 1, 2):  # Most calls, and some take only microseconds.
        return out
    order = memory_order(query)
    if order == sorted(order):
        return out
    added = out.dim() - query.dim()  # by broadcasting
    order = [*range(added), *(axis + added for axis in order)]
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
