"""Finding slide files."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from unicodedata import normalize

from ..core.errors import FeatureStoreError, NotFoundError
from ..core.identity import PICTURE_EXTENSIONS, SLIDE_EXTENSIONS, loose_id, slide_id
from ..system.progress import describe_skipped
from .companions import companions_of, dicom_series
from .slide_table import SlideRow, SlideTable

_SKIP_REASONS = {
    ".partial": "unfinished download",
    ".vsi": "a format that OpenSlide does not read",
    ".isyntax": "a format that OpenSlide does not read",
}

Skipped = dict[str, list[Path]]


@dataclass(frozen=True)
class SlideFile:
    """The size and time cover the `companions`, which are the slide's other files."""

    slide: str
    path: Path
    size_bytes: int
    modified_ns: int
    companions: tuple[Path, ...] = ()
    row: SlideRow = field(default_factory=SlideRow)

    @property
    def parts(self) -> tuple[Path, ...]:
        return self.path, *self.companions

    def as_it_is_now(self) -> "SlideFile":
        stats = [part.stat() for part in self.parts]
        size_bytes, modified_ns = sum(s.st_size for s in stats), max(s.st_mtime_ns for s in stats)
        return replace(self, size_bytes=size_bytes, modified_ns=modified_ns)


@dataclass(frozen=True)
class Discovery:
    """Slides, largest first, and the files that look like slides but were passed over, by reason."""

    files: list[SlideFile]
    skipped: Skipped


def discover(
    paths: Iterable[str | os.PathLike[str]],
    table: SlideTable | None = None,
    has_scale: bool = False,
    masks: Collection[Path] = (),
) -> Discovery:
    """The slides among files and nested folders. Two with one id are refused.

    In a folder, PNG and JPEG files count only if they have a scale and are not named after a slide.
    """
    table = table or SlideTable()
    roots = [Path(os.path.abspath(Path(path).expanduser())) for path in paths]  # noqa: PTH100 (keeps links)
    skipped: Skipped = defaultdict(list)
    candidates: list[Path] = []
    for root in roots:
        if not root.exists():
            raise NotFoundError(f"{root} does not exist.")
        candidates += _slides_under(root, skipped) if root.is_dir() else [root]
    files = _standalone(_as_slides(candidates, table, skipped), table, masks)
    proper = {file.slide for file in files if file.path.suffix.lower() not in PICTURE_EXTENSIONS}
    named = set(roots)

    found: dict[str, dict[Path, SlideFile]] = defaultdict(dict)
    for file in files:
        is_picture = file.path.suffix.lower() in PICTURE_EXTENSIONS and file.path not in named
        if is_picture and not file.row.file.lower().endswith(PICTURE_EXTENSIONS):
            if _beginnings(file.slide) & proper:
                skipped["picture named after a slide"].append(file.path)
                continue
            if proper and not (has_scale or file.row.mpp):
                skipped["picture without a scale; give --mpp"].append(file.path)
                continue
        found[normalize("NFC", file.slide)].setdefault(file.path.resolve(), file)

    if clashes := [list(same.values()) for same in found.values() if len(same) > 1]:
        listed = "\n".join("  " + " and ".join(str(file.path) for file in clash) for clash in clashes[:10])
        raise FeatureStoreError(
            f"A slide's id is its file name less the extension, and these files share one. "
            f"Rename or leave out one of each, or give them ids in a --slide-table:\n{listed}"
        )
    if not found:
        raise NotFoundError(
            f"No slides in {', '.join(map(str, roots))}. Looked for {' '.join(SLIDE_EXTENSIONS)}."
            + "".join(f"\n{line}" for line in describe_skipped(skipped))
        )
    kept = [file for same in found.values() for file in same.values()]
    used = {file.row for file in kept}
    if unused := [Path(row.file) for row in table.rows if row not in used]:
        skipped["in the slide table, but not found"] = unused
    return Discovery(sorted(kept, key=lambda file: (-file.size_bytes, file.slide)), dict(skipped))


def _as_slides(paths: list[Path], table: SlideTable, skipped: Skipped) -> list[SlideFile]:
    """A DICOM series takes its folder's name if it is the only one there, else its first file's."""
    series_in = cache(dicom_series)
    slides: dict[tuple[Path, ...], list[str]] = {}
    for path in paths:
        parts, names = [path, *companions_of(path)], [slide_id(path.name)]
        if path.suffix.lower() == ".dcm":
            series, others = series_in(path.parent)
            if path in others:
                skipped["DICOM, but not a whole-slide image"].append(path)
                continue
            parts = next((each for each in series if path in each), parts)
            names = sorted(slide_id(part.name) for part in parts)
            if len(parts) > 1 and len(series) == 1:
                names.insert(0, path.parent.name)
        slides[tuple(parts)] = names
    rows, files = table.rows_for(slides), []
    for (first, *others), names in slides.items():
        file = SlideFile(names[0], first, 0, 0, tuple(others), rows.get(first, SlideRow())).as_it_is_now()
        files.append(
            replace(file, slide=file.row.slide or table.earlier_id(first, file.size_bytes) or names[0])
        )
    return files


def _standalone(files: list[SlideFile], table: SlideTable, masks: Collection[Path]) -> list[SlideFile]:
    """Without the files that are another slide's companions or masks."""
    parts = {part for file in files for part in file.companions}
    parts |= {path for row in table.rows for path in (row.mask, row.region) if path}
    # A folder of masks can hold the slides too, and then a slide's mask is the smaller file of its name.
    largest = {loose_id(file.slide): file for file in sorted(files, key=lambda file: file.size_bytes)}
    smaller = (f for f in files if largest.get(loose_id(f.slide).removesuffix("_mask"), f).path != f.path)
    others = {path.resolve() for path in parts}
    others |= {file.path.resolve() for file in smaller} & {path.resolve() for path in masks}
    return [file for file in files if file.path.resolve() not in others] if others else files


def _beginnings(name: str) -> set[str]:
    """`a_thumb` begins with `a`."""
    return {name[: match.start()] for match in re.finditer(r"[\W_]|$", name)}


def _slides_under(root: Path, skipped: Skipped) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        skipped["unreadable folder"].append(Path(error.filename))

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=unreadable, followlinks=True):
        real = Path(folder).resolve()
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(
            name for name in subfolders if not name.startswith(".") and not name.endswith(".lance")
        )
        ignored = PICTURE_EXTENSIONS if _holds_plots(real) else ()
        for name in sorted(names):
            path = Path(folder, name)
            if name.startswith(".") or name.lower().endswith(ignored):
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


def _holds_plots(folder: Path) -> bool:
    """A run's folder and a report's have pictures, which are not slides."""
    sign = {"heatmaps": "../run.json", "pictures": "../index.html"}.get(folder.name, "run.json")
    return (folder / sign).exists()


def _has_stray_bytes(path: Path) -> bool:
    return any("\udc80" <= character <= "\udcff" for character in str(path))
