"""Finding slide files."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import FeatureStoreError, NotFoundError
from ..names import SLIDE_EXTENSIONS, slide_id
from ..progress import describe_skipped

_SKIP_REASONS = {
    ".partial": "unfinished download",
    ".dcm": "DICOM; name one file of each series to ingest it",
    ".vsi": "a format that OpenSlide does not read",
    ".isyntax": "a format that OpenSlide does not read",
}


@dataclass(frozen=True)
class SlideFile:
    slide: str
    path: Path
    size_bytes: int
    modified_ns: int


@dataclass(frozen=True)
class Discovery:
    """Slides, largest first, and the files that look like slides but were passed over, by reason."""

    files: list[SlideFile]
    skipped: dict[str, list[Path]]


def discover(paths: Iterable[str | os.PathLike[str]]) -> Discovery:
    """The slides among files and nested folders. Two files with one id are refused."""
    roots = [Path(os.path.abspath(Path(path).expanduser())) for path in paths]  # noqa: PTH100 (keeps links)
    found: dict[str, dict[Path, Path]] = defaultdict(dict)
    skipped: dict[str, list[Path]] = defaultdict(list)
    for root in roots:
        if not root.exists():
            raise NotFoundError(f"{root} does not exist.")
        for path in _slides_under(root, skipped) if root.is_dir() else [root]:
            found[slide_id(path.name)].setdefault(path.resolve(), path)

    if clashes := [list(same.values()) for same in found.values() if len(same) > 1]:
        listed = "\n".join("  " + " and ".join(map(str, clash)) for clash in clashes[:10])
        raise FeatureStoreError(
            f"A slide's id is its file name less the extension, and these files share one. "
            f"Rename or leave out one of each:\n{listed}"
        )
    if not found:
        raise NotFoundError(
            f"No slides in {', '.join(map(str, roots))}. Looked for {' '.join(SLIDE_EXTENSIONS)}."
            + "".join(f"\n{line}" for line in describe_skipped(skipped))
        )
    files = []
    for slide, same in found.items():
        (path,) = same.values()
        status = path.stat()
        files.append(SlideFile(slide, path, status.st_size, status.st_mtime_ns))
    return Discovery(sorted(files, key=lambda file: (-file.size_bytes, file.slide)), dict(skipped))


def _slides_under(root: Path, skipped: dict[str, list[Path]]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        skipped["unreadable folder"].append(Path(error.filename))

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=unreadable, followlinks=True):
        real = Path(folder).resolve()
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            path = Path(folder, name)
            if name.startswith("."):
                continue
            if reason := _SKIP_REASONS.get(path.suffix.lower()):
                skipped[reason].append(path)
            elif slide_id(name) == name:
                continue
            elif not path.is_file():
                skipped["broken link"].append(path)
            elif _has_stray_bytes(path):
                skipped["name is not UTF-8"].append(path)
            else:
                yield path


def _has_stray_bytes(path: Path) -> bool:
    return any("\udc80" <= character <= "\udcff" for character in str(path))
