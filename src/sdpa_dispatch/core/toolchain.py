"""What Triton needs of the machine to build a kernel. Each search looks where Triton's own does."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

_DRIVER = "libcuda.so.1"


def missing_build_tool(is_nvidia: bool) -> str | None:
    if os.name != "nt":  # Its Windows port brings a compiler along.
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            return "a C compiler (gcc or clang on PATH, or CC)"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Python's C headers"
        if is_nvidia and not any(Path(folder, _DRIVER).exists() for folder in _driver_folders()):
            return f"{_DRIVER} (listed by ldconfig, or in the folder TRITON_LIBCUDA_PATH)"
    return _unwritable_cache()


def _driver_folders() -> list[str]:
    if folder := os.environ.get("TRITON_LIBCUDA_PATH"):
        return [folder]
    try:
        listing = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True, errors="ignore")
    except (OSError, subprocess.CalledProcessError):
        return []  # Triton stops here too.
    listed = [os.path.dirname(line.split()[-1]) for line in listing.splitlines() if _DRIVER in line]
    return listed or os.environ.get("LD_LIBRARY_PATH", "").split(":")


def _unwritable_cache() -> str | None:
    if os.environ.get("TRITON_CACHE_MANAGER"):
        return None  # A custom cache manager may store kernels anywhere.
    home = os.environ.get("TRITON_HOME", os.path.expanduser("~"))
    folder = os.environ.get("TRITON_CACHE_DIR", os.path.join(home, ".triton", "cache"))
    try:  # Permissions alone do not show a full disk, or what root cannot do.
        os.makedirs(folder, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=folder))
    except OSError as error:
        return f"a cache that it can write (TRITON_CACHE_DIR); got {folder!r}: {error.strerror}"
    return None
