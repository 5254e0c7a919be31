"""Looks up private names that a release may lack, and keeps what each is needed for."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

# What happens without each name. A name is `module:attribute`.
COSTS: dict[str, str] = {}
_found: dict[str, Any] = {}


def declare(name: str, cost: str) -> str:
    """For a name whose module is not to be imported yet."""
    COSTS[name] = cost
    return name


def find(name: str) -> Any:
    """None if it is missing. The first answer stands, so that plans and their explanations agree."""
    if name not in _found:
        found, (owner, _, attribute) = _resolve(name), name.rpartition(".")
        if found is None and ":" in owner:  # An instance's attribute is known by its class's annotation.
            found = getattr(_resolve(owner), "__annotations__", {}).get(attribute)
        _found[name] = found
    return _found[name]


def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def reason(name: str) -> str:
    owner = f"torch {torch.__version__}" if name.startswith("torch") else f"Python {sys.version.split()[0]}"
    return f"{owner} has no {name.replace(':', '.')}, so {COSTS[name]}"


def require(name: str) -> Any:
    if (found := find(name)) is None:
        raise RuntimeError(reason(name))
    return found


def private(name: str, cost: str, substitute: Any = None) -> Any:
    """The object itself, else `substitute`, else a function that raises with the reason."""
    found = find(declare(name, cost))
    if found is not None:
        return found
    return substitute if substitute is not None else _raising(name)


def _raising(name: str) -> Callable[..., Any]:
    return lambda *arguments, **keywords: require(name)


def missing(imports: bool = False) -> dict[str, str]:
    """The reason for each missing name. Without `imports`, modules that nothing has loaded yet are passed over."""
    return {
        name: reason(name)
        for name in COSTS
        if (imports or name in _found or name.partition(":")[0] in sys.modules) and find(name) is None
    }
