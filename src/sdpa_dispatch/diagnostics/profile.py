"""`profile`: what attention costs at each call site, and what would make it cheaper."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..backends.autograd.flat import DIFFERENTIABLE
from ..core.readable import is_capturing
from ..runtime.debug_log import call_site
from ..runtime.observers import Run, observing
from ..selection.decision import Decision
from .advice import Adviser
from .report import Report, Site
from .stopwatch import Stopwatch


class _Tally:
    """One site, while its calls arrive. It holds no tensor of theirs."""

    def __init__(self) -> None:
        self.backends: Counter[str] = Counter()
        self.sizes: dict[str, tuple[int, int]] = {}
        self.untimed = self.workspace_bytes = 0
        self.forward, self.backward, self.adviser = Stopwatch(), Stopwatch(), Adviser()

    def count(self, decision: Decision) -> None:
        spec = decision.spec
        self.backends[decision.backend.value if decision.backend else "none"] += 1
        self.workspace_bytes = max(self.workspace_bytes, decision.workspace_bytes)
        for name, size in zip(
            "BHLSE", (spec.batches, spec.heads, spec.queries, spec.keys, spec.dim), strict=True
        ):
            least, most = self.sizes.get(name, (size, size))
            self.sizes[name] = min(least, size), max(most, size)

    def site(self, file: str, line: int, seconds: float) -> Site:
        forward, backward = self.forward.total(), self.backward.total()
        return Site(
            file,
            line,
            self.backends.total(),
            self.untimed,
            self.sizes,
            dict(self.backends),
            forward,
            backward,
            (forward + backward) / seconds,
            self.workspace_bytes,
            list(self.adviser.advice()),
        )


class _Profiler:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, int], _Tally] = {}
        self._lock = threading.Lock()
        self._reading = Stopwatch()  # our own time, which is no part of the run
        self._start = time.perf_counter()

    def __call__(self, decision: Decision, call: Call | None, run: Run | None) -> Run | None:
        site = call_site()
        is_real = call is not None and not (_compat.is_fake(call.query) or is_capturing(call.query.device))
        device = call.query.device if call is not None and is_real else torch.device("cpu")
        with self._lock:
            start = Stopwatch.now(device)
            tally = self._tallies.get(site) or self._tallies.setdefault(site, _Tally())
            tally.count(decision)
            tally.adviser.read(decision, call)
            tally.untimed += run is None or not is_real
            self._reading.add(start, Stopwatch.now(device))
        if run is None or not is_real:
            return run
        return partial(self._timed, tally, run, bool(decision.spec.gradients))

    def _timed(self, tally: _Tally, run: Run, has_backward: bool, call: Call) -> Any:
        device, started = call.query.device, list[Any]()

        def begin_backward(gradients: Any) -> None:
            if not started:
                started.append(Stopwatch.now(device))

        def end_backward(gradients: Any) -> None:
            if started:
                with self._lock:
                    tally.backward.add(started.pop(), Stopwatch.now(device))

        if has_backward := has_backward and not _compat.is_transformed():
            # Autograd runs its newest nodes first, so it reaches these aliases just after all of the call's.
            tensors = {name: getattr(call, name) for name in DIFFERENTIABLE}
            aliases: dict[str, Any] = {
                name: x[...] for name, x in tensors.items() if isinstance(x, Tensor) and x.requires_grad
            }
            for alias in aliases.values():
                alias.grad_fn.register_prehook(end_backward)
            call = call._replace(**aliases)
        start = Stopwatch.now(device)
        outputs = run(call)
        stop = Stopwatch.now(device)
        with self._lock:
            tally.forward.add(start, stop)
        for output in outputs if has_backward else ():
            if output is not None and output.grad_fn is not None:
                output.grad_fn.register_prehook(begin_backward)
        return outputs

    def fill(self, report: Report) -> None:
        with self._lock:
            for tally in self._tallies.values():  # The run ends when the device has caught up.
                tally.forward.total(), tally.backward.total()
            report.seconds = max(time.perf_counter() - self._start - self._reading.total(), 1e-9)
            sites = (tally.site(*place, report.seconds) for place, tally in self._tallies.items())
            report.sites = sorted(sites, key=lambda site: -site.share)


@contextlib.contextmanager
def profile() -> Iterator[Report]:
    """Times every call in the block, from any thread, and reads its mask. The `Report` is filled in at the end."""
    profiler, report = _Profiler(), Report()
    try:
        with observing(profiler):
            yield report
    finally:
        profiler.fill(report)
