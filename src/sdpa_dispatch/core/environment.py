"""Our environment variables, as attributes of this module.

torch.compile guards on a module's attribute, but not on a name that `os.environ` lacks.
"""

import contextlib
import os
from collections.abc import Iterator

from .._compat import encode_variable, encoded_environment
from ..errors import unknown

NAMES = ("SDPA_DEBUG", "SDPA_BACKENDS", "SDPA_TUNING", "SDPA_VERIFY", "SDPA_SELF_TEST")
FLAGS = dict.fromkeys(("0", "false", "off", "no"), False) | dict.fromkeys(("1", "true", "on", "yes"), True)

# For an unset name `os.environ.get` raises and catches a KeyError. Three of those cost a third of a tiny call.
getenv = encoded_environment.get
DEBUG_KEY, BACKENDS_KEY, TUNING_KEY, VERIFY_KEY = map(encode_variable, NAMES[:4])


def __getattr__(name: str) -> str:
    if name not in NAMES:
        raise AttributeError(name)
    return os.environ.get(name, "")


def flag(name: str) -> bool | None:
    """None where it is unset or empty."""
    typed = os.environ.get(name, "")
    word = typed.strip().lower()
    if word and word not in FLAGS:
        raise unknown(f"value of {name}", typed, ("0", "1"))
    return FLAGS.get(word)


@contextlib.contextmanager
def overridden(name: str, value: str) -> Iterator[None]:
    """For a command, and for the processes that it starts."""
    outer, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if outer is None else {name: outer})
