"""One plan for each kind of call. A repeated call only looks it up."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sdpa_dispatch_kernels.call import Call
from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from ..backends.triton import self_test
from ..core import checks
from ..core.backend import Output
from ..core.devices import Device, read_device
from ..core.environment import BACKENDS_KEY, DEBUG_KEY, TUNING_KEY, VERIFY_KEY, getenv
from ..core.locks import fork_safe_lock
from ..core.metadata import check_metadata, has_checked_metadata, with_deferred_check
from ..core.spec import Spec, describe
from ..core.validate import validate
from ..selection import switches, tables
from ..selection.decision import Decision
from ..selection.names import BACKENDS
from ..selection.selector import Selection, Verdicts, decide
from ..selection.switches import Settings, current_settings
from . import fast_cache, observers
from .dropout_source import check_dropout_source
from .key import key_of

CAPACITY = 1024

_plans: dict[Any, "Plan"] = {}
_lock = fork_safe_lock()
_made_under: Any = None


class Plan:
    """The backend that was selected for a kind of call, and the function that runs it. It holds no tensor."""

    has_run = False

    def __init__(self, call: Call, settings: Settings, guessed: bool = False) -> None:
        validate(call)
        self.device = read_device(call.query.device)
        spec = describe(call, self.device)
        spec = replace(spec, guessed=True) if guessed else spec
        self._selection = Selection(call, spec, settings, will_run=True)
        self.run = self._selection.prepare(call, spec)
        self.backend = str(self._selection.backend)
        self._has_values = not (spec.traced or spec.transformed)
        self._checks_metadata = has_checked_metadata(call)
        # Checks of values that run before each call. Most plans have none.
        self.precheck: Callable[[Call], Call] | None = None
        if self._checks_metadata or call.options.dropout_p:
            self.precheck = self._precheck
        is_bare = self._has_values and not (self.precheck or self._selection.repairs)
        self.suits_fast_cache = is_bare and spec.is_static and self._is_guardable(spec, settings)
        self._verdicts: Verdicts | None = None
        self._last: Decision | None = None

    def _is_guardable(self, spec: Spec, settings: Settings) -> bool:
        """Whether nothing but sizes, types and last strides matters to it."""
        backend = BACKENDS[self.backend]
        # The fast cache buckets the key length of any call with few rows, and a plan that trains is for one length.
        needs_exact_length = (
            spec.may_backward and spec.queries < spec.keys and spec.queries <= MAX_DECODE_Q_LEN
        )
        probes_a_gpu = backend.probe and self.device.kind != "cpu"
        depends_on_alignment = checks.alignment in backend.checks or probes_a_gpu or not settings.repair
        return not (needs_exact_length or depends_on_alignment)

    def _precheck(self, call: Call) -> Call:
        if self._checks_metadata and not self._has_values:
            return with_deferred_check(call)
        if self._checks_metadata:
            check_metadata(call)
        if call.options.dropout_p and self._has_values:
            check_dropout_source(self.backend, call.query.device)
        return call

    def verdicts(self, call: Call) -> Verdicts:
        self._verdicts = self._verdicts or self._selection.verdicts(call, describe(call, self.device))
        return self._verdicts

    def decision(self, call: Call, nested: str | None = None) -> Decision:
        spec, last = describe(call, self.device), self._last
        spec = replace(spec, nested=nested) if nested else spec
        if last is None or last.spec != spec:
            last = self._last = self.verdicts(call).decision(call, spec)
        return last


def run(call: Call, nested: str | None = None, needed_adapter: bool = True) -> Output:
    """`nested` is the layout of the nested tensors that a packed call stands for."""
    revision = switches.revision
    plan = plan_for(call)
    if plan.suits_fast_cache and not needed_adapter:
        if plan.has_run:  # Guards take a while to make, and a prompt's length seldom returns.
            fast_cache.remember(call, plan.run, revision)
        plan.has_run = True
    if plan.precheck:
        call = plan.precheck(call)
    if observers.has_observers or ((getenv(DEBUG_KEY) or getenv(VERIFY_KEY)) and observers.is_watched()):
        return observers.notify(plan.decision(call, nested), call, plan.run)
    return plan.run(call)


def plan_for(call: Call, frozen: str | None = None) -> Plan:
    """`frozen` is the JSON of the settings that a graph was traced with."""
    global _made_under
    # A plan may have followed a tuning table, so a change here drops them all and the table is read again.
    state = getenv(BACKENDS_KEY), getenv(TUNING_KEY), tables.revision
    if state != _made_under:
        clear()
        _made_under = state
    revision = switches.revision
    key = key_of(call) if frozen is None else (key_of(call), frozen)
    plan = _plans.get(key)
    if plan is None:
        plan = Plan(call, current_settings() if frozen is None else Settings.parse(frozen))
        with _lock:
            # Another thread may have changed a switch since the key was made, and perhaps changed it back.
            if frozen is not None or (revision == switches.revision and key == key_of(call)):
                if len(_plans) >= CAPACITY:
                    del _plans[next(iter(_plans))]
                _plans[key] = plan
    return plan


def clear() -> None:
    with _lock:
        _plans.clear()
        fast_cache.runners.clear()


self_test.on_late_failure.append(clear)


def explain(call: Call, device: Device | None = None, nested: str | None = None) -> Decision:
    validate(call)
    spec = describe(call, device or read_device(call.query.device))
    return decide(call, replace(spec, nested=nested), current_settings())
