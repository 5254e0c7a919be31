"""Indexing by scalar tensors. `table[i]` would read the value of `i`, and so freeze it in any trace."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def is_scalar_index(entry: Any) -> bool:
    """torch takes a uint8 index for a mask, as it does a bool one."""
    return isinstance(entry, Tensor) and entry.dim() == 0 and entry.dtype in _INTEGERS


_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


def split_index(tensor: Tensor, index: Any) -> tuple[list[int], list[Tensor], tuple[Any, ...]]:
    """The axes that scalar tensors select from, those tensors, and the index of what they leave."""
    entries = index if isinstance(index, tuple) else (index,)
    axes, scalars, rest, axis = [], [], [], 0
    for entry in entries:
        if is_scalar_index(entry):
            axes.append(axis)
            scalars.append(entry)
        else:
            rest.append(entry)
        axis += tensor.dim() - sum([_width(each) for each in entries]) if entry is Ellipsis else _width(entry)
    return axes, scalars, tuple(rest)


def _width(entry: Any) -> int:
    """How many dimensions it indexes."""
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return 0 if entry is None or entry is Ellipsis or isinstance(entry, bool) else 1


def index_by_scalars(tensor: Tensor, index: Any, call: Callable[..., Any]) -> Tensor:
    """`tensor[index]`, by way of `call(function, *arguments)`."""
    axes, scalars, rest = split_index(tensor, index)
    leading = list(range(len(axes)))
    if axes != leading:
        tensor = call(torch.movedim, tensor, axes, leading)
    if scalars:
        scalars = [each if each.dtype == torch.int64 else call(Tensor.long, each) for each in scalars]
        tensor = call(torch.ops.aten.index.Tensor, tensor, scalars)
    return call(Tensor.__getitem__, tensor, rest) if rest else tensor


class ScalarIndexing(TorchFunctionMode):
    """For Dynamo, which follows a function's own code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or (
            func is operator.getitem and isinstance(args[0], Tensor)
        ):  # in an export
            return index_by_scalars(args[0], args[1], lambda function, *arguments: function(*arguments))
        return func(*args, **(kwargs or {}))
