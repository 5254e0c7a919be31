"""Views and linear copies that fix a rejection.

A repair is only the code that runs. The call that it produces is found by a dry run on meta tensors.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call
from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from .. import _compat
from ..backends.autograd.flat import map_tensors
from ..core.backend import Backend, Output, Runner
from ..core.dropout import draw_seed, with_head_offset
from ..core.shapes import Shape, batch_shape_of, broadcast_size, heads_of, map_qkv, rearranged, unexpand
from ..core.spec import Spec, geometry, is_aligned
from ..quantization import QuantizedTensor
from . import lowerings


class Repair(NamedTuple):
    name: str
    fixes: tuple[str, ...]  # checks
    run: Callable[[Runner, Call], Output]
    note: Callable[[Spec], str]  # given the repaired call
    is_lowering: bool = False
    applies_to: Callable[[Backend, Spec], bool] = lambda backend, spec: True


class RepairedCall(NamedTuple):
    """A call after some repairs. Where they cut it into parts, this is the first."""

    call: Call
    spec: Spec
    repairs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    copied_bytes: int = 0


class _ReachedError(Exception):
    """Ends a dry run, carrying the call that the repair passed on."""


def dry_run_on_meta(repair: Repair, before: RepairedCall) -> RepairedCall:
    """Returns `before` if the repair changes nothing."""

    def stop(call: Call) -> Output:
        raise _ReachedError(call)

    is_fake = _compat.is_fake(before.call.query)
    with _compat.disable_tracing(is_fake):
        call = given = map_tensors(before.call, Tensor.detach if is_fake else _without_data)
        try:
            repair.run(stop, given)
        except _ReachedError as reached:
            (call,) = reached.args
        if call is given and not repair.is_lowering:
            return before
        spec = replace(before.spec, **geometry(call, before.spec.device), lowered=repair.is_lowering)
        owned = {id(tensor.untyped_storage()) for tensor in _operands(given).values()}
        copies = {
            name: each for name, each in _operands(call).items() if id(each.untyped_storage()) not in owned
        }
        copied = before.copied_bytes + sum(each.untyped_storage().nbytes() for each in copies.values())
    note = f"{repair.name}: {repair.note(spec).format(copies=', '.join(copies))}"
    return RepairedCall(call, spec, (*before.repairs, repair.name), (*before.notes, note), copied)


def _operands(call: Call) -> dict[str, Tensor]:
    found = {name: getattr(call, name) for name in ("query", "key", "value", "attn_mask")}
    return {
        name: each.data if isinstance(each, QuantizedTensor) else each
        for name, each in found.items()
        if each is not None
    }


def _without_data(tensor: Tensor) -> Tensor:
    storage = torch.empty(2**60 // tensor.element_size(), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _copy_unless(is_fit: Callable[[Tensor], bool]) -> Callable[[Runner, Call], Output]:
    def copied(tensor: Tensor) -> Tensor:
        # Unlike `contiguous`, this also resets the stride of a dimension of size 1.
        return tensor if is_fit(tensor) else tensor.clone(memory_format=torch.contiguous_format)

    return lambda run, call: run(map_qkv(call, copied))


def _in_float32(run: Runner, call: Call) -> Output:
    def widened(tensor: Tensor) -> Tensor:
        return unexpand(tensor, tensor.dim()).float().expand(tensor.shape)

    mask = call.attn_mask
    if mask is not None and mask.dtype == call.query.dtype:
        mask = widened(mask)
    out, lse = run(map_qkv(call, widened)._replace(attn_mask=mask))
    return out.to(call.query.dtype), lse


def _is_worth_widening(backend: Backend, spec: Spec) -> bool:
    """For bfloat16 on a card that has none. A decode step would convert a whole cache to read a part of it."""
    if spec.dtype != torch.bfloat16 or not backend.is_fallback:
        return False
    reads_a_part = {"seqused_k", "window_size"}.intersection(
        spec.features
    ) and spec.queries <= MAX_DECODE_Q_LEN
    return {*backend.features, *backend.lowered}.issuperset(spec.features) and not reads_a_part


def _lift(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def _view_as_4d(run: Runner, call: Call) -> Output:
    rank = max(operand.dim() for operand in call.qkv)
    batch = batch_shape_of(*(operand.shape for operand in call.qkv))
    call = map_qkv(call, lambda tensor: _lift(tensor, 4).expand(*batch or (1,), -1, -1, -1))
    if call.attn_mask is not None:
        call = call._replace(attn_mask=_lift(call.attn_mask, call.query.dim()))
    out, lse = _fold_batches(run, call)
    shape = (*batch, *out.shape[-3:])[-rank:]
    return out.reshape(shape), None if lse is None else lse.reshape(shape[:-1])


def _fold_batches(run: Runner, call: Call) -> Output:
    """Query, key and value have the same batch dimensions, so every slice of them is the same kind of call."""
    batch, mask, slopes, used = call.query.shape[:-3], call.attn_mask, call.alibi_slopes, call.seqused_k
    has_own_slopes = slopes is not None and slopes.dim() > 1
    if mask is not None and math.prod(mask.shape[:-3]) != 1 and len(batch) > 1:
        mask = mask.expand(*batch, -1, -1, -1)
    if mask is None or _folds_in_place(mask):
        folded = map_qkv(call, lambda tensor: tensor.flatten(0, -4))._replace(
            attn_mask=None if mask is None else mask.flatten(0, -4),
            seqused_k=None if used is None else used.reshape(-1),
            alibi_slopes=slopes.flatten(0, -2) if has_own_slopes else slopes,  # type: ignore[union-attr]
        )
        return run(folded)

    seed = draw_seed(mask.device) if call.options.dropout_p and call.seed is None else call.seed
    heads = math.prod(batch[1:]) * broadcast_size(*(heads_of(operand.shape) for operand in call.qkv))

    def run_slice(index: int) -> Output:
        sliced = map_qkv(call, lambda tensor: tensor[index])._replace(
            attn_mask=mask[index],
            seqused_k=None if used is None else used[index],
            alibi_slopes=slopes[index] if has_own_slopes else slopes,  # type: ignore[index]
            seed=None if seed is None else with_head_offset(seed, index * heads),
        )
        return _fold_batches(run, sliced)

    outs, lses = zip(*map(run_slice, range(batch[0])), strict=True)
    return torch.cat(outs), None if lses[0] is None else torch.cat(lses)


def _folds_in_place(mask: Tensor) -> bool:
    """Whether the mask's batch dimensions merge with no copy, which would be quadratic."""
    batch: Shape = mask.shape[:-3]
    spans = [(size, stride) for size, stride in zip(batch, mask.stride(), strict=False) if size != 1]
    return 0 in batch or all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(spans))


