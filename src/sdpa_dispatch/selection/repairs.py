"""Views and linear copies that cure a rejection.

A repair has two halves: `describe` says what the call would become, or returns None if there is nothing to
mend, and `run` makes it so around a runner.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call, Output, Runner, Shape, batch_shape_of, broadcast_size, heads_of, lifted, rearranged
from .spec import Spec, TensorSpec, is_aligned


class Mended(NamedTuple):
    spec: Spec
    note: str
    copied_bytes: int = 0


class Repair(NamedTuple):
    name: str
    cures: str  # a check
    describe: Callable[[Spec], Mended | None]
    run: Callable[[Runner, Call], Output]


def _each_spec(spec: Spec, change: Callable[[TensorSpec], TensorSpec]) -> Spec:
    return replace(spec, query=change(spec.query), key=change(spec.key), value=change(spec.value))


def _each_operand(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    return call._replace(
        query=change(call.query), key=rearranged(call.key, change), value=rearranged(call.value, change)
    )


def _lift(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def _describe_rank(spec: Spec) -> Mended:
    def folded(tensor: TensorSpec) -> TensorSpec:
        shape = lifted(tensor.shape, 4)
        return tensor._replace(shape=(1 if math.prod(shape[:-3]) == 1 else spec.batches, *shape[-3:]))

    mended = _each_spec(spec, folded)
    if spec.mask is not None and len(spec.mask.shape) > 3:
        mended = replace(mended, mask=folded(spec.mask))
    return Mended(mended, "viewed the inputs as 4-D")


def _run_rank(run: Runner, call: Call) -> Output:
    rank = max(tensor.dim() for tensor in call[:3])
    batch = batch_shape_of(*(tensor.shape for tensor in call[:3]))
    mask = call.attn_mask
    if mask is not None and len(batch) > 1 and not _folds_in_place(mask, batch):
        return _run_slices(run, call, batch)

    def fold(tensor: Tensor) -> Tensor:
        tensor = _lift(tensor, 4)
        if math.prod(tensor.shape[:-3]) != 1:
            tensor = tensor.expand(*batch, -1, -1, -1)
        return tensor.flatten(0, -4)

    slopes, used = call.alibi_slopes, call.seqused_k
    out, lse = run(
        _each_operand(call, fold)._replace(
            attn_mask=fold(mask) if mask is not None and mask.dim() > 3 else mask,
            seqused_k=None if used is None else used.reshape(-1),
            alibi_slopes=slopes.flatten(0, -2) if slopes is not None and slopes.dim() > 2 else slopes,
        )
    )
    shape = (*batch, *out.shape[1:])[-rank:]
    return out.reshape(shape), None if lse is None else lse.reshape(shape[:-1])


def _folds_in_place(mask: Tensor, batch: Shape) -> bool:
    """Whether the mask's batch dimensions merge with no copy, which would be quadratic."""
    if math.prod(mask.shape[:-3]) == 1:
        return True
    strides = mask.expand(*batch, -1, -1, -1).stride()
    spans = [(size, stride) for size, stride in zip(batch, strides, strict=False) if size != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(spans))


def _run_slices(run: Runner, call: Call, batch: Shape) -> Output:
    def run_slice(index: int) -> Output:
        def pick(tensor: Any) -> Any:
            tensor = _lift(tensor, len(batch) + 3)
            return tensor[index if tensor.shape[0] > 1 else 0]

        slopes, used = call.alibi_slopes, call.seqused_k
        sliced = _each_operand(call, pick)._replace(
            attn_mask=pick(call.attn_mask),
            seqused_k=None if used is None else used[index],
            alibi_slopes=slopes[index] if slopes is not None and slopes.dim() > 1 else slopes,
        )
        return _run_rank(run, sliced)

    outputs = [run_slice(index) for index in range(batch[0])]
    lses = [lse for _, lse in outputs if lse is not None]
    return torch.stack([out for out, _ in outputs]), torch.stack(lses) if lses else None


