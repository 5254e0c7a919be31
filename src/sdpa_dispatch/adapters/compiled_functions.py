"""A call with functions under `torch.compile(fullgraph=True)`, where Dynamo reads this code and runs none of it.

Dynamo makes each function a subgraph, whose inputs include the tensors that it captures. When the graph is next run,
for autograd, the subgraph is traced like any function. A scalar token carries the result to the call's operator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..backends.math import attend
from ..core.backend import Output
from ..core.functions import Function, TiledMask, block_states
from ..core.validate import validate
from ..functions.indexing import ScalarIndexing
from ..functions.tracing import Query, name_of
from ..runtime import tracing


def run_under_dynamo(call: Call) -> Output:
    _allow_in_graph()
    query, blocks = call.query, call.block_mask
    sources = call.score_mod, call.mask_mod, None if blocks is None else blocks.mask_mod
    tokens = [
        None if source is None else _token(role, source, query)
        for role, source in zip(("score_mod", "mask_mod", "mask_mod"), sources, strict=True)
    ]
    states, block_size = (None, None) if blocks is None else (block_states(blocks), blocks.BLOCK_SIZE)
    arguments = tracing.operator_arguments(call._replace(score_mod=None, mask_mod=None, block_mask=None))
    out, *lse = _attend(tokens, states, block_size, *arguments)
    return out, lse[0] if lse else None


@_compat.constant_result
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph([_placeholders, _attend])


def _token(role: str, source: Callable[..., Tensor], query: Tensor) -> Tensor:
    def body(*scalars: Tensor) -> Tensor:
        # A subgraph may neither change an input nor return one.
        with ScalarIndexing():
            result = source(*[each.clone() for each in scalars])
        return result.clone() if isinstance(result, Tensor) else result

    wrapper = partial(_tracing, role, name_of(source), query.dtype, query.device)
    return _compat.as_subgraph(wrapper, body, *_placeholders(role, query))


def _placeholders(role: str, query: Tensor) -> list[Tensor]:
    dtypes = [torch.promote_types(query.dtype, torch.float32)] * (role == "score_mod") + [torch.int64] * 4
    # Without the flag, Dynamo would drop the backward of an autograd.Function.
    scalars: list[Any] = [
        torch.zeros((), dtype=dtype, device=query.device, requires_grad=dtype.is_floating_point)
        for dtype in dtypes
    ]
    for position, scalar in enumerate(scalars):
        scalar.position = position
    return scalars


def _tracing(role: str, name: str, dtype: torch.dtype, device: torch.device, subgraph: Any) -> Any:
    def run(*inputs: Any) -> tuple[Tensor, ...]:
        counts = []

        def source(*scalars: Tensor) -> Tensor:
            outputs = subgraph(*(scalars[x.position] if hasattr(x, "position") else x for x in inputs))
            counts.append(len(outputs))
            return outputs[0]

        token: Any = torch.zeros((), device=device)
        token.function = Function.of(role, name, source, Query(dtype, device, torch.is_grad_enabled()))
        return (token,) * counts[0]  # Inside a checkpoint, Dynamo adds outputs that nothing reads.

    return run


def _attend(tokens: list[Any], states: Any, block_size: Any, *arguments: Any) -> list[Tensor]:
    call, given = tracing.call_of(arguments[:-1]), [each for each in tokens if each is not None]
    if not all(hasattr(each, "function") for each in given):
        # Dynamo wants the shapes of the results. No graph that runs comes this way.
        _compat.assert_when_run(
            given[0].new_zeros((), dtype=torch.bool), "a function was lost from the graph"
        )
        validate(call)
        return [each + 0 * given[0].to(each.dtype) for each in attend(call) if each is not None]
    score_mod, mask_mod, of_blocks = (each if each is None else each.function for each in tokens)
    tiled = (
        None if of_blocks is None else TiledMask(states, (int(block_size[0]), int(block_size[1])), of_blocks)
    )
    call = call._replace(score_mod=score_mod, mask_mod=mask_mod, block_mask=tiled)
    return tracing.run_operator(tracing.operator_arguments(call, arguments[-1]))