def _expand_batch(run: Runner, call: Call) -> Output:
    sizes = [operand.shape[0] for operand in call.qkv]
    if call.packing is not None or sizes[0] == sizes[1] == sizes[2]:
        return run(call)
    return run(map_qkv(call, lambda tensor: tensor.expand(broadcast_size(*sizes), -1, -1, -1)))


def _group_heads(run: Runner, call: Call) -> Output:
    own, key_heads, value_heads = (operand.shape[1] for operand in call.qkv)
    heads = broadcast_size(own, key_heads, value_heads)
    if heads == 0 or (key_heads == value_heads and (own == key_heads or call.options.enable_gqa)):
        return run(call)
    kv_heads, indices = math.lcm(key_heads, value_heads), call.key_indices

    def repeated(tensor: Tensor) -> Tensor:
        if tensor.shape[1] == 1 or tensor.shape[1] == kv_heads:
            return tensor.expand(-1, kv_heads, -1, -1)
        wide = tensor.unsqueeze(2).expand(-1, -1, kv_heads // tensor.shape[1], -1, -1)
        return wide.clone(memory_format=torch.contiguous_format).flatten(1, 2)

    return run(
        call._replace(
            query=call.query.expand(-1, heads, -1, -1),
            key=rearranged(call.key, repeated),
            value=rearranged(call.value, repeated),
            options=call.options._replace(enable_gqa=True),
            key_indices=indices if indices is None or indices.shape[1] == 1 else repeated(indices),
        )
    )


def _lift_mask(run: Runner, call: Call) -> Output:
    assert call.attn_mask is not None
    return run(call._replace(attn_mask=_lift(call.attn_mask, 4)))


# In the order that they are made. Copies come first, while nothing is expanded yet.
_ORDER = (
    Repair(
        "row_sinks",
        ("row_sinks",),
        lowerings.row_sinks,
        lambda _: "added them through the log-sum-exp",
        applies_to=lambda backend, spec: "return_lse" in backend.features,
    ),
    Repair("float32", ("dtype",), _in_float32, lambda _: "converted {copies}", applies_to=_is_worth_widening),
    Repair(
        "last_stride",
        ("last_dim_stride",),
        _copy_unless(lambda x: x.stride(-1) == 1),
        lambda _: "copied {copies}",
    ),
    Repair("alignment", ("alignment",), _copy_unless(is_aligned), lambda _: "copied {copies}"),
    Repair("rank", ("tensor_shapes",), _view_as_4d, lambda _: "viewed the inputs as 4-D"),
    Repair(
        "batch",
        ("batch_and_heads",),
        _expand_batch,
        lambda spec: f"expanded the inputs to batch {spec.batches}",
    ),
    Repair(
        "heads",
        ("batch_and_heads",),
        _group_heads,
        lambda spec: f"grouped {spec.heads} query heads over {spec.key.shape[1]} KV heads",
    ),
    Repair(
        "mask_rank",
        ("mask_shape",),
        _lift_mask,
        lambda spec: f"viewed the mask as {spec.mask and spec.mask.shape}",
    ),
)
_LOWERINGS = {
    "sequences": "one call for each group of sequences of one length",
    "row_blocks": f"blocks of {lowerings.BLOCK_ROWS} rows over the keys that they see, with a small mask if needed",
    "listed_as_mask": "so many keys are listed that a mask is quicker than gathering them",
    "one_mask": "built the mask that the keywords stand for",
}
REPAIRS = {repair.name: repair for repair in _ORDER} | {
    name: Repair(name, (), getattr(lowerings, name), partial(lambda note, _: note, note), is_lowering=True)
    for name, note in _LOWERINGS.items()
}
