"""The SDPA_DEBUG log."""

import logging
import sys
from dataclasses import replace
from typing import Any

from ..core import environment
from ..core.spec import TensorSpec
from ..errors import unknown
from ..selection.decision import Decision
from .origin import Origin

log = logging.getLogger("sdpa_dispatch")

_LEVELS = {"": 0, **environment.FLAGS, "2": 2}
_MOST_REMEMBERED = 4096

_logged: set[Any] = set()


def level() -> int:
    typed = environment.SDPA_DEBUG
    found = _LEVELS.get(typed.strip().lower())
    if found is None:
        raise unknown("SDPA_DEBUG level", typed, ("0", "1", "2"))
    return found


def write(decision: Decision, origin: Origin) -> None:
    """Level 1 writes each kind of call once for each line that makes it."""
    if level() == 1:
        identity = (origin.file, origin.line, identity_of(decision))
        if identity in _logged:
            return
        if len(_logged) >= _MOST_REMEMBERED:
            _logged.clear()
        _logged.add(identity)
    if not log.handlers:
        log.addHandler(_StandardError())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    log.info("sdpa: %s  %s", origin.place, decision.text(is_brief=True))


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, unless the program's own logging already does."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [
            getattr(handler, "stream", None)
            for handler in logging.root.handlers
            if handler.level <= record.levelno
        ]
        if not (log.propagate and sys.stderr in streams):
            print(self.format(record), file=sys.stderr)


def identity_of(decision: Decision) -> tuple[Any, ...]:
    """A decision without its key length, which grows at each step of generation."""

    def without(tensor: TensorSpec, axis: int) -> TensorSpec:
        return tensor._replace(shape=(*tensor.shape[:axis], *tensor.shape[axis:][1:]), is_aligned=True)

    spec = decision.spec
    general = replace(
        spec,
        key=without(spec.key, -2),
        value=without(spec.value, -2),
        mask=spec.mask and without(spec.mask, -1),
        sequences=spec.sequences and spec.sequences._replace(max_k=0),
    )
    return general, decision.backend, tuple(repair.partition(":")[0] for repair in decision.repairs)
