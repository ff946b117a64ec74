"""Results that take seconds to make, such as an exported encoder, kept between runs."""

import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from ..system.files import sync, writing_at

_KEPT_PER_KIND = 6
_MAY_BE_IN_USE_S = 24 * 3600
# An entry is valid only for the code that made it.
_MAKERS = ("network.py", "weights.py", "resolve.py", "presets.py", "engines.py")
_LIBRARIES = ("torch", "timm", "transformers", "onnxruntime")


def _cache_root() -> Path:
    if chosen := os.environ.get("FS_CACHE"):
        return Path(chosen)
    if not (caches := Path(os.environ.get("XDG_CACHE_HOME", ""))).is_absolute():
        # Unlike Path's, this expanduser does not raise for a container's user who has no home.
        home = os.path.expanduser("~")  # noqa: PTH111
        caches = Path(home, "Library/Caches" if sys.platform == "darwin" else ".cache")
    return caches / "wsi-featurestore"


def cached_folder(kind: str, key: str, fill: Callable[[Path], object], scratch: Path) -> Path:
    """The folder that `fill` fills for this key. It is made in `scratch` if the cache cannot be written."""
    digest = hashlib.sha256(" ".join([key, *map(version, _LIBRARIES)]).encode())
    for name in _MAKERS:
        digest.update(Path(__file__).with_name(name).read_bytes())
    shelf = _cache_root() / kind
    entry = shelf / digest.hexdigest()[:32]
    with suppress(OSError):
        os.utime(entry)
        return entry
    with suppress(OSError):
        shelf.mkdir(parents=True, exist_ok=True)
        for unused in sorted(shelf.iterdir(), key=os.path.getmtime, reverse=True)[_KEPT_PER_KIND - 1 :]:
            if time.time() - unused.stat().st_mtime > _MAY_BE_IN_USE_S:
                shutil.rmtree(unused)
        with tempfile.TemporaryDirectory(dir=shelf, ignore_cleanup_errors=True) as partial:
            fill(Path(partial))
            for file in Path(partial).iterdir():
                sync(file)
            Path(partial).rename(entry)
    if entry.is_dir():
        return entry
    with writing_at(scratch):
        fill(own := Path(tempfile.mkdtemp(dir=scratch)))
    return own
