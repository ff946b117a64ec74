"""A table that gives each slide its id, patient, scale, mask and region."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from ..core.errors import FeatureStoreError
from ..core.grid import PLAUSIBLE_MPP, is_plausible_mpp
from ..core.identity import loose_id, slide_id
from ..system.spreadsheets import Sheet, as_number, is_missing, plain_name, read_sheet

_COLUMNS = {
    "file": ("file", "path", "filename", "file_path", "slide_path", "wsi", "wsi_path"),
    "slide": ("slide", "slide_id", "id"),
    "patient": ("patient", "patient_id", "case_id", "case"),
    "mpp": ("mpp", "microns_per_pixel"),
    "mask": ("mask", "mask_path"),
    "region": ("region", "region_path"),
}


@dataclass(frozen=True)
class SlideRow:
    """`file` is a slide's path, name or id. `slide` is another id for it."""

    file: str = ""
    slide: str | None = None
    patient: str | None = None
    mpp: float | None = None
    mask: Path | None = None
    region: Path | None = None


class SlideTable:
    """Relative paths are from the table's folder, or else from the working folder."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self.rows = path, _read_rows(path) if path else []
        self._by_name: dict[str, list[SlideRow]] = defaultdict(list)
        for row in self.rows:
            self._by_name[loose_id(slide_id(PureWindowsPath(row.file).name))].append(row)

    def files(self) -> list[Path]:
        return [_located(row.file, self.path) for row in self.rows if self.path]

    def row_for(self, path: Path, *names: str) -> SlideRow | None:
        """Of the rows with one of these ids, the one whose path has the longest ending in common."""

        def likeness(row: SlideRow) -> tuple[int, int]:
            pairs = list(zip(reversed(PureWindowsPath(row.file).parts), reversed(path.parts), strict=False))
            return sum(loose_id(a) == loose_id(b) for a, b in pairs), sum(a == b for a, b in pairs)

        return max(
            (row for name in names for row in self._by_name.get(loose_id(name), [])),
            key=likeness,
            default=None,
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
            row = replace(row, patient=spellings.setdefault(loose_id(row.patient), row.patient))
        if (earlier := rows.setdefault(row.file, (number, row)))[1] != row:
            raise FeatureStoreError(f"{path}: rows {earlier[0]} and {number} disagree about {row.file}.")
    if not rows:
        raise FeatureStoreError(f"{path} has a header but no rows.")
    return [row for _, row in rows.values()]


def _read_row(sheet: Sheet, number: int, texts: dict[str, str], columns: dict[str, int]) -> SlideRow:
    if not texts["file"]:
        raise sheet.error(number, columns["file"], "it is empty.")
    if re.search(r"[/\\\x00-\x1f]|^\.+$", texts.get("slide", "")):
        raise sheet.error(number, columns["slide"], "an id cannot hold a slash, as files are named after it.")
    stated = {role: text for role, text in texts.items() if not is_missing(text)}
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
    return SlideRow(
        texts["file"], slide_id(texts.get("slide", "")) or None, stated.get("patient"), mpp, **masks
    )


def _located(text: str, table: Path) -> Path:
    path = Path(text.replace("\\", "/")).expanduser()
    return (beside if (beside := table.parent / path).exists() else path).absolute()
