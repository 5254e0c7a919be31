"""Turns a `score_mod` or a `mask_mod` into its program and the tensors that it captures. Every call pays for this.

So backward sees the tensors that were captured at the call, whatever the function would read by then.
"""

import contextlib
import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from .. import _compat
from ..errors import InvalidArgumentError, dtype_name
from .probing import Probing, check_unwrapped
from .program import INDICES, Program, pruned, to_text
from .transcript import Transcript

# Autograd's nodes for ATen's own operators.
_BUILT_IN = re.compile(r"\w+Backward\d|AccumulateGrad|CopyBackwards|NotImplemented")
_REDRAWS = 32
_MAX_REMEMBERED = 4096
_repeatable: set[tuple[str, Any]] = set()  # programs, each with the code that has given it twice


class Query(NamedTuple):
    """What tracing needs to know of a call."""

    dtype: torch.dtype
    device: torch.device
    has_gradient: bool  # its scores may need one


def trace(
    role: str, name: str, source: Callable[..., Any], query: Query
) -> tuple[Program, tuple[Tensor, ...]]:
    dtype = query.dtype if query.dtype == torch.float64 else torch.float32
    # A graph may be differentiated later, and forward mode ignores `no_grad`.
    is_enabled = torch.is_grad_enabled() or _compat.is_forward_mode() or _compat.is_exporting()

    def run(with_gradients: bool = False) -> tuple[str, Transcript]:
        transcript = Transcript()
        try:
            with _compat.untraced_grad_mode(is_enabled and role == "score_mod"):
                found = transcribe(transcript, role, source, dtype, query.device, with_gradients)
            return to_text(role, name, transcript.steps, *found), transcript
        except Exception as error:  # Whatever a user's function raises, it is named.
            verb = "" if isinstance(error, _ResultError) else "cannot be traced: "
            raise InvalidArgumentError(f"{role} {name} {verb}{error}") from error

    text, transcript = run()
    if not _is_repeatable(source, text, lambda: run()[0]):
        raise InvalidArgumentError(
            f"{role} {name} changes from one run to the next, as by a draw from Python's or NumPy's generator, "
            "but all scores would get one run"
        )
    captured = transcript.captured
    is_differentiated = (
        query.has_gradient or _compat.is_exporting() or _compat.is_forward_mode() or _compat.is_transformed()
    )
    if transcript.has_own_backward and (is_differentiated or any(each.requires_grad for each in captured)):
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


def _is_repeatable(source: Any, text: str, run: Callable[[], str]) -> bool:
    """Asked once for each program. A tracer or a selective checkpoint would count the extra runs, so gets none."""
    kind = text, getattr(source, "__code__", type(source))
    if kind in _repeatable or _compat.count_dispatch_modes() or torch.compiler.is_compiling():
        return True
    state = _state_of_generators()
    with contextlib.nullcontext() if _compat.is_transformed() else _own_saved_tensors():
        # A draw may decide only a flag, or be another thread's. So after one, the function is run many times.
        if run() != text or (state != _state_of_generators() and any(run() != text for _ in range(_REDRAWS))):
            return False
    if len(_repeatable) >= _MAX_REMEMBERED:
        _repeatable.clear()
    _repeatable.add(kind)
    return True


def _own_saved_tensors() -> Any:
    """A checkpoint would count what autograd saves, and run the whole layer again to read it."""
    return saved_tensors_hooks(Tensor.detach, Tensor.detach)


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
    is_tracked = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    probes = [transcript.argument("score", dtype, is_tracked)] if role == "score_mod" else []
    probes += [transcript.argument(name, torch.int64, False) for name in INDICES]
    with _own_saved_tensors() if with_gradients else contextlib.nullcontext(), transcript.mode():
        with Probing(transcript, device, with_gradients) if device else transcript.on_probes():
            result = source(*probes)
        _check_result(role, result)
        check_unwrapped(transcript, result)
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


def _inspect_graph(transcript: Transcript, last: Any) -> None:
    ours, pending, seen = set(map(id, transcript.differentiable.values())), [last], {last, None}
    while pending:
        node = pending.pop()
        is_custom = isinstance(node, BackwardCFunction) or not _BUILT_IN.match(type(node).__name__)
        transcript.has_own_backward |= is_custom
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
