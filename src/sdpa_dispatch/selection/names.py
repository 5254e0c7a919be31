"""The backends' names, and how users may spell them."""

import enum
from typing import Any

import torch

from ..errors import unknown

TorchBackend = torch._C._SDPBackend


class SDPBackend(enum.Enum):
    CUDNN_ATTENTION = "cudnn"
    FLASH_ATTENTION = "flash"
    EFFICIENT_ATTENTION = "efficient"
    CPU_ATTENTION = "cpu"
    NATIVE = "native"
    MATH = "math"


NAMES = tuple(backend.value for backend in SDPBackend)

# Code written for torch means "a fused kernel", and its flash member covers the CPU.
TORCH_MEANINGS = {
    "CUDNN_ATTENTION": ("cudnn", "native"),
    "FLASH_ATTENTION": ("cpu", "flash", "native"),
    "EFFICIENT_ATTENTION": ("efficient", "native"),
    "OVERRIDEABLE": ("native",),
    "MATH": ("math",),
}


def names_meant_by(backend: Any, what: str = "backend") -> tuple[str, ...]:
    if isinstance(backend, SDPBackend):
        return (backend.value,)
    if isinstance(backend, TorchBackend) and backend.name in TORCH_MEANINGS:
        return TORCH_MEANINGS[backend.name]
    name = backend.strip().lower().removesuffix("_attention") if isinstance(backend, str) else None
    if name not in NAMES:
        raise unknown(what, backend, NAMES)
    return (str(name),)
