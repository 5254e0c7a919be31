"""Imports a second copy of the kernels, in which Triton is the simulator. `sys.modules` is left alone."""

import builtins
import importlib.util
from pathlib import Path
from types import ModuleType, SimpleNamespace

import sdpa_dispatch_kernels

from .language import STAND_INS
from .values import Integer

_PACKAGES = ("sdpa_dispatch_kernels.common", "sdpa_dispatch_kernels.hopper")
_FOLDER = Path(sdpa_dispatch_kernels.__file__).parent.parent


class Kernels:
    def __init__(self, edit=lambda file, source: source):
        """`edit` may change a file as it is read, which plants a fault. A file's name is like "hopper/band.py"."""
        self._edit, self._modules = edit, dict(STAND_INS)
        self._builtins = vars(builtins) | {
            "__import__": self._import,
            "range": lambda *bounds: map(Integer, range(*bounds)),
        }
        self.make_passes = self._module("sdpa_dispatch_kernels.hopper.launch").make_passes

    def _module(self, name):
        if name not in self._modules:
            path = _FOLDER.joinpath(*name.split(".")).with_suffix(".py")
            module = self._modules[name] = ModuleType(name)
            vars(module).update(__package__=name.rpartition(".")[0], __builtins__=self._builtins)
            source = self._edit(f"{path.parent.name}/{path.name}", path.read_text())
            exec(compile(source, path, "exec"), vars(module))
        return self._modules[name]

    def _import(self, name, importer=None, _=None, members=(), level=0):
        full = importlib.util.resolve_name("." * level + name, importer["__package__"]) if level else name
        if full in _PACKAGES:
            return SimpleNamespace(**{member: self._module(f"{full}.{member}") for member in members})
        if full.startswith((*_PACKAGES, "triton")):
            return self._module(full if members else full.partition(".")[0])
        return builtins.__import__(full, fromlist=members)
