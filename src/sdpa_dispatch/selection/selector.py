"""The selector: a pure function of a call's description and the settings."""

import functools
from typing import NamedTuple

from torch.utils._python_dispatch import _disable_current_modes

from sdpa_dispatch_kernels.tiles import FEW_ROWS

from ..backends import BACKENDS
from ..call import Call, Output, Runner, in_query_layout
from ..errors import NoBackendError
from .checks import Backend, Memory
from .decision import Decision, Rejection, Rejections
from .names import SDPBackend
from .repairs import REPAIRS, Mended, Repair
from .spec import FEATURES, Spec
from .switches import Settings
from .tables import Advice, advice_for


class Verdict(NamedTuple):
    backend: Backend
    rejections: tuple[Rejection, ...]
    spec: Spec  # after the repairs
    repairs: tuple[tuple[Repair, Mended], ...]


class Route(NamedTuple):
    backend: SDPBackend
    run: Runner


def default_order(spec: Spec) -> tuple[str, ...]:
    if spec.device.kind == "cpu":
        return "cpu", "flash", "efficient", "cudnn", "native", "math"
    # cuDNN builds a plan for each new shape and skips no masked tile.
    is_hopper_or_later = (spec.device.capability or (0, 0)) >= (9, 0)
    if is_hopper_or_later and spec.mask is None and spec.queries > FEW_ROWS:
        return "cudnn", "flash", "efficient", "cpu", "native", "math"
    return "flash", "efficient", "cudnn", "cpu", "native", "math"


def _order(spec: Spec, settings: Settings, advice: Advice) -> list[Backend]:
    names = dict.fromkeys((*settings.first, *advice.first, *default_order(spec)))
    return [BACKENDS[SDPBackend(name)] for name in names]


def _failures(backend: Backend, spec: Spec) -> list[Rejection]:
    failures = [Rejection(check.__name__, message) for check in backend.checks if (message := check(spec))]
    for feature in spec.features:
        if feature not in backend.features:
            failures.append(
                Rejection(feature, f"got {FEATURES[feature]}, which this backend does not compute")
            )
    return failures


def assess(backend: Backend, spec: Spec, settings: Settings) -> Verdict:
    failures = _failures(backend, spec)
    made = []
    for repair in REPAIRS if settings.repair and not spec.unpackable else ():
        if any(failure.check == repair.cures for failure in failures) and (mended := repair.describe(spec)):
            made.append((repair, mended))
            spec = mended.spec
            failures = _failures(backend, spec)
    if cause := settings.disabled.get(backend.name.value):
        failures.insert(0, Rejection("runtime_disabled", cause))
    if not failures and backend.probe and spec.device.is_present:
        with _disable_current_modes():  # A probe asks torch about real tensors, while tracing too.
            if message := backend.probe(spec):
                failures.append(Rejection(backend.probe.__name__, message))
    return Verdict(backend, tuple(failures), spec, tuple(made))


def decide(spec: Spec, settings: Settings) -> Decision:
    """Assesses every backend."""
    advice = advice_for(spec, settings.tuning)
    verdicts = [assess(backend, spec, settings) for backend in _order(spec, settings, advice)]
    chosen = next((verdict for verdict in verdicts if not verdict.rejections), None)
    repairs = chosen.repairs if chosen else ()
    memory = chosen.backend.memory(chosen.spec) if chosen else Memory(0, 0)
    name = chosen.backend.name if chosen else None
    return Decision(
        name,
        Rejections({verdict.backend.name: verdict.rejections for verdict in verdicts if verdict.rejections}),
        tuple(f"{repair.name}: {mended.note}" for repair, mended in repairs),
        memory.workspace + sum(mended.copied_bytes for _, mended in repairs),
        memory.saved,
        tuple(verdict.backend.name for verdict in verdicts),
        spec,
        spec.output_shape,
        advice.note(name),
    )


def route(spec: Spec, settings: Settings, advice: Advice | None = None) -> Route:
    """Stops at the backend that `decide` would select, and wraps its runner in the repairs."""
    advice = advice or advice_for(spec, settings.tuning)
    for backend in _order(spec, settings, advice):
        verdict = assess(backend, spec, settings)
        if verdict.rejections:
            continue
        run = backend.runner(verdict.spec, advice.tiles(backend.name))
        for repair, _ in reversed(verdict.repairs):
            run = functools.partial(repair.run, run)
        return Route(backend.name, functools.partial(_restoring_layout, run) if verdict.repairs else run)
    raise NoBackendError(f"no backend can run this call\n{decide(spec, settings)}")


def _restoring_layout(run: Runner, call: Call) -> Output:
    out, lse = run(call)
    return in_query_layout(out, call.query), lse
