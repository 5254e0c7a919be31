"""The names of the backends, and how users may spell them."""

import enum
import importlib
from typing import Any

from .._compat import TORCH_SWITCHES, TorchBackend
from ..core.backend import Backend
from ..errors import unknown

BACKENDS: dict[str, Backend] = {}


class SDPBackend(enum.Enum):
    """The backends. A member's value is the backend's name, such as "flash"."""

    # Each names the module under `backends` that holds its `BACKEND`.
    CUDNN_ATTENTION = "aten.cudnn"
    HOPPER_ATTENTION = "triton.hopper"
    FLASH_ATTENTION = "triton.flash"
    EFFICIENT_ATTENTION = "triton.efficient"
    CPU_ATTENTION = "cpu"
    FLEX_ATTENTION = "flex"
    NATIVE = "aten.native"
    TILED_ATTENTION = "tiled"
    MATH = "math"

    def __new__(cls, module: str) -> "SDPBackend":
        member = object.__new__(cls)
        member._value_ = module.rpartition(".")[2]
        BACKENDS[member._value_] = importlib.import_module(f"..backends.{module}", __package__).BACKEND
        return member


NAMES = tuple(BACKENDS)


def allowed_by(torch_member: str) -> tuple[str, ...]:
    return tuple(name for name, backend in BACKENDS.items() if torch_member in backend.torch_members)


def names_meant_by(backend: Any, what: str = "backend") -> tuple[str, ...]:
    if isinstance(backend, SDPBackend):
        return (backend.value,)
    if isinstance(backend, TorchBackend) and backend.name in TORCH_SWITCHES:
        return allowed_by(backend.name)
    name = backend.strip().lower().removesuffix("_attention") if isinstance(backend, str) else None
    if name not in BACKENDS:
        raise unknown(what, backend, BACKENDS)
    return (str(name),)
