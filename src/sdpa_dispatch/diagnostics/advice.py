"""What can be said of all the calls from one layer at one line."""

import functools
import linecache
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call
from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from .. import _compat
from ..runtime.origin import Origin
from ..selection.decision import Decision
from . import patterns
from .example import Arguments, Example, with_contiguous_operands, with_own_heads, with_pattern
from .gains import Proposal
from .patterns import Pattern
from .record import passed_over

_PLACING_ROWS = {"align", "window_size", "seqused_k", "alibi_slopes"}
_SLOW = {"math": "math, which holds every score in memory", "tiled": "tiled, which is not a fused kernel"}
_OUR_MODULE = (
    "\ntorch's nn.MultiheadAttention cannot take that. sdpa_dispatch.nn.MultiheadAttention loads its state dict, "
    "and takes window_size and align when it is made, and is_causal and seqused_k when it is called"
)
_DISPATCH = (
    'call sdpa_dispatch.register_transformers(), and load the model with attn_implementation="dispatch"'
)
_PATCH = "the call is quicker here than in torch: call sdpa_dispatch.patch() at the start"


class MaskReader:
    """Layers share a few masks, so each is read once."""

    def __init__(self) -> None:
        self._latest: deque[tuple[Any, Any, Tensor]] = deque(maxlen=4)
        self.no_mask = functools.cache(
            partial(patterns.mask_statistics, torch.ones((), dtype=torch.bool, device="cpu"))
        )

    def statistics(self, mask: Tensor, *sizes: Any) -> Tensor:
        version = _compat.version_of(mask)
        for known, state, found in self._latest:
            if known() is mask and state == (sizes, version):
                return found
        found = patterns.mask_statistics(mask, *sizes)
        if version is not None:
            self._latest.append((weakref.ref(mask), (sizes, version), found))
        return found


class Adviser:
    def __init__(self, origin: Origin, masks: MaskReader) -> None:
        self._origin, self._masks = origin, masks
        self.example: Example | None = None
        self.notes: dict[str, str] = {}  # by backend
        self._copies: dict[str, None] = {}
        self._misfits: Tensor | None = None
        self._unmasked: set[tuple[int, int, bool]] = set()
        self._has_keywords = self._has_rows = False
        self._masks_are_legible = self._heads_are_legible = True
        self._unlike: Tensor | None = None

    def read(self, decision: Decision, call: Call | None) -> None:
        """`call` is None where it has no values."""
        self._read_decision(decision)
        if call is None or call.packing is not None or 0 in (*call.query.shape, *call.key.shape):
            self._masks_are_legible = self._heads_are_legible = False
        elif self._origin.caller != "transformers":  # That is "dispatch", or a model that cannot be changed.
            self._read_mask(decision, call)
            self._read_heads(call)
            is_larger = self.example is None or Example.rank_of(decision.spec) > self.example.rank
            if is_larger and Example.can_stand_for(call):
                self.example = Example(call, decision.spec)

    def _read_decision(self, decision: Decision) -> None:
        name = decision.backend.value if decision.backend else ""
        has_fallen = name in _SLOW and decision.promotion is None
        if has_fallen and name not in self.notes:
            self.notes[name] = "\n".join(
                [f"it fell to {_SLOW[name]}, for these reasons:", *passed_over(decision)]
            )
        self._copies |= dict.fromkeys(repair for repair in decision.repairs if ": copied " in repair)

    def _read_mask(self, decision: Decision, call: Call) -> None:
        mask, rows, is_causal = call.attn_mask, call.query.shape[-2], call.options.is_causal
        has_rows = mask is not None and mask.dim() > 1 and mask.shape[-2] > 1
        if self._origin.caller == "transformers_sdpa" and _may_be_heads(rows, has_rows, is_causal):
            rows = 1
        self._has_keywords |= (
            bool(_PLACING_ROWS.intersection(decision.spec.features)) or call.options.bottom_right
        )
        if mask is None:
            self._unmasked.add((rows, call.key.shape[-2], is_causal))
        elif mask.dim() > 4 or "attn_mask" in decision.spec.gradients:
            self._masks_are_legible = False
        elif self._masks_are_legible:
            self._has_rows |= has_rows
            found = self._masks.statistics(mask, rows, call.key.shape[-2], is_causal)
            self._misfits = found if self._misfits is None else self._misfits.maximum(found.to(self._misfits))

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

    @functools.cached_property
    def pattern(self) -> Pattern | None:
        """Once the last call has been read."""
        if not self._masks_are_legible or self._misfits is None:
            return None
        # Pasted keywords reach the site's calls without a mask too, so they must suit those.
        found = torch.stack([self._misfits.cpu(), *(self._masks.no_mask(*each) for each in self._unmasked)])
        return patterns.replacement(found.amax(0).tolist(), self._has_keywords, self._has_rows)

    def proposals(self, is_patched_for_now: bool) -> Iterator[Proposal]:
        """`is_patched_for_now`: the script would have run on torch's kernels, if it does not ask for ours."""
        if self.example is None:
            return
        pattern, caller = self.pattern, self._origin.caller
        if caller == "transformers_sdpa":
            text = _DISPATCH if pattern is None else f"{_with_its_window(pattern)}: {_DISPATCH}"
            yield Proposal(text, self._as_on_dispatch, is_patched_for_now, is_for_our_function=False)
            return
        if pattern is not None:
            is_keyword = bool(pattern.keywords or pattern.needs)
            text = f"{pattern.meaning}: {pattern.remedy}" + _OUR_MODULE * (
                caller == "multihead" and is_keyword
            )
            yield Proposal(text, partial(with_pattern, pattern))
        if (
            self._heads_are_legible
            and self._unlike is not None
            and (times := patterns.repeats_of(self._unlike)) > 1
        ):
            own = f"pass their {(len(self._unlike) + 1) // times} own heads, with enable_gqa=True"
            yield Proposal(f"K and V repeat each head {times} times: {own}", partial(with_own_heads, times))
        if self._copies:
            text = f"each call makes a copy ({'; '.join(self._copies)}); call .contiguous() once, where that is made"
            yield Proposal(text, with_contiguous_operands)
        if is_patched_for_now and not any(
            "sdpa_dispatch" in x for x in linecache.getlines(self._origin.file)
        ):
            yield Proposal(_PATCH, dict, replaces_torch=True, is_for_our_function=False)

    def _as_on_dispatch(self, arguments: Arguments) -> Arguments:
        assert self.example is not None
        query, mask = arguments["query"], arguments.get("attn_mask")
        if _may_be_heads(query.shape[2], mask is not None and mask.shape[2] > 1, arguments["is_causal"]) and (
            mask is None or mask.shape[1] == 1
        ):
            arguments = arguments | {"query": query.flatten(1, 2)[:, :, None], "enable_gqa": True}
        if (repeats := self.example.repeats) > 1:
            arguments = with_own_heads(repeats, arguments)
        return arguments if self.pattern is None else with_pattern(self.pattern, arguments)


def _may_be_heads(rows: int, mask_has_rows: bool, is_causal: bool) -> bool:
    """In a decode step, transformers passes the query heads of a KV head as rows. They share one position."""
    return rows <= MAX_DECODE_Q_LEN and not (mask_has_rows or is_causal)


def _with_its_window(pattern: Pattern) -> str:
    left, right = pattern.keywords.get("window_size", (None, None))
    if left is None or right is None:
        return pattern.meaning
    return pattern.meaning.replace("a window", f"a window of {left + 1 + right} keys")
