"""Our switches, the environment's and torch's, and the plans that must follow them all."""

import concurrent.futures
import threading
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend as Torch
from torch.nn.attention import sdpa_kernel as torch_kernel

import sdpa_dispatch as sd
from sdpa_dispatch.runtime import plans

X = torch.zeros(1, 2, 4, 8)


def routed(**arguments):
    with sd.record() as calls:
        sd.scaled_dot_product_attention(**{"query": X, "key": X, "value": X} | arguments)
    return calls[0].backend.value


def on_h100():
    query = torch.empty(2, 8, 256, 64, dtype=torch.float16, device="meta")
    return sd.explain(query, query, query, device="h100").backend.value


@pytest.mark.parametrize(
    "spelling", [sd.SDPBackend.MATH, "math", " Math ", ["MATH"], ("math",), Torch.MATH], ids=repr
)
def test_sdpa_kernel_takes_any_spelling(spelling):
    assert routed() == "cpu"
    with sd.sdpa_kernel(spelling):
        assert routed() == "math"
    assert routed() == "cpu"


def test_blocks_nest_and_end_on_an_error():
    with sd.sdpa_kernel("native"):
        with pytest.raises(KeyError), sd.sdpa_kernel("math"):
            assert routed() == "math"
            raise KeyError
        assert routed() == "native"
    assert routed() == "cpu"


def test_a_list_is_an_order_only_with_set_priority():
    with sd.sdpa_kernel(["math", "cpu"]):
        assert routed() == "cpu"
    with sd.sdpa_kernel(["math", "cpu"], set_priority=True):
        assert routed() == "math"


@pytest.mark.parametrize("block", [sd.sdpa_kernel, torch_kernel])
def test_torchs_members_keep_their_meanings(block):
    with block(Torch.FLASH_ATTENTION):
        assert (routed(), on_h100()) == ("cpu", "flash")
    with block(Torch.EFFICIENT_ATTENTION):
        assert on_h100() == "efficient"
    with block(Torch.MATH):
        assert (routed(), on_h100()) == ("math", "math")
    with block([Torch.EFFICIENT_ATTENTION, Torch.CUDNN_ATTENTION, Torch.MATH], set_priority=True):
        assert on_h100() == "efficient"
    with block([Torch.MATH, Torch.FLASH_ATTENTION], set_priority=True):
        assert routed() == "math"
    assert (routed(), on_h100()) == ("cpu", "cudnn")


def test_our_flash_member_means_flash_alone():
    with sd.sdpa_kernel(sd.SDPBackend.FLASH_ATTENTION), pytest.raises(sd.NoBackendError):
        routed()


def test_torchs_own_switch():
    assert routed() == "cpu"
    torch.backends.cuda.enable_flash_sdp(False)
    try:
        assert "torch" in sd.explain(X, X, X).rejections[sd.SDPBackend.CPU_ATTENTION][0].message
        assert routed() in ("math", "efficient")
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
    assert routed() == "cpu"


def test_switching_cudnn_off_leaves_the_backends_that_torch_has_no_name_for():
    with torch_kernel([Torch.FLASH_ATTENTION, Torch.EFFICIENT_ATTENTION, Torch.MATH]):
        assert not sd.explain(X, X, X).rejections[sd.SDPBackend.TILED_ATTENTION]
    with torch_kernel([Torch.FLASH_ATTENTION, Torch.EFFICIENT_ATTENTION]):
        assert sd.explain(X, X, X).rejections[sd.SDPBackend.TILED_ATTENTION]


def test_enable_backend():
    sd.enable_backend("cudnn", False)
    try:
        assert on_h100() == "flash"
        with sd.sdpa_kernel("cudnn"):
            assert on_h100() == "cudnn"
    finally:
        sd.enable_backend("cudnn", True)
    with sd.sdpa_kernel(["cpu", "math"]):
        sd.enable_backend("cpu", False)
        assert routed() == "math"
    assert (routed(), on_h100()) == ("cpu", "cudnn")


@pytest.mark.parametrize(
    ("typed", "backend"), [("math,cpu", "math"), (" Native , MATH,\r\n", "native"), (" ", "cpu")]
)
def test_sdpa_backends(monkeypatch, typed, backend):
    assert routed() == "cpu"
    monkeypatch.setenv("SDPA_BACKENDS", typed)
    assert routed() == backend
    with sd.sdpa_kernel("cpu"):
        assert routed() == "cpu"


def test_a_mistyped_backend_lists_the_valid_ones(monkeypatch):
    valid = ", ".join(backend.value for backend in sd.SDPBackend)
    with pytest.raises(ValueError, match=f"'flsh'.*{valid}"), sd.sdpa_kernel(["math", "flsh"]):
        pass
    with pytest.raises(ValueError, match=valid):
        sd.enable_backend(3, True)
    assert routed() == "cpu"
    monkeypatch.setenv("SDPA_BACKENDS", "math;cpu")
    with pytest.raises(ValueError, match=f"SDPA_BACKENDS 'math;cpu'.*{valid}"):
        routed()


def test_other_threads_see_a_block_and_blocks_may_end_in_any_order():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with sd.sdpa_kernel("math"):
            entered.set()
            may_leave.wait(10)

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait(10)
    assert routed() == "math"
    with sd.sdpa_kernel("native"):
        may_leave.set()
        thread.join()
        assert routed() == "native"
    assert routed() == "cpu"


def test_a_switch_outlives_another_threads_block():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with sd.sdpa_kernel(["cpu", "math"]):
            sd.enable_backend("math", False)
            entered.set()
            may_leave.wait(10)

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait(10)
    sd.enable_backend("cpu", False)
    try:
        may_leave.set()
        thread.join()
        rejections = sd.explain(X, X, X).rejections
        assert rejections[sd.SDPBackend.CPU_ATTENTION] and not rejections[sd.SDPBackend.MATH]
    finally:
        sd.enable_backend("cpu", True)


def test_a_priority_that_equals_torchs_default_order_counts():
    with torch_kernel(
        [Torch.FLASH_ATTENTION, Torch.EFFICIENT_ATTENTION, Torch.MATH, Torch.CUDNN_ATTENTION],
        set_priority=True,
    ):
        assert on_h100() == "flash"


def test_a_growing_cache_selects_only_when_its_length_doubles():
    plans.clear()
    with mock.patch.object(plans, "Selection", wraps=plans.Selection) as route:
        for keys in range(130, 500):
            key = torch.zeros(1, 2, keys, 8)
            routed(
                query=X[:, :, :1], key=key, value=key, attn_mask=torch.ones(1, 1, 1, keys, dtype=torch.bool)
            )
    assert route.call_count <= 4


def test_the_cache_is_bounded_under_threads(monkeypatch):
    monkeypatch.setattr(plans, "CAPACITY", 8)
    plans.clear()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        backends = set(pool.map(lambda rows: routed(query=torch.zeros(1, 2, rows, 8)), range(1, 300)))
    assert backends == {"cpu"} and len(plans._plans) == 8
