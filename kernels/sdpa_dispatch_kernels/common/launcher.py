"""Turns a call into kernel arguments, and finds the kernels that were compiled for its kind."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..call import Call, Quantized, dropout_terms
from ..tiles import CONVERTS_FP8, LONGEST, Gpu, Table, Tile, Tiles, lookup, mask_scan_pays
from .arguments import (
    Config,
    Factors,
    Inputs,
    KeyIndices,
    Mask,
    Operand,
    QuantFormat,
    QuantParams,
    Sizes,
    encode_unspecialized,
    encode_unspecialized_int32,
    make,
)
from .compiled import CompiledLaunch, integer_kind, pointer_kind
from .interpreter import INTERPRETED
from .layout import Layout, layout

Strides = tuple[Any, ...]


class Plan(NamedTuple):
    """What is settled for one pass of one kind of call, whatever its lengths."""

    config: Config
    tiles: Tiles
    kernels: dict[Hashable, CompiledLaunch]


class Settings:
    """A GPU, and the plan for each kind of call that has come to it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.plans: dict[Hashable, Plan] = {}


class Storage(NamedTuple):
    """How keys or values lie in memory."""

    strides: Strides
    code_format: QuantFormat = QuantFormat()
    scales: Strides = ()
    zero_points: Strides = ()

    def bind(self, stored: Any) -> tuple[Operand, QuantParams | None]:
        if not self.scales:
            return make(Operand, (stored, *self.strides)), None
        codes = stored.data.view(torch.uint8) if self.code_format.kind == "fp8_e4m3_bits" else stored.data
        zero_points = Factors(stored.zero_points, *self.zero_points) if self.zero_points else None
        return Operand(codes, *self.strides), QuantParams(Factors(stored.scales, *self.scales), zero_points)


