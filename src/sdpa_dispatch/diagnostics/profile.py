"""`profile`: what attention costs at each call site, and what would make it cheaper."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..backends.autograd.flat import DIFFERENTIABLE
from ..core.arguments import as_flag
from ..core.readable import has_values, is_capturing
from ..errors import InvalidArgumentError, NoBackendError
from ..runtime.observers import Run, Sighting, observing
from ..runtime.origin import Origin
from ..selection.decision import Decision
from .advice import Adviser, MaskReader
from .gains import Proposal, timed
from .report import Gain, Report, Site, kind_of_layer
from .statistics import extremes
from .stopwatch import Stopwatch, wall_seconds


class _Tally:
    """One layer's calls from one line, while they arrive. It holds no tensor of theirs."""

    def __init__(self, origin: Origin, masks: MaskReader) -> None:
        self.origin, self.adviser = origin, Adviser(origin, masks)
        self.backends: Counter[str] = Counter()
        self.sizes: dict[str, tuple[int, int]] = {}
        self.windows: set[int | None] = set()
        self.untimed = self.untimed_backward = self.workspace_bytes = 0
        self.forward, self.backward = Stopwatch(), Stopwatch()
        self.wall_seconds = 0.0
        self.extremes: Tensor | None = None

    def count(self, decision: Decision) -> None:
        spec = decision.spec
        self.backends[decision.backend.value if decision.backend else "none"] += 1
        self.workspace_bytes = max(self.workspace_bytes, decision.workspace_bytes)
        left, right = spec.options.left, spec.options.right
        self.windows.add(None if left is None or right is None else left + 1 + right)
        for name, size in zip(
            "BHLSE", (spec.batches, spec.heads, spec.queries, spec.keys, spec.dim), strict=True
        ):
            least, most = self.sizes.get(name, (size, size))
            self.sizes[name] = min(least, size), max(most, size)

    def add_extremes(self, call: Call) -> None:
        found = extremes(call)
        self.extremes = found if self.extremes is None else self.extremes.maximum(found.to(self.extremes))

    @property
    def window(self) -> int | None:
        """A cache that is no longer than the window needs no keyword for it, so some calls may lack one."""
        passed = self.windows - {None}
        return passed.pop() if len(passed) == 1 else self.origin.window


