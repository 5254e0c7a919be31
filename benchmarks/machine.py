"""The hardware and the versions that results belong to."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

import sdpa_dispatch as sd

from .peers import PEERS


def describe(device):
    hardware = {
        "processor": _processor(),
        "vector_instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }
    versions = {
        "python": platform.python_version(),
        "sdpa-dispatch": sd.__version__,
        "torch": str(torch.__version__),
    }
    versions |= {name: _version(name) for name in ("triton", "llvmlite", "transformers")}
    if device == "cpu":
        versions |= {name: _version(name) for name in PEERS.values() if name not in versions}
    if device.startswith("cuda"):
        gpu = torch.cuda.get_device_properties(device)
        hardware |= {
            "gpu": gpu.name,
            "gpu_memory_bytes": gpu.total_memory,
            "sm_count": gpu.multi_processor_count,
        }
        versions |= {"cuda": torch.version.cuda or torch.version.hip, "cudnn": torch.backends.cudnn.version()}
    return {"device": device, "hardware": hardware, "versions": versions}


def label(hardware):
    name = re.sub(r"\((R|TM)\)| Processor| CPU| @", "", hardware["processor"])
    return hardware.get("gpu") or f"{name}, {hardware['threads']} threads"


def _processor():
    facts = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
