"""Tells the debug log, and whoever else is watching, of each call's decision."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sdpa_dispatch_kernels.call import Call

from ..core.locks import fork_safe_lock
from ..selection.decision import Decision
from . import debug_log

Run = Callable[[Call], Any]
# It returns what runs the call from then on: the same function, or one around it. A call that runs elsewhere,
# as in a compiled graph, has none.
Observer = Callable[[Decision, Call | None, Run | None], Run | None]

has_observers = False  # for torch.compile to guard on
_observers: list[Observer] = []
_lock = fork_safe_lock()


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


def is_watched() -> bool:
    return has_observers or debug_log.level() > 0


def notify(decision: Decision, call: Call | None = None, run: Run | None = None) -> Any:
    """Also runs the call, if it is given the means."""
    debug_log.write(decision)
    for observer in list(_observers):
        run = observer(decision, call, run)
    return run(call) if run and call else None
