"""Our three environment variables, as attributes of this module.

torch.compile guards on a module's attribute, but not on a name that `os.environ` lacks.
"""

import ctypes
import os

NAMES = ("SDPA_DEBUG", "SDPA_BACKENDS", "SDPA_TUNING")

# For an unset name `os.environ.get` raises and catches a KeyError. Three of those cost a third of a tiny call.
getenv = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None).getenv
getenv.restype = ctypes.c_char_p


def __getattr__(name: str) -> str:
    if name not in NAMES:
        raise AttributeError(name)
    return os.environ.get(name, "")
