"""The part of tracing that sits above the dispatcher, where indexing, symbolic sizes and hooks can still be seen."""

import contextlib
import functools
import operator
import re
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from sdpa_dispatch_kernels.cpu.graph import MAX_NARROW

from .. import _compat
from .indexing import index_by_scalars, is_scalar_index
from .program import leaves, mapped
from .transcript import READS_A_VALUE, WRITES, WRITES_AN_ARGUMENT, Transcript

# These say nothing of a tensor's value. Whatever else returns no tensor would be frozen at its value on zeros.
_DESCRIPTIONS = {"__get__", "__hash__", "__repr__", "__format__", "__len__", "size", "dim", "numel"}
_DESCRIPTIONS |= {"is_floating_point", "is_complex", "is_contiguous", "element_size", "result_type"}
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")  # These read a list of tensors unseen.
_IN_PLACE = re.compile(r"[a-z]\w*_|__i(?!nvert|ndex|nt|ter)\w+__")
_PLAIN_EMBEDDING = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Beside any other dtype, a number takes that dtype.
_DTYPE_OF_NUMBERS = {torch.bool: torch.int64, torch.float16: torch.float32, torch.bfloat16: torch.float32}


def check_unwrapped(transcript: Transcript, tensor: Tensor) -> None:
    """torch.func wraps the result of whatever `Probing` does not see, which would then pass for a captured tensor."""
    inner = torch.func.debug_unwrap(tensor)
    if inner is not tensor and transcript.depends(inner):
        raise ValueError("torch.func cannot follow an autograd.Function or TorchScript in it")


