"""The errors that a user can meet."""

from collections.abc import Iterable


class InvalidArgumentError(RuntimeError, ValueError):
    """Bad input. torch raises RuntimeError from its dense call and ValueError from its packed one."""


class NoBackendError(RuntimeError):
    """Every backend rejected a valid call. The message is the whole explanation."""


def unknown(what: str, got: object, valid: Iterable[str]) -> InvalidArgumentError:
    return InvalidArgumentError(f"unknown {what} {got!r}; the valid ones are {', '.join(valid)}")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