class Launcher:
    """The numbers that one pass gives its kernels, for one shape, layout and `Options`. It holds no tensor.

    While it is made, `kind` gathers all that Triton specialises on. Sizes are disguised, so they add nothing.
    """

    least_padding = 16  # of a head: the narrowest product
    by_row = False  # a program takes one query row

    def __init__(self, settings: Settings, call: Call) -> None:
        self.settings, self.options = settings, call.options
        query, mask, packing, slopes = call.query, call.attn_mask, call.packing, call.alibi_slopes
        self.packed = packing is not None
        self.batches, self.heads, self.queries, self.dim = query.shape
        self.key_slots, self.kv_heads, self.keys, self.value_dim = call.value.shape
        self.each_row, self.page_size = (self.batches, self.heads, self.queries), 0
        if call.block_table is not None:
            self.page_size, self.keys = self.keys, self.keys * call.block_table.shape[1]
        elif packing is not None:
            self.key_slots, self.keys = self.keys, max(1, min(packing.max_k, self.keys))
        if packing is not None:
            self.batches = packing.cu_seq_q.shape[0] - 1
            self.queries = max(1, min(packing.max_q, self.queries))
        if (longest := max(*self.each_row, self.batches, self.keys, self.key_slots)) > LONGEST:
            raise ValueError(f"the Triton kernels take at most {LONGEST} rows, keys or pages, got {longest}")

        self.kind: list[Hashable] = []
        self.operands: list[Layout] = []
        self.q_strides = self.operand(query, self.packed)
        self.k_storage, self.v_storage = self._storage(call.key), self._storage(call.value)
        self.mask = None if mask is None else self._layout(mask, False)
        self.has_block_mask = mask is not None and not self.by_row and mask_scan_pays(self.queries, self.keys)
        indices = call.key_indices
        self.topk = self.keys if indices is None else indices.shape[3]  # that a row's walk can have
        self.key_indices = (
            None
            if indices is None
            else (*self._layout(indices, False).strides, *encode_unspecialized(self.topk))
        )
        self.slope_stride = slopes.shape[1] if slopes is not None and slopes.dim() == 2 else 0
        self.precision = _precision(query.dtype, settings.gpu)
        self.has_head_offset = call.seed is not None and call.seed.shape[0] > 2
        self.defers_scale = _defers_scale(call)
        scale, softcap = float(call.scale), self.options.softcap and float(self.options.softcap)
        dropout_threshold, dropout_scale = dropout_terms(self.options.dropout_p)
        self.numbers = (
            encode_unspecialized_int32(dropout_threshold),
            dropout_scale,
            scale,
            softcap,
            scale if self.defers_scale else 1.0,
        )
        offsets = () if packing is None else (packing.cu_seq_q, packing.cu_seq_k)
        self.pointers(call.block_table, call.seqused_k, slopes, call.sinks, call.seed, *offsets)
        self.kind += (
            self.dim,
            self.value_dim,
            self.page_size,
            self.precision,
            self.has_head_offset,
            indices is None,
        )
        self.kind += (integer_kind(self.slope_stride), self.has_block_mask, self.mask and self.keys % 16 == 0)
        self.kind += (
            self.options.left is None,
            self.options.right is None,
            softcap is None,
            self.defers_scale,
        )

    def operand(self, tensor: Tensor, packed: bool) -> Strides:
        self.operands.append(self._layout(tensor, packed))
        return self.operands[-1].strides[:3]

    def pointers(self, *tensors: Tensor | None) -> None:
        """For tensors that are made contiguous."""
        self.kind += [tensor is None or pointer_kind(tensor.contiguous()) for tensor in tensors]

    def _layout(self, tensor: Tensor, packed: bool) -> Layout:
        found = layout(tensor.shape, tensor.stride(), packed)
        self.kind += (found.specialization, pointer_kind(tensor))
        return found

    def _storage(self, stored: Tensor | Quantized) -> Storage:
        packed = self.packed and not self.page_size
        if isinstance(stored, Tensor):
            return Storage(self.operand(stored, packed))
        kind, dim, scales, zero_points = stored.kind, stored.shape[3], stored.scales, stored.zero_points
        if kind == "fp8_e4m3" and self.settings.gpu.family not in CONVERTS_FP8:
            kind = "fp8_e4m3_bits"
        code_format = QuantFormat(
            kind, dim // scales.shape[3], 0 if zero_points is None else dim // zero_points.shape[3]
        )
        self.kind.append(code_format)
        factors = (
            self._factors(scales, packed),
            () if zero_points is None else self._factors(zero_points, packed),
        )
        return Storage(self.operand(stored.data, packed), code_format, *factors)

    def _factors(self, tensor: Tensor, packed: bool) -> Strides:
        slot, head, row, group = self._layout(tensor, packed).strides
        per_key = row or (self.page_size and slot)
        return slot or None, head, row if per_key else None, group

    def inputs(self, call: Call) -> Inputs:
        packing, block_table, seqused_k = call.packing, call.block_table, call.seqused_k
        slopes, sinks, seed = call.alibi_slopes, call.sinks, call.seed
        k, k_quant = self.k_storage.bind(call.key)
        v, v_quant = self.v_storage.bind(call.value)
        fields = (
            make(Operand, (call.query, *self.q_strides)),
            k,
            v,
            k_quant,
            v_quant,
            None if packing is None else packing.cu_seq_q.contiguous(),
            None if packing is None or packing.cu_seq_k is None else packing.cu_seq_k.contiguous(),
            None if block_table is None else block_table.contiguous(),
            self.mask and make(Mask, (call.attn_mask, *self.mask.strides)),
            self.key_indices and make(KeyIndices, (call.key_indices, *self.key_indices)),
            None if seqused_k is None else seqused_k.contiguous(),
            None if slopes is None else slopes.contiguous(),
            self.slope_stride,
            None if sinks is None else sinks.contiguous(),
            None if seed is None else seed.contiguous(),
            *self.numbers,
        )
        return make(Inputs, fields)

    def make_sizes(self, splits: int = 1) -> Sizes:
        options = self.options
        # A wider window changes nothing, and could overflow 32 bits.
        widest = self.queries + self.keys
        left, right = min(options.left or 0, widest), min(options.right or 0, widest)
        lengths = self.batches, self.heads, self.heads // self.kv_heads, self.queries, self.keys
        return Sizes(
            *encode_unspecialized(
                *lengths, self.each_row[2], self.key_slots, left, right, options.bottom_right, splits
            )
        )

    def find_plan(self, table: Table, *facts: Hashable) -> Plan:
        """Call it once all operands are known. `facts` are whatever else `make_plan` or a kernel depends on."""
        plans, kind = self.settings.plans, (*self.kind, *facts)
        self.plan = plans.get(kind) or plans.setdefault(kind, self.make_plan(table))
        return self.plan

    def make_plan(self, table: Table) -> Plan:
        options, gpu, mask = self.options, self.settings.gpu, self.mask
        config = Config(
            tile_rows=0,
            tile_keys=0,
            dim=self.dim,
            padded_dim=max(self.least_padding, 1 << (self.dim - 1).bit_length()),
            value_dim=self.value_dim,
            padded_value_dim=max(self.least_padding, 1 << (self.value_dim - 1).bit_length()),
            precision=self.precision,
            stride_align=min(8, *(each.align for each in self.operands)),
            needs_int64=any(each.needs_int64 for each in (*self.operands, mask) if each),
            has_left=options.left is not None,
            has_right=options.right is not None,
            defers_scale=self.defers_scale,
            has_head_offset=self.has_head_offset,
            mask_per_key=mask is not None and mask.strides[2] == 0,
            # Two variants only, or a growing key length would pass through five.
            mask_align=16 if mask and mask.align == 16 and self.keys % 16 == 0 else 1,
            page_size=self.page_size,
            k_format=self.k_storage.code_format,
            v_format=self.v_storage.code_format,
            has_block_mask=self.has_block_mask,
        )
        return Plan(config, gpu.tiles or lookup(table, gpu.family, max(self.dim, self.value_dim)), {})

    def kernel(self, function: Any, tile: Tile, **constants: Any) -> CompiledLaunch:
        """`constants` are fields of the config, or parameters of `function`. Together with the plan they must
        tell which of the arguments are None, and the dtypes of the buffers among them."""
        kernels, key = self.plan.kernels, (function.fn, tile, *constants.items())
        if key not in kernels:
            fields = {name: constants.pop(name) for name in Config._fields if name in constants}
            config = self.plan.config._replace(tile_rows=tile.rows, tile_keys=tile.keys, **fields)
            kernels[key] = CompiledLaunch(
                function,
                {"config": _wrapped(config), **constants},
                num_warps=tile.warps,
                num_stages=tile.stages,
                # Backward must round each score as forward did, so only `tl.fma` may fuse.
                enable_fp_fusion=False,
            )
        return kernels[key]


def _wrapped(constant: Any) -> Any:
    """Triton 3.6 compiles a constant tuple only if each field is wrapped, a tuple within it too. The
    interpreter cannot read the fields of a wrapped tuple."""
    if INTERPRETED:
        return constant
    fields = (_wrapped(field) if isinstance(field, tuple) else field for field in constant)
    return type(constant)(*map(tl.constexpr, fields))


def _defers_scale(call: Call) -> bool:
    """Whether the largest dot product is also the largest score, with nothing added to it."""
    return (
        call.scale > 1e-30
        and call.options.softcap is None
        and call.alibi_slopes is None
        and call.sinks is None
        and (call.attn_mask is None or call.attn_mask.dtype == torch.bool)
    )


def _precision(dtype: torch.dtype, gpu: Gpu) -> str:
    # AMD has no tf32x3, and of its targets only gfx942 compiles tf32.
    if dtype != torch.float32 or gpu.family == "amd":
        return "ieee"
    # On NVIDIA, ieee would use no matrix instruction.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
