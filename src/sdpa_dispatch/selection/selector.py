"""The one selection loop, for eager, traced and explained calls."""

import functools
from dataclasses import replace
from typing import NamedTuple

from sdpa_dispatch_kernels.call import Call

from .._compat import lacked_by, without_dispatch_modes
from ..core import checks
from ..core.backend import Memory, Output, Runner, fused_saved_bytes
from ..core.device_metadata import has_unchecked_metadata, nan_on_bad_metadata
from ..core.shapes import in_query_layout
from ..core.spec import FEATURES, Spec
from ..errors import NoBackendError
from .decision import Decision, Rejection, Rejections
from .lowerings import lowerings_for
from .names import BACKENDS, SDPBackend
from .priority import rank
from .repairs import REPAIRS, RepairedCall, dry_run_on_meta
from .switches import Settings
from .tables import TuningChoice, tuning_for


class Verdicts(NamedTuple):
    """What a selection found, as plain data that holds for every call with the same key."""

    backend: str | None
    repairs: tuple[str, ...]
    rejections: dict[str, list[Rejection]]  # of every backend, in the order tried
    demotions: dict[str, str]
    tuning: str | None
    promotion: str | None = None  # of the selected backend

    def decision(self, call: Call, spec: Spec) -> Decision:
        """Adds this call's own sizes and estimates, and checks nothing again."""
        repaired = RepairedCall(call, spec)
        for name in self.repairs:
            repaired = dry_run_on_meta(REPAIRS[name], repaired)
        memory = BACKENDS[self.backend].memory(repaired.spec) if self.backend else Memory(0, 0)
        rejections = {
            name: tuple(map(Rejection._make, each)) for name, each in self.rejections.items() if each
        }
        return Decision(
            SDPBackend(self.backend) if self.backend else None,
            Rejections({SDPBackend(name): each for name, each in rejections.items()}),
            repaired.notes,
            memory.workspace + repaired.copied_bytes,
            max(memory.saved, fused_saved_bytes(spec, 1)) if repaired.spec.lowered else memory.saved,
            tuple(map(SDPBackend, self.rejections)),
            spec,
            spec.output_shape,
            self.tuning,
            tuple((SDPBackend(name), why) for name, why in self.demotions.items()),
            self.promotion,
        )


class Selection:
    """Tries the backends in order until one takes the call. The others are tried when somebody asks."""

    def __init__(
        self,
        call: Call,
        spec: Spec,
        settings: Settings,
        tuning: TuningChoice | None = None,
        will_run: bool = False,
    ) -> None:
        """Only a selection that `will_run` makes a self-test. Any other goes by the verdicts that are known."""
        self._settings = settings
        self._tuning = tuning or tuning_for(spec, settings.tuning)
        self._ranking = rank(spec)
        first = list(settings.first)
        # To torch, "flash" means whichever flash kernel the user has activated.
        if settings.is_torchs_order and "flash" in first and "native" in self._ranking.promotions:
            first.insert(first.index("flash"), "native")
        self._order = list(dict.fromkeys((*first, *self._tuning.first, *self._ranking.order)))
        self._rejections: dict[str, list[Rejection]] = {}
        self.backend: str | None = None
        self._spec = spec
        self.repairs: tuple[str, ...] = ()
        for name in self._order:
            repaired = self._try(name, RepairedCall(call, spec), will_run)
            if not self._rejections[name]:
                self.backend, self._spec, self.repairs = name, repaired.spec, repaired.repairs
                break

    def _try(self, name: str, call: RepairedCall, will_run: bool = False) -> RepairedCall:
        backend, settings = BACKENDS[name], self._settings
        failures = _failures(name, call.spec)
        if settings.repair and not call.spec.unpackable:
            for repair in REPAIRS.values():
                if any(failure.check in repair.fixes for failure in failures) and repair.applies_to(
                    backend, call.spec
                ):
                    call = dry_run_on_meta(repair, call)
                    failures = _failures(name, call.spec)
            if backend.lowered:
                call, failures = _lowered(name, call, failures)
        failures += [Rejection("torch_version", reason) for reason in lacked_by(name)]
        if cause := settings.disabled.get(name):
            failures.insert(0, Rejection("runtime_disabled", cause))
        elif backend.opt_in and not failures and name not in (*settings.named, *self._tuning.first):
            failures.append(Rejection("opt_in", backend.opt_in))
        if not failures and backend.probe and call.spec.device.is_present:
            with without_dispatch_modes():  # A probe asks torch about real tensors, while tracing too.
                if message := backend.probe(call.spec):
                    failures.append(Rejection(backend.probe.__name__, message))
        if not failures and backend.self_test:
            tuned = replace(call.spec, tiles=self._tuning.tiles(name))
            if message := backend.self_test(call.call, tuned, will_run):
                failures.append(Rejection("self_test", message))
        self._rejections[name] = failures
        return call

    def verdicts(self, call: Call, spec: Spec) -> Verdicts:
        """Takes the call again, because a selection outlives it and must hold no tensor."""
        for name in self._order:
            if name not in self._rejections:
                self._try(name, RepairedCall(call, spec))
        rejections = {name: self._rejections[name] for name in self._order}
        return Verdicts(
            backend=self.backend,
            repairs=self.repairs,
            rejections=rejections,
            demotions=self._ranking.demotions,
            tuning=self._tuning.note(self.backend),
            promotion=self._ranking.promotions.get(self.backend or ""),
        )

    def prepare(self, call: Call, spec: Spec) -> Runner:
        """The selected backend's runner, inside its repairs."""
        if self.backend is None:
            raise NoBackendError(
                f"no backend can run this call\n{self.verdicts(call, spec).decision(call, spec)}"
            )
        tiles = self._tuning.tiles(self.backend)
        run = BACKENDS[self.backend].prepare(replace(self._spec, tiles=tiles) if tiles else self._spec)
        for name in reversed(self.repairs):
            run = functools.partial(REPAIRS[name].run, run)
        if has_unchecked_metadata(call) and not BACKENDS[self.backend].marks_bad_metadata:
            run = functools.partial(nan_on_bad_metadata, run)
        return functools.partial(_restoring_layout, run) if self.repairs else run


def decide(call: Call, spec: Spec, settings: Settings) -> Decision:
    return Selection(call, spec, settings).verdicts(call, spec).decision(call, spec)


def _lowered(
    name: str, call: RepairedCall, failures: list[Rejection]
) -> tuple[RepairedCall, list[Rejection]]:
    """Applies lowerings only if the call passes every other check. Otherwise reports just those other failures."""
    lowered = BACKENDS[name].lowered
    lacking = {*call.spec.features, *(failure.check for failure in failures)}.intersection(lowered)
    if others := [failure for failure in failures if failure.check not in lowered]:
        return call, others
    if not lacking or checks.nonzero_seq_len(call.spec) or checks.batch_and_heads(call.spec):
        return call, failures
    for lowering in lowerings_for(call.spec, lacking):
        call = dry_run_on_meta(REPAIRS[lowering], call)
    return call, _failures(name, call.spec)


def _failures(name: str, spec: Spec) -> list[Rejection]:
    backend = BACKENDS[name]
    return [Rejection(check.__name__, message) for check in backend.checks if (message := check(spec))] + [
        Rejection(feature, f"got {FEATURES.get(feature, feature)}, which this backend does not compute")
        for feature in spec.features
        if feature not in backend.features
    ]


def _restoring_layout(run: Runner, call: Call) -> Output:
    out, lse = run(call)
    return in_query_layout(out, call.query), lse
