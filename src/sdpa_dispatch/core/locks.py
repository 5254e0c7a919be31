"""Locks that a forked child finds free."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """For the life of the process. A fork waits for it, so the child never sees half of another thread's change."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
