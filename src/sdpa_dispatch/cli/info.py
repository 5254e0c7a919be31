"""Shows this machine's versions, devices and settings, and which backends can run on it."""

import argparse
import importlib.metadata
import os
import platform

import torch

from .. import __version__
from .._private_names import missing
from ..api import explain
from ..backends import cpu
from ..core import environment
from ..core.devices import PROFILES, find_device
from ..diagnostics.workload import present_device, simple
from ..selection.decision import in_units

_SETTINGS = (*environment.NAMES, "SDPA_CACHE_DIR", "TRITON_INTERPRET")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def versions() -> dict[str, str]:
    found = {
        "sdpa-dispatch": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name, others in (("llvmlite", ()), ("triton", ("triton-rocm", "triton-xpu")), ("transformers", ())):
        installed = (
            each for known in (name, *others) for each in importlib.metadata.distributions(name=known)
        )
        found[name] = next((each.version for each in installed), "not installed")
    return found


def run(options: argparse.Namespace) -> int:
    for name, version in versions().items():
        print(f"{name:<17}{version}")
    for name in _SETTINGS:
        print(f"{name:<17}{os.environ.get(name, 'not set')}")
    print(f"{'profiles':<17}{', '.join(PROFILES)}")
    for reason in missing(imports=True).values():
        print(f"{'missing':<17}{reason}")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    for label in dict.fromkeys(["cpu", *(gpus or [present_device(None)])]):
        device = find_device(label)
        facts = [device.model]
        if device.kind == "cpu" and not isinstance(target := cpu.host_target(), str):
            facts.append(
                f"kernels compiled for {target.cpu} with {target.vector_bytes // 4} lanes of float32"
            )
        if device.kind == "cuda":
            arch = device.amd_arch or "compute capability {}.{}".format(*device.capability or (0, 0))
            memory = f"{in_units(device.shared_memory)} of shared memory"
            facts += [arch, f"{device.multiprocessors} SMs", memory, f"cuDNN {device.cudnn}"]
        print(f"\n{label}: {', '.join(facts)}")
        decision = explain(**simple((1, 2, 128, 128, 64), torch.float16).arguments("meta"), device=label)
        for backend in decision.order:
            reasons = "; ".join(f"{check}: {message}" for check, message in decision.rejections[backend])
            print(f"  {backend.value:<10} {f'unavailable  {reasons}' if reasons else 'available'}")
        if decision.tuning:
            print(f"  tuning: {decision.tuning}")
    return 0
