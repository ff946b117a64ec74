"""Every tool whose files go in and out."""

from pathlib import Path
from typing import NamedTuple, Protocol

from . import clam, paths, stamp, trident
from .foreign import ForeignLevel, Hints, Listing, StoredLevel


class Files(Protocol):
    def find(self, root: Path, hints: Hints) -> Listing: ...

    def read(self, path: Path, hints: Hints) -> ForeignLevel: ...

    def write(self, root: Path, level: StoredLevel) -> None: ...


class Format(NamedTuple):
    files: Files
    has_levels: bool


FORMATS = {
    "trident": Format(trident, has_levels=True),
    "clam": Format(clam, has_levels=False),
    "stamp": Format(stamp, has_levels=False),
    "paths": Format(paths, has_levels=True),
}
