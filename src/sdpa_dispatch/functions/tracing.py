"""Turns a `score_mod` or a `mask_mod` into its program and the tensors that it captures. Every call pays for this.

So backward sees the tensors that were captured at the call, whatever the function would read by then.
"""

import contextlib
import functools
import operator
import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from .. import _compat
from ..errors import InvalidArgumentError, dtype_name
from .indexing import index_by_scalars, is_scalar_index
from .program import INDICES, Program, leaves, mapped, pruned, to_text
from .transcript import READS_A_VALUE, WRITES, WRITES_AN_ARGUMENT, Transcript

# These say nothing of a tensor's value. Whatever else returns no tensor would be frozen at its value on zeros.
_DESCRIPTIONS = {"__get__", "__hash__", "__repr__", "__format__", "__len__", "size", "dim", "numel"}
_DESCRIPTIONS |= {"is_floating_point", "is_complex", "is_contiguous", "element_size", "result_type"}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN_EMBEDDING = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}
_IN_PLACE = re.compile(r"[a-z]\w*_|__i(?!nvert|ndex|nt|ter)\w+__")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")  # These read a list of tensors unseen.
_BUILT_IN = re.compile(r"\w+Backward\d|AccumulateGrad|CopyBackwards")  # autograd's nodes for ATen's operators
_REDRAWS = 32
_MAX_REMEMBERED = 4096
_repeatable: set[tuple[str, Any]] = set()  # programs, each with the code that has given it twice


def trace(
    role: str, source: Callable[..., Any], dtype: torch.dtype, device: torch.device, name: str | None
) -> tuple[Program, tuple[Tensor, ...]]:
    name = name or name_of(source)
    dtype = dtype if dtype == torch.float64 else torch.float32
    # A graph may be differentiated later, and forward mode ignores `no_grad`.
    is_enabled = torch.is_grad_enabled() or _compat.is_forward_mode() or _compat.is_exporting()

    def run(with_gradients: bool = False) -> tuple[str, Transcript]:
        transcript = Transcript()
        try:
            with _compat.untraced_grad_mode(is_enabled and role == "score_mod"):
                found = transcribe(transcript, role, source, dtype, device, with_gradients)
            return to_text(role, name, transcript.steps, *found), transcript
        except Exception as error:  # Whatever a user's function raises, it is named.
            verb = "" if isinstance(error, _ResultError) else "cannot be traced: "
            raise InvalidArgumentError(f"{role} {name} {verb}{error}") from error

    text, transcript = run()
    if (kind := (text, getattr(source, "__code__", type(source)))) not in _repeatable:
        if not _repeats(text, lambda: run()[0]):
            raise InvalidArgumentError(
                f"{role} {name} changes from one run to the next, as by a draw from Python's or NumPy's "
                "generator, but all scores would get one run"
            )
        if len(_repeatable) >= _MAX_REMEMBERED:
            _repeatable.clear()
        _repeatable.add(kind)
    captured = transcript.captured
    if transcript.has_own_backward:
        if _compat.is_transformed():
            raise InvalidArgumentError(
                f"{role} {name} defines its own gradient, which torch.func cannot follow"
            )
        text, again = run(with_gradients=True)
        captured += again.captured[len(captured) :]  # what only its backward reads
    program, kept = pruned(text)
    return program, tuple(captured[number] for number in kept)


def name_of(source: Any) -> str:
    return getattr(getattr(source, "func", source), "__name__", type(source).__name__)


def _repeats(text: str, run: Callable[[], str]) -> bool:
    """A draw may decide only a flag, or be another thread's. So after one, the function is run many times."""
    state = _state_of_generators()
    return run() == text and (state == _state_of_generators() or all(run() == text for _ in range(_REDRAWS)))


def _state_of_generators() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return random.getstate(), key[0], position


class _ResultError(Exception):
    pass


def transcribe(
    transcript: Transcript,
    role: str,
    source: Callable[..., Any],
    dtype: torch.dtype,
    device: torch.device | None,
    with_gradients: bool,
) -> tuple[int, list[tuple[int, int]] | None]:
    """Returns the step of the result and, `with_gradients`, those of the gradients that autograd computes.

    `device` is where the arguments appear to be. It is None for a source that asks the transcript for its lookups.
    """
    # Under a checkpoint, reading a saved tensor would run the whole layer again.
    hooks = saved_tensors_hooks(Tensor.detach, Tensor.detach) if with_gradients else contextlib.nullcontext()
    is_tracked = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    probes = [transcript.argument("score", dtype, is_tracked)] if role == "score_mod" else []
    probes += [transcript.argument(name, torch.int64, False) for name in INDICES]
    with hooks, transcript.mode():
        with _Probing(transcript, device, with_gradients) if device else transcript.on_probes():
            result = source(*probes)
        _check_result(role, result)
        _check_unwrapped(transcript, result)
        result = transcript.probe_for(result)
        step = transcript.ref(result).step
        if result.grad_fn is not None:
            _inspect_graph(transcript, result.grad_fn)
        return step, _differentiate(transcript, result) if with_gradients else None


