"""Files that are either whole or absent."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.errors import FileWriteError, brief

_SCRATCH_PREFIX = "fs-scratch-"


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing_at(place: Path) -> Iterator[None]:
    """Name the place in any failure to write. torch and h5py report one as a RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if is_disk_full(error):
            is_scratch = place.is_relative_to(tempfile.gettempdir()) and _SCRATCH_PREFIX in str(place)
            advice = "Free some space, or set TMPDIR to another folder" if is_scratch else "Free some space"
            raise FileWriteError(f"The disk that holds {place} is full. {advice}.") from error
        if isinstance(error, OSError):
            raise FileWriteError(f"Cannot write {place}: {error.strerror or brief(error)}.") from error
        raise


def is_disk_full(error: BaseException | None) -> bool:
    if error is None:
        return False
    return bool(re.search("No space left|quota exceeded", str(error))) or is_disk_full(error.__context__)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with writing_at(Path(tempfile.gettempdir(), _SCRATCH_PREFIX)):
        folder = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, ignore_cleanup_errors=True)
    with folder:
        yield Path(folder.name)


@contextmanager
def written_whole(path: Path, makes_folder: bool = True) -> Iterator[Path]:
    """Write to the path that this yields. It takes the real name only once it is complete and on disk."""
    with writing_at(path):
        if path.exists() and not path.is_file():  # A pipe or a terminal cannot be replaced.
            yield path
            return
        path = path.resolve()
        if makes_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name[:200]}.{os.getpid()}.partial")
        try:
            yield partial
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    with written_whole(path) as partial:
        partial.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n")
