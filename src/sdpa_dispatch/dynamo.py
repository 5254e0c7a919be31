"""What torch.compile is told about our functions, without importing Dynamo, which imports Triton."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_result(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`: it runs while tracing, and only its result is kept."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
