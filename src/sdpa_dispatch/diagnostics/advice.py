"""What can be said of all the calls from one site."""

import math
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..selection.decision import Decision
from . import patterns
from .record import passed_over

_PLACING_ROWS = {"align", "window_size", "seqused_k", "alibi_slopes"}
_SLOW = {"math": "math, which holds every score in memory", "tiled": "tiled, which is not a fused kernel"}
_OUR_MODULE = (
    "torch's nn.MultiheadAttention cannot take that. sdpa_dispatch.nn.MultiheadAttention loads its state dict, "
    "and takes window_size and align when it is made, and is_causal and seqused_k when it is called"
)


class Adviser:
    def __init__(self) -> None:
        self._notes: dict[str, str] = {}
        self._misfits: Tensor | None = None
        self._last_mask: tuple[Any, ...] = (lambda: None,)
        self._unmasked: set[tuple[int, int, bool]] = set()
        self._has_keywords = self._has_rows = False
        self._masks_are_legible = self._heads_are_legible = True
        self._unlike: Tensor | None = None
        # It is made during the site's first call.
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        self._is_in_torchs_module = "multi_head_attention_forward" in callers

    def read(self, decision: Decision, call: Call | None) -> None:
        self._read_decision(decision)
        if (
            call is None
            or not _has_values(call)
            or call.packing is not None
            or 0 in (*call.query.shape, *call.key.shape)
        ):
            self._masks_are_legible = self._heads_are_legible = False
            return
        with _compat.disable_tracing(has_fake_tensors=False):
            self._read_mask(decision, call)
            self._read_heads(call)

    def _read_decision(self, decision: Decision) -> None:
        name = decision.backend.value if decision.backend else ""
        has_fallen = name in _SLOW and decision.promotion is None
        if has_fallen and name not in self._notes:
            self._notes[name] = "\n".join(
                [f"it fell to {_SLOW[name]}. To leave it, cure one of these:", *passed_over(decision)]
            )
        for repair in decision.repairs:
            if ": copied " in repair:
                self._notes[repair] = (
                    f"each call makes a copy ({repair}); call .contiguous() once, where that is made"
                )

    def _read_mask(self, decision: Decision, call: Call) -> None:
        mask, pattern = call.attn_mask, (call.query.shape[-2], call.key.shape[-2], call.options.is_causal)
        self._has_keywords |= (
            bool(_PLACING_ROWS.intersection(decision.spec.features)) or call.options.bottom_right
        )
        if mask is None:
            self._unmasked.add(pattern)
        elif mask.dim() > 4 or "attn_mask" in decision.spec.gradients:
            self._masks_are_legible = False
        elif self._masks_are_legible:
            # Layers share one mask, so it is read once.
            state = pattern, _compat.version_of(mask)
            if self._last_mask[0]() is not mask or self._last_mask[1:] != state or state[1] is None:
                self._last_mask = weakref.ref(mask), *state
                self._has_rows |= mask.dim() > 1 and mask.shape[-2] > 1
                self._add(patterns.mask_statistics(mask, *pattern))

    def _add(self, mask_statistics: Tensor) -> None:
        self._misfits = (
            mask_statistics
            if self._misfits is None
            else torch.maximum(self._misfits, mask_statistics.to(self._misfits))
        )

    def _read_heads(self, call: Call) -> None:
        key, value = call.key, call.value
        if not self._heads_are_legible:
            return
        if (
            not (isinstance(key, Tensor) and isinstance(value, Tensor) and key.dim() == value.dim() == 4)
            or key.shape[1] != value.shape[1]
            or (self._unlike is not None and key.shape[1] != len(self._unlike) + 1)
        ):
            self._heads_are_legible = False
        else:
            unlike = patterns.kv_heads_differ(key, value)
            self._unlike = unlike if self._unlike is None else self._unlike | unlike.to(self._unlike)
            self._heads_are_legible = not (unlike.is_cpu and unlike.all())

    def advice(self) -> Iterator[str]:
        if self._masks_are_legible and self._misfits is not None:
            self._misfits = self._misfits.cpu()
            # Pasted keywords reach the site's calls without a mask too, so they must suit those.
            for rows, keys, is_causal in self._unmasked:
                self._add(
                    patterns.mask_statistics(
                        torch.ones((), dtype=torch.bool, device="cpu"), rows, keys, is_causal
                    )
                )
            if found := patterns.replacement(self._misfits.tolist(), self._has_keywords, self._has_rows):
                yield found
                if self._is_in_torchs_module and not found.endswith("attn_mask=None"):
                    yield _OUR_MODULE
        if self._heads_are_legible and self._unlike is not None:
            edges = [head for head, is_unlike in enumerate(self._unlike.tolist(), 1) if is_unlike]
            if (times := math.gcd(len(self._unlike) + 1, *edges)) > 1:
                kv_heads = (len(self._unlike) + 1) // times
                yield f"K and V repeat each head {times} times: pass their {kv_heads} own heads, with enable_gqa=True"
        yield from self._notes.values()


def _has_values(call: Call) -> bool:
    is_capturing = call.query.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or call.query.is_meta or _compat.is_fake(call.query) or _compat.is_transformed())
