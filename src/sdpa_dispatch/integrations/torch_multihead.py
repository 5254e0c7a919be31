"""torch's `multi_head_attention_forward`, opened up to torch.compile while `patch()` is in force.

Dynamo puts that function in the graph whole. Our call inside it would go unseen, so neither a guard nor a
cache key would hold our switches, and `record` would miss it.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._compat import constant_result, multihead_helpers


class _Partial(functools.partial):
    """TorchScript looks for `__prepare_scriptable__` only on what it takes for a function."""

    __class__ = FunctionType  # type: ignore[assignment]


def seen_through(function: Any) -> Callable[..., Any]:
    if not isinstance(function, FunctionType):
        return function  # already replaced by other code
    # Dynamo knows the function by identity, so it traces into a copy.
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    # Dynamo may first look the name up while this holds it, but it applies no such rule to a partial.
    opened: Any = functools.update_wrapper(_Partial(_call, copy), function)
    opened.__prepare_scriptable__ = lambda: function
    return opened


def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if is_dynamo_compiling():
        _keep_helpers_whole()
    return function(*arguments, **keywords)


@constant_result
def _keep_helpers_whole() -> None:
    torch.compiler.allow_in_graph(multihead_helpers())