def _describe_batch(spec: Spec) -> Mended | None:
    operands = spec.operands.values()
    if spec.sequences is not None or all(operand.shape[0] == spec.batches for operand in operands):
        return None
    mended = _each_spec(spec, lambda operand: operand._replace(shape=(spec.batches, *operand.shape[1:])))
    return Mended(mended, f"expanded the inputs to batch {spec.batches}")


def _run_batch(run: Runner, call: Call) -> Output:
    batches = broadcast_size(*(tensor.shape[0] for tensor in call[:3]))
    return run(_each_operand(call, lambda tensor: tensor.expand(batches, -1, -1, -1)))


def _describe_heads(spec: Spec) -> Mended | None:
    heads, key_heads, value_heads = (heads_of(operand.shape) for operand in spec.operands.values())
    if spec.heads == 0 or (key_heads == value_heads and (heads == key_heads or spec.enable_gqa)):
        return None
    kv_heads = math.lcm(key_heads, value_heads)
    query, key, value = (
        operand._replace(shape=(operand.shape[0], count, *operand.shape[2:]))
        for operand, count in ((spec.query, spec.heads), (spec.key, kv_heads), (spec.value, kv_heads))
    )
    copied = sum(new.nbytes for new, old in ((key, key_heads), (value, value_heads)) if 1 < old < kv_heads)
    mended = replace(spec, query=query, key=key, value=value, enable_gqa=True)
    return Mended(mended, f"grouped {spec.heads} query heads over {kv_heads} KV heads", copied)


def _run_heads(run: Runner, call: Call) -> Output:
    heads = broadcast_size(*(tensor.shape[1] for tensor in call[:3]))
    kv_heads = math.lcm(call.key.shape[1], call.value.shape[1])

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(2).expand(-1, -1, kv_heads // tensor.shape[1], -1, -1).flatten(1, 2)

    key, value = rearranged(call.key, repeated), rearranged(call.value, repeated)
    return run(
        call._replace(query=call.query.expand(-1, heads, -1, -1), key=key, value=value, enable_gqa=True)
    )


def _describe_mask_rank(spec: Spec) -> Mended | None:
    if spec.mask is None:
        return None
    mask = spec.mask._replace(shape=lifted(spec.mask.shape, 4))
    return Mended(replace(spec, mask=mask), f"viewed the mask as {mask.shape}")


def _run_mask_rank(run: Runner, call: Call) -> Output:
    assert call.attn_mask is not None
    return run(call._replace(attn_mask=_lift(call.attn_mask, 4)))


def _copying(
    name: str, cures: str, spec_is_fit: Callable[[TensorSpec], bool], is_fit: Callable[[Any], bool]
) -> Repair:
    def describe(spec: Spec) -> Mended | None:
        unfit = {name: operand for name, operand in spec.operands.items() if not spec_is_fit(operand)}
        mended = _each_spec(
            spec, lambda each: each if spec_is_fit(each) else each._replace(last_stride=1, is_aligned=True)
        )
        return Mended(mended, f"copied {', '.join(unfit)}", sum(operand.nbytes for operand in unfit.values()))

    def copied(tensor: Tensor) -> Tensor:
        # Unlike `contiguous`, this also resets the stride of a dimension of size 1.
        return tensor if is_fit(tensor) else tensor.clone(memory_format=torch.contiguous_format)

    return Repair(name, cures, describe, lambda run, call: run(_each_operand(call, copied)))


# In the order that they are made. Each may count on the ones before it.
REPAIRS = (
    Repair("rank", "tensor_shapes", _describe_rank, _run_rank),
    Repair("batch", "batch_and_heads", _describe_batch, _run_batch),
    Repair("heads", "batch_and_heads", _describe_heads, _run_heads),
    Repair("mask_rank", "mask_shape", _describe_mask_rank, _run_mask_rank),
    _copying(
        "last_stride", "last_dim_stride", lambda spec: spec.last_stride == 1, lambda x: x.stride(-1) == 1
    ),
    _copying("alignment", "alignment", lambda spec: spec.is_aligned, is_aligned),
)
