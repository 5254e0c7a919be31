"""Turns a request into kernel arguments, and launches on the right device."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..request import Quantization, Request, dropout_terms
from ..tiles import CONVERTS_FP8, Gpu, Tile
from .arguments import Coding, Config, Factors, Format, Inputs, Mask, Operand, Sizes, Value, disguised
from .interpreter import INTERPRETED

# Rows past the end of a tile are addressed, though never touched, so they count towards 32 bits.
_TILE_SLACK = 256
# Addresses can take 64 bits, but positions, their sums and the cutting of shares always take 32.
_LONGEST = 2**28


def ceil_div(size: int, tile: int) -> int:
    return -(-size // tile)


def _as_operand(tensor: Tensor | None, packed: bool) -> Value:
    return None if tensor is None else Operand(tensor, *_slot_strides(tensor, packed)[:3])


def _slot_strides(tensor: Tensor, packed: bool) -> list[int]:
    strides = broadcast_strides(tensor)
    if packed:
        strides[0] = strides[2]
    return strides


def broadcast_strides(tensor: Tensor) -> list[int]:
    """Strides with 0 for a dimension of size 1, whose own stride is arbitrary and could spoil alignment."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


class Launcher:
    """The arguments that all kernels of one pass have in common."""

    def __init__(self, request: Request, gpu: Gpu, operands: Sequence[Tensor], least_padding: int) -> None:
        """`operands` are the (B, H, rows, dim) tensors that the pass touches beside Q, K and V."""
        self.request, self.gpu = request, gpu
        self.batches, self.heads, self.queries, dim = request.query.shape
        self.key_slots, self.kv_heads, self.keys, _ = request.value.shape
        self.group = self.heads // self.kv_heads
        self.packed, page_size = request.packing is not None, 0
        if request.packing is not None:
            self.batches = len(request.packing.cu_seq_q) - 1
            self.queries = max(1, min(request.packing.max_q, self.queries))
        if request.block_table is not None:
            page_size, self.keys = self.keys, self.keys * request.block_table.shape[1]
        elif request.packing is not None:
            self.key_slots, self.keys = self.keys, max(1, min(request.packing.max_k, self.keys))
        if (longest := max(request.query.shape[2], self.keys, self.key_slots)) > _LONGEST:
            raise ValueError(f"the Triton kernels take at most {_LONGEST} rows, keys or pages, got {longest}")
        value_dim = request.value_dim
        k_format, v_format = _format(request.key_quantization, gpu), _format(request.value_quantization, gpu)
        self.inputs = _inputs(request, k_format, v_format)

        mask = self.inputs.mask
        unit, reach = 8, 0
        for tensor in (request.query, request.key, request.value, *operands):
            strides = broadcast_strides(tensor)
            unit = math.gcd(unit, *strides[:3])
            reach = max(reach, (tensor.shape[2] + _TILE_SLACK) * strides[2])
        mask_unit = 1
        if mask is not None:
            mask_unit = math.gcd(16, self.keys, mask.batch_stride, mask.head_stride, mask.row_stride)
            reach = max(
                reach,
                (self.queries + _TILE_SLACK) * mask.row_stride,
                (self.keys + _TILE_SLACK) * mask.key_stride,
            )
        self.config = Config(
            tile_rows=0,
            tile_keys=0,
            dim=dim,
            padded_dim=max(least_padding, 1 << (dim - 1).bit_length()),
            value_dim=value_dim,
            padded_value_dim=max(least_padding, 1 << (value_dim - 1).bit_length()),
            precision=_precision(request.query.dtype, gpu),
            stride_unit=unit,
            wide=reach >= 2**31,
            has_left=request.left is not None,
            has_right=request.right is not None,
            defers_scale=_defers_scale(request),
            mask_per_key=mask is not None and mask.row_stride == 0,
            # Two variants only, or a growing key length would pass through five.
            mask_unit=16 if mask_unit == 16 else 1,
            page_size=page_size,
            k_format=k_format,
            v_format=v_format,
        )

    def operand(self, tensor: Tensor | None) -> Value:
        return _as_operand(tensor, self.packed)

    def sizes(self, splits: int = 1) -> Sizes:
        request = self.request
        # A wider window changes nothing, and could overflow 32 bits.
        widest = self.queries + self.keys
        left, right = min(request.left or 0, widest), min(request.right or 0, widest)
        lengths = (self.batches, self.heads, self.group, self.queries, self.keys)
        stored = (request.query.shape[2], self.key_slots)
        return Sizes(*disguised(*lengths, *stored, left, right, request.bottom_right, splits))

    def launch(
        self, kernel: Any, grid: tuple[int, ...], tile: Tile, *arguments: Any, **constants: Any
    ) -> None:
        device = self.request.query.device
        # Triton launches on the current device, whichever holds the tensors. An index of -1 changes none.
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[grid](
                *arguments,
                config=_constant(self.config, tile.rows, tile.keys),
                num_warps=tile.warps,
                num_stages=tile.stages,
                # Backward must round each score as forward did, so only `tl.fma` may fuse.
                enable_fp_fusion=False,
                **constants,
            )


