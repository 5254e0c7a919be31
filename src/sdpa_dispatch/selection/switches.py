"""Which backends are allowed, and in what order: our switches, the environment's and torch's.

Switches are process-wide, as torch's are, because autograd's threads must see them when a checkpoint is
recomputed.
"""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from .._compat import TORCH_SWITCHES, TorchBackend, constant_result, torch_priority, torch_state
from ..core import environment
from ..core.devices import read_device
from ..core.locks import fork_safe_lock
from .names import BACKENDS, NAMES, allowed_by, names_meant_by

_TORCH_ORDER = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "CUDNN_ATTENTION", "OVERRIDEABLE"]
_TORCH_ORDER_ON_HOPPER = ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "OVERRIDEABLE"]
# Its first attention call on an XPU sets one of these, by release.
_TORCH_ORDERS_ON_XPU = (
    ["OVERRIDEABLE", "FLASH_ATTENTION", "MATH", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"],
    ["OVERRIDEABLE", "MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"],
)


class Settings(NamedTuple):
    """Exported programs hold it as a JSON list, so a new field goes last and has a default."""

    disabled: dict[str, str]  # a backend's name, and who disabled it
    first: Sequence[str] = ()  # these go before the default order
    repair: bool = True
    tuning: str | None = None  # the path of a table; "" for the one shipped for the device, None for none
    named: Sequence[str] = ()  # the user asked for these by their own names
    is_watched: bool = False  # a traced call reports itself each time that it runs
    is_torchs_order: bool = (
        False  # `first` came from torch, where "flash" means whichever flash kernel is in use
    )
    origin: Sequence[Any] = ()  # of a watched call in a graph

    @classmethod
    def parse(cls, frozen: str) -> "Settings":
        return cls(*json.loads(frozen))


@dataclass(eq=False)
class _Layer:
    """The switches outside any block, or one block's."""

    disabled: dict[str, str] = field(default_factory=dict)
    named: list[str] = field(default_factory=list)
    first: list[str] = field(default_factory=list)
    repair: bool = True
    thread: int | None = None  # that entered the block


_layers = [_Layer()]
_lock = fork_safe_lock()
# What the layers come to, as one string: quick to hash, and a constant that torch.compile can guard on.
serialized_state = json.dumps(vars(_layers[0]))
revision = 0  # rises before and after each change of it


def _over(outer: str, layer: _Layer) -> str:
    first = layer.first or json.loads(outer)["first"]
    return json.dumps(vars(layer) | {"first": first, "thread": layer.thread and 1})


def _publish() -> None:
    global serialized_state, revision
    revision += 1
    state = json.dumps(vars(_layers[0]))
    for layer in _layers[1:]:
        state = _over(state, layer)
    serialized_state = state
    revision += 1


@contextlib.contextmanager
def sdpa_kernel(backends: Any, set_priority: bool = False, repair: bool = True) -> Iterator[None]:
    """Allows only `backends` inside the block: one or a list, as `SDPBackend` members, names or torch's members.

    With `set_priority` they are tried in the order given. With `repair=False` no view or copy is made to
    satisfy a backend.
    """
    global serialized_state
    if is_dynamo_compiling():
        # Dynamo can follow an assignment, but not a lock.
        outer, serialized_state = (
            serialized_state,
            _state_inside(serialized_state, backends, set_priority, repair),
        )
        try:
            yield
        finally:
            serialized_state = outer
        return
    layer = _block(backends, set_priority, repair)
    with _lock:
        _layers.append(layer)
        _publish()
    try:
        yield
    finally:
        with _lock:
            # Not a pop: blocks in different threads may end in any order.
            _layers.remove(layer)
            _publish()


@constant_result
def _state_inside(outer: str, backends: Any, set_priority: bool, repair: bool) -> str:
    return _over(outer, _block(backends, set_priority, repair))


def _block(backends: Any, set_priority: bool, repair: bool) -> _Layer:
    backends = backends if isinstance(backends, (list, tuple, set, frozenset)) else [backends]
    names = _in_order(backends)
    cause = f"sdpa_kernel allows only {', '.join(names)}" if names else "sdpa_kernel allows no backend"
    disabled = {name: cause for name in NAMES if name not in names}
    return _Layer(
        disabled, _named(backends), names if set_priority else [], bool(repair), threading.get_ident()
    )


def enable_backend(backend: Any, enabled: bool) -> None:
    """Switches one backend on or off. Inside an `sdpa_kernel` block of this thread, that ends with the block."""
    if not isinstance(enabled, (bool, int)):
        raise TypeError(f"enabled must be a bool, got {type(enabled).__name__}")
    names = names_meant_by(backend)
    with _lock:
        layer = next(each for each in reversed(_layers) if each.thread in (threading.get_ident(), None))
        for name in names:
            if enabled:
                layer.disabled.pop(name, None)
            # torch's other members still stand for a backend that several of them allow.
            elif len(names) == 1 or len(BACKENDS[name].torch_members) == 1:
                layer.disabled[name] = "switched off by enable_backend"
        asked = _named([backend])
        layer.named = [name for name in layer.named if name not in asked] + (asked if enabled else [])
        _publish()


def _named(backends: Any) -> list[str]:
    """Only a backend that has to be asked for minds, and the others would split the plan cache for nothing."""
    names = (names_meant_by(each)[0] for each in backends if not isinstance(each, TorchBackend))
    return [name for name in names if BACKENDS[name].opt_in]


def _in_order(backends: Any, what: str = "backend") -> list[str]:
    """A fallback that only torch's members imply follows the fused backends on its side of math."""
    names = list(dict.fromkeys(name for backend in backends for name in names_meant_by(backend, what)))
    own = {names_meant_by(each)[0] for each in backends if not isinstance(each, TorchBackend)}
    math = names.index("math") if "math" in names else len(names)

    def place(name: str) -> tuple[int, int]:
        side = (names.index(name) >= math) + (names.index(name) > math)
        return side, NAMES.index(name) if BACKENDS[name].is_fallback and name not in own else -1

    return sorted(names, key=place)


def current_settings(own: str | None = None) -> Settings:
    """`own` is `serialized_state` as a graph that is being traced has it."""
    layer = _Layer(**json.loads(own or serialized_state))
    disabled, first, named = layer.disabled, layer.first, layer.named
    listed = [word for word in environment.SDPA_BACKENDS.split(",") if word.strip()]
    if names := _in_order(listed, "backend in SDPA_BACKENDS"):
        first = first or names
        if layer.thread is None:
            cause = f"SDPA_BACKENDS lists only {', '.join(names)}"
            disabled, named = {name: cause for name in NAMES if name not in names} | disabled, named + names

    enabled = [member for member, is_on in zip(TORCH_SWITCHES, torch_state(), strict=False) if is_on]
    # Switching the three fused kernels off one by one leaves the overrideable switch on, and means math.
    members = ["MATH"] if enabled == ["OVERRIDEABLE", "MATH"] else enabled
    allowed = sum(map(allowed_by, members), ())
    # Many programs switch cuDNN off, which says nothing against the backends that torch has no name for.
    if {"FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"}.issubset(enabled):
        allowed += tuple(name for name in NAMES if not BACKENDS[name].torch_members)
    for name in NAMES:
        if name not in allowed:
            disabled.setdefault(name, "switched off in torch (its sdpa_kernel, or an enable_*_sdp)")
    if is_torchs_order := not first and _has_torch_priority(enabled):
        first = _in_order([getattr(TorchBackend, name) for name in torch_priority() if name in enabled])
    return Settings(
        disabled, first, layer.repair, environment.SDPA_TUNING.strip(), named, is_torchs_order=is_torchs_order
    )


def _has_torch_priority(enabled: list[str]) -> bool:
    """Whether torch's order may be a user's wish. Only its `sdpa_kernel` switches the overrideable backend off."""
    order = torch_priority()
    if "OVERRIDEABLE" not in enabled or order not in (
        _TORCH_ORDER,
        _TORCH_ORDER_ON_HOPPER,
        *_TORCH_ORDERS_ON_XPU,
    ):
        return True
    # Counting the cards can take longer than all the rest of a plan.
    return order == _TORCH_ORDER_ON_HOPPER and all(
        read_device(torch.device("cuda", index)).cudnn_demotion for index in range(torch.cuda.device_count())
    )
