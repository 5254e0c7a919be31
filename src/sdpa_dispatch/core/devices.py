"""A device as plain data: read from the machine in this one place, or taken from a named profile."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sdpa_dispatch_kernels.tiles import Gpu

from ..errors import InvalidArgumentError, unknown
from .toolchain import missing_build_tool

_A100_SHARED_MEMORY = 166_912
TORCH_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))


@dataclass(frozen=True)
class Device:
    kind: str  # torch's device type
    label: str  # "cuda:0", or a profile's name
    model: str = ""
    capability: tuple[int, int] | None = None  # NVIDIA only
    amd_arch: str | None = None
    shared_memory: int = 0  # bytes for one block
    multiprocessors: int = 0
    triton: tuple[int, int] | None = None
    cudnn: int | None = None  # 91900 is 9.19.0
    interpreted: bool = False  # Triton runs its interpreter
    is_present: bool = False  # so torch can be asked about it
    torch_version: tuple[int, ...] = (2, 11)
    missing_build_tool: str | None = None  # Triton builds a C module on its first launch
    cudnn_error: str | None = None  # why torch cannot load cuDNN
    cudnn_deprioritized: bool = False  # by torch's environment variable

    @property
    def cudnn_demotion(self) -> str | None:
        """Why torch would not try cuDNN first here."""
        if (self.capability or (0, 0))[0] not in (9, 10):
            return "it leads on compute capabilities 9.x and 10.x only"
        if (self.cudnn or 0) <= 91500:
            return f"got cuDNN version {self.cudnn}, and it leads from 91501"
        return "TORCH_CUDNN_SDPA_DEPRIORITIZED is set" if self.cudnn_deprioritized else None

    @property
    def gpu(self) -> Gpu:
        """The row of the tile tables. The interpreter runs an H100's."""
        if self.amd_arch:
            return Gpu("amd", self.multiprocessors)
        if self.capability is None:
            return PROFILES["h100"].gpu
        family = {9: "hopper", 10: "blackwell"}.get(self.capability[0])
        by_memory = "ampere" if self.shared_memory >= _A100_SHARED_MEMORY else "consumer"
        return Gpu(family or by_memory, self.multiprocessors)


def _nvidia(name: str, capability: tuple[int, int], shared_memory: int, multiprocessors: int) -> Device:
    return Device("cuda", name, name, capability, None, shared_memory, multiprocessors, (3, 6), 91900)


# Each has the software that torch 2.11 comes with.
PROFILES = {
    device.label: device
    for device in (
        _nvidia("t4", (7, 5), 65_536, 40),
        _nvidia("a100", (8, 0), _A100_SHARED_MEMORY, 108),
        _nvidia("rtx3090", (8, 6), 101_376, 82),
        _nvidia("rtx4090", (8, 9), 101_376, 128),
        _nvidia("h100", (9, 0), 232_448, 132),
        _nvidia("h200", (9, 0), 232_448, 132),
        _nvidia("b200", (10, 0), 232_448, 148),
        _nvidia("rtx5090", (12, 0), 101_376, 170),
        Device("cuda", "mi300x", "mi300x", None, "gfx942", 65_536, 304, (3, 6)),
        replace(_nvidia("a100-no-triton", (8, 0), _A100_SHARED_MEMORY, 108), triton=None),
        Device("mps", "mps", "mps"),
        Device("xpu", "xpu", "xpu"),
    )
}


def find_device(device: str | torch.device) -> Device:
    """Takes a profile's name, or a device of this machine."""
    name = str(device).strip().lower()
    profile = {label.replace("-", ""): each for label, each in PROFILES.items()}.get(
        re.sub(r"[ _-]", "", name)
    )
    if profile is not None and not (name in ("mps", "xpu") and getattr(torch, name).is_available()):
        return replace(profile, cudnn_deprioritized=_is_cudnn_deprioritized())
    if not re.fullmatch(r"(cpu|cuda|mps|xpu|meta)(:\d+)?", name):
        raise unknown("device or profile", device, [*PROFILES, "cpu", "cuda"])
    found = torch.device(name)
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise InvalidArgumentError(
            f"this machine has no device {name}; the profiles are {', '.join(PROFILES)}"
        )
    if found.type == "cuda" and found.index is None:
        found = torch.device("cuda", torch.cuda.current_device())
    return read_device(found)


@functools.cache
def read_device(device: torch.device) -> Device:
    found = Device(
        device.type,
        str(device),
        _processor() if device.type == "cpu" else device.type,
        triton=_triton_version(),
        interpreted=_triton_interprets(),
        is_present=device.type not in ("cuda", "meta"),
        torch_version=TORCH_VERSION,
    )
    if device.type != "cuda" or not torch.cuda.is_available():
        return found  # a fake CUDA tensor can exist where no GPU does
    facts: Any = torch.cuda.get_device_properties(device)
    found = replace(
        found,
        model=facts.name,
        multiprocessors=facts.multi_processor_count,
        is_present=True,
        missing_build_tool=missing_build_tool(torch.version.hip is None) if found.triton else None,
    )
    if torch.version.hip is not None:
        return replace(
            found, amd_arch=facts.gcnArchName.split(":")[0], shared_memory=facts.shared_memory_per_block
        )
    found = replace(
        found,
        capability=(facts.major, facts.minor),
        shared_memory=facts.shared_memory_per_block_optin,
        cudnn_deprioritized=_is_cudnn_deprioritized(),
    )
    try:
        return replace(found, cudnn=torch.backends.cudnn.version())
    except RuntimeError as error:  # the library does not suit this torch, or one of the cards
        return replace(found, cudnn_error=str(error))


def _is_cudnn_deprioritized() -> bool:
    return os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = (
        re.search(r"^model name\s*: (.*)$", listing.read_text(), re.MULTILINE) if listing.exists() else None
    )
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


@functools.cache
def _triton_version() -> tuple[int, int] | None:
    if importlib.util.find_spec("triton") is None:
        return None
    # torch's nightly and ROCm builds ship the same module under other names.
    for name in ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm", "triton-windows"):
        for distribution in importlib.metadata.distributions(name=name):
            major, minor = distribution.version.split(".")[:2]
            return int(major), int(minor)
    return None


def _triton_interprets() -> bool:
    wanted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    # Triton's own functions were made for one mode or the other when it was imported.
    language = sys.modules.get("triton.language")
    return wanted and (language is None or type(language.zeros).__name__ == "InterpretedFunction")
