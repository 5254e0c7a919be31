"""The flex backend: torch's compiled FlexAttention, with our keywords folded into its two functions."""

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import FULL, Call
from sdpa_dispatch_kernels.compile_notice import announced_if_slow

from ... import _compat
from ...core import checks
from ...core.backend import Backend, Memory, Output, fused_saved_bytes
from ...core.band import Band, is_visible
from ...core.functions import Function, mask_functions, traced_functions
from ...core.shapes import in_query_layout
from ...core.spec import Spec
from ...core.validate import FLOATS
from ...functions.program import INDICES
from ...functions.replay import GuardedReplay
from ..portable import zero_unused_keys
from ..sinks import with_sinks
from ..triton import common
from . import tiles

MOST_COMPILATIONS = 64  # of one function with one set of keywords
_TILE = 128
_LOWEST = -2e38  # The kernel multiplies scores by log2(e), which would turn finfo.min into -inf.
_BLOCK_MASK_FIELDS = (
    "seq_lengths",
    "BLOCK_SIZE",
    *(
        f"{kind}{side}_{part}"
        for kind in ("", "full_")
        for side in ("kv", "q")
        for part in ("num_blocks", "indices")
    ),
)
Indices = tuple[Tensor, Tensor, Tensor, Tensor]


def device(spec: Spec) -> str | None:
    """A GPU that the Triton backends can use."""
    return common.device(spec) if spec.device.kind == "cuda" else f"got {spec.device.kind}, needs cuda"


def dtype(spec: Spec) -> str | None:
    """float16, bfloat16 or float32."""
    return checks.dtype_among(spec, FLOATS[:3])


def head_dim(spec: Spec) -> str | None:
    """From 16 to 256."""
    least = min(spec.dim, spec.value_dim)
    return f"got {least}, needs at least 16" if least < 16 else checks.head_dims_within(spec, 256)


def dropout(spec: Spec) -> str | None:
    """None."""
    return f"got {spec.dropout_p:g}, needs 0" if spec.dropout_p else None


def attn_mask(spec: Spec) -> str | None:
    """In training, no floating-point mask: its backward cannot restore the weights of a row of `finfo.min`."""
    if spec.mask is not None and spec.mask.dtype != torch.bool and spec.gradients:
        return "got a floating-point mask in training, needs a bool one; a bias can go into score_mod"
    return None


def has_functions(spec: Spec) -> str | None:
    """`score_mod`, `mask_mod` or a `BlockMask`. The other backends take the rest with nothing to compile."""
    return None if spec.has_functions else "needs score_mod, mask_mod or a BlockMask"


def modes(spec: Spec) -> str | None:
    """No dispatch mode or tensor subclass, other than a tracer's."""
    if spec.traced and not spec.in_graph:
        return "got a dispatch mode or a tensor subclass, under which FlexAttention would not be compiled"
    return None


def attend(call: Call) -> Output:
    """To be compiled: by `_run`, or as a part of the user's graph."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    query, options = call.query, call.options
    wants_lse = options.return_lse or call.sinks is not None
    block_mask = _own_block_mask(call) if _may_use_own_block_mask(call) else _built_block_mask(call)
    result: Any = flex_attention(
        query,
        zero_unused_keys(call.key, call.seqused_k),
        zero_unused_keys(call.value, call.seqused_k),
        _score_mod(call),
        block_mask,
        options.scale,
        options.enable_gqa,
        return_aux=AuxRequest(lse=True) if wants_lse else None,
        kernel_options=tiles.kernel_options(call, _looked_up(call)),
    )
    out, lse = (result[0], result[1].lse) if wants_lse else (result, None)
    if call.sinks is not None:
        out, lse = with_sinks(out, lse, call.sinks[:, None] if call.sinks.dim() == 1 else call.sinks)
    return in_query_layout(out, query), lse if options.return_lse else None


def _looked_up(call: Call) -> int:
    """Bytes for each score: of the mask, of a float32 table in `score_mod`, and of a `BlockMask`'s states."""
    mask = 0 if call.attn_mask is None else call.attn_mask.element_size()
    has_table = call.score_mod is not None and len(call.score_mod.captured) > 0
    has_states = call.block_mask is not None and (_learns(call) or not _may_use_own_block_mask(call))
    # A state is one byte, but Triton may pass a whole tile of scores through shared memory to line them up.
    return mask + 4 * int(has_table) + 4 * int(has_states)


