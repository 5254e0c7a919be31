"""Our modules under flash-attn's names."""

import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import bert_padding, flash_attn_3, flash_attn_interface

# The release whose signatures these are. Programs compare it, some as a tuple of ints, to choose what to call.
_VERSION = "2.8.3"
_ORIGIN = "sdpa_dispatch"
_SOURCES = {
    "flash_attn": flash_attn_interface,
    "flash_attn.flash_attn_interface": flash_attn_interface,
    "flash_attn.bert_padding": bert_padding,
    "flash_attn_interface": flash_attn_3,
}


def install() -> None:
    """Makes `import flash_attn` give these functions, for the whole process. Call it before that import.

    It also provides `flash_attn.flash_attn_interface`, `flash_attn.bert_padding`, and FlashAttention-3's
    `flash_attn_interface`. If the real package is installed, it warns that it hides it.
    """
    if all(_is_ours(sys.modules.get(name)) for name in _SOURCES):
        return
    real_folders = _hide("flash_attn")
    _hide("flash_attn_interface")
    aliases = {name: _alias(name, source) for name, source in _SOURCES.items()}
    package = vars(aliases["flash_attn"])
    package |= {name.partition(".")[2]: alias for name, alias in aliases.items() if "." in name}
    # What we lack, such as `flash_attn.layers`, still comes from the real package if there is one.
    package |= {"__version__": _VERSION, "__path__": real_folders}
    sys.modules.update(aliases)


def _alias(name: str, source: ModuleType) -> ModuleType:
    """With a spec, since `find_spec` raises for a module without one, and transformers calls that."""
    spec = ModuleSpec(name, None, origin=_ORIGIN, is_package=name == "flash_attn")
    alias = importlib.util.module_from_spec(spec)
    vars(alias).update({each: getattr(source, each) for each in source.__all__})
    return alias


def _is_ours(module: ModuleType | None) -> bool:
    return getattr(getattr(module, "__spec__", None), "origin", None) == _ORIGIN


def _hide(name: str) -> list[str]:
    """Warns if another module has that name, and returns the folders of its submodules."""
    if (loaded := sys.modules.get(name)) is not None:
        if not _is_ours(loaded):
            _warn(f"{loaded!r}, except from code that has already imported it")
        return list(getattr(loaded, "__path__", ()))
    if (spec := importlib.util.find_spec(name)) is None:
        return []
    if spec.origin is not None:  # A namespace package has no functions to hide.
        _warn(f"the {name} that is installed at {spec.origin}")
    return list(spec.submodule_search_locations or ())


def _warn(hidden: str) -> None:
    warnings.warn(f"sdpa_dispatch.flash_attn.install() hides {hidden}", stacklevel=4)