def _check_result(role: str, result: Any) -> None:
    if isinstance(result, Tensor):
        has_dtype = result.is_floating_point() if role == "score_mod" else result.dtype == torch.bool
        if result.dim() == 0 and has_dtype:
            return
        got = f"{dtype_name(result.dtype)} of shape {tuple(result.shape)}"
    else:
        got = f"a Python {type(result).__name__}"
    kind = "floating-point" if role == "score_mod" else "bool"
    raise _ResultError(f"must return a scalar {kind} tensor, got {got}")


def _check_unwrapped(transcript: Transcript, tensor: Tensor) -> None:
    """torch.func wraps the result of whatever `_Probing` does not see, which would then pass for a captured tensor."""
    inner = torch.func.debug_unwrap(tensor)
    if inner is not tensor and transcript.depends(inner):
        raise ValueError("torch.func cannot follow an autograd.Function or TorchScript in it")


def _inspect_graph(transcript: Transcript, last: Any) -> None:
    ours, pending, seen = set(map(id, transcript.differentiable.values())), [last], {last, None}
    while pending:
        node = pending.pop()
        transcript.has_own_backward |= isinstance(node, BackwardCFunction) or not _BUILT_IN.match(
            type(node).__name__
        )
        if hasattr(node, "variable") and id(node.variable) not in ours:
            raise ValueError(
                "it hands a learned tensor straight to TorchScript or an autograd.Function; "
                "pass one entry, as in `table[h]`, or `weight + 0 * score`"
            )
        earlier = [each for each, _ in node.next_functions if each not in seen]
        seen.update(earlier)
        pending += earlier


def _differentiate(transcript: Transcript, result: Tensor) -> list[tuple[int, int]]:
    inputs = dict(transcript.differentiable)
    if not result.requires_grad:
        return []
    grad = transcript.argument("grad", result.dtype, False)
    with transcript.on_probes():
        found = torch.autograd.grad(result, list(inputs.values()), grad, allow_unused=True)
        pairs = zip(inputs, found, strict=True)
        return [(step, transcript.ref(each, True).step) for step, each in pairs if each is not None]


class _Probing(TorchFunctionMode):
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
            _check_unwrapped(transcript, each)
        if not any(map(transcript.depends, tensors)):
            return func(*args, **kwargs)
        name = func.__name__
        if (found := self._as_lookup(func, name, args, kwargs)) is not None:
            return found
        if name == "__get__" and func.__self__.__name__ == "device":
            return self._device
        if name in ("__setitem__", "__set__"):
            raise ValueError("it assigns to an element or an attribute; use torch.where")
        if kwargs.get("out") is not None:
            raise ValueError(WRITES_AN_ARGUMENT.format(name))
        if name in _FROM_DATA and any(
            isinstance(x, (list, tuple)) and any(map(transcript.depends, leaves(Tensor, x))) for x in args
        ):
            raise ValueError(READS_A_VALUE.format(f"torch.{name}, unlike torch.stack"))
        for each in tensors:
            self._fix_sizes(each)
        if _has_symbols(args, kwargs):
            return self._call_with_symbols(func, args, kwargs, tensors)
        args, kwargs = mapped(Tensor, transcript.probe_for, (args, kwargs))
        try:
            with transcript.on_probes(), self._hooks:
                result = func(*args, **kwargs)
        except (
            RuntimeError
        ) as error:  # autograd objects first, in terms of a leaf that the user does not have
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

    def _as_lookup(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Folds `table[h][j]`, `x, y = spots[i]` and an embedding into reads of single entries."""
        if name == "embedding" and kwargs.items() >= _PLAIN_EMBEDDING.items() and is_scalar_index(args[0]):
            return index_by_scalars(args[1], args[0], self._call)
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
            return self._as_tensor(number, torch.int64 if dtype == torch.bool else dtype)

        # `clamp` takes two numbers or two tensors.
        kinds = (*_SYMBOLIC, int, float) if func.__name__.startswith(("clamp", "clip")) else _SYMBOLIC
        try:
            own_args, own_kwargs = mapped(kinds, as_tensor, (args, kwargs))
            return self._call(func, *own_args, **own_kwargs)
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
