"""A first launch that takes long says so, once."""

import logging
import threading
from types import SimpleNamespace
from unittest import mock

from sdpa_dispatch_kernels import compile_notice
from sdpa_dispatch_kernels.common import kernel_cache
from support.stand_in_driver import standing_in_for


class Kernel:
    """Stands for a Triton function, whose ordinary launch calls `compile`."""

    __name__, arg_names, pre_run_hooks = "slow_kernel", (), ()

    def __init__(self, compile):
        self._compile = compile

    def __getitem__(self, grid):
        self._compile()
        return lambda **options: SimpleNamespace(run=lambda *arguments: None, function=1, packed_metadata=())


def launch_twice(kernel):
    with standing_in_for("sm_90"), mock.patch.object(kernel_cache, "INTERPRETED", False):
        launch = kernel_cache.CompiledKernel(kernel, -1, {})
        for _ in range(2):
            launch((1, 1, 1))


def test_the_line_comes_while_the_kernel_is_still_compiling(caplog, monkeypatch):
    has_logged = threading.Event()
    monkeypatch.setattr(compile_notice, "NOTICE_DELAY", 0)
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: has_logged.set() or True])
    waits = []
    launch_twice(Kernel(lambda: waits.append(has_logged.wait(60))))
    assert waits == [True]
    ((logger, level, message),) = caplog.record_tuples
    assert (logger, level) == ("sdpa_dispatch", logging.WARNING) and "compiling slow_kernel" in message


def test_a_quick_one_is_silent_and_leaves_no_thread(caplog, monkeypatch):
    monkeypatch.setattr(compile_notice, "NOTICE_DELAY", 600)
    threads = set(threading.enumerate())
    launch_twice(Kernel(lambda: None))
    assert not caplog.records and set(threading.enumerate()) <= threads
