"""A table that gives each slide its id, patient, scale, mask and region."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from ..core.errors import FeatureStoreError
from ..core.facts import MASK_KINDS, Kind, Statement
from ..core.grid import PLAUSIBLE_MPP, is_plausible_mpp
from ..core.identity import (
    PATIENT_COLUMNS,
    Folders,
    loose_id,
    path_parts,
    patient_key,
    shared_ending,
    slide_id,
)
from ..system.spreadsheets import Sheet, as_number, is_missing, plain_name, read_sheet

TAKE_BACK = "none"
_COMPARED_BYTES = 1 << 20
_DOUBTFUL, _LIKELY, _CERTAIN = range(3)
_COLUMNS = {
    "file": ("file", "path", "filename", "file_path", "slide_path", "wsi", "wsi_path"),
    "slide": ("slide", "slide_id", "id"),
    "patient": PATIENT_COLUMNS,
    "mpp": ("mpp", "microns_per_pixel"),
    "mask": ("mask", "mask_path"),
    "region": ("region", "region_path"),
}


@dataclass(frozen=True)
class SlideRow:
    """`file` is a slide's path, name or id. `slide` is another id for it. `taken_back` were `none`."""

    file: str = ""
    slide: str | None = None
    patient: str | None = None
    mpp: float | None = None
    mask: Path | None = None
    region: Path | None = None
    taken_back: tuple[Kind, ...] = ()


class SlideTable:
    """Relative paths are from the table's folder, or else from the working folder.

    `earlier` is what the store was told before, by which files keep their ids and moved ones are known.
    """

    def __init__(self, path: Path | None = None, earlier: Iterable[Statement] = ()) -> None:
        self.path, self.rows = path, _read_rows(path) if path else []
        self._by_name: dict[str, list[SlideRow]] = defaultdict(list)
        for row in self.rows:
            self._by_name[loose_id(slide_id(path_parts(row.file)[-1]))].append(row)
        self._earlier_sizes: dict[str, int | None] = {}
        self._earlier_ids: dict[str, list[Statement]] = defaultdict(list)
        for statement in sorted(earlier, key=lambda each: each.sequence):
            if statement.path:
                self._earlier_sizes[statement.path] = statement.size_bytes
                if statement.kind == "id":
                    self._earlier_ids[loose_id(path_parts(statement.path)[-1])].append(statement)

    def files(self) -> list[Path]:
        return [_located(row.file, self.path) for row in self.rows if self.path]

    def rows_for(self, slides: Mapping[tuple[Path, ...], Sequence[str]]) -> dict[Path, SlideRow]:
        """The row of each slide that has one, by its first file. Slides come as their files and names."""
        folders = Folders((row.file for row in self.rows), (str(parts[0]) for parts in slides))
        fits = [
            (fit, parts[0], row)
            for parts, names in slides.items()
            for name in names
            for row in self._by_name.get(loose_id(name), [])
            if (fit := self._fit(row, parts, name, folders))
        ]
        chosen: dict[Path, SlideRow] = {}
        best_of_row: dict[SlideRow, tuple[int, ...]] = {}
        best_of_file: dict[Path, tuple[int, ...]] = {}
        for fit, path, row in sorted(fits, key=lambda each: each[0], reverse=True):
            if best_of_row.get(row, fit) > fit or best_of_file.get(path, fit) > fit:
                continue
            if fit[0] == _DOUBTFUL:
                raise FeatureStoreError(
                    f"{self.path} names {row.file}, which does not exist, and {path} has its name. If they "
                    "are one slide, correct the path or write the name alone. If not, delete the row."
                )
            if replace(chosen.setdefault(path, row), file=row.file) != row:
                raise FeatureStoreError(
                    f"{self.path}: the rows of {chosen[path].file} and {row.file} disagree about {path}."
                )
            best_of_row[row] = best_of_file[path] = fit
        return chosen

    def earlier_id(self, path: Path, size_bytes: int) -> str | None:
        """The id that a table once gave a file of this name and size, at this path or else another."""
        named = [
            each for each in self._earlier_ids.get(loose_id(path.name), []) if each.size_bytes == size_bytes
        ]
        if here := [each for each in named if each.path == str(path)]:
            return here[-1].slide
        alike = [
            (shared_ending(each.path or "", str(path)), each.slide)
            for each in named
            if not _is_another_file(Path(each.path or ""), [path])
        ]
        likeliest = {slide for likeness, slide in alike if likeness == max(alike)[0]}
        return likeliest.pop() if len(likeliest) == 1 else None

    def _fit(
        self, row: SlideRow, parts: Sequence[Path], name: str, folders: Folders
    ) -> tuple[int, ...] | None:
        """How surely the row is about this slide, as numbers that sort. None if it is about another."""
        assert self.path
        located, written = _located(row.file, self.path), path_parts(row.file)
        if _is_another_file(located, parts):
            return None
        ending = shared_ending(row.file, str(parts[0]))
        spelling = slide_id(written[-1]) == name, written[-1] == parts[0].name
        if located.exists() and any(located.samefile(each) for each in (*parts, parts[0].parent)):
            return _CERTAIN, ending, *spelling
        if located.is_file() or len(written) in (1, ending):
            return _LIKELY, ending, *spelling
        if earlier_size := self._earlier_sizes.get(str(located)) or self._earlier_sizes.get(
            str(self.path.parent.absolute().joinpath(*written))
        ):
            is_moved = earlier_size == sum(part.stat().st_size for part in parts)
            return (_LIKELY, ending, *spelling) if is_moved else None
        if folders.differ(row.file, str(parts[0])):
            return None
        # A path from another machine can only go by its name. One from this machine may be another year's.
        is_foreign = PureWindowsPath(row.file).root and written[0] != parts[0].parts[1]
        return _LIKELY if is_foreign else _DOUBTFUL, ending, *spelling


