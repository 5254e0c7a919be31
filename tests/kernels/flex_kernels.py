"""Lowers `flex` through Inductor for a GPU that need not be there, and reports each kernel's memory.

It rests on the private interfaces of Inductor and Triton, and leaves state in both. So it is for a process
of its own, in which Triton does not interpret.
"""

import contextlib
import functools
import re
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._inductor import scheduler
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_heuristics
from torch._inductor.virtualized import V
from torch.fx.node import map_aggregate
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_map_only
from triton._C.libtriton import nvidia
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

from sdpa_dispatch.adapters.functions import with_recorded_mods
from sdpa_dispatch.backends import flex
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import PROFILES
from support import stand_in_driver
from support.stand_in_driver import ARCHITECTURES

KEYS = 1024
CARDS = {
    "sm_80": "a100",
    "sm_86": "rtx3090",
    "sm_89": "rtx4090",
    "sm_90": "h100",
    "sm_100": "b200",
    "sm_120": "rtx5090",
}


class Case(NamedTuple):
    architecture: str
    dim: int
    dtype: torch.dtype = torch.bfloat16
    mask: torch.dtype | None = None
    backward: bool = False
    queries: int = 1024
    group: int = 1  # query heads for each KV head
    value_dim: int | None = None
    table: bool = False  # `score_mod` reads one, which is learned in a backward case


def call_of(case):
    def empty(*shape, dtype=case.dtype, learns=case.backward):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=learns)

    table, slopes = (empty(2 * case.group, *size, dtype=torch.float32) for size in ([2 * KEYS], []))

    def relative(score, b, h, i, j):
        return score + (table[h, i - j + KEYS] + slopes[h] * j if case.table else (i - j) / 64)

    query = empty(2, 2 * case.group, case.queries, case.dim)
    key, value = empty(2, 2, KEYS, case.dim), empty(2, 2, KEYS, case.value_dim or case.dim)
    mask = case.mask and empty(2, 1, case.queries, KEYS, dtype=case.mask, learns=False)
    return as_call(query, key, value, mask, score_mod=relative, enable_gqa=True)


class _GeneratedError(Exception):
    """Ends a compilation before anything can run."""


@contextlib.contextmanager
def _on_a_card(architecture):
    card = PROFILES[CARDS[architecture]]
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.model, gcnArchName=card.model, major=major, minor=minor, warp_size=32, total_memory=2**34,
        multi_processor_count=card.multiprocessors, regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    )  # fmt: skip
    answers = [
        (torch.cuda, "get_device_properties", properties),
        (torch.cuda, "get_device_capability", card.capability),
        (torch.cuda, "current_device", 0),
        (torch.cuda, "_lazy_init", None),
        (CudaInterface.Worker, "get_device_properties", properties),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface, "get_compute_capability", 10 * major + minor),
        (CudaInterface, "current_device", 0),
        (CudaInterface, "is_available", True),
        (scheduler, "has_triton", True),
        (torch.utils._triton, "triton_hash_with_backend", architecture),
        (flex_attention, "_validate_device", None),
        (flex.tiles, "read_device", card),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(stand_in_driver.standing_in_for(architecture))
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        yield


def _move_to_the_card(module, inputs):
    """Autograd needs a driver even for fake CUDA tensors, so the graphs are traced on meta ones."""
    card = torch.device("cuda", 0)

    def moved(tensor):
        with tensor.fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=card)

    for each in module.modules():
        for node in each.graph.nodes:
            node.args, node.kwargs = map_aggregate(
                (node.args, node.kwargs), lambda value: card if isinstance(value, torch.device) else value
            )
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(torch.Tensor, moved, node.meta["val"])
        each.recompile()
    return tree_map_only(torch.Tensor, moved, inputs)


def sources_of(case):
    """The attention kernels that Inductor writes: the forward one, then the backward one."""
    sources = []

    def generate(module, inputs, is_backward=False):
        inputs = _move_to_the_card(module, inputs)
        mode = detect_fake_mode(inputs)
        graph = GraphLowering(module, inputs, mode.shape_env, is_backward=is_backward)
        with DebugContext(), V.set_fake_mode(mode), V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            kernels = re.findall(r"'''(.*?)'''", graph.codegen()[0].value, re.DOTALL)
        sources.extend(each for each in kernels if "triton_heuristics.template" in each)
        if is_backward or not case.backward:
            raise _GeneratedError
        return make_boxed_func(module)

    compiler = aot_autograd(
        fw_compiler=generate,
        bw_compiler=functools.partial(generate, is_backward=True),
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
    )
    torch.compiler.reset()
    flex._compiled.cache_clear()
    with (
        _on_a_card(case.architecture),
        torch._inductor.config.patch(compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=compiler)),
        # torch 2.16 would write the kernels into the wrapper as code, and not as strings that can be cut out.
        mock.patch.object(
            PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False, create=True
        ),
    ):
        try:
            flex._run(with_recorded_mods(call_of(case)))
        except BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, _GeneratedError):
                raise
    return sources


def memory_of(source, architecture):
    """Bytes of shared memory and columns of tensor memory."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.py")  # Triton reads a function's source from its file
        path.write_text(source)
        with mock.patch.object(
            triton_heuristics, "template", lambda **settings: lambda kernel: (kernel, settings)
        ):
            names = runpy.run_path(str(path))
    kernel, settings = next(
        value for name, value in names.items() if name.startswith("triton_") and isinstance(value, tuple)
    )
    meta, memory = settings["triton_meta"], []
    stock_make_llir = CUDABackend.make_llir

    def allocate_only(backend, module, *arguments):
        """Memory is settled before the slowest pass."""

        def stop(passes, *_):
            passes.run(module, "allocate")
            memory.extend(module.get_int_attr(name) or 0 for name in ("ttg.shared", "ttg.tensor_memory_size"))
            raise _GeneratedError

        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            stock_make_llir(backend, module, *arguments)

    with mock.patch.object(CUDABackend, "make_llir", allocate_only), contextlib.suppress(_GeneratedError):
        triton.compile(
            ASTSource(kernel, meta["signature"], meta["constants"], meta["configs"][0]),
            ARCHITECTURES[architecture].target,
            {name: settings[name] for name in ("num_warps", "num_stages")},
        )
    return tuple(memory)


def memories_of(case):
    return [memory_of(source, case.architecture) for source in sources_of(case)]
