"""The cpu backend's declaration. Its kernels are `sdpa_dispatch_kernels.cpu`."""

import functools
from typing import Any

import torch

from sdpa_dispatch_kernels.call import Call, Passes
from sdpa_dispatch_kernels.cpu import footprint
from sdpa_dispatch_kernels.cpu.vector.target import Target

from ...core import checks
from ...core.backend import Backend, Memory, Runner, fused_saved_bytes
from ...core.devices import Device
from ...core.functions import FUNCTION_FEATURES
from ...core.shapes import heads_of
from ...core.spec import Spec, TileChoice
from ...core.validate import FLOATS
from ...errors import NoBackendError
from ..autograd import make_prepare


@functools.cache
def host_target() -> Target | str:
    """The processor to compile for, or why no kernel can run here. The first call loads llvmlite."""
    try:
        from sdpa_dispatch_kernels.cpu import launch

        return launch.compiler.host()
    except (ImportError, OSError) as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def device(spec: Spec) -> str | None:
    """The CPU."""
    return None if spec.device.kind == "cpu" else f"got {spec.device.kind}, needs cpu"


def compiler(spec: Spec) -> str | None:
    """llvmlite 0.45 or later, in a process that may make memory executable."""
    if spec.device.kind != "cpu" or isinstance(problem := host_target(), Target):
        return None
    return f"needs llvmlite 0.45 or later and executable memory, got {problem}"


def operations(spec: Spec) -> str | None:
    """Functions keep to the [operations that can be fused](programmable.md#what-is-fused)."""
    return spec.unfused and f"got {spec.unfused}, which the kernels lack"


def _load(device: Device, tiles: TileChoice) -> Passes:
    target = host_target()
    if isinstance(target, str):  # A program that was exported elsewhere may name this backend.
        raise NoBackendError(f"this graph needs the cpu backend, which needs llvmlite; got {target}")
    from sdpa_dispatch_kernels.cpu.passes import CpuPasses

    return CpuPasses(target)


_prepare_passes = make_prepare("cpu", _load)


def _prepare(spec: Spec) -> Runner:
    needs_more = spec.features or spec.mask or spec.may_backward or spec.traced or spec.transformed
    if needs_more:
        return _prepare_passes(spec)
    passes: Any = _load(spec.device, spec.tiles)
    query, key, value = (
        torch.empty(each.shape, dtype=each.dtype, device="meta") for each in spec.operands.values()
    )
    return passes.repeater(Call(query=query, key=key, value=value, options=spec.options))


def _memory(spec: Spec) -> Memory:
    target, kv_heads = host_target(), heads_of(spec.key.shape)
    assert isinstance(target, Target)
    workspace = footprint.forward_bytes(
        spec.dtype,
        spec.dim + spec.value_dim,
        spec.value_dim,
        target,
        units=spec.batches * kv_heads,
        group=spec.heads // kv_heads,
        rows=spec.queries,
        keys=spec.keys if spec.indices is None else spec.indices.shape[3],
        has_key_indices=spec.indices is not None,
    )
    return Memory(workspace, fused_saved_bytes(spec, 3))


BACKEND = Backend(
    "Our vector kernels, compiled by LLVM for this processor. They skip what a mask hides.",
    FLOATS,
    checks=(
        device,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        checks.head_dim,
        checks.mask_shape,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        checks.seq_len,
        checks.gradient,
        checks.functions,
        operations,
        compiler,
    ),
    prepare=_prepare,
    memory=_memory,
    features=(
        "align",
        "window_size",
        "seqused_k",
        "softcap",
        "alibi_slopes",
        "sinks",
        "return_lse",
        "packed",
        "block_table",
        "quantized",
        "key_indices",
        "score_mod",
        "mask_mod",
        "block_mask",
        *FUNCTION_FEATURES,
    ),
    torch_members=("FLASH_ATTENTION",),
)
