"""Nested tensors, run as one packed call. Those that cannot be packed run on math, one sequence at a time."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Packing

from .. import _compat
from ..backends.math import attend
from ..core.backend import Output
from ..core.devices import Device, read_device
from ..core.shapes import heads_of
from ..core.spec import Sequences, describe
from ..core.validate import validate, validate_kinds
from ..errors import InvalidArgumentError, NoBackendError
from ..runtime import observers, plans
from ..selection.decision import Decision
from ..selection.selector import decide
from ..selection.switches import current_settings
from .autocast import autocast_inputs


class _Tokens(NamedTuple):
    values: Tensor  # (1, H, tokens, E)
    offsets: Tensor
    longest: int


def is_nested(call: Call) -> bool:
    return any(tensor is not None and tensor.is_nested for tensor in (*call.qkv, call.attn_mask))


def run_nested(call: Call, run_packed: Callable[[Call, str], Output]) -> Output:
    _check(call)
    if _obstacle(call) is not None:
        return _run_each(call)
    out, lse = run_packed(_packed(call), _layout(call))
    return _like(call.query, out), None if lse is None else _like(call.query, lse)


def explain_nested(call: Call, device: Device | None) -> Decision:
    _check(call)
    obstacle = _obstacle(call)
    if obstacle is None:
        return plans.explain(autocast_inputs(_packed(call)), device, _layout(call))
    parts = _sequences(autocast_inputs(call))
    for part in parts:
        validate(part)
    largest = max(parts, key=lambda part: part.query.numel() * part.key.shape[-2])
    spec = describe(largest, device or read_device(call.query.device))
    sequences = Sequences(len(parts), spec.queries, spec.keys)
    return decide(
        largest,
        replace(spec, nested=_layout(call), unpackable=obstacle, sequences=sequences),
        current_settings(),
    )


def _layout(call: Call) -> str:
    return "jagged" if any(_is_jagged(operand) for operand in call.qkv) else "strided"


def _is_jagged(tensor: Any) -> bool:
    return tensor.is_nested and tensor.layout == torch.jagged


def _check(call: Call) -> None:
    if call.attn_mask is not None:
        raise InvalidArgumentError("nested tensors take no attn_mask; is_causal and window_size need none")
    for name, operand in zip(("query", "key", "value"), call.qkv, strict=True):
        if (
            not isinstance(operand, Tensor)
            or operand.dim() not in (3, 4)
            or operand.dim() != call.query.dim()
        ):
            raise InvalidArgumentError(
                f"with nested tensors, query, key and value must all be tensors (batch, heads, length, head "
                f"dim) or all (batch, length, head dim); {name} is a {operand.dim()}-D {type(operand).__name__}"
            )
        if _is_jagged(operand) and (ragged := _compat.ragged_dim(operand)) != operand.dim() - 2:
            raise InvalidArgumentError(
                f"{name} is ragged in dimension {ragged}, but its length is dimension "
                f"{operand.dim() - 2}: transpose (batch, length, heads, head dim) first"
            )
    batches = [operand.size(0) for operand in call.qkv]
    if any(size != 1 and size != max(batches) for size in batches):
        raise InvalidArgumentError(
            "the batch dimensions do not broadcast: query has {}, key {} and value {}".format(*batches)
        )


def _obstacle(call: Call) -> str | None:
    """Why the call cannot be packed."""
    batches = [operand.size(0) for operand in call.qkv]
    if not batches[0] == batches[1] == batches[2]:
        return "got nested batches {}, {} and {}, needs them equal: a batch of 1 is not broadcast".format(
            *batches
        )
    for name, operand in zip(("query", "key", "value"), call.qkv, strict=True):
        if _is_jagged(operand) and operand.lengths() is not None:  # type: ignore[union-attr]
            return f"got a jagged {name} with gaps between its sequences, needs none"
        if operand.is_nested and not _is_jagged(operand):
            shapes = _compat.nested_shapes(operand)
            for label, sizes in (
                ("head dim", {s[-1] for s in shapes}),
                ("head count", set(map(heads_of, shapes))),
            ):
                if len(sizes) > 1:
                    return f"got a ragged {label} in {name} ({min(sizes)} to {max(sizes)}), needs one size"
    return None


def _tokens(tensor: Tensor) -> _Tokens:
    if _is_jagged(tensor):
        jagged: Any = tensor
        values, offsets, longest = jagged.values(), jagged.offsets(), _compat.known_lengths(jagged)[1]
        if longest is None:
            longest = values.shape[-2] if torch.compiler.is_compiling() else _compat.longest_length(jagged)
    else:
        parts = tensor.unbind()
        lengths = [part.shape[-2] for part in parts]
        values, longest = torch.cat(parts, -2), max(lengths)
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=tensor.device)
    return _Tokens(values[(None,) * (4 - values.dim())], offsets, longest)


def _packed(call: Call) -> Call:
    query, key, value = (_tokens(operand) for operand in call.qkv)
    is_readable = not torch.compiler.is_compiling() and (key.offsets.is_cpu or not _is_jagged(call.key))
    if key.offsets is not value.offsets and is_readable and key.offsets.tolist() != value.offsets.tolist():
        raise InvalidArgumentError(
            f"key and value differ in key length: {key.offsets.diff().tolist()} and {value.offsets.diff().tolist()}"
        )
    packing = Packing(cu_seq_q=query.offsets, cu_seq_k=key.offsets, max_q=query.longest, max_k=key.longest)
    return call._replace(query=query.values, key=key.values, value=value.values, packing=packing)


def _like(query: Any, packed: Tensor) -> Tensor:
    """Nests (1, H, tokens, ...) as the query is."""
    values = packed[0] if query.dim() == 4 else packed[0, 0]
    token_dim = query.dim() - 3
    if _is_jagged(query):
        shortest, longest = _compat.known_lengths(query)
        nested = torch.nested.nested_tensor_from_jagged(
            values.transpose(0, token_dim),
            query.offsets(),
            min_seqlen=shortest,
            max_seqlen=longest,
        )
        return nested.transpose(1, token_dim + 1) if token_dim else nested
    parts = values.split([part.shape[-2] for part in query.unbind()], token_dim)
    return torch.nested.as_nested_tensor(list(parts)) if query.is_nested else torch.stack(parts)


def _sequences(call: Call) -> list[Call]:
    validate_kinds(call)
    operands = [operand.unbind() for operand in call.qkv]
    count = max(map(len, operands))
    used, slopes = call.seqused_k, call.alibi_slopes
    for name, tensor, rank in (("seqused_k", used, 1), ("alibi_slopes", slopes, 2)):
        if tensor is not None and tensor.dim() >= rank and tensor.shape[0] != count:
            raise InvalidArgumentError(f"{name} has shape {tuple(tensor.shape)}, but the batch is {count}")
    return [
        call._replace(
            query=operands[0][index % len(operands[0])],
            key=operands[1][index % len(operands[1])],
            value=operands[2][index % len(operands[2])],
            seqused_k=used if used is None or used.dim() == 0 else used[index],
            alibi_slopes=slopes[index] if slopes is not None and slopes.dim() == 2 else slopes,
        )
        for index in range(count)
    ]


def _run_each(call: Call) -> Output:
    decision = explain_nested(call, None)
    if decision.backend is None:
        raise NoBackendError(f"no backend can run this call\n{decision}")
    observers.notify(decision)
    parts = _sequences(autocast_inputs(call))
    with _compat.without_autocast():
        outputs = [attend(part) for part in parts]

    def nested(results: list[Any]) -> Tensor:
        query = call.query
        if not query.is_nested:
            return torch.stack(results)
        if not _is_jagged(query):
            return torch.nested.as_nested_tensor(results)
        token_dim = query.dim() - 3
        if query.size(0) == len(results) and query.lengths() is None:  # type: ignore[attr-defined]
            packed = torch.cat(results, token_dim)
            return _like(query, packed[(None,) * (2 - token_dim)])
        jagged = torch.nested.as_nested_tensor(
            [each.transpose(0, token_dim) for each in results], layout=torch.jagged
        )
        return jagged.transpose(1, token_dim + 1) if token_dim else jagged

    outs, lses = map(list, zip(*outputs, strict=True))
    return nested(outs), nested(lses) if call.options.return_lse else None
