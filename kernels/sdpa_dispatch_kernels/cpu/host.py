import ctypes, torch, pathlib
_l = ctypes.CDLL(str(pathlib.Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
PARALLEL_FOR = ctypes.cast(_l.torch_parallel_for, ctypes.c_void_p).value
YIELD_THREAD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
_s = torch.empty(2**16, dtype=torch.uint8)
def kept_scratch(): return _s
