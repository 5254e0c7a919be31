"""Where a call comes from: the line of code, the model and the layer."""

import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from ..core.locks import fork_safe_lock

# Every model's calls pass through the same lines of these.
_SHARED_CODE = ("sdpa_dispatch.", "torch.", "contextlib.", "functools.", "transformers.integrations.")
_WRAPPERS = ("torch._dynamo.", "torch.fx.", "torch.nn.parallel.", "torch.distributed.")
_CALLERS = {
    "transformers.integrations.sdpa_attention.": "transformers_sdpa",
    "transformers.": "transformers",
    "torch.nn.modules.activation.": "multihead",
}

# A checkpoint recomputes a layer with no model on the stack, so the first sighting is kept.
_names_of_layers = WeakIdKeyDictionary()
_models: "weakref.WeakValueDictionary[str, torch.nn.Module]" = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


class Frame(NamedTuple):
    module_name: str  # with a dot at the end
    code: CodeType
    line: int
    owner: Any  # its `self`

    @property
    def layer(self) -> torch.nn.Module | None:
        is_layer = isinstance(self.owner, torch.nn.Module)
        return self.owner if is_layer and not type(self.owner).__module__.startswith(_WRAPPERS) else None


class Origin(NamedTuple):
    """A compiled graph holds it as a JSON list, so a new field goes last and has a default."""

    file: str = ""
    line: int = 0
    model: str = ""  # the outermost module's class, with a number from its second instance on
    layer: str = ""  # the innermost module's name in the model
    window: int | None = None  # that module's `sliding_window`
    caller: str = ""  # a value of `_CALLERS`, where the user did not write the call

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    def __str__(self) -> str:
        layer = f"layer {self.layer} of {self.model}" if self.layer else self.model
        return ", ".join(filter(None, (self.place, layer)))

    def inside(self, outer: "Origin") -> "Origin":
        """A traced origin, completed by that of the graph's run. One graph may serve several layers."""
        own = self._replace(file=self.file or outer.file, line=self.line if self.file else outer.line)
        layer = ".".join(filter(None, (outer.layer, self.layer)))
        return own._replace(model=outer.model or self.model, layer=layer)


def current_origin() -> Origin:
    frames, again = itertools.tee(_running_frames())
    found, layers = _line_of(frames), (frame.layer for frame in again if frame.layer is not None)
    if (layer := next(layers, None)) is None:
        return found
    with _lock:
        if layer not in _names_of_layers:
            model, name = _placed(layer, list(layers))
            _names_of_layers[layer] = _label(model), name
        label, name = _names_of_layers[layer]
    return found._replace(model=label, layer=name, window=_window_of(layer))


def traced_origin(is_dynamo: bool) -> Origin:
    """Within the code that is being traced. Other tracers than Dynamo run that code."""
    if is_dynamo:
        frames = [Frame(f"{each[0]}.", *each[1:]) for each in _compat.frames_in_dynamo()]
    else:
        frames = list(_running_frames())
    found, layers = _line_of(frames), [frame.layer for frame in frames if frame.layer is not None]
    if not layers:
        return found
    model, name = _placed(layers[0], layers[1:])
    return found._replace(model=type(model).__name__, layer=name, window=_window_of(layers[0]))


def _running_frames() -> Iterator[Frame]:
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        yield Frame(f"{frame.f_globals.get('__name__')}.", code, frame.f_lineno, owner)
        frame = frame.f_back


def _line_of(frames: Iterable[Frame]) -> Origin:
    found, passed = Origin(), []
    for frame in frames:
        passed.append(frame.module_name)
        is_generated = frame.code.co_filename.startswith("<") and frame.module_name != "__main__."
        if not (is_generated or frame.module_name.startswith(_SHARED_CODE)):
            found = Origin(frame.code.co_filename, frame.line)
            break
    callers = (caller for prefix, caller in _CALLERS.items() if any(x.startswith(prefix) for x in passed))
    return found._replace(caller=next(callers, ""))


def _placed(layer: torch.nn.Module, callers: list[torch.nn.Module]) -> tuple[torch.nn.Module, str]:
    """The outermost of its callers that owns it, and its name there."""
    for model in reversed(callers):
        for name, each in model.named_modules():
            if each is layer:
                return model, name.replace("_orig_mod.", "")  # torch.compile's wrapper
    return layer, ""


def _label(model: torch.nn.Module) -> str:
    labels = (type(model).__name__ + f" #{number}" * (number > 1) for number in itertools.count(1))
    return next(label for label in labels if _models.setdefault(label, model) is model)


def _window_of(layer: torch.nn.Module) -> int | None:
    window = vars(layer).get("sliding_window")
    return window if type(window) is int else None
