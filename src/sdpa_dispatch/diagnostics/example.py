"""One call of a site, kept in linear memory and with none of its tensors, to be made again with random values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..api import scaled_dot_product_attention
from ..core.shapes import batch_shape_of
from ..core.spec import Spec
from ..varlen import varlen_attn
from . import patterns
from .patterns import Pattern
from .workload import TENSOR_KEYWORDS

Arguments = dict[str, Any]

# A larger call loses batches, since torch may hold all of its scores.
_MOST_SCORES = 2**28
_TORCHS_ARGUMENTS = {"query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"}


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]


class _MaskOutline(NamedTuple):
    """Each row sees the keys from its first to its last that any row sees. That is exact for every `Pattern`."""

    dtype: torch.dtype
    added_dims: int  # to make it 4-D
    first: Tensor
    stop: Tensor
    is_unpadded: Tensor

    @classmethod
    def of(cls, mask: Tensor) -> "_MaskOutline":
        mask = mask[(None,) * (added_dims := 4 - mask.dim())]
        shown = (mask if mask.dtype == torch.bool else mask > patterns.HIDING).to(torch.uint8)
        stop = (shown.shape[3] - shown.flip(3).argmax(3, keepdim=True)) * shown.amax(3, keepdim=True)
        first, is_unpadded = shown.argmax(3, keepdim=True), shown.amax(2, keepdim=True).bool()
        return cls(mask.dtype, added_dims, first, stop, is_unpadded)

    def mask(self, batches: int) -> Tensor:
        first, stop, is_unpadded = (each[:batches] for each in (self.first, self.stop, self.is_unpadded))
        keys = torch.arange(is_unpadded.shape[3], device=first.device)
        shown = (is_unpadded & (keys >= first) & (keys < stop))[(0,) * self.added_dims]
        return shown if self.dtype == torch.bool else torch.where(shown, 0.0, -math.inf).to(self.dtype)


class Example:
    @staticmethod
    def can_stand_for(call: Call) -> bool:
        is_dense = all(isinstance(each, Tensor) for each in call.qkv) and {*call.extras} <= {*TENSOR_KEYWORDS}
        return is_dense and (call.attn_mask is None or call.attn_mask.dim() <= 4)

    @staticmethod
    def rank_of(spec: Spec) -> tuple[bool, int]:
        """A site keeps its largest call, of those with a mask if there are any."""
        return spec.mask is not None, spec.score_bytes

    def __init__(self, call: Call, spec: Spec) -> None:
        self.rank, self.device, self._spec = self.rank_of(spec), call.query.device, spec
        self._layouts = {x: _Layout(getattr(call, x).shape, getattr(call, x).stride()) for x in spec.operands}
        self._mask = None if call.attn_mask is None else _MaskOutline.of(call.attn_mask)
        self._keywords = {name: getattr(call, name).detach().clone() for name in call.extras}
        self._heads_differ = None
        if call.key.dim() == call.value.dim() == 4 and call.key.shape[1] == call.value.shape[1]:
            self._heads_differ = patterns.kv_heads_differ(call.key, call.value)
        self._batches = spec.batches
        if all(each.dim() == 4 for each in call.qkv) and not call.extras:
            self._batches = min(max(_MOST_SCORES // (spec.heads * spec.queries * spec.keys), 1), spec.batches)

    @property
    def sizes(self) -> tuple[int, ...]:
        spec = self._spec
        return self._batches, spec.heads, spec.queries, spec.keys, spec.dim

    @property
    def repeats(self) -> int:
        """Of each of its KV heads."""
        return 1 if self._heads_differ is None else patterns.repeats_of(self._heads_differ)

    def arguments(self) -> Arguments:
        spec, options, generator = self._spec, self._spec.options, torch.Generator(self.device)
        found: Arguments = {name: each.clone() for name, each in self._keywords.items()}
        for name, (shape, strides) in self._layouts.items():
            sizes = (min(shape[0], self._batches), *shape[1:]) if self._batches < spec.batches else shape
            # Dense, in the order of the original's axes.
            order = sorted(range(len(shape)), key=lambda axis: -(strides[axis] or math.inf))
            tensor = torch.empty_permuted(sizes, order, dtype=spec.dtype, device=self.device)
            if strides[-1] != 1 and order[-1] == len(shape) - 1:
                tensor = tensor.new_empty(*sizes, 2)[..., 0]
            found[name] = tensor.normal_(generator=generator)
        if self._mask is not None:
            found["attn_mask"] = self._mask.mask(self._batches)
        found |= {"dropout_p": spec.dropout_p, "is_causal": spec.is_causal, "scale": options.scale}
        found["enable_gqa"] = spec.enable_gqa
        others = {
            "window_size": spec.window,
            "align": "bottom_right",
            "softcap": options.softcap,
            "return_lse": True,
        }
        return found | {name: each for name, each in others.items() if name in spec.features}

    def step(self, attend: Callable[..., Any], arguments: Arguments) -> Callable[[], Any]:
        """Forward, and backward if the call had one."""
        leaves = {x: arguments[x].detach().requires_grad_() for x in self._spec.gradients if x in arguments}
        forward = partial(attend, **arguments | leaves)

        def both_passes() -> Any:
            out = forward()
            out = out[0] if isinstance(out, tuple) else out
            return torch.autograd.grad(out, list(leaves.values()), out.detach(), allow_unused=True)

        return both_passes if leaves else forward


def on_ours(**arguments: Any) -> Any:
    return (varlen_attn if "cu_seq_q" in arguments else scaled_dot_product_attention)(**arguments)


on_torchs = _compat.torch_attention


def torch_takes(arguments: Arguments) -> bool:
    return arguments.keys() <= _TORCHS_ARGUMENTS and not (arguments["is_causal"] and "attn_mask" in arguments)


# Each of these follows one piece of advice.


def with_pattern(pattern: Pattern, arguments: Arguments) -> Arguments:
    changed = {name: each for name, each in arguments.items() if name != "attn_mask"} | pattern.keywords
    if "attn_mask" not in arguments or pattern.needs is None:
        return changed
    mask, (query, key, value) = arguments["attn_mask"], (arguments[x] for x in ("query", "key", "value"))
    if pattern.needs == "row":
        return changed | {"attn_mask": mask.amax(-2, keepdim=True)}
    shown, batch = patterns.shown_by(mask), batch_shape_of(query.shape, key.shape, value.shape)
    keys = torch.arange(key.shape[-2], device=key.device)
    if pattern.needs == "lengths":
        lengths = (shown * (keys + 1)).amax((1, 2, 3))
        return changed | {"seqused_k": lengths.expand(batch or (1,)).reshape(batch).int()}
    begins = (shown[:, 0].to(torch.uint8).argmax(2) == keys).expand(*batch or (1,), -1).flatten()
    offsets = F.pad(begins.nonzero().flatten(), (0, 1), value=len(begins)).int()
    longest = int(offsets.diff().max())
    for name in ("query", "key", "value"):
        by_head = arguments[name].expand(*batch or (1,), *(1, *arguments[name].shape)[-3:])
        changed[name] = by_head.transpose(-3, -2).flatten(0, -3)
    packing = {"cu_seq_q": offsets, "cu_seq_k": offsets, "max_q": longest, "max_k": longest}
    return changed | packing | {"enable_gqa": True}


def with_own_heads(repeats: int, arguments: Arguments) -> Arguments:
    own = {name: arguments[name][:, ::repeats].clone() for name in ("key", "value")}
    return arguments | own | {"enable_gqa": True}


def with_contiguous_operands(arguments: Arguments) -> Arguments:
    return arguments | {name: arguments[name].contiguous() for name in ("query", "key", "value")}
