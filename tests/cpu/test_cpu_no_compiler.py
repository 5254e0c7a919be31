"""Where no kernel can be compiled or run, `cpu` is rejected with the reason and the other backends serve."""

import ctypes
import sys

import pytest
import torch

import sdpa_dispatch as sd
from support import reference
from support.child import run_in_child
from support.conformance import assert_close

_SET_MDWE, _GET_MDWE, _REFUSE_EXEC_GAIN = 65, 66, 1


def _prctl(option, value=0):
    return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _check_fallbacks(reason):
    operands = torch.randn(3, 2, 2, 30, 16).unbind()
    for keywords, backend in (({"is_causal": True}, "native"), ({"softcap": 2.0}, "tiled")):
        with sd.sdpa_kernel(["cpu", "native", "tiled"]):
            decision = sd.explain(*operands, **keywords)
            out = sd.scaled_dot_product_attention(*operands, **keywords)
        ((check, message),) = decision.rejections[sd.SDPBackend("cpu")]
        assert (decision.backend.value, check) == (backend, "compiler")
        assert reason in message, message
        exact, plain = (
            reference.attention(*operands, **keywords, dtype=dtype)[0]
            for dtype in (torch.float64, torch.float32)
        )
        assert_close("out", out, exact, plain, torch.float32)
    with sd.sdpa_kernel("cpu"), pytest.raises(sd.NoBackendError, match=reason):
        sd.scaled_dot_product_attention(*operands)


def attend_without_llvmlite():
    assert "llvmlite" not in sys.modules
    sys.modules["llvmlite"] = None
    _check_fallbacks("ModuleNotFoundError")


def attend_without_executable_memory():
    assert _prctl(_SET_MDWE, _REFUSE_EXEC_GAIN) == 0
    _check_fallbacks("cannot allocate executable memory")


def test_without_llvmlite():
    run_in_child(attend_without_llvmlite)


@pytest.mark.skipif(sys.platform != "linux" or _prctl(_GET_MDWE) < 0, reason="needs Linux 6.3")
def test_where_memory_cannot_be_made_executable():
    run_in_child(attend_without_executable_memory)
