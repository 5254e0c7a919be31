"""The errors that a user can meet."""

from collections.abc import Iterable
from pathlib import Path


class InvalidArgumentError(RuntimeError, ValueError):
    """Bad input. torch raises RuntimeError from its dense call and ValueError from its packed one."""


class NoBackendError(RuntimeError):
    """Every backend rejected a valid call. The message is the whole explanation."""


class VerificationError(RuntimeError):
    """`verify` found a wrong result, a NaN or an infinity. `path` is the saved call, which `replay` takes, or None
    if it could not be written."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


def unknown(what: str, got: object, valid: Iterable[str]) -> InvalidArgumentError:
    return InvalidArgumentError(f"unknown {what} {got!r}; the valid ones are {', '.join(valid)}")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
