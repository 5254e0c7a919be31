"""Launches real kernels through Triton's C launcher, into `stand_in_libcuda.c`. Nothing runs, so CPU tensors do."""

import contextlib
import ctypes
import functools
import importlib
import os
import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends import nvidia
from triton.runtime.jit import JITFunction

from sdpa_dispatch.backends.triton import verdicts
from sdpa_dispatch.backends.triton.variant import Variant, in_a_new_thread
from sdpa_dispatch_kernels.call import Call, Options, Wanted
from sdpa_dispatch_kernels.common.kernel_cache import CompiledKernel
from sdpa_dispatch_kernels.tiles import Gpu

DEVICE = 1  # of the tensors, while 0 is current
FIRST_STREAM = 100
_FORMATS = {"i1": "b", "u1": "b", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_LISTENER = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_void_p))


class Received(NamedTuple):
    grid: tuple[int, ...]
    threads: int
    shared_memory: int
    attributes: int
    stream: int
    function: int
    parameters: list[bytes]  # as many, and as wide, as the PTX declares


class Comparison(NamedTuple):
    name: str
    grid: tuple[int, ...]
    encoded: list[bytes]  # the call's arguments. Of a tensor map, only its start
    by_triton: Received
    direct: Received
    seen_by_hook: list[str]


def build_libcuda(folder):
    """Returns the variables under which Triton links to it, and loads it in place of any real one."""
    source, headers = (
        Path(__file__).with_name("stand_in_libcuda.c"),
        Path(nvidia.__file__).with_name("include"),
    )
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run(["cc", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"TRITON_LIBCUDA_PATH": str(folder), "LD_LIBRARY_PATH": search_path}


class _Driver:
    """Triton's own, but for what it would ask torch about the device."""

    def __init__(self):
        self._devices, self.widths, self.received = [0], [], []
        self._listener = _LISTENER(self._listen)
        library = ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"))
        library.listen_to_launches(self._listener)
        active = importlib.import_module("triton.backends.nvidia.driver").CudaDriver()
        active.get_device_capability = lambda device: (9, 0)
        active.get_current_device = lambda: self._devices[-1]
        active.get_current_stream = lambda device: FIRST_STREAM + device
        triton.runtime.driver.set_active(active)

    def _listen(self, configuration, parameters):
        values = [ctypes.string_at(parameters[index], width) for index, width in enumerate(self.widths)]
        self.received.append(Received(tuple(configuration[:3]), *configuration[3:8], values))

    @contextlib.contextmanager
    def on_device(self, index):
        self._devices.append(index)
        yield
        self._devices.pop()


_driver = functools.cache(_Driver)


def _parameter_widths(ptx):
    declarations = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1].split(",")
    found = (re.search(r"\.[busf](\d+)\b.*?(?:\[(\d+)\])?$", each.strip()) for each in declarations)
    return [int(each[1]) // 8 * int(each[2] or 1) for each in found]


def _encoded(kind, argument):
    if isinstance(kind, tuple):
        return [word for pair in zip(kind, argument, strict=True) for word in _encoded(*pair)]
    if kind == "constexpr":
        return []
    if kind.startswith("tensordesc"):
        sizes, strides = argument.shape, argument.strides
        return [
            struct.pack(f"{1 + len(sizes)}Q", argument.base.data_ptr(), *reversed(sizes)),
            *(struct.pack("i", size) for size in sizes),
            *(struct.pack("q", stride) for stride in strides),
        ]
    return [
        struct.pack("Q", argument.data_ptr()) if kind[0] == "*" else struct.pack(_FORMATS[kind], argument)
    ]


def _compare(direct_launch, launch, grid, arguments):
    driver, function, keywords = _driver(), launch._function, launch._keywords
    with driver.on_device(DEVICE):
        kernel = function.warmup(*arguments, grid=grid, **keywords)
        driver.widths, driver.received = _parameter_widths(kernel.asm["ptx"]), []
        function[grid](*arguments, **keywords)
    hooked = []
    with mock.patch.object(torch.cuda, "device", driver.on_device):
        direct_launch(launch, grid, *arguments)  # The first one only finds the kernel.
        with mock.patch.object(JITFunction, "run", side_effect=AssertionError("went through Triton")):
            direct_launch(launch, grid, *arguments)
        with mock.patch.object(triton.knobs.runtime.launch_enter_hook, "calls", [hooked.append]):
            direct_launch(launch, grid, *arguments)
    by_triton, _, direct, _ = driver.received
    kinds = kernel.src.signature.values()
    encoded = [word for pair in zip(kinds, arguments, strict=False) for word in _encoded(*pair)]
    names = [metadata.get()["name"] for metadata in hooked]
    return Comparison(kernel.name, tuple(map(int, grid)), encoded, by_triton, direct, names)


def _training_step(backend):
    query, key, value = (torch.empty(2, heads, 200, 64, dtype=torch.float16) for heads in (4, 2, 2))
    options = Options(scale=0.3, left=70, right=0, softcap=20.0, enable_gqa=True)
    call = Call(query, key, value, None, options, seqused_k=torch.tensor([200, 90]), sinks=torch.zeros(4))
    if backend == "hopper":
        return call
    seed = torch.zeros(2, dtype=torch.int32)
    return call._replace(options=options._replace(dropout_p=0.25), seed=seed, alibi_slopes=torch.ones(4))


def _masked_decode():
    query, key, value = (torch.empty(1, 2, rows, 64, dtype=torch.float16) for rows in (1, 4099, 4099))
    return Call(query, key, value, torch.ones(1, 1, 1, 4099, dtype=torch.bool))


def comparisons(backend):
    """One for each launch of a training step or, on `efficient`, of a decode that is split."""
    _driver()
    found, direct_launch, trains = [], CompiledKernel.__call__, backend != "efficient"

    def compare(launch, grid, *arguments):
        launch._device = DEVICE  # The tensors are on the CPU, and stand for that GPU's.
        with mock.patch.object(CompiledKernel, "__call__", direct_launch):
            found.append(_compare(direct_launch, launch, grid, arguments))

    passes = importlib.import_module(f"sdpa_dispatch_kernels.{backend}.launch").make_passes(
        Gpu("hopper", 132)
    )
    call = _training_step(backend) if trains else _masked_decode()
    with mock.patch.object(CompiledKernel, "__call__", compare):
        result = passes.forward(call, trains)
        if trains:
            wanted = Wanted(query=True, key=True, value=True, attn_mask=False)
            passes.backward(call, result, torch.empty_like(result.out), None, wanted)
    return found


def self_test_then_call():
    """The verdict on a decode that is split, the kernel of each launch that went through Triton, and the driver."""
    _driver().widths, kernels, stock_run = [], [], JITFunction.run
    make_passes = importlib.import_module("sdpa_dispatch_kernels.efficient.launch").make_passes
    gpu, call = Gpu("hopper", 132), _masked_decode()

    def noting(*arguments, **keywords):
        kernels.append(stock_run(*arguments, **keywords))
        return kernels[-1]

    with mock.patch.object(JITFunction, "run", noting):
        variant = Variant(make_passes, gpu, call, False)
        verdict, _ = in_a_new_thread(lambda: verdicts._tried(variant, torch.device("cpu")))
        make_passes(gpu).forward(call, False)
    return verdict, list(map(id, kernels)), verdicts.driver_libraries()