@functools.lru_cache(maxsize=1024)
def _constant(config: Config, tile_rows: int, tile_keys: int) -> Config:
    return _wrapped(config._replace(tile_rows=tile_rows, tile_keys=tile_keys))


def _wrapped(constant: Any) -> Any:
    """Triton 3.6 compiles a constant tuple only if each field is wrapped, a tuple within it too. The
    interpreter cannot read the fields of a wrapped tuple."""
    if INTERPRETED:
        return constant
    fields = (_wrapped(field) if isinstance(field, tuple) else field for field in constant)
    return type(constant)(*map(tl.constexpr, fields))


def _defers_scale(request: Request) -> bool:
    """Whether the largest dot product is also the largest score, with nothing added to it."""
    return (
        request.scale > 1e-30
        and request.softcap is None
        and request.alibi_slopes is None
        and request.sinks is None
        and (request.mask is None or request.mask.dtype == torch.bool)
    )


def _precision(dtype: torch.dtype, gpu: Gpu) -> str:
    # AMD has no tf32x3, and of its targets only gfx942 compiles tf32.
    if dtype != torch.float32 or gpu.family == "amd":
        return "ieee"
    # On NVIDIA, ieee would use no matrix instruction.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def _inputs(request: Request, k_format: Format, v_format: Format) -> Inputs:
    cu_seq_q, cu_seq_k = (None, None) if request.packing is None else request.packing[:2]
    k, k_coding = _cached(request, request.key, request.key_quantization, k_format)
    v, v_coding = _cached(request, request.value, request.value_quantization, v_format)
    mask, slopes = request.mask, request.alibi_slopes
    keep_from, keep_scale = dropout_terms(request.dropout_p)
    return Inputs(
        q=_as_operand(request.query, cu_seq_q is not None),
        k=k,
        v=v,
        k_coding=k_coding,
        v_coding=v_coding,
        cu_seq_q=_contiguous(cu_seq_q),
        cu_seq_k=_contiguous(cu_seq_k),
        block_table=_contiguous(request.block_table),
        mask=None if mask is None else Mask(mask, *broadcast_strides(mask)),
        seqused_k=_contiguous(request.seqused_k),
        alibi_slopes=_contiguous(slopes),
        alibi_batch_stride=slopes.shape[-1] if slopes is not None and slopes.dim() == 2 else 0,
        sinks=_contiguous(request.sinks),
        seed=request.seed,
        keep_from=keep_from,
        keep_scale=keep_scale,
        scale=float(request.scale),
        softcap=None if request.softcap is None else float(request.softcap),
        score_unit=float(request.scale) if _defers_scale(request) else 1.0,
    )


def _format(quantization: Quantization | None, gpu: Gpu) -> Format:
    if quantization is None:
        return Format()
    kind, scales, zero_points, dim = quantization
    if kind == "fp8_e4m3" and gpu.family not in CONVERTS_FP8:
        kind = "fp8_e4m3_bits"
    return Format(kind, dim // scales.shape[3], 0 if zero_points is None else dim // zero_points.shape[3])


def _cached(
    request: Request, data: Tensor, quantization: Quantization | None, code_format: Format
) -> tuple[Operand, Coding | None]:
    """Keys or values, with their scales and zero points if they are codes."""
    paged = request.block_table is not None
    packed = request.packing is not None and not paged
    if quantization is None:
        return _as_operand(data, packed), None

    def as_factors(tensor: Tensor | None) -> Value:
        if tensor is None:
            return None
        slot_stride, head_stride, row_stride, group_stride = _slot_strides(tensor, packed)
        per_key = row_stride or (paged and slot_stride)
        return Factors(
            tensor, slot_stride or None, head_stride, row_stride if per_key else None, group_stride
        )

    codes = data.view(torch.uint8) if code_format.kind == "fp8_e4m3_bits" else data
    coding = Coding(as_factors(quantization.scales), as_factors(quantization.zero_points))
    return _as_operand(codes, packed), coding


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
