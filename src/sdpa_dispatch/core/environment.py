"""The three environment variables, as attributes of this module.

torch.compile guards on a module's attribute, but not on a name that `os.environ` lacks.
"""

import os

from .._compat import encode_variable, encoded_environment

NAMES = ("SDPA_DEBUG", "SDPA_BACKENDS", "SDPA_TUNING")

# For an unset name `os.environ.get` raises and catches a KeyError. Three of those cost a third of a tiny call.
getenv = encoded_environment.get
DEBUG_KEY, BACKENDS_KEY, TUNING_KEY = map(encode_variable, NAMES)


def __getattr__(name: str) -> str:
    if name not in NAMES:
        raise AttributeError(name)
    return os.environ.get(name, "")
