"""What a backend declares."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .spec import Spec

Output = tuple[Tensor, Tensor | None]  # with the log-sum-exp, if it was asked for
Runner = Callable[[Call], Output]
Check = Callable[[Spec], str | None]
SelfTest = Callable[[Call, Spec, bool], str | None]  # the flag allows it to launch kernels


class Memory(NamedTuple):
    workspace: int  # forward's scratch at its peak, beside the output
    saved: int  # held until backward, inputs and output included


class Backend(NamedTuple):
    summary: str
    dtypes: tuple[torch.dtype, ...]
    checks: tuple[Check, ...]
    # Its runner serves every call with the same key. Such calls may differ in strides and, in decode, in length.
    prepare: Callable[[Spec], Runner]
    memory: Callable[[Spec], Memory]
    features: tuple[str, ...] = ()  # every other one is rejected under its own name
    lowered: tuple[str, ...] = ()  # features and checks that `selection/lowerings.py` is to stand in for
    # The members of torch's `SDPBackend` that allow it. With none, it needs torch's flash, efficient and math.
    torch_members: tuple[str, ...] = ()
    is_fallback: bool = False  # where those members are given an order, it follows the others that they allow
    probe: Check | None = None  # asks torch about a device that is present, once all else has passed
    opt_in: str | None = None  # why it runs only when it is named, or chosen by a tuning table
    has_own_dropout: bool = False  # its pattern is not that of `core/dropout.py`
    marks_bad_metadata: bool = False  # its kernels do what `core/device_metadata.py` does for the others
    self_test: SelfTest | None = None  # the last check: whether the call's kernels are right on this card


def fused_saved_bytes(spec: Spec, floats_per_row: int) -> int:
    """A fused kernel keeps its inputs, its output and a few numbers for each row."""
    if not spec.gradients:
        return 0
    inputs = sum(tensor.nbytes for tensor in (*spec.operands.values(), spec.mask) if tensor is not None)
    return inputs + spec.rows * (spec.value_dim * spec.dtype.itemsize + floats_per_row * spec.wide_itemsize)
