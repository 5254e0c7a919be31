"""The table of launchers: finds the one for a call's signature, or makes it."""

import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Gradients, Result, Wanted, is_prefix_of, with_unit_stride
from ..saved import check_saved
from ..tiles import MAIN_DIM, Gpu
from .kernel_cache import KernelCache

# A growing cache or a changing scale leaves a launcher behind at each step. Making one again compiles nothing.
_MAX_LAUNCHERS = 256
# Derived from `Call`, so that a new field cannot be left out of the signature.
_optional_fields = operator.itemgetter(
    *(index for index, name in enumerate(Call._fields) if name not in ("query", "key", "value", "options"))
)


def _describe_tensor(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0


def _describe(field: Any) -> Hashable:
    """A tensor without its contents, a tuple field by field, and anything else as it is."""
    if isinstance(field, Tensor):
        return _describe_tensor(field)
    return tuple(map(_describe, field)) if isinstance(field, tuple) else field


def _describe_kv(kv: Any) -> Hashable:
    return _describe(kv if isinstance(kv, Tensor) else (kv.kind, kv.data, kv.scales, kv.zero_points))


def _signature(call: Call) -> Hashable:
    """All that a launcher reads of a call when it is made. Every call pays for this."""
    query, key, value = call.query, call.key, call.value
    shape, dtype = query.shape, query.dtype
    qkv: Hashable
    if (
        type(key) is Tensor
        and type(value) is Tensor
        and not (query.data_ptr() | key.data_ptr() | value.data_ptr()) % 16
    ):
        # The usual case, with fewer calls: the key's shape and both dtypes follow from the rest.
        qkv = shape, query.stride(), dtype, key.stride(), value.shape, value.stride()
    else:
        qkv = _describe(query), _describe_kv(key), _describe_kv(value)
    # Only the kernels with one row per program make use of V being a view of K.
    may_reuse_keys = call.key_indices is not None or shape[3] > MAIN_DIM
    return (
        qkv,
        query.get_device(),
        call.options,
        tuple([None if field is None else _describe(field) for field in _optional_fields(call)]),
        may_reuse_keys and is_prefix_of(value, key),
        dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision,
    )


class LauncherCache:
    """A backend's `Passes` on one kind of GPU. Launchers never change once made, so threads may share them."""

    def __init__(self, gpu: Gpu, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """`forward` and `backward` make a launcher from the GPU, the kernel cache and the pass's arguments."""
        kernels: KernelCache = {}
        self.make_forward, self.make_backward = (partial(each, gpu, kernels) for each in (forward, backward))
        self._launchers: dict[Hashable, Any] = {}
        # Takes each new launcher with its arguments, and returns the one to keep: that or a stand-in. With None
        # the launcher runs this once, and the gate is asked again next time.
        self.gate: Callable[..., Any] | None = None

    def forward(self, call: Call, keep_stats: bool) -> Result:
        key = _signature(call), keep_stats
        launcher = self._launchers.get(key) or self._add(key, self.make_forward, call, keep_stats)
        return launcher.run(call)

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        assert result.stats is not None, "forward must keep its statistics"
        saved = _describe_tensor(result.out), _describe_tensor(result.stats)
        grads = _describe_tensor(grad_out), None if grad_lse is None else _describe_tensor(grad_lse)
        # A saved-tensor hook may return anything, so here nothing about K and V follows from the rest.
        key = _signature(call), call.key.shape, call.key.dtype, call.value.dtype, saved, grads, wanted
        if (launcher := self._launchers.get(key)) is None:
            check_saved(call, result, grad_out)
            if any(each.stride(3) != 1 for each in (*call.qkv, result.out, grad_out)):
                q, k, v, out, grad_out = map(with_unit_stride, (*call.qkv, result.out, grad_out))
                call, result = call._replace(query=q, key=k, value=v), result._replace(out=out)
                return self.backward(call, result, grad_out, grad_lse, wanted)
            launcher = self._add(key, self.make_backward, call, result, grad_out, grad_lse, wanted)
        return launcher.run(call, result, grad_out, grad_lse)

    def _add(self, key: Hashable, make_launcher: Callable[..., Any], *arguments: Any) -> Any:
        launcher = make_launcher(*arguments)
        admitted = launcher if self.gate is None else self.gate(launcher, *arguments)
        if admitted is None:
            return launcher
        if len(self._launchers) >= _MAX_LAUNCHERS:
            self.forget_launchers()
        self._launchers[key] = admitted
        return admitted

    def forget_launchers(self) -> None:
        self._launchers.clear()
