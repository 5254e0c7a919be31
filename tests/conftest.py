"""With no GPU the Triton kernels run in the interpreter, mended and with every access checked."""

import contextlib
import gc
import importlib.util
import os
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # For NumPy and for child processes too, whose idle threads would spin.
    os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
TESTS = Path(__file__).parent
# Not the user's own cache. Workers and child processes share this one.
os.environ.setdefault("SDPA_CACHE_DIR", str(TESTS.parent / ".kernel_cache"))

import torch  # noqa: E402

HAS_GPU = torch.cuda.is_available()
INTERPRETS = not HAS_GPU and importlib.util.find_spec("triton") is not None

for name in ("SDPA_DEBUG", "SDPA_BACKENDS", "SDPA_TUNING", "SDPA_VERIFY"):
    os.environ.pop(name, None)
# On a GPU it would move a wrong kernel's tests to another backend, and add to the launches that some count.
os.environ["SDPA_SELF_TEST"] = "0"
if INTERPRETS:
    os.environ["TRITON_INTERPRET"] = "1"
    from sdpa_dispatch.backends.triton import common
    from support.interpreter import mend_low_precision_floats, quickly

    mend_low_precision_floats()
    common._INTERPRETED_DTYPES += (torch.bfloat16,)


def pytest_addoption(parser):
    parser.addoption(
        "--lanes",
        type=int,
        choices=(4, 8, 16),
        help="run every test's CPU kernels with so many lanes of float32",
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    # The interpreter and the tracers make millions of objects, and each collection would walk all that was imported.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    with quickly() if INTERPRETS else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def hopper_is_at_hand(request):
    """A test whose `backend` is "hopper" gets an H100 or the simulator, with a schedule of its own."""
    from support.hopper import HAS_HOPPER, simulated  # once the environment is set

    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    is_simulated = parameters.get("backend") == "hopper" and not HAS_HOPPER
    with simulated(request.node.name) if is_simulated else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def lanes(request):
    """Each test of the CPU kernels' results gets one of the three widths. The others get the processor's own."""
    from support.processors import lanes_for, with_lanes

    count = request.config.getoption("lanes")
    if count is None and request.path.parent in (TESTS / "conformance", TESTS / "cpu"):
        count = lanes_for(request.node.name)
    with with_lanes(count) if count else contextlib.nullcontext():
        yield


@pytest.fixture
def scratch_on_record(monkeypatch):
    """A CPU kernel's small scratch is a buffer that the thread keeps, which torch's allocator would not see."""
    monkeypatch.setattr("sdpa_dispatch_kernels.cpu.launch.KEPT_SCRATCH_BYTES", 0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
