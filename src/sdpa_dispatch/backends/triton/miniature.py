"""A small random call that launches the same compiled kernels as a given one.

Triton specialises on whether a stride is 1 or a multiple of 16 and on each pointer's alignment, so those are
kept. So are the sizes that choose a tile. What only a long call would choose is forced, through `Gpu`.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Packing, is_prefix_of

from ...core.layouts import span_of
from ...core.shapes import unexpand
from ...quantization import QuantizedTensor

# Both end in part of a tile. With this window, every pass has full, masked and skipped tiles.
_ROWS, _KEYS, _LEFT, _RIGHT = 147, 277, 200, 9
_ALIGNED_KEYS = 272  # a mask's loads are vectorised where the keys are a multiple of 16
_LISTED_KEYS = 150
_ROWS_BY_ROW = 5
_WIDEST_PACKED_TILE = 33  # from so many rows of a KV head on, decode has its largest tile
_POOL_PAGES = 7
_MOST_DRAWS = 2**18 - 5  # a prime, so that no row of a larger tensor repeats another


def _shrunk(size: int, least: int, period: int) -> int:
    """The smallest size from `least` that shares the same factors with `period`. A size of 1 stays."""
    if size == 1:
        return 1
    return next(each for each in itertools.count(least) if math.gcd(each, period) == math.gcd(size, period))


class Miniature:
    """`launcher` is the forward launcher of `call`, whose tensors need hold no values. This one's are on the CPU."""

    def __init__(self, call: Call, launcher: Any) -> None:
        self._like, self._launcher, self._generator = call, launcher, torch.Generator().manual_seed(0)
        # The strides of outputs and gradients are products of the sizes.
        self._period = period = 16 // math.gcd(16, launcher.dim, launcher.value_dim)
        slopes = call.alibi_slopes
        head_period = 16 if slopes is not None and slopes.dim() == 2 else period

        if launcher.by_row:
            rows, group = _shrunk(launcher.q_len, _ROWS_BY_ROW, period), _WIDEST_PACKED_TILE
        elif launcher.pack_gqa:
            rows, group = launcher.q_len, -(-_WIDEST_PACKED_TILE // launcher.q_len)
        else:
            rows, group = _shrunk(max(launcher.q_len, 2), _ROWS, period), 2
        group = min(launcher.group_size, _shrunk(launcher.group_size, group, head_period))
        self._kv_heads = _shrunk(launcher.kv_heads, 2, head_period)
        self._heads, self._rows = self._kv_heads * group, rows
        self._batches = _shrunk(launcher.batches, 2, 1 if launcher.packed else period)
        is_aligned = call.attn_mask is not None and launcher.kv_len % 16 == 0
        self._keys = _ALIGNED_KEYS if is_aligned else _shrunk(launcher.kv_len, _KEYS, period)
        self.call = self._with_keywords(self._packed() if launcher.packed else self._dense())

    def like_output(self, like: Tensor) -> Tensor:
        """Random values in the shape of this call's output, laid out as `like` is."""
        return self._normal(like, self.call.query.shape[:3])

    def like_lse(self, like: Tensor | None) -> Tensor | None:
        return _contiguous(like, torch.randn(self.call.query.shape[:3], generator=self._generator))

    def _dense(self) -> Call:
        like, batches = self._like, self._batches
        call = self._with_operands((batches, self._heads, self._rows), (batches, self._kv_heads, self._keys))
        if like.attn_mask is not None:
            call = call._replace(attn_mask=self._mask(like.attn_mask))
        if (listed := like.key_indices) is not None:
            sizes = batches, self._kv_heads, self._rows, _LISTED_KEYS
            indices = self._mirrored(listed, sizes, lambda count: self._integers(-1, self._keys, count))
            call = call._replace(key_indices=indices)
        return call._replace(seqused_k=_contiguous(like.seqused_k, self._lengths(self._keys - 3)))

    def _packed(self) -> Call:
        like, period = self._like, self._period
        assert like.packing is not None
        rows, keys = self._lengths(self._rows), self._lengths(self._keys - 3)
        tokens = _shrunk(like.query.shape[2], max(sum(rows), 2), period)
        table = None
        if like.block_table is None:
            cache = 1, self._kv_heads, _shrunk(like.key.shape[2], max(sum(keys), 2), period)
            cu_seq_k = _offsets(keys, cache[2])
            keys = torch.tensor(cu_seq_k).diff().tolist()
        else:
            page_size = like.key.shape[2]
            width = -(-self._keys // page_size)
            cache = _shrunk(like.key.shape[0], min(2 * width, _POOL_PAGES), 1), self._kv_heads, page_size
            table, cu_seq_k = self._integers(0, cache[0], self._batches * width).view(-1, width), None
        cu_seq_q: Any = _contiguous(like.packing.cu_seq_q, _offsets(rows, tokens))
        return self._with_operands((1, self._heads, tokens), cache)._replace(
            packing=Packing(cu_seq_q, _contiguous(like.packing.cu_seq_k, cu_seq_k), self._rows, self._keys),
            seqused_k=_contiguous(like.seqused_k, keys),
            block_table=_contiguous(like.block_table, table),
        )

    def _lengths(self, longest: int) -> list[int]:
        """Keys in use are fewer than there is room for, so that a kernel which overlooks the lengths is wrong."""
        return [max(longest, 1), *[max(longest // 3, 1)] * (self._batches - 1)]

    def _with_operands(self, query_sizes: Sequence[int], cache_sizes: Sequence[int]) -> Call:
        like = self._like
        key = self._cache(like.key, cache_sizes)
        is_view = is_prefix_of(like.value, like.key)
        value = key[..., : like.value.shape[3]] if is_view else self._cache(like.value, cache_sizes)
        return Call(self._normal(like.query, query_sizes), key, value)

    def _with_keywords(self, call: Call) -> Call:
        """The values of the options compile nothing, so they are those at which a fault shows."""
        like, options, launcher = self._like, self._like.options, self._launcher
        options = options._replace(
            dropout_p=options.dropout_p and 0.25,
            scale=(1 if like.scale > 1e-30 else -1) * launcher.dim**-0.5,
            left=None if options.left is None else _LEFT,
            right=options.right and _RIGHT,
            bottom_right=True,
            softcap=options.softcap and 2.0,
            num_splits=3 if launcher.splits > 1 else 1 if options.num_splits == 1 else None,
        )
        slopes = torch.rand(self._batches, self._heads, generator=self._generator) / 64
        if like.alibi_slopes is not None and like.alibi_slopes.dim() == 1:
            slopes = slopes[0]
        return call._replace(
            options=options,
            alibi_slopes=_contiguous(like.alibi_slopes, slopes),
            sinks=_contiguous(like.sinks, 3 + torch.randn(self._heads, generator=self._generator)),
            seed=None if like.seed is None else _contiguous(like.seed, [20_011, -77, 5][: len(like.seed)]),
        )

    def _cache(self, like: Any, sizes: Sequence[int]) -> Any:
        if isinstance(like, Tensor):
            return self._normal(like, sizes)
        if like.data.is_floating_point():
            data, spread = self._normal(like.data, sizes), 1
        else:
            data = self._mirrored(like.data, sizes, lambda count: self._integers(-127, 128, count))
            spread = 8 if like.kind.endswith("4") else 128
        scales = self._mirrored(like.scales, sizes, lambda count: (1 + self._uniform(count)) / spread)
        zero_points = None
        if like.zero_points is not None:
            least, most = (spread * 3 // 4, spread + 1) if like.kind.startswith("u") else (0, 2)
            zero_points = self._mirrored(like.zero_points, sizes, lambda n: self._integers(least, most, n))
        return QuantizedTensor(data, scales, zero_points, kind=like.kind)

    def _mask(self, like: Tensor) -> Tensor:
        """With a block that is wholly hidden and one that is wholly shown."""
        is_bool = like.dtype == torch.bool

        def draw(count: int) -> Tensor:
            is_shown = self._uniform(count) > 0.2
            return is_shown if is_bool else torch.where(is_shown, self._uniform(count) * 4 - 2, -math.inf)

        mask = self._mirrored(like, (self._batches, self._heads, self._rows, self._keys), draw)
        unexpand(mask)[..., :128, :128].fill_(1)
        unexpand(mask)[..., :128, 128:256].fill_(False if is_bool else -math.inf)
        return mask

    def _normal(self, like: Tensor, sizes: Sequence[int]) -> Tensor:
        return self._mirrored(like, sizes, lambda count: torch.randn(count, generator=self._generator))

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator)

    def _integers(self, start: int, stop: int, count: int) -> Tensor:
        return torch.randint(start, stop, (count,), generator=self._generator)

    def _mirrored(self, like: Tensor, sizes: Sequence[int], draw: Any) -> Tensor:
        """It has these leading sizes, but where `like` has 1. Its strides are in the same order, and of the same
        kinds to Triton."""
        shape = [new if old > 1 else 1 for old, new in zip(like.shape, sizes, strict=False)]
        shape += like.shape[len(shape) :]
        strides, span = list(like.stride()), 1
        for axis in sorted(range(like.dim()), key=like.stride):
            if strides[axis]:
                strides[axis] = _shrunk(strides[axis], max(span, 2), 16)
                span += (shape[axis] - 1) * strides[axis]
        offset = like.data_ptr() % 16 // like.itemsize
        count = offset + span_of(shape, strides)
        values = draw(min(count, _MOST_DRAWS)).to(like.dtype)
        return values.repeat(-(-count // len(values))).as_strided(shape, strides, offset)


def _offsets(lengths: list[int], tokens: int) -> list[int]:
    return [min(each, tokens) for each in itertools.accumulate(lengths, initial=0)]


def _contiguous(like: Tensor | None, values: Any) -> Tensor | None:
    """With the dtype and alignment that `like` has when a kernel gets it."""
    if like is None:
        return None
    values, offset = torch.as_tensor(values), like.contiguous().data_ptr() % 16 // like.itemsize
    return torch.empty(offset + values.numel(), dtype=like.dtype)[offset:].view(values.shape).copy_(values)
