"""A slide's content, as the MD5 that a GDC manifest would list."""

import hashlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

_READ_BYTES = 8 << 20


def fingerprint(parts: Iterable[Path], after_read: Callable[[float], object] = lambda seconds: None) -> str:
    """Over all the slide's files. Its large sequential reads also fill the page cache."""
    digest, buffer = hashlib.md5(usedforsecurity=False), np.empty(_READ_BYTES, np.uint8).data
    for path in parts:
        with path.open("rb", buffering=0) as stream:
            count = 1
            while count:
                began = time.perf_counter()
                count = stream.readinto(buffer)
                after_read(time.perf_counter() - began)
                digest.update(buffer[:count])
    return f"md5:{digest.hexdigest()}"


def change_marks(parts: Iterable[Path]) -> list[tuple[int, int, int]]:
    """These differ after any write, even by a copy that puts the old modification time back."""
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, parts)]
