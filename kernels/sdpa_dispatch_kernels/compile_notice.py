"""Logs a warning when compiling a kernel takes long enough to look like a hang."""

import contextlib
import logging
import threading
from collections.abc import Iterator

NOTICE_DELAY = 2.0  # seconds

_log = logging.getLogger("sdpa_dispatch")


@contextlib.contextmanager
def announced_if_slow(kernel: str) -> Iterator[None]:
    # A warning, because Python shows nothing milder by default.
    message = "sdpa: compiling %s for its first use; later calls and processes find it in a cache"
    timer = threading.Timer(NOTICE_DELAY, _log.warning, (message, kernel))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