class Profiler:
    def __init__(self, stats: bool, is_patched_for_now: bool = False) -> None:
        self._has_stats, self._is_patched_for_now = stats, is_patched_for_now
        self._tallies: dict[Origin, _Tally] = {}
        self._masks, self._lock = MaskReader(), threading.Lock()
        self._reading = Stopwatch()  # our own time, which is no part of the run

    @contextlib.contextmanager
    def running(self) -> Iterator[Report]:
        report, start = Report(), time.perf_counter()
        try:
            with observing(self):
                yield report
        finally:
            with self._lock:
                self._fill(report, start)

    def __call__(self, sighting: Sighting, run: Run | None) -> Run | None:
        decision, call = sighting.decision, sighting.call
        is_real = call is not None and not (_compat.is_fake(call.query) or is_capturing(call.query.device))
        device = call.query.device if call is not None and is_real else torch.device("cpu")
        is_timed, has_backward = is_real and run is not None, bool(decision.spec.gradients)
        times_backward = has_backward and is_timed and not _compat.is_transformed()
        readable = call if call is not None and is_real and has_values(call.query) else None
        start, origin = Stopwatch.now(device), sighting.origin
        with self._lock, _compat.disable_tracing(has_fake_tensors=False), _compat.without_autocast():
            tally = self._tallies.get(origin) or self._tallies.setdefault(origin, _Tally(origin, self._masks))
            tally.count(decision)
            tally.adviser.read(decision, readable)
            if self._has_stats and readable is not None and decision.spec.rows:
                tally.add_extremes(readable)
            tally.untimed += not is_timed
            tally.untimed_backward += has_backward and not times_backward
            self._reading.add(start, Stopwatch.now(device))
        return partial(self._timed, tally, run, times_backward) if run and is_timed else run

    def _timed(self, tally: _Tally, run: Run, has_backward: bool, call: Call) -> Any:
        device, started = call.query.device, list[Any]()

        def begin_backward(gradients: Any) -> None:
            if not started:
                started.append(Stopwatch.now(device))

        def end_backward(gradients: Any) -> None:
            if started:
                stop = Stopwatch.now(device)
                with self._lock:
                    tally.backward.add(started.pop(), stop)

        if has_backward:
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

    def _fill(self, report: Report, start: float) -> None:
        tallies = list(self._tallies.values())
        # The run ends when the device has caught up, which this waits for.
        reading, *own = wall_seconds([self._reading, *(x for t in tallies for x in (t.forward, t.backward))])
        # Several devices or streams can together be busy for longer than the run.
        report.seconds = max(time.perf_counter() - start - reading, sum(own), 1e-9)
        groups: dict[Hashable, list[_Tally]] = {}
        for tally, forward, backward in zip(tallies, own[::2], own[1::2], strict=True):
            tally.wall_seconds = forward + backward
            origin, changes = tally.origin, tuple(each.text for each in self._proposals(tally))
            kind = origin._replace(layer=kind_of_layer(origin.layer), window=tally.window), changes
            groups.setdefault(kind, []).append(tally)
        sites = (self._site(group, report.seconds) for group in groups.values())
        report.sites = sorted(sites, key=lambda site: -site.share)

    def _proposals(self, tally: _Tally) -> list[Proposal]:
        return list(tally.adviser.proposals(self._is_patched_for_now))

    def _gains(self, group: list[_Tally]) -> tuple[list[Gain], list[str]]:
        """With a note, if they could not be timed."""
        largest = max(group, key=lambda tally: tally.adviser.example.rank if tally.adviser.example else ())
        if largest.adviser.example is None or not (proposals := self._proposals(largest)):
            return [], []
        try:
            return timed(largest.adviser.example, proposals), []
        except (torch.OutOfMemoryError, NoBackendError, InvalidArgumentError) as error:
            return [], [f"no advice, since none could be timed: {str(error).splitlines()[0]}"]

    def _site(self, group: list[_Tally], seconds: float) -> Site:
        first, (gains, notes) = group[0], self._gains(group)
        falls = {backend: note for tally in group for backend, note in tally.adviser.notes.items()}
        max_logit = min_entropy = None
        if known := [tally.extremes.cpu() for tally in group if tally.extremes is not None]:
            max_logit, minus_entropy = torch.stack(known).amax(0).tolist()
            min_entropy = None if minus_entropy == -math.inf else abs(minus_entropy)
        return Site(
            file=first.origin.file,
            line=first.origin.line,
            calls=sum(tally.backends.total() for tally in group),
            untimed_calls=sum(tally.untimed for tally in group),
            sizes={
                name: (min(x.sizes[name][0] for x in group), max(x.sizes[name][1] for x in group))
                for name in first.sizes
            },
            backends=dict(sum((tally.backends for tally in group), Counter[str]())),
            forward_seconds=sum(tally.forward.total() for tally in group),
            backward_seconds=sum(tally.backward.total() for tally in group),
            share=sum(tally.wall_seconds for tally in group) / seconds,
            workspace_bytes=max(tally.workspace_bytes for tally in group),
            advice=[gain.change for gain in gains if gain.is_advised],
            gains=tuple(gains),
            notes=(*falls.values(), *notes),
            model=first.origin.model,
            layers=tuple(tally.origin.layer for tally in group if tally.origin.layer),
            window=first.window,
            untimed_backward_calls=sum(tally.untimed_backward for tally in group),
            max_logit=max_logit,
            min_entropy=min_entropy,
        )


@contextlib.contextmanager
def profile(stats: bool = False) -> Iterator[Report]:
    """Times every call in the block, from any thread, and reads its mask. The `Report` is filled in at the end,
    when each piece of advice is timed. With `stats`, each site also gets its largest logit and least entropy."""
    with Profiler(as_flag("stats", stats)).running() as report:
        yield report