def _learns(call: Call) -> bool:
    return (
        call.score_mod is not None
        and torch.is_grad_enabled()
        and any([x.requires_grad for x in call.score_mod.captured])
    )


def _evaluate(
    function: Function, indices: Indices, score: Any = None, visible: Any = None
) -> tuple[Tensor, Any]:
    """Its result and whether it has failed. Its program, unlike its source, means the same on every backend."""
    arguments = {name: index.long() for name, index in zip(INDICES, indices, strict=True)}
    replay = GuardedReplay(function.program, arguments | {"score": score}, function.captured, False, visible)
    return replay.run(), replay.faults


def _modified(
    score_mod: Function, indices: Indices, score: Tensor, visible: Tensor | None
) -> tuple[Tensor, Any]:
    """A score that ends at -inf passes no gradient. That takes a second evaluation, so few functions get it."""
    if not (torch.is_grad_enabled() and score_mod.program.may_give_infinity):
        result, faults = _evaluate(score_mod, indices, score, visible)
    else:
        detached = Function(score_mod.program, tuple([each.detach() for each in score_mod.captured]))
        first, faults = _evaluate(detached, indices, score.detach())
        visible = first != -torch.inf if visible is None else visible & (first != -torch.inf)
        second, _ = _evaluate(score_mod, indices, torch.where(visible, score, score.new_zeros(())), visible)
        result = torch.where(visible, second, first)
    if "score" not in score_mod.program.steps[score_mod.program.result].reads:
        result = result + 0 * score  # FlexAttention cannot train a function that ignores the score.
    return result, faults


def _allows(function: Function, indices: Indices) -> Tensor:
    """A score on which it fails stays visible, and so becomes NaN."""
    allowed, faults = _evaluate(function, indices)
    return allowed if faults is None else allowed | faults


def _terms(call: Call) -> tuple[Any, Any, Any]:
    """What the functions look up: the mask for each score, and each batch's keys in use and first position."""
    (batches, heads, rows, _), keys = call.query.shape, call.key.shape[2]
    mask = None if call.attn_mask is None else call.attn_mask.expand(batches, heads, rows, keys)
    # As tensors, so that a new length does not recompile.
    used = torch.full((batches,), keys, device=call.query.device)
    used = used if call.seqused_k is None else torch.minimum(used, call.seqused_k)
    return mask, used, torch.zeros_like(used) + Band.of(call.options, rows, used).offset


def _score_mod(call: Call) -> Callable[..., Tensor]:
    (mask, _, offsets), softcap = _terms(call), call.options.softcap
    slopes = None if call.alibi_slopes is None else call.alibi_slopes.float().expand(call.query.shape[:2])
    is_added = mask is not None and mask.dtype != torch.bool
    is_live = _mask_mod(call) if _learns(call) else None

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if slopes is not None:
            score = score - slopes[b, h] * (i + offsets[b] - j).abs()
        indices, faults = (b, h, i, j), []
        if call.score_mod is not None:
            score, fault = _modified(
                call.score_mod, indices, score, None if is_live is None else is_live(*indices)
            )
            faults.append(fault)
        faults += [_evaluate(getattr(each, "mask_mod", each), indices)[1] for each in mask_functions(call)]
        for fault in faults:  # A kernel cannot raise.
            score = score if fault is None else torch.where(fault, score.new_full((), torch.nan), score)
        if is_added:
            bias = mask[b, h, i, j].float()
            score = torch.where(bias == -torch.inf, -torch.inf, score + bias.clamp_min(_LOWEST))
        return score

    return score_mod


