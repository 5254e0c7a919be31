"""Tells the debug log, and whoever else is watching, of each call's decision."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sdpa_dispatch_kernels.call import Call

from ..core import environment
from ..core.backend import Output
from ..core.locks import fork_safe_lock
from ..selection.decision import Decision
from . import debug_log
from .origin import Origin, current_origin


@dataclass
class Sighting:
    """One call."""

    decision: Decision
    call: Call | None  # None for nested tensors that run one at a time
    output: Output | None = None  # of a call in a compiled graph, which has run by now
    traced_at: Origin | None = None

    @functools.cached_property
    def origin(self) -> Origin:
        """To be read first while the call is on the stack."""
        return current_origin() if self.traced_at is None else self.traced_at.inside(current_origin())


Run = Callable[[Call], Any]
# It returns what runs the call from then on: the same function, or one around it. A call that runs elsewhere,
# as in a compiled graph, has none.
Observer = Callable[[Sighting, Run | None], Run | None]

has_observers = False  # for torch.compile to guard on
by_variable: dict[str, Observer] = {}  # each watches while its environment variable is on
_observers: list[Observer] = []
_lock = fork_safe_lock()
_thread = threading.local()


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    global has_observers
    with _lock:
        _observers.append(observer)
        has_observers = True
    try:
        yield
    finally:
        with _lock:
            _observers.remove(observer)
            has_observers = bool(_observers)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For calls that this thread makes on an observer's behalf."""
    _thread.is_unobserved = True
    try:
        yield
    finally:
        _thread.is_unobserved = False


def _asked_for() -> list[Observer]:
    return [observer for name, observer in by_variable.items() if environment.flag(name)]


def is_watched() -> bool:
    return has_observers or debug_log.level() > 0 or bool(_asked_for())


def notify(decision: Decision, call: Call | None = None, run: Run | None = None, **of_a_graph: Any) -> Any:
    """Also runs the call, if it is given the means."""
    if not getattr(_thread, "is_unobserved", False):
        sighting = Sighting(decision, call, **of_a_graph)
        if debug_log.level():
            debug_log.write(decision, sighting.origin)
        for observer in dict.fromkeys([*_observers, *_asked_for()]):
            run = observer(sighting, run)
    return run(call) if run and call else None
