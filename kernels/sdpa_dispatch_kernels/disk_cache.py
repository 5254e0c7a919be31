"""What one process leaves for the next: compiled CPU kernels, and the verdicts of GPU kernels' self-tests."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    """Raises RuntimeError for a user with no home."""
    ours, shared = (os.environ.get(name, "").strip() for name in ("SDPA_CACHE_DIR", "XDG_CACHE_HOME"))
    return Path(ours or Path(shared or "~/.cache", "sdpa_dispatch")).expanduser()


def _path(key: bytes, suffix: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(key).hexdigest()[:32]}.{suffix}"


def load(key: bytes, suffix: str) -> bytes | None:
    """Running a damaged kernel, or another's, would end the process. So each entry starts with a digest."""
    try:
        stored = _path(key, suffix).read_bytes()
    except (OSError, RuntimeError):
        return None
    digest, entry = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return entry if digest == hashlib.sha256(key + entry).digest() else None


def store(key: bytes, suffix: str, entry: bytes) -> None:
    """Renamed into place, since other processes may be reading or writing it."""
    with contextlib.suppress(OSError, RuntimeError):  # The next process then does the work again.
        path = _path(key, suffix)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(key + entry).digest() + entry)
            draft.replace(path)