class Probing(TorchFunctionMode):
    """Puts probes in the place of captured tensors, and does what never reaches the dispatcher."""

    def __init__(self, transcript: Transcript, device: torch.device, keeps_saved_tensors: bool) -> None:
        super().__init__()
        self._transcript, self._device, self._is_transformed = transcript, device, _compat.is_transformed()
        # The caller's hooks may move or read what autograd saves. torch.func allows none.
        self._hooks: Any = saved_tensors_hooks(_dropped, _dropped)
        if keeps_saved_tensors or self._is_transformed:
            self._hooks = contextlib.nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        transcript, kwargs = self._transcript, kwargs or {}
        if func is Tensor.__getitem__:
            bounds = [(each.start, each.stop, each.step) for each in leaves(slice, args[1])]
            if any(map(transcript.depends, leaves(Tensor, bounds))):
                raise ValueError("the bounds of a slice depend on its arguments")
            if any(map(transcript.depends, leaves(Tensor, args))):
                index = mapped(torch.SymInt, lambda size: self._as_tensor(size, torch.int64), args[1])
                entries = index if isinstance(index, tuple) else (index,)
                is_plain = all(type(each) is int or is_scalar_index(each) for each in entries)
                found = self._look_up(args[0], entries) if is_plain else None
                return index_by_scalars(args[0], index, self._call) if found is None else found
        return self._call(func, *args, **kwargs)

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        transcript, tensors = self._transcript, list(leaves(Tensor, (args, kwargs)))
        for each in tensors if self._is_transformed else ():
            check_unwrapped(transcript, each)
        if not any(map(transcript.depends, tensors)):
            return func(*args, **kwargs)
        name = func.__name__
        if (found := self._rewritten(func, name, args, kwargs)) is not None:
            return found
        if name == "__get__" and func.__self__.__name__ == "device":
            return self._device
        if name in ("__setitem__", "__set__"):
            raise ValueError("it assigns to an element or an attribute; use torch.where")
        if kwargs.get("out") is not None:
            raise ValueError(WRITES_AN_ARGUMENT.format(name))
        lists = [each for each in args if isinstance(each, (list, tuple))] if name in _FROM_DATA else ()
        if any(map(transcript.depends, leaves(Tensor, lists))):
            raise ValueError(READS_A_VALUE.format(f"torch.{name}, unlike torch.stack"))
        for each in tensors:
            self._fix_sizes(each)
        if _has_symbols(args, kwargs):
            return self._call_with_symbols(func, args, kwargs, tensors)
        args, kwargs = mapped(Tensor, transcript.probe_for, (args, kwargs))
        try:
            with transcript.on_probes(), self._hooks:
                result = func(*args, **kwargs)
        except RuntimeError as error:
            # Autograd objects first, in terms of a leaf that the user does not have.
            if _IN_PLACE.fullmatch(name) and transcript.is_captured(args[0]):
                raise ValueError(WRITES) from error
            raise
        if name in ("register_hook", "retain_grad"):
            transcript.has_own_backward = True
        elif name == "__get__" and func.__self__.__name__ == "grad_fn":
            raise ValueError("it reads grad_fn")
        elif name not in _DESCRIPTIONS and not any(True for _ in leaves(Tensor, result)):
            raise ValueError(READS_A_VALUE.format(name))
        return result

    def _rewritten(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Above all, folds `table[h][j]`, `x, y = spots[i]` and an embedding into reads of single entries."""
        if name == "embedding" and kwargs.items() >= _PLAIN_EMBEDDING.items() and is_scalar_index(args[0]):
            # Unlike indexing, it does not count from the end.
            row = self._call(torch.where, self._call(torch.lt, args[0], 0), MAX_NARROW, args[0])
            return self._look_up(args[1], [row])
        if (
            name == "one_hot" and (classes := (*args, kwargs.get("num_classes", -1))[1]) > 0
        ):  # It reads the values.
            numbers = torch.arange(classes, device=self._device)
            return self._call(
                Tensor.long, self._call(torch.eq, self._call(torch.unsqueeze, args[0], -1), numbers)
            )
        if func is torch.ops.aten.index.Tensor and all(map(is_scalar_index, args[1])):
            return self._look_up(args[0], args[1])
        if name == "__getitem__" and all(type(each) is int for each in args[1]):
            return self._look_up(args[0], args[1])
        if name == "unbind" and args[1:] in ((), (0,)) and not kwargs and self._transcript.lookup_of(args[0]):
            self._fix_sizes(args[0])
            return tuple(self._look_up(args[0], [index]) for index in range(len(args[0])))
        return None

    def _look_up(self, tensor: Tensor, indices: Any) -> Tensor | None:
        transcript = self._transcript
        earlier = (
            transcript.lookup_of(tensor) if transcript.depends(tensor) else (transcript.capture(tensor),)
        )
        if earlier is None:
            return None
        number, indices = earlier[0], [*earlier[1:], *indices]
        whole = transcript.captured[number]
        shape = [_compat.size_hint(size) for size in whole.shape]
        if len(indices) > len(shape):
            raise IndexError(f"it gives {len(indices)} indices to a tensor of shape {tuple(shape)}")
        for index, size in zip(indices, shape, strict=False):
            if size == 0 or (type(index) is int and not -size <= index < size):
                raise IndexError(f"an index is outside a tensor of shape {tuple(shape)}")
        probe = transcript.look_up(
            number, indices, whole.dtype, shape[len(indices) :], transcript.may_learn(whole)
        )
        if torch.is_grad_enabled() and (tensor.requires_grad or not transcript.depends(tensor)):
            return probe
        with transcript.on_probes(is_paused=True):
            return probe.detach()

    def _fix_sizes(self, tensor: Tensor) -> None:
        """Ties a graph to the sizes of a row of a table, once the function does more than index it."""
        if tensor.dim() and (lookup := self._transcript.lookup_of(tensor)):
            for size in self._transcript.captured[lookup[0]].shape[len(lookup) - 1 :]:
                int(size)

    def _as_tensor(self, number: Any, dtype: torch.dtype) -> Tensor:
        return torch.scalar_tensor(number, dtype=dtype, device=self._device)

    def _call_with_symbols(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """A symbolic size becomes a captured scalar, of the dtype that torch would give a number there."""
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))

        def as_tensor(number: Any) -> Tensor:
            is_float = isinstance(number, (float, torch.SymFloat))
            if is_float and not dtype.is_floating_point:
                return self._as_tensor(number, torch.get_default_dtype())
            return self._as_tensor(number, _DTYPE_OF_NUMBERS.get(dtype, dtype))

        # `clamp` takes two numbers or two tensors.
        kinds = (*_SYMBOLIC, int, float) if func.__name__.startswith(("clamp", "clip")) else _SYMBOLIC
        try:
            own_args, own_kwargs = mapped(kinds, as_tensor, (args, kwargs))
            result = self._call(func, *own_args, **own_kwargs)
            is_widened = dtype in (torch.float16, torch.bfloat16) and result.dtype == torch.float32
            return self._call(Tensor.to, result, dtype) if is_widened else result
        except (TypeError, ValueError):  # It takes only a number there, so the graph is tied to this one.
            args, kwargs = mapped(_SYMBOLIC, _specialized, (args, kwargs))
            return self._call(func, *args, **kwargs)


def _has_symbols(args: Any, kwargs: Any) -> bool:
    return any(True for _ in leaves(_SYMBOLIC, (args, kwargs)))


def _specialized(number: Any) -> Any:
    convert = {torch.SymInt: operator.index, torch.SymFloat: float, torch.SymBool: bool}[type(number)]
    return convert(number)


def _dropped(_: Any) -> Any:
    return None
