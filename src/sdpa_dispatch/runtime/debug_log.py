"""The SDPA_DEBUG log."""

import inspect
import logging
import os
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..core import environment
from ..core.spec import TensorSpec
from ..errors import unknown
from ..selection.decision import Decision

log = logging.getLogger("sdpa_dispatch")

_LEVELS = {"": 0, "0": 0, "false": 0, "off": 0, "no": 0, "1": 1, "true": 1, "on": 1, "yes": 1, "2": 2}
_MOST_REMEMBERED = 4096
_NOT_CALL_SITES = (
    *tuple(str(Path(module).parent) + os.sep for module in (Path(__file__).parent, torch.__file__)),
    str(Path(sysconfig.get_path("stdlib"), "contextlib.py")),
    "<",
)

_logged: set[Any] = set()


def level() -> int:
    typed = environment.SDPA_DEBUG
    found = _LEVELS.get(typed.strip().lower())
    if found is None:
        raise unknown("SDPA_DEBUG level", typed, ("0", "1", "2"))
    return found


def write(decision: Decision) -> None:
    """Level 1 writes each kind of call once for each line that makes it."""
    if (verbosity := level()) == 0:
        return
    site = call_site()
    if verbosity == 1:
        identity = (site, identity_of(decision))
        if identity in _logged:
            return
        if len(_logged) >= _MOST_REMEMBERED:
            _logged.clear()
        _logged.add(identity)
    if not log.handlers:
        log.addHandler(_StandardError())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    log.info("sdpa: %s:%d  %s", Path(site[0]).name, site[1], decision)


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


def call_site() -> tuple[str, int]:
    frame: Any = inspect.currentframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_CALL_SITES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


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
