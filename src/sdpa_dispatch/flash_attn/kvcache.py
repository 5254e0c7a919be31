"""A step of generation: the append, rotary embedding, and attention over the cache."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..adapters.autocast import autocast_dtype
from ..api import Operand
from ..core.arguments import as_window
from ..core.readable import is_readable
from ..core.shapes import rearranged
from ..errors import InvalidArgumentError
from ..quantization import QuantizedTensor
from ..varlen import varlen_attn
from .layout import Window, as_keywords, check_rank, dense


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Operand,
    v_cache: Operand,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache after `cache_seqlens` tokens, and attends to it. There is no backward pass.

    The cache is (batches, room, Hk, E), or with `block_table` (pages, page size, Hk, E). Rotary embedding applies to
    `q` and `k`. Unless the call is causal or has a window, every row of `q` takes the position of the first.

    Either cache may be a `QuantizedTensor`, which quantises what is written. A call that fails leaves both unchanged.
    """
    cache = _Cache(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    keywords = as_keywords(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise InvalidArgumentError("k needs v, and rotary_cos needs rotary_sin: pass both or neither")
    with torch.no_grad():
        if k is None or v is None:
            if rotary_cos is not None:
                raise InvalidArgumentError("rotary_cos and rotary_sin need the new k and v")
            return cache.attend(q, 0, num_splits, return_softmax_lse, keywords)
        k, v = _autocast("k", k, k_cache), _autocast("v", v, v_cache)
        positions, places = cache.room_for(k, v)
        if rotary_cos is not None and rotary_sin is not None:
            has_band = keywords["is_causal"] or as_window(window_size) != (None, None)
            steps = torch.arange(q.shape[1], device=q.device) * int(has_band)
            q = _rotated(q, rotary_cos, rotary_sin, positions[:, :1] + steps, rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        overwritten = [(part, part[places]) for part in (*_written_parts(k_cache), *_written_parts(v_cache))]
        try:
            k_cache[places], v_cache[places] = k, v
            return cache.attend(q, k.shape[1], num_splits, return_softmax_lse, keywords)
        except BaseException:
            for part, old in overwritten:
                part[places] = old
            raise


def _written_parts(cache: Operand) -> list[Tensor]:
    return cache.written_parts() if isinstance(cache, QuantizedTensor) else [cache]


def _parts_by_token(cache: Operand) -> list[Tensor]:
    """As `rearranged` sees them."""
    parts = cache.parts() if isinstance(cache, QuantizedTensor) else (cache,)
    return [part.expand(*cache.shape[:3], -1) for part in parts if part is not None]


def _autocast(name: str, new: Tensor, cache: Operand) -> Tensor:
    check_rank(name, new)
    is_cast = (
        new.is_floating_point() and new.dtype != torch.float64 and autocast_dtype(new.device) == cache.dtype
    )
    return new.to(cache.dtype) if is_cast else new


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, is_interleaved: bool) -> Tensor:
    check_rank("rotary_cos", cos, "(positions, pairs of channels)")
    check_rank("rotary_sin", sin, "(positions, pairs of channels)")
    if cos.device != x.device or sin.device != x.device:
        raise InvalidArgumentError(
            f"rotary_cos and rotary_sin must be on {x.device}, got {cos.device} and {sin.device}"
        )
    if cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise InvalidArgumentError(
            f"rotary_cos and rotary_sin must both be (positions, at most {x.shape[3] // 2}), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    _check_range("a position for rotary_cos", positions, len(cos))
    dim, wide = 2 * cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (each[positions][:, :, None].to(wide) for each in (cos, sin))
    axis = -1 if is_interleaved else -2
    first, second = x[..., :dim].unflatten(-1, (-1, 2) if is_interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., dim:]], -1)


def _check_range(name: str, indices: Tensor, stop: int) -> None:
    if is_readable(indices) and ((indices < 0) | (indices >= stop)).any():
        outside = indices[(indices < 0) | (indices >= stop)]
        raise InvalidArgumentError(f"{name} is {int(outside[0])}; it must lie between 0 and {stop - 1}")


class _Cache:
    """Where each batch's keys lie."""

    def __init__(
        self, q: Tensor, keys: Operand, values: Operand, lengths: Any, owners: Any, pads: Any, table: Any
    ) -> None:
        for name, tensor in (("q", q), ("k_cache", keys), ("v_cache", values)):
            check_rank(name, tensor, takes_codes=name != "q")
        if table is not None and (owners is not None or pads is not None):
            raise InvalidArgumentError("block_table takes neither cache_batch_idx nor cache_leftpad")
        lengths = q.new_full(q.shape[:1], lengths, dtype=torch.int32) if isinstance(lengths, int) else lengths
        by_batch = {
            "cache_seqlens": lengths,
            "cache_batch_idx": owners,
            "cache_leftpad": pads,
            "block_table": table,
        }
        for name, tensor in by_batch.items():
            if tensor is not None:
                check_rank(name, tensor, "(batch, pages)" if name == "block_table" else "(batch)")
                if len(tensor) != len(q) or tensor.is_floating_point():
                    raise InvalidArgumentError(f"{name} takes integers for each of the {len(q)} batches of q")
        if table is None and owners is None and keys.shape[0] < len(q):
            raise InvalidArgumentError(f"k_cache has {keys.shape[0]} batches, and q has {len(q)}")
        if owners is not None:
            _check_range("an entry of cache_batch_idx", owners, keys.shape[0])
        self.keys, self.values, self.lengths, self.owners, self.pads, self.table = (
            keys,
            values,
            lengths,
            owners,
            pads,
            table,
        )
        self.batches, self.room = len(q), keys.shape[1] * (1 if table is None else table.shape[1])

    def _pages(self) -> Tensor:
        """A cache without pages has one for each batch."""
        if self.table is not None:
            return self.table
        return (torch.arange(self.batches, device=self.keys.device) if self.owners is None else self.owners)[
            :, None
        ]

    def room_for(self, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The positions of new tokens, and their pages and slots."""
        if self.lengths is None:
            raise InvalidArgumentError("k and v need cache_seqlens, to say where they go")
        if self.keys.shape[1] != self.values.shape[1]:
            raise InvalidArgumentError(
                f"k_cache and v_cache differ in length: {tuple(self.keys.shape)} and {tuple(self.values.shape)}"
            )
        for name, new, cache in (("k", k, self.keys), ("v", v, self.values)):
            if not (is_compiling() or torch.is_inference_mode_enabled()) and any(
                part.is_inference() for part in _written_parts(cache)
            ):
                raise InvalidArgumentError(
                    f"{name}_cache was made under inference_mode, so it can be written only under inference_mode"
                )
            fitting = (self.batches, k.shape[1], *cache.shape[2:])
            takes_dtype = new.dtype == cache.dtype or (
                isinstance(cache, QuantizedTensor) and new.is_floating_point()
            )
            if new.shape != fitting or not takes_dtype or new.device != cache.device:
                raise InvalidArgumentError(
                    f"{name} must be {fitting} {cache.dtype} on {cache.device}, "
                    f"got {tuple(new.shape)} {new.dtype} on {new.device}"
                )
        positions = self.lengths[:, None] + torch.arange(k.shape[1], device=k.device)
        _check_range("a new token's place in the cache", positions, self.room)
        pages = self._pages().gather(1, positions // self.keys.shape[1])
        _check_range("a new token's page in block_table", pages, self.keys.shape[0])
        # A negative page would count from the end, into another request's tokens. One past the end asserts.
        pages = pages if is_readable(pages) else pages.masked_fill(pages < 0, self.keys.shape[0])
        return positions, (pages, positions % self.keys.shape[1])

    def _used_after(self, pads: Tensor, ends: Tensor) -> Tensor:
        """Packed, one batch's excess would be the next one's tokens. Where nothing can raise, -1 gives NaN."""
        _check_range("an entry of cache_seqlens", ends, self.room + 1)
        is_bad = (pads < 0) | (pads > ends) | (ends > self.room)
        if is_readable(is_bad) and is_bad.any():
            raise InvalidArgumentError("each cache_leftpad must lie between 0 and its cache_seqlens")
        return (ends - pads).masked_fill(is_bad if self.owners is None else is_bad | (self.owners < 0), -1)

    def _packed(self, pads: Tensor, longest: int) -> tuple[Operand, Operand, Tensor]:
        """Keys, values and offsets for `varlen_attn`: a view where there is one, or else `longest` tokens of each."""
        caches, steps = (self.keys, self.values), torch.arange(self.batches + 1, device=pads.device)
        step = self._tokens_between_batches()
        if step is None:
            slots = (pads[:, None] + torch.arange(longest, device=pads.device)).clamp(0, self.room - 1)
            pages = self._pages().expand_as(slots).flatten()
            keys, values = (each[pages, slots.flatten()] for each in caches)
            return keys, values, steps * longest
        tokens = (self.batches - 1) * step + self.room

        def as_one_run(part: Tensor) -> Tensor:
            if step == self.room:
                return part[: self.batches].flatten(0, 1)
            return part.as_strided((tokens, *part.shape[2:]), part.stride()[1:])

        keys, values = (rearranged(each, as_one_run) for each in caches)
        return keys, values, (steps * step + torch.nn.functional.pad(pads, (0, 1))).clamp_max(tokens)

    def _tokens_between_batches(self) -> int | None:
        """Batches that lie a whole number of tokens apart are one run of tokens, whatever lies between them."""
        if self.owners is not None or not self.batches:
            return None
        if self.batches == 1 or is_compiling() or not self.room:  # A graph is free to change its strides.
            return self.room
        step = self.keys.stride(0) // max(self.keys.stride(1), 1)
        is_whole = all(
            part.stride(0) == step * part.stride(1) and each.stride(3) == 1
            for each in (self.keys, self.values)
            for part in _parts_by_token(each)
        )
        # Autocast would convert what lies between them too, unless it can read the lengths.
        takes_gaps = all(
            not isinstance(each, Tensor)
            or is_readable(each)
            or autocast_dtype(each.device) in (None, each.dtype)
            for each in (self.keys, self.values)
        )
        return step if is_whole and (step == self.room or (step > self.room and takes_gaps)) else None

    def attend(
        self, q: Tensor, added: int, num_splits: int, return_lse: bool, keywords: dict[str, Any]
    ) -> Any:
        (batches, rows), keys, values = q.shape[:2], self.keys, self.values
        used = None if self.lengths is None else self.lengths + added
        if self.owners is None and self.pads is None and self.table is None and not num_splits:
            return dense(
                q, keys[:batches], values[:batches], seqused_k=used, return_lse=return_lse, **keywords
            )
        used = q.new_full((batches,), self.room, dtype=torch.int32) if used is None else used
        steps = torch.arange(batches + 1, device=q.device)
        table: Tensor | None = self._pages()
        starts = None
        longest = self.room
        if self.pads is not None:  # Packed keys may start anywhere.
            table, used = None, self._used_after(self.pads, used)
            longest = max([1, *used.tolist()]) if is_readable(used) else longest
            keys, values, starts = self._packed(self.pads.clamp(0, self.room), longest)
        results = varlen_attn(
            q.flatten(0, 1),
            keys,
            values,
            steps * rows,
            starts,
            rows,
            longest,
            seqused_k=used,
            block_table=table,
            num_splits=num_splits,
            return_lse=return_lse,
            **keywords,
        )
        if isinstance(results, Tensor):
            return results.unflatten(0, (batches, rows))
        return results[0].unflatten(0, (batches, rows)), results[1].unflatten(1, (batches, rows)).transpose(
            0, 1
        )
