"""Which backends are allowed, and in what order: our switches, the environment's and torch's.

Switches are process-wide, as torch's are, because autograd's threads must see them when a checkpoint is
recomputed.
"""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch._C import (
    _get_cudnn_sdp_enabled,
    _get_flash_sdp_enabled,
    _get_math_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
    _get_overrideable_sdp_enabled,
    _get_sdp_priority_order,
)
from torch.compiler import is_dynamo_compiling

from ..dynamo import constant_result
from .names import NAMES, TORCH_MEANINGS, TorchBackend, names_meant_by

# As torch starts, and as it sets itself on Hopper and later. Neither is a user's wish.
_TORCH_DEFAULT_ORDERS = ((1, 2, 0, 3, 4), (3, 1, 2, 0, 4))
_TORCH_SWITCHES = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "OVERRIDEABLE", "MATH")


class Settings(NamedTuple):
    disabled: dict[str, str]  # a backend's name, and who disabled it
    first: list[str]  # these go before the default order
    repair: bool
    tuning: str | None  # the path of a table; "" for the one shipped for the device, None for none


@dataclass(eq=False)
class _Layer:
    disabled: dict[str, str] = field(default_factory=dict)
    first: list[str] = field(default_factory=list)
    repair: bool = True
    is_block: bool = False


_layers = [_Layer()]
_lock = threading.Lock()
# The innermost layer as one string: quick to hash, and a constant that torch.compile can guard on.
own_state = json.dumps(vars(_layers[0]))


def _publish() -> None:
    global own_state
    own_state = json.dumps(vars(_layers[-1]))


@contextlib.contextmanager
def sdpa_kernel(backends: Any, set_priority: bool = False, repair: bool = True) -> Iterator[None]:
    """Allows only `backends` inside the block: one or a list, as `SDPBackend` members, names or torch's members.

    With `set_priority` they are tried in the order given. With `repair=False` no view or copy is made to
    satisfy a backend.
    """
    global own_state
    if is_dynamo_compiling():
        # Dynamo can follow an assignment, but not a lock.
        outer, own_state = own_state, _state_inside(own_state, backends, set_priority, repair)
        try:
            yield
        finally:
            own_state = outer
        return
    with _lock:
        layer = _Layer(**json.loads(_state_inside(own_state, backends, set_priority, repair)))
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
    names = _in_order(backends if isinstance(backends, (list, tuple, set, frozenset)) else [backends])
    cause = f"sdpa_kernel allows only {', '.join(names)}" if names else "sdpa_kernel allows no backend"
    disabled = {name: cause for name in NAMES if name not in names}
    first = names if set_priority else json.loads(outer)["first"]
    return json.dumps(vars(_Layer(disabled, first, bool(repair), is_block=True)))


def enable_backend(backend: Any, enabled: bool) -> None:
    """Switches one backend on or off. Inside `sdpa_kernel`, that lasts until the block ends."""
    if not isinstance(enabled, (bool, int)):
        raise TypeError(f"enabled must be a bool, got {type(enabled).__name__}")
    names = names_meant_by(backend)
    with _lock:
        for name in names:
            if enabled:
                _layers[-1].disabled.pop(name, None)
            # torch's other members still stand for native.
            elif name != "native" or len(names) == 1:
                _layers[-1].disabled[name] = "switched off by enable_backend"
        _publish()


def _in_order(backends: Any, what: str = "backend") -> list[str]:
    names = list(dict.fromkeys(name for backend in backends for name in names_meant_by(backend, what)))
    if "native" in names and not any(names_meant_by(backend) == ("native",) for backend in backends):
        # Only implied, by torch's members: it follows every fused backend that was named.
        names.remove("native")
        names.insert(max(index for index, name in enumerate(names) if name != "math") + 1, "native")
    return names


def torch_state() -> tuple[Any, ...]:
    return (
        _get_cudnn_sdp_enabled(),
        _get_flash_sdp_enabled(),
        _get_mem_efficient_sdp_enabled(),
        _get_overrideable_sdp_enabled(),
        _get_math_sdp_enabled(),
        *_get_sdp_priority_order(),
    )


def current_settings(own: str | None = None) -> Settings:
    """`own` is `own_state` as a graph that is being traced has it."""
    layer = _Layer(**json.loads(own or own_state))
    listed, tuning, torchs = (
        os.environ.get("SDPA_BACKENDS", ""),
        os.environ.get("SDPA_TUNING", ""),
        torch_state(),
    )
    disabled, first = layer.disabled, layer.first
    names = _in_order([word for word in listed.split(",") if word.strip()], "backend in SDPA_BACKENDS")
    if names:
        first = first or names
        if not layer.is_block:
            disabled = {
                name: f"SDPA_BACKENDS lists only {', '.join(names)}" for name in NAMES if name not in names
            }
            disabled |= layer.disabled

    enabled = [member for member, is_on in zip(_TORCH_SWITCHES, torchs, strict=False) if is_on]
    allowed = {name for member in enabled for name in TORCH_MEANINGS[member]}
    # Switching the three fused kernels off one by one leaves the overrideable switch on, and means math.
    if enabled == ["OVERRIDEABLE", "MATH"]:
        allowed.discard("native")
    for name in NAMES:
        if name not in allowed:
            disabled.setdefault(name, "switched off in torch (its sdpa_kernel, or an enable_*_sdp)")
    order = torchs[len(_TORCH_SWITCHES) :]
    if not first and order not in _TORCH_DEFAULT_ORDERS:
        members = [TorchBackend(number) for number in order]
        first = _in_order(
            [member for member in members if member.name in enabled and member.name != "OVERRIDEABLE"]
        )
    return Settings(disabled, first, layer.repair, tuning.strip())
