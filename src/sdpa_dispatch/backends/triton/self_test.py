"""Keeps a kernel of flash or efficient from running until it has passed a test on the card.

Selection asks `rejection` about the kernels that a call is going to launch. A plan or a graph can reach others
later, such as those for a longer cache, so `Gate` also stands before every new launcher.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted, empty_output
from sdpa_dispatch_kernels.tiles import Gpu

from ... import _compat
from ...core import environment
from ...core.device_metadata import has_unchecked_metadata, nan_on_bad_metadata
from ...core.devices import Device
from ...core.layouts import span_of
from ...core.readable import is_capturing
from ...core.spec import Spec
from ..autograd.flat import map_tensors
from ..autograd.function import with_saveable_mask
from ..tiled.passes import PASSES as TILED
from .variant import BackwardArguments, Variant
from .verdicts import announce_once, verdict_on

MakePasses = Callable[[Gpu], Any]

# Called when a plan that was made has turned out wrong.
on_late_failure: list[Callable[[], None]] = []
# A new plan could meet the same kernels again, so such a failure rejects every call with these head dims.
_late_failures: dict[Hashable, str] = {}


def is_on(device: Device) -> bool:
    """By default on a GPU. The interpreter has to be asked."""
    wish = environment.flag("SDPA_SELF_TEST")
    return device.is_present and (not device.interpreted if wish is None else wish)


def _family(backend: str, device: Device, call: Call) -> Hashable:
    return backend, device, call.query.dtype, *(_compat.size_hint(x.shape[3]) for x in (call.key, call.value))


def rejection(
    backend: str, make_passes: MakePasses, gpu: Gpu, call: Call, spec: Spec, may_run: bool
) -> str | None:
    """Without `may_run`, only verdicts that are already known count."""
    device = spec.device
    if reason := _late_failures.get(_family(backend, device, call)):
        return reason
    may_run = may_run and not is_capturing(torch.device(device.label))
    with _compat.disable_tracing(has_fake_tensors=False):
        variants = _foreseen(make_passes, gpu, _outline(call), spec)
    for variant in variants:
        if reason := verdict_on(variant, device, may_run):
            if may_run:
                announce_once(_warning(backend, device, reason, "The next backend runs such calls"), variant)
            return reason
    return None


def _warning(backend: str, device: Device, reason: str, consequence: str) -> str:
    return f"{backend} failed its self-test on {device.label} ({device.model}): {reason}. {consequence}."


def _outline(call: Call) -> Call:
    """On meta, with the present values of symbolic sizes."""
    hint, starts = _compat.size_hint, dict[int, int]()

    def outlined(tensor: Tensor) -> Tensor:
        shape, strides = list(map(hint, tensor.shape)), list(map(hint, tensor.stride()))
        # A meta tensor's address is its offset. Only views of one tensor may seem to start at the same place.
        storage = torch.func.debug_unwrap(tensor).untyped_storage()
        offset = hint(tensor.storage_offset()) + starts.setdefault(id(storage), len(starts) << 44)
        memory = torch.empty(offset + span_of(shape, strides), dtype=tensor.dtype, device="meta")
        return memory.as_strided(shape, strides, offset)

    call, options = map_tensors(call, outlined), call.options
    left, right = (None if side is None else hint(side) for side in (options.left, options.right))
    if (packing := call.packing) is not None:
        call = call._replace(packing=packing._replace(max_q=hint(packing.max_q), max_k=hint(packing.max_k)))
    if options.dropout_p and call.seed is None:
        call = call._replace(seed=call.query.new_empty(2, dtype=torch.int32))
    return call._replace(options=options._replace(left=left, right=right))


def _foreseen(make_passes: MakePasses, gpu: Gpu, call: Call, spec: Spec) -> list[Variant]:
    """As `backends/autograd` will run the call, if the gradient of its output is laid out like the output."""
    is_wrapped = spec.traced or spec.transformed
    if spec.gradients and not is_wrapped:
        call = with_saveable_mask(call)
    keep_stats = bool(is_wrapped or spec.gradients or call.options.return_lse)
    variants = [Variant(make_passes, gpu, call, keep_stats)]
    query, key, value, attn_mask = (name in spec.gradients for name in ("query", "key", "value", "attn_mask"))
    wanted = Wanted(query=query, key=key, value=value, attn_mask=attn_mask)
    if any(wanted):
        out = empty_output(call.query, call.value.shape[3])
        lse, stats = (out.new_empty(*out.shape[:3], *more, dtype=torch.float32) for more in ((), (2,)))
        backward = BackwardArguments(
            Result(out, lse, stats), out, lse if call.options.return_lse else None, wanted
        )
        variants.append(Variant(make_passes, gpu, call, True, backward))
    return variants


class Gate:
    """For `LauncherCache.gate`."""

    def __init__(self, backend: str, make_passes: MakePasses, gpu: Gpu, device: Device, passes: Any) -> None:
        self._backend, self._make_passes, self._gpu, self._device = backend, make_passes, gpu, device
        self._passes = passes
        self._proved: set[Hashable] = set()

    def __call__(self, launcher: Any, call: Call, *others: Any) -> Any:
        """`others` are the pass's other arguments. A growing cache pays for this at each step."""
        kernels = tuple(launcher.variant)
        if (kernels in self._proved and not _late_failures) or not is_on(self._device):
            return launcher
        family, keep_stats, backward = _family(self._backend, self._device, call), others[0], None
        if len(others) > 1:
            keep_stats, backward = True, BackwardArguments(*others)
        if family in _late_failures:
            return _OnTiled(keep_stats, backward and backward.wanted)
        if kernels in self._proved:
            return launcher
        variant = Variant(self._make_passes, self._gpu, call, keep_stats, backward)
        verdict = verdict_on(variant, self._device, may_run=not is_capturing(call.query.device))
        if verdict is None:
            advice = "make one such call before the capture"
            announce_once(f"a kernel of {self._backend} enters a CUDA graph untested; {advice}", variant)
            return None
        if not verdict:
            self._proved.add(kernels)
            return launcher
        _late_failures[family] = verdict
        self._passes.forget_launchers()
        for listener in on_late_failure:
            listener()
        consequence = "This call and those in compiled graphs run on tiled, and others on the next backend"
        announce_once(_warning(self._backend, self._device, verdict, consequence), variant)
        return _OnTiled(keep_stats, backward and backward.wanted)


class _OnTiled:
    """A launcher for a call that is past selection. tiled takes any, and draws the same dropout pattern."""

    def __init__(self, keep_stats: bool, wanted: Wanted | None) -> None:
        self._keep_stats, self._wanted = keep_stats, wanted

    def run(self, call: Call, *backward: Any) -> Result | Gradients:
        # In backward too, since another kernel's statistics need not suit this one's rounding.
        result = TILED.forward(call, self._keep_stats)
        if has_unchecked_metadata(call):
            out, lse = nan_on_bad_metadata(lambda _: result[:2], call)
            result = result._replace(out=out, lse=lse)
        if self._wanted is None:
            return result
        _, grad_out, grad_lse = backward
        return TILED.backward(call, result, grad_out, grad_lse, self._wanted)
