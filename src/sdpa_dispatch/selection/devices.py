"""A device as plain data: read from the machine in this one place, or taken from a named profile."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from sdpa_dispatch_kernels.tiles import Gpu

from ..errors import InvalidArgumentError, unknown

_A100_SHARED_MEMORY = 166_912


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
    )
}


def find_device(device: str | torch.device) -> Device:
    """Takes a profile's name, or a device of this machine."""
    name = str(device).strip().lower()
    profile = PROFILES.get(re.sub(r"[ _-]", "", name))
    if profile is not None:
        return profile
    if not re.fullmatch(r"(cpu|cuda|mps|xpu|meta)(:\d+)?", name):
        raise unknown("device or profile", device, [*PROFILES, "cpu", "cuda", "mps", "xpu"])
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
    triton, interpreted = _triton_version(), _triton_interprets()
    if device.type != "cuda" or not torch.cuda.is_available():
        # A fake CUDA tensor can exist where no GPU does.
        present = device.type not in ("cuda", "meta")
        model = _processor() if device.type == "cpu" else device.type
        return Device(
            device.type, str(device), model, triton=triton, interpreted=interpreted, is_present=present
        )
    facts = torch.cuda.get_device_properties(device)
    is_amd = torch.version.hip is not None
    return Device(
        "cuda",
        str(device),
        facts.name,
        capability=None if is_amd else (facts.major, facts.minor),
        amd_arch=facts.gcnArchName.split(":")[0] if is_amd else None,
        shared_memory=facts.shared_memory_per_block if is_amd else facts.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        multiprocessors=facts.multi_processor_count,
        triton=triton,
        cudnn=None if is_amd else torch.backends.cudnn.version(),
        interpreted=interpreted,
        is_present=True,
    )


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = (
        re.search(r"^model name\s*: (.*)$", listing.read_text(), re.MULTILINE) if listing.exists() else None
    )
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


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
