"""The launcher for kernels that address memory by pointers and strides: those of flash and efficient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call, Quantized, dropout_terms
from ..tiles import CONVERTS_FP8, Gpu, Table, Tile, Tiles, lookup, mask_scan_pays
from .arguments import (
    Config,
    Factors,
    Inputs,
    KeyIndices,
    Mask,
    Operand,
    QuantFormat,
    QuantParams,
    encode_unspecialized,
    encode_unspecialized_int32,
    make,
)
from .kernel_cache import CompiledKernel, KernelCache, integer_specialization, pointer_specialization
from .launcher import Buffer, Launcher
from .layout import Layout, layout

Strides = tuple[Any, ...]
_UNQUANTIZED = QuantFormat()


class Storage(NamedTuple):
    """How keys or values lie in memory."""

    strides: Strides
    code_format: QuantFormat
    scales: Strides  # empty unless quantised
    zero_points: Strides

    def bind(self, stored: Any) -> tuple[Operand, QuantParams | None]:
        if not self.scales:
            return make(Operand, (stored, *self.strides)), None
        codes = stored.data.view(torch.uint8) if self.code_format.kind == "fp8_e4m3_bits" else stored.data
        zero_points = Factors(stored.zero_points, *self.zero_points) if self.zero_points else None
        return Operand(codes, *self.strides), QuantParams(Factors(stored.scales, *self.scales), zero_points)


class StridedLauncher(Launcher):
    """Whatever `make_config` reads must be in `specialization`, since a config is made only for a new kernel."""

    min_padded_dim = 16  # the narrowest matmul
    by_row = False  # a program takes one query row
    pack_gqa = False  # a tile's rows run over the query heads of one KV head

    def __init__(self, gpu: Gpu, kernels: KernelCache, call: Call) -> None:
        super().__init__(gpu, kernels, call)
        options, mask, packing = self.options, call.attn_mask, call.packing
        slopes, indices = call.alibi_slopes, call.key_indices
        self.operands: list[Layout] = []
        self.q_strides = self.add_operand(call.query, self.packed)
        self.k_storage, self.v_storage = self._storage(call.key), self._storage(call.value)
        self.mask = None if mask is None else self._layout(mask, False)
        self.variant: list[CompiledKernel] = []  # those that `kernel` has returned
        self.has_tile_lists = False
        if mask is not None and not self.by_row:
            is_forced = gpu.scans_masks is not None
            self.has_tile_lists = (
                bool(gpu.scans_masks) if is_forced else mask_scan_pays(self.q_len, self.kv_len)
            )
        self.keys_per_row, self.key_indices = self.kv_len, None
        if indices is not None:
            self.keys_per_row = indices.shape[3]
            self.key_indices = *self._layout(indices, False).strides, *encode_unspecialized(self.keys_per_row)
        self.slope_stride = slopes.shape[1] if slopes is not None and slopes.dim() == 2 else 0
        self.precision = _precision(call.query.dtype, gpu)
        self.has_head_offset = call.seed is not None and call.seed.shape[0] > 2

        scale, softcap = float(call.scale), options.softcap and float(options.softcap)
        self.defers_scale = _defers_scale(call, scale)
        logit_scale = scale if self.defers_scale else 1.0
        threshold, dropout_scale = dropout_terms(options.dropout_p)
        self.scalars = encode_unspecialized_int32(threshold), dropout_scale, scale, softcap, logit_scale

        offsets = () if packing is None else (packing.cu_seq_q, packing.cu_seq_k)
        self.specialize_on(call.block_table, call.seqused_k, slopes, call.sinks, call.seed, *offsets)
        self.specialization += (
            self.dim,
            self.value_dim,
            self.page_size,
            self.precision,
            self.has_head_offset,
            indices is None,
            integer_specialization(self.slope_stride),
            self.has_tile_lists,
            self.mask and self.kv_len % 16 == 0,
            options.left is None,
            options.right is None,
            softcap is None,
            self.defers_scale,
        )

    def add_operand(self, tensor: Tensor, packed: bool) -> Strides:
        """Returns the strides of its `Operand`."""
        found = self._layout(tensor, packed)
        self.operands.append(found)
        return found.strides[:3]

    def add_output(self, buffer: Buffer) -> Strides:
        """The same for a buffer, which is always aligned."""
        found = layout(buffer.shape, buffer.strides, self.packed)
        self.operands.append(found)
        self.specialization.append(found.specialization)
        return found.strides[:3]

    def _layout(self, tensor: Tensor, packed: bool) -> Layout:
        found = layout(tensor.shape, tensor.stride(), packed)
        self.specialization += (found.specialization, pointer_specialization(tensor))
        return found

    def _storage(self, stored: Tensor | Quantized) -> Storage:
        packed = self.packed and not self.page_size
        if isinstance(stored, Tensor):
            return make(Storage, (self.add_operand(stored, packed), _UNQUANTIZED, (), ()))
        kind, dim, scales, zero_points = stored.kind, stored.shape[3], stored.scales, stored.zero_points
        if kind == "fp8_e4m3" and self.gpu.family not in CONVERTS_FP8:
            kind = "fp8_e4m3_bits"
        code_format = QuantFormat(
            kind, dim // scales.shape[3], 0 if zero_points is None else dim // zero_points.shape[3]
        )
        self.specialization.append(code_format)
        factors = (
            self._factors(scales, packed),
            () if zero_points is None else self._factors(zero_points, packed),
        )
        return Storage(self.add_operand(stored.data, packed), code_format, *factors)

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
            *self.scalars,
        )
        return make(Inputs, fields)

    def padded(self, dim: int) -> int:
        return max(self.min_padded_dim, 1 << (dim - 1).bit_length())

    def table_tiles(self, table: Table) -> Tiles:
        return self.gpu.tiles or lookup(table, self.gpu.family, max(self.dim, self.value_dim))

    @property
    def needs_int64(self) -> bool:
        return self.gpu.needs_int64 or any(each.needs_int64 for each in (*self.operands, self.mask) if each)

    def make_config(self, tile: Tile) -> Config:
        options, mask = self.options, self.mask
        mask_per_key = False
        if mask is not None:
            _, head_stride, row_stride, _ = mask.strides
            mask_per_key = row_stride == 0 and (head_stride == 0 or not self.pack_gqa)
        return Config(
            tile_rows=tile.rows,
            tile_keys=tile.keys,
            dim=self.dim,
            padded_dim=self.padded(self.dim),
            value_dim=self.value_dim,
            padded_value_dim=self.padded(self.value_dim),
            precision=self.precision,
            stride_align=min(8, *(each.align for each in self.operands)),
            needs_int64=self.needs_int64,
            has_left=options.left is not None,
            has_right=options.right is not None,
            defers_scale=self.defers_scale,
            has_head_offset=self.has_head_offset,
            mask_per_key=mask_per_key,
            # Two variants only, or a growing key length would pass through five.
            mask_align=16 if mask and mask.align == 16 and self.kv_len % 16 == 0 else 1,
            page_size=self.page_size,
            k_format=self.k_storage.code_format,
            v_format=self.v_storage.code_format,
            pack_gqa=self.pack_gqa,
            has_tile_lists=self.has_tile_lists,
        )

    def kernel(self, function: Any, tile: Tile, **constants: Any) -> CompiledKernel:
        """Call it once all operands have been added.

        `constants` are fields of the config, or parameters of `function`. Together with `specialization` they must
        determine which arguments are None, and the dtypes of the buffers among them.
        """
        key = (function.fn, tile, *constants.items(), *self.specialization)
        kernel = self.kernels.get(key)
        if kernel is None:
            _device, *specialization = self.specialization
            name = repr((function.fn.__name__, tile, constants, specialization))
            fields = {name: constants.pop(name) for name in Config._fields if name in constants}
            constants["config"] = self.make_config(tile)._replace(**fields)
            kernel = CompiledKernel(
                function, self.device, constants, num_warps=tile.warps, num_stages=tile.stages
            )
            kernel.name, self.kernels[key] = name, kernel
        self.variant.append(kernel)
        return kernel


def _defers_scale(call: Call, scale: float) -> bool:
    """Whether the scale can be folded into the exponent: it is positive, and nothing is added to the scores."""
    return (
        scale > 1e-30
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
