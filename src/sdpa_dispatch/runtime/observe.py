"""Who is told of each decision: `record` and `profile` blocks, and the SDPA_DEBUG log."""

import contextlib
import inspect
import json
import logging
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sdpa_dispatch_kernels.call import Call

from ..core import environment
from ..core.locks import fork_safe_lock
from ..core.spec import Spec, TensorSpec
from ..errors import dtype_name, unknown
from ..selection.decision import Decision

log = logging.getLogger("sdpa_dispatch")

_LEVELS = {"": 0, "0": 0, "false": 0, "off": 0, "no": 0, "1": 1, "true": 1, "on": 1, "yes": 1, "2": 2}
_MOST_REMEMBERED = 4096
_NOT_CALL_SITES = (
    *tuple(str(Path(module).parent) + os.sep for module in (Path(__file__).parent, torch.__file__)),
    str(Path(sysconfig.get_path("stdlib"), "contextlib.py")),
    "<",
)


class Calls(list[Decision]):
    """The decisions of a `record` block. Printing it gives a summary table."""

    def __str__(self) -> str:
        groups: dict[Any, list[Decision]] = {}
        for decision in self:
            groups.setdefault(_identity(decision), []).append(decision)
        lines = [f"{'calls':>6}  {'backend':<9}  call"]
        for group in groups.values():
            first, lengths = group[0], [decision.spec.keys for decision in group]
            span = f"  (key lengths {min(lengths)} to {max(lengths)})" if min(lengths) < max(lengths) else ""
            lines.append(f"{len(group):>6}  {_name(first):<9}  {first.spec}{span}")
            notes = [*passed_over(first), *(f"repair {repair}" for repair in first.repairs)]
            lines += [f"{'':>19}{note}" for note in notes]
        counts = ", ".join(f"{count} {name}" for name, count in Counter(map(_name, self)).most_common())
        return "\n".join([*lines, f"{len(self):>6}  in all{': ' if self else ''}{counts}"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the distinct calls for `python -m sdpa_dispatch tune --calls`. No tensor's values are kept."""
        distinct = {json.dumps(fields): fields for fields in (_fields(decision.spec) for decision in self)}
        document = {"version": 1, "calls": list(distinct.values())}
        Path(path).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _name(decision: Decision) -> str:
    return decision.backend.value if decision.backend else "none"


def passed_over(decision: Decision) -> Iterator[str]:
    """Why the backends for this device that rank above the selected one did not run."""
    for backend in decision.order:
        if backend is decision.backend:
            break
        rejections = decision.rejections[backend]
        if all(check not in ("device", "has_functions") for check, _ in rejections):
            yield f"not {backend.value}: {rejections[0].check}: {rejections[0].message}"


def _fields(spec: Spec) -> dict[str, Any]:
    return {
        **{name: operand.shape for name, operand in spec.operands.items()},
        "dtype": dtype_name(spec.dtype),
        "mask": spec.mask and {"shape": spec.mask.shape, "dtype": dtype_name(spec.mask.dtype)},
        "dropout_p": spec.dropout_p,
        "is_causal": spec.is_causal,
        "enable_gqa": spec.enable_gqa,
        "window": spec.window,
        "features": spec.features,
        "gradients": spec.gradients,
    }


recorders: list[Calls] = []
profilers: list[Callable[..., Any]] = []
is_recording = False  # for torch.compile to guard on
_logged: set[Any] = set()
_lock = fork_safe_lock()


@contextlib.contextmanager
def listening(listeners: list[Any], listener: Any) -> Iterator[None]:
    global is_recording
    with _lock:
        listeners.append(listener)
        is_recording = True
    try:
        yield
    finally:
        with _lock:
            listeners[:] = [other for other in listeners if other is not listener]
            is_recording = bool(recorders or profilers)


@contextlib.contextmanager
def record() -> Iterator[Calls]:
    """Collects the `Decision` of every call in the block, from any thread."""
    with listening(recorders, calls := Calls()):
        yield calls


def debug_level() -> int:
    typed = environment.SDPA_DEBUG
    level = _LEVELS.get(typed.strip().lower())
    if level is None:
        raise unknown("SDPA_DEBUG level", typed, ("0", "1", "2"))
    return level


def is_watched() -> bool:
    return is_recording or debug_level() > 0


def observe(decision: Decision, call: Call | None = None, run: Callable[[Call], Any] | None = None) -> Any:
    """Also runs the call, if it is given the means, so that a profiler can time it."""
    _tell(decision)
    for profiler in list(profilers):
        timed = partial(profiler, _call_site(), decision, run=run)
        run = timed if run else timed(call)
    return run(call) if run and call else None


def _tell(decision: Decision) -> None:
    level = debug_level()
    if decision.backend is not None:
        for calls in list(recorders):
            calls.append(decision)
    if level == 0:
        return
    site = _call_site()
    if level == 1:
        identity = (site, _identity(decision))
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


def _call_site() -> tuple[str, int]:
    frame: Any = inspect.currentframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_CALL_SITES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _identity(decision: Decision) -> tuple[Any, ...]:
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