def _mask_mod(call: Call) -> Callable[..., Tensor]:
    (mask, used, offsets), tiled = _terms(call), call.block_mask

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_live = is_visible(i + offsets[b], j, used[b], call.options.left, call.options.right)
        if _has_flags(call):
            is_live = is_live & mask[b, h, i, j]
        if call.mask_mod is not None:
            is_live = is_live & _allows(call.mask_mod, (b, h, i, j))
        if tiled is not None:
            is_live = is_live & (tiled.states_at(b, h, i, j) + _allows(tiled.mask_mod, (b, h, i, j)) >= FULL)
        return is_live

    return mask_mod


def _has_flags(call: Call) -> bool:
    return call.attn_mask is not None and call.attn_mask.dtype == torch.bool


def _has_other_rules(call: Call) -> bool:
    rules = call.options.left, call.options.right, call.mask_mod, call.seqused_k
    return _has_flags(call) or any([each is not None for each in rules])


def _may_use_own_block_mask(call: Call) -> bool:
    tiled = call.block_mask
    has_lists = tiled is not None and tiled.lists is not None
    return has_lists and not _has_other_rules(call) and all([side % _TILE == 0 for side in tiled.block_size])


def _own_block_mask(call: Call) -> Any:
    lists, function = call.block_mask.lists, call.block_mask.mask_mod
    return type(lists)(
        **{name: getattr(lists, name) for name in _BLOCK_MASK_FIELDS},
        mask_mod=lambda b, h, i, j: _allows(function, (b, h, i, j)),
    )


def _built_block_mask(call: Call) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    if call.block_mask is None and not _has_other_rules(call):
        return None
    mask, has_flags, has_lengths = _terms(call)[0], _has_flags(call), call.seqused_k is not None
    batches, heads, rows, _ = call.query.shape
    reads = [each.reads for each in mask_functions(call)]
    by_batch = has_lengths or has_flags or any(each[0] for each in reads)
    by_head = (has_flags and mask.stride(1) != 0) or any(each[1] for each in reads)
    return create_block_mask(
        _mask_mod(call),
        batches if by_batch else None,
        heads if by_head else None,
        rows,
        call.key.shape[2],
        call.query.device,
    )


@functools.lru_cache(maxsize=256)
def _compiled(*kind: Any) -> Callable[[Call], Output]:
    """Dynamo counts compilations for each code object, so each kind of call gets a copy of `attend`."""
    copy = FunctionType(attend.__code__.replace(), globals())
    # Without `fullgraph`, it would go on unfused and in quadratic memory once it reached its limit.
    compiled, has_run = torch.compile(copy, fullgraph=True), False

    def run(call: Call) -> Output:
        nonlocal has_run
        with contextlib.nullcontext() if has_run else announced_if_slow("FlexAttention"):
            has_run = True
            return compiled(call)

    return run


def _run(call: Call) -> Output:
    programs = [each.program for each in traced_functions(call)]
    codes = [tuple(step.name for step in each.steps) for each in programs]
    compiled = _compiled(call.options, call.query.dtype, call.query.shape[3], *codes)
    too_often = (
        f"flex has compiled this call's functions {MOST_COMPILATIONS} times. "
        "If they capture Python numbers that change, capture tensors instead"
    )
    with _compat.recompile_limit(MOST_COMPILATIONS, too_often):
        return compiled(call)


def _memory(spec: Spec) -> Memory:
    cleared_copies = (spec.key.nbytes + spec.value.nbytes) * ("seqused_k" in spec.features)
    return Memory(cleared_copies, fused_saved_bytes(spec, 1))


BACKEND = Backend(
    "torch's compiled FlexAttention, for `score_mod`, `mask_mod` and a `BlockMask` on a GPU.",
    FLOATS[:3],
    checks=(
        device,
        dtype,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        dropout,
        attn_mask,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.gradient,
        checks.transforms,
        has_functions,
        modes,
    ),
    prepare=lambda spec: attend if spec.in_graph else _run,
    memory=_memory,
    features=(
        "align",
        "window_size",
        "seqused_k",
        "softcap",
        "alibi_slopes",
        "sinks",
        "row_sinks",
        "return_lse",
        "score_mod",
        "mask_mod",
        "block_mask",
    ),
)
