"""Runs a call that verify saved on every backend, and prints each one's error against float64."""

import argparse
import functools
import math
from pathlib import Path

import torch

from sdpa_dispatch_kernels.call import Call

from ..backends.autograd.flat import map_tensors
from ..core import environment
from ..core.dropout import draw_seed
from ..core.layouts import copy_with_layout
from ..diagnostics import non_finite, saved_call
from ..diagnostics.accuracy import InconclusiveError, Results, patterned_upstream
from ..diagnostics.saved_call import SavedCall
from ..diagnostics.trial import Child
from ..diagnostics.workload import present_device
from ..diagnostics.yardstick import Upstream, Yardstick, precision_of
from ..runtime import observers, plans
from ..selection.names import BACKENDS, SDPBackend
from ..selection.switches import sdpa_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the path in a VerificationError")
    parser.add_argument(
        "--device", help="by default the CPU if the call ran there, and otherwise the accelerator"
    )


def run(options: argparse.Namespace) -> int:
    saved = saved_call.load(options.file.expanduser())
    device = present_device(options.device or ("cpu" if saved.device_kind == "cpu" else None))
    print(saved.failure)
    for found in (non_finite_inputs := non_finite.in_inputs(saved.call)):
        print(f"note: {found}")
    if non_finite_inputs and saved.gradients:
        print("note: gradients are not compared, since backends may spread such an entry differently")
        saved = saved._replace(gradients=())
    if saved.call.options.dropout_p and saved.call.seed is None:
        saved = saved._replace(call=saved.call._replace(seed=draw_seed(torch.device("cpu"))))
    print(f"\nOn {device}, each result's error as a share of the bound:")
    # A kernel that failed its self-test would be skipped, where it should be shown to fail.
    with environment.overridden("SDPA_SELF_TEST", "0"), Child() as child:
        replay = _Replay(saved, device, child)
        outcomes = [replay.report(backend) for backend in BACKENDS]
    return int(False in outcomes)


class _Replay:
    def __init__(self, saved: SavedCall, device: str, child: Child) -> None:
        self._saved, self._device, self._child = saved, device, child
        self._measures = functools.cache(self._measure)

    def report(self, backend: str) -> bool | None:
        """Whether it is within the bound, or None if it does not take the call."""
        saved, notes = self._saved, []
        if drops_otherwise := bool(saved.call.options.dropout_p and BACKENDS[backend].has_own_dropout):
            saved, notes = _without_dropout(saved), ["without dropout, whose pattern is its own"]
        with sdpa_kernel(backend):
            rejections = plans.explain(_placed(saved, self._device)).rejections[SDPBackend(backend)]
        if rejections:
            print(f"  {backend:<10} skipped  {': '.join(rejections[0])}")
            return None
        try:
            attend = functools.partial(self._child.call, _results) if BACKENDS[backend].opt_in else _results
            got = attend(backend, saved, self._device)
        except Exception as error:  # Reported, so that the other backends still get their turn.
            print(f"  {backend:<10} FAILED   {error!r}", flush=True)
            return False
        yardstick, lost = self._measures(drops_otherwise)
        # Where the definition gives NaN, so may a backend.
        got = {
            x: torch.where(lost[x] & ~each.isfinite(), yardstick.exact[x], each) for x, each in got.items()
        }
        shares = yardstick.shares(got)
        is_right = not any(isinstance(each, float) and each > 1 for each in shares.values())
        errors = ", ".join([*(f"{name} {_shown(share)}" for name, share in shares.items()), *notes])
        print(f"  {backend:<10} {'ok' if is_right else 'FAILED':<8} {errors}", flush=True)
        return is_right

    def _measure(self, drops_otherwise: bool) -> tuple[Yardstick, Results]:
        """With the places where the definition's results are NaN or overflow."""
        saved = _without_dropout(self._saved) if drops_otherwise else self._saved
        dtype = precision_of(saved.call.query.dtype, torch.device(self._device))

        def of(call: Call) -> Yardstick:
            return Yardstick.of_call(call, saved.gradients, saved.upstream, dtype)

        def cleaned() -> Yardstick:
            key, value = (
                x.nan_to_num(0, 0, 0) if isinstance(x, torch.Tensor) else x for x in saved.call.qkv[1:]
            )
            return of(saved.call._replace(key=key, value=value))

        yardstick = of(saved.call)
        return yardstick.past_hidden_nan(cleaned), yardstick.lost()


def _shown(share: float | InconclusiveError) -> str:
    if isinstance(share, InconclusiveError):
        return "cannot be judged"
    return "without bound" if share == math.inf else f"{share:,.2f}"


def _without_dropout(saved: SavedCall) -> SavedCall:
    return saved._replace(
        call=saved.call._replace(options=saved.call.options._replace(dropout_p=0.0), seed=None)
    )


def _placed(saved: SavedCall, device: str) -> Call:
    call = map_tensors(saved.call, lambda tensor: copy_with_layout(tensor, device))
    for name in saved.gradients:
        getattr(call, name).requires_grad_()
    return call


def _results(backend: str, saved: SavedCall, device: str) -> Results:
    call = _placed(saved, device)
    with sdpa_kernel(backend), observers.unobserved():
        out, lse = plans.run(call)
        found = {"out": out} if lse is None else {"out": out, "lse": lse}
        if saved.gradients:
            upstream = saved.upstream or Upstream(patterned_upstream(out))
            pairs = [
                (x, grad.to(device)) for x, grad in zip((out, lse), upstream, strict=True) if grad is not None
            ]
            leaves = [getattr(call, name) for name in saved.gradients]
            outputs, upstreams = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(outputs, leaves, upstreams, materialize_grads=True)
            found |= {f"d{name}": each for name, each in zip(saved.gradients, gradients, strict=True)}
    return {name: each.detach().cpu() for name, each in found.items()}