def _is_another_file(named: Path, parts: Sequence[Path]) -> bool:
    """False for a copy, as on a node's scratch disk, and where nothing lies at `named`."""

    def beginning(path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(_COMPARED_BYTES)

    return named.is_file() and not any(
        named.samefile(part)
        or (named.stat().st_size == part.stat().st_size and beginning(named) == beginning(part))
        for part in parts
    )


def _read_rows(path: Path) -> list[SlideRow]:
    plain = {role: set(map(plain_name, names)) for role, names in _COLUMNS.items()}

    def header_score(names: set[str]) -> int:
        return (
            sum(bool(names & known) for known in plain.values())
            if names & (plain["file"] | plain["slide"])
            else 0
        )

    sheet = read_sheet(
        path, header_score, "a column file or slide, beside any of patient, mpp, mask and region."
    )
    columns = {role: column for role, names in _COLUMNS.items() if (column := sheet.find(*names)) is not None}
    if "file" not in columns:
        columns["file"] = columns.pop("slide")
    rows: dict[str, tuple[int, SlideRow]] = {}
    spellings: dict[str, str] = {}
    for number, cells in sheet.rows:
        row = _read_row(sheet, number, {role: cells[column] for role, column in columns.items()}, columns)
        if row.patient:
            row = replace(row, patient=spellings.setdefault(patient_key(row.patient), row.patient))
        if (earlier := rows.setdefault(row.file, (number, row)))[1] != row:
            raise FeatureStoreError(f"{path}: rows {earlier[0]} and {number} disagree about {row.file}.")
    if not rows:
        raise FeatureStoreError(f"{path} has a header but no rows.")
    return [row for _, row in rows.values()]


def _read_row(sheet: Sheet, number: int, texts: dict[str, str], columns: dict[str, int]) -> SlideRow:
    if not texts["file"]:
        raise sheet.error(number, columns["file"], "it is empty.")
    if re.search(r"[/\\\x00-\x1f]|^\.+$", texts.get("slide", "")):
        problem = "an id cannot hold a slash, a tab or a line break, as files are named after it."
        raise sheet.error(number, columns["slide"], problem)
    stated = {role: text for role, text in texts.items() if not is_missing(text)}
    revocable: tuple[Kind, ...] = ("mpp", *MASK_KINDS)
    taken_back = tuple(kind for kind in revocable if stated.get(kind, "").casefold() == TAKE_BACK)
    stated = {role: text for role, text in stated.items() if role not in taken_back}
    mpp = as_number(stated["mpp"]) if "mpp" in stated else None
    if "mpp" in stated and (mpp is None or not is_plausible_mpp(mpp)):
        low, high = PLAUSIBLE_MPP
        raise sheet.error(
            number, columns["mpp"], f"{stated['mpp']!r} is not µm per pixel, from {low:g} to {high:g}."
        )
    masks = {role: _located(stated[role], sheet.path) for role in ("mask", "region") if role in stated}
    for role, file in masks.items():
        if not file.is_file():
            raise sheet.error(number, columns[role], f"{file} does not exist.")
    slide = slide_id(texts.get("slide", "")) or None
    return SlideRow(
        texts["file"], slide, stated.get("patient"), mpp, masks.get("mask"), masks.get("region"), taken_back
    )


def _located(text: str, table: Path) -> Path:
    path = Path(text.replace("\\", "/")).expanduser()
    return (beside if (beside := table.parent / path).exists() else path).absolute()
