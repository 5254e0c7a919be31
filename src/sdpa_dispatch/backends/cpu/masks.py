"""Masks and bands as the numbers that are added to scores."""

import math

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ...core.band import Band
from ...core.functions import allowed_by_functions, mask_functions
from .blocks import ALL, Block, length

# The integer type of the same width, and the bits of -inf read as that type.
_MINUS_INFINITY_BITS = {
    torch.float16: (torch.int16, -(2**10)),
    torch.bfloat16: (torch.int16, -(2**7)),
    torch.float32: (torch.int32, -(2**23)),
    torch.float64: (torch.int64, -(2**52)),
}
_ENDS = {
    dtype: torch.tensor([0, -math.inf], dtype=dtype, device="cpu").unbind() for dtype in _MINUS_INFINITY_BITS
}
_FEW_ENTRIES = 2**17  # below this, one slow operator beats four fast ones


def compact(tensor: Tensor, dims: int = 4) -> Tensor:
    """Undoes `expand` in the first dimensions, so that no entry is read or converted twice."""
    strides = tensor.stride()[:dims]
    if 0 not in strides:
        return tensor
    return tensor[tuple(ALL if stride else slice(1) for stride in strides)]


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What is expanded is converted once, and stays expanded."""
    if tensor.dtype is dtype:
        return tensor
    return compact(tensor, 3).to(dtype).expand(tensor.shape) if 0 in tensor.stride() else tensor.to(dtype)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as a bias for scores of this dtype. Beside half precision, a float32 mask keeps its own."""
    if mask.dtype is not torch.bool:
        return mask if mask.dtype is dtype else mask.to(torch.promote_types(dtype, torch.float32))
    if not mask.is_cpu:
        return torch.where(mask, mask.new_zeros((), dtype=dtype), -math.inf)
    if mask.numel() < _FEW_ENTRIES:
        zero, minus_infinity = _ENDS[dtype]
        return torch.where(mask, zero, minus_infinity)
    # torch.where branches on each entry. Integer arithmetic on the bits is vectorised.
    integer, bits = _MINUS_INFINITY_BITS[dtype]
    return mask.view(torch.uint8).bitwise_xor(1).to(integer).mul_(bits).view(dtype)


def operator_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """As torch's fused operator needs it: with each row's entries side by side."""
    bias = additive(mask, dtype)
    return bias if bias.stride(3) == 1 else bias.contiguous()


class Biases:
    """Tells torch's fused operator, block by block, what a call's mask and band hide."""

    def __init__(self, call: Call, band: Band, dtype: torch.dtype) -> None:
        self.mask = None if call.attn_mask is None else compact(call.attn_mask)
        self._call, self._band, self._dtype = call, band, dtype
        self.functions = mask_functions(call)
        # ALiBi's bias costs nothing to build or to read if a block's rows are given to the operator last first.
        self.reverses_rows = call.alibi_slopes is not None
        self.is_band_alone = self.mask is None and not (self.functions or self.reverses_rows)
        # The operator's causal flag masks before it scales, so it needs a positive scale.
        self.may_use_flag = self.is_band_alone and call.scale > 0
        self._last_allowed: tuple[Block, Tensor] | None = None
        self._last_of_band: tuple[tuple[int, ...], Tensor] | None = None

    def varies_along(self, axis: int) -> bool:
        return (self.mask is not None and self.mask.shape[axis] > 1) or any(
            x.reads[axis] for x in self.functions
        )

    def in_order(self, rows: Tensor) -> Tensor:
        """Between a block's order of rows and its bias's, either way."""
        return rows.flip(2) if self.reverses_rows and rows.shape[2] > 1 else rows

    def _allowed(self, block: Block) -> Tensor:
        if self._last_allowed is None or self._last_allowed[0] is not block:
            self._last_allowed = block, allowed_by_functions(self._call, block.grid(self._call.query.device))
        return self._last_allowed[1]

    def tightened(self, block: Block) -> Block:
        """Without the keys at its ends that the functions hide. A `BlockMask`'s tiles are too coarse to show them."""
        if not self.functions or len(block.spans) > 1 or (allowed := self._allowed(block)).shape[3] == 1:
            return block
        live = allowed.view(torch.uint8).amax((0, 1, 2)).nonzero()
        if not len(live):
            return block
        first, start, stop = block.spans[0].start, int(live[0]), int(live[-1]) + 1
        tight = Block(block.batches, block.heads, block.rows, (slice(first + start, first + stop),))
        self._last_allowed = tight, allowed[..., start:stop]
        return tight

    def of(self, block: Block) -> tuple[Tensor | None, bool]:
        """A bias, or None where none is needed, and the causal flag."""
        if self.may_use_flag and block.is_triangle(self._band):
            return None, True
        if self.reverses_rows:
            (span,) = block.spans
            whole = self._band.reversed_bias(self._call, block.rows, span.start, length(span))
            return whole[block.batches if len(whole) > 1 else ALL, block.heads], False
        bias = None if self.mask is None else operator_bias(block.scores_of(self.mask), self._dtype)
        if self.functions:
            allowed = self._allowed(block)
            of_functions = operator_bias(allowed, self._dtype)
            bias = of_functions if bias is None else (bias + of_functions).masked_fill_(~allowed, -math.inf)
        if block.is_inside(self._band):
            return bias, False
        if bias is None:
            return self._of_band(block), False
        bias = bias.expand(-1, -1, *block.shape[2:]).clone(memory_format=torch.contiguous_format)
        block.exclude_(bias, self._band)
        return bias, False

    def _of_band(self, block: Block) -> Tensor:
        """Along a sliding window, each block has the same bias as the one before."""
        (span,) = block.spans
        place = (*block.shape[2:], block.rows.start - span.start)
        if self._last_of_band is None or self._last_of_band[0] != place:
            bias = torch.zeros((1, 1, *block.shape[2:]), dtype=self._dtype, device="cpu")
            self._band.exclude_(bias, block.rows.start, span.start)
            self._last_of_band = place, bias
        return self._last_of_band[1]
