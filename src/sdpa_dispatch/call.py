"""One call's arguments as a value, and the shapes that follow from them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sdpa_dispatch_kernels.request import Packing

from .quantization import QuantizedTensor

Shape = tuple[int, ...]
Output = tuple[Tensor, Tensor | None]  # with the log-sum-exp, if it was asked for


class Call(NamedTuple):
    query: Tensor
    key: Any  # a Tensor or a QuantizedTensor, as is the value
    value: Any
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    return_lse: bool = False
    bottom_right: bool = False
    left: int | None = None  # the window; None leaves a side open
    right: int | None = None
    softcap: float | None = None
    seqused_k: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    # With packing, the query is (1, H, tokens, E). So are K and V, or they are (pages, Hkv, page size, E).
    packing: Packing | None = None
    block_table: Tensor | None = None
    num_splits: int | None = None

    def effective_scale(self) -> float:
        return max(self.query.shape[-1], 1) ** -0.5 if self.scale is None else self.scale


Runner = Callable[[Call], Output]


def heads_of(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def broadcast_size(*sizes: int) -> int:
    """The common size of dimensions that are known to broadcast."""
    for size in sizes:
        if size != 1:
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


def rearranged(operand: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Changes the leading dimensions of a plain or quantised tensor."""
    return operand.rearranged(change) if isinstance(operand, QuantizedTensor) else change(operand)


def is_transposed(tensor: Tensor) -> bool:
    return tensor.dim() > 2 and 0 < tensor.stride(-3) < tensor.stride(-2)


def in_query_layout(out: Tensor, query: Tensor) -> Tensor:
    """A query that is a transposed (B, L, H, E) gets such an output, which its caller can then view."""
    if is_transposed(query):
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    return out
