"""Whose each row of a label table is: its patient, and its slides."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featurestore import (
    PATIENT_COLUMNS,
    FeatureStoreError,
    Roster,
    Sheet,
    barcode_patient,
    cell_slide_id,
    is_missing,
    patient_key,
    plain_name,
    read_sheet,
    sheet_of_frame,
)

from .cases import SLIDE_SEPARATOR
from .conditions import EVERY_ROW, parse_condition
from .options import LabelColumns
from .sources import GDC_PATIENT_COLUMNS

Table = Any
"""The path of a table, or a DataFrame."""

_PATIENT_COLUMNS = (*GDC_PATIENT_COLUMNS, "bcr_patient_barcode", *PATIENT_COLUMNS)
_SLIDE_COLUMNS = ("slide_id", "slide", "slides", "slide_name", "filename", "file", "wsi", "image_id", "image")
_EITHER_COLUMNS = ("id", "sample_id", "sample", "barcode", "path", "file_path", "slide_path", "wsi_path")


@dataclass(frozen=True)
class Row:
    """`named` are the slides that the row lists, found or not. `slides` are the set's that it speaks for.

    Without a `patient`, a row that `is_own_patient` stands for one by itself, and any other for nobody.
    """

    patient: str | None
    named: tuple[str, ...]
    slides: tuple[str, ...]
    is_own_patient: bool = False

    @property
    def owner(self) -> tuple[str, str] | None:
        """A name space, and a name in it."""
        if self.patient:
            return "patient", self.patient
        return ("slide", self.named[0]) if self.is_own_patient and self.named else None

    @property
    def name(self) -> str:
        """Its best name, which is a barcode if it has any."""
        names = [name for name in (self.patient, *self.named, *self.slides) if name]
        return next(filter(barcode_patient, names), names[0] if names else "")


@dataclass(frozen=True)
class IdColumns:
    patient: int | None
    slide: int | None

    def describe(self, sheet: Sheet) -> str:
        return ", ".join(f"{what}s from {sheet.header[c]}" for what, c in vars(self).items() if c is not None)


def open_table(table: Table, columns: LabelColumns) -> Sheet:
    given_ids = [name for name in (columns.patient, columns.slide) if name]
    id_names = set(map(plain_name, given_ids or _PATIENT_COLUMNS + _SLIDE_COLUMNS + _EITHER_COLUMNS))
    asked = [columns.target, columns.time, columns.event, columns.censored, columns.group_by]
    asked += [parse_condition(text).column for text in columns.where if text != EVERY_ROW]
    wanted = {plain_name(name) for name in asked if name}

    def header_score(names: set[str]) -> int:
        return 1 + len(names & wanted) if len(names) > 1 and names & id_names else 0

    advice = (
        f"a column {' or '.join(given_ids)}."
        if given_ids
        else "an id column, such as patient, case_id or slide_id. "
        "Name yours with --patient-column or --slide-column."
    )
    is_file = isinstance(table, str | os.PathLike)
    sheet = read_sheet(Path(table), header_score, advice) if is_file else sheet_of_frame(table)
    if not sheet.rows:
        raise FeatureStoreError(f"{sheet.path} has a header but no rows.")
    return sheet


def identify_rows(sheet: Sheet, columns: LabelColumns, roster: Roster | None) -> tuple[IdColumns, list[Row]]:
    """Without a roster, the table's names for slides are taken as they are."""
    ids = _id_columns(sheet, columns, roster)
    listed = [_slide_texts(cells, ids.slide) for _, cells in sheet.rows]
    texts = [text for own in listed for text in own]
    found = roster.slides_named(texts) if roster else {text: [cell_slide_id(text)] for text in texts}
    stated = _patient_texts(sheet, ids.patient, listed)
    # A column that only repeats the slide's id says nothing of patients.
    says_nothing = all(
        name in ("", *map(cell_slide_id, own)) for name, own in zip(stated, listed, strict=True)
    )
    if ids.patient is None or (says_nothing and all(len(own) == 1 for own in listed) and all(stated)):
        stated, is_own_patient = [""] * len(stated), True
    else:
        is_own_patient = False

    spellings: dict[str, str] = {}
    rows = []
    for name, own in zip(stated, listed, strict=True):
        # A patient's barcode in the column of slides names the patient.
        barcodes = [
            text for text in own if text.upper() == barcode_patient(text) and not (roster and found[text])
        ]
        own = [text for text in own if text not in barcodes]
        slides = tuple(dict.fromkeys(slide for text in own for slide in found[text]))
        named = tuple(slide for text in own for slide in found[text] or [_absent_name(text, roster)])
        # Under a patient column a blank may be a merged cell, so it is filled only with what is known.
        patient = name or next(iter(barcodes), None) or _patient_of(named, columns, roster)
        if patient:
            patient = spellings.setdefault(patient_key(patient), barcode_patient(patient) or patient)
        rows.append(Row(patient, named, slides, is_own_patient))
    if roster:
        rows = _with_patients_slides(rows, roster, columns)
    _refuse_two_owners(sheet, rows)
    return ids, rows


def slides_of_patients(
    patients: Iterable[str], roster: Roster, columns: LabelColumns
) -> dict[str, list[str]]:
    """Each patient's slides. A slide whose patient is unknown can stand for the patient of its own name.

    A bare number does not where known patients are numbered too: slide 5 need not be patient 5's.
    """
    if columns.patient_pattern:
        by_pattern = {slide: _patient_of([slide], columns, roster) for slide in roster.slides}
        roster = Roster(roster.slides, {slide: name for slide, name in by_pattern.items() if name})
    found = {patient: roster.slides_of(patient) for patient in patients}
    are_numbered = not columns.slides_are_patients and "0" in map(_form, roster.stated_patients.values())
    others = [
        name for name, slides in found.items() if not slides and not (are_numbered and _form(name) == "0")
    ]
    for patient, slides in roster.slides_named(others).items():
        found[patient] = [slide for slide in slides if roster.patient_of(slide) is None]
    return found


def _form(name: str) -> str:
    return re.sub(r"\d+(\.0+$)?", "0", name.casefold())


def _id_columns(sheet: Sheet, columns: LabelColumns, roster: Roster | None) -> IdColumns:
    asked = (columns.patient, columns.slide, columns.target, columns.time, columns.event, columns.censored)
    taken = {sheet.find(name) for name in asked if name}

    def candidates(given: str | None, names: Sequence[str]) -> list[int]:
        found = [sheet.column(given)] if given else [sheet.find(name) for name in names]
        return [column for column in found if column is not None and (given or column not in taken)]

    def texts(column: int) -> list[str]:
        return [cells[column] for _, cells in sheet.rows]

    patients, either = candidates(columns.patient, _PATIENT_COLUMNS), candidates(None, _EITHER_COLUMNS)
    patient = next(iter(patients), None)
    if slides := candidates(columns.slide, _SLIDE_COLUMNS):
        return IdColumns(patient, slides[0])
    if patient is None and not either:
        raise FeatureStoreError(f"{sheet.path} has no id column. Give --patient-column or --slide-column.")
    if roster is None:
        return IdColumns(patient, either[0] if patient is None else None)
    if patient is None:
        header = sheet.header[either[0]]
        advice = f"Give --slide-column {header} or --patient-column {header}."
        kind = name_space_of(texts(either[0]), roster, f"{sheet.path}, column {header!r}", advice)
        return IdColumns(None, either[0]) if kind == "slide" else IdColumns(either[0], None)

    # A table can have several ids for its patients, of which the set knows one.
    found = {column: slides_of_patients(texts(column), roster, columns) for column in patients}
    known = next((column for column in patients if any(found[column].values())), patient)
    names, owned = texts(known), found[known]
    has_patients = any(map(roster.slides_of, names))
    for column in either:
        named = roster.slides_named(texts(column))
        pairs = [(owned[name], named[text]) for name, text in zip(names, texts(column), strict=True)]
        if not any(named.values()):
            continue
        if has_patients:
            # Row numbers can pass for slides, so the column must agree with the set, and tell rows apart.
            if len(set(names)) < len(names) and all(set(listed) <= set(own) for own, listed in pairs):
                return IdColumns(known, column)
        elif any(own and own != listed for own, listed in pairs):
            raise FeatureStoreError(
                f"In {sheet.path}, both {sheet.header[known]!r} and {sheet.header[column]!r} hold ids of the "
                "set's slides, and differ. Say which names the slides with --slide-column."
            )
        else:
            return IdColumns(patient, column)
    # Where the known column only names slides, another may still say whose they are.
    return IdColumns(known, None) if has_patients or known == patient else IdColumns(patient, known)


def name_space_of(texts: Iterable[str], roster: Roster, place: str, advice: str) -> str:
    """`slide`, `patient` or `both`, for names that could be either. Where the readings clash, it refuses."""
    as_slides = roster.slides_named(filter(None, texts))
    # A barcode that goes on past the patient's part is a slide's or a sample's.
    as_patients = {
        text: roster.slides_of(text) if barcode_patient(text) in (None, text.upper()) else []
        for text in as_slides
    }
    for text, slides in as_slides.items():
        if slides and as_patients[text] and sorted(slides) != sorted(as_patients[text]):
            raise FeatureStoreError(
                f"{place}: {text!r} could be a slide, or the patient who has the slide "
                f"{next(s for s in as_patients[text] if s not in slides)!r}. {advice}"
            )
    only_slides = [t for t, slides in as_slides.items() if slides and not as_patients[t]]
    only_patients = [t for t, slides in as_patients.items() if slides and not as_slides[t]]
    if only_patients and (alike := {*map(_form, only_patients)} & {*map(_form, only_slides)}):
        slide, patient = (next(t for t in each if _form(t) in alike) for each in (only_slides, only_patients))
        raise FeatureStoreError(f"{place}: {slide!r} is a slide, but {patient!r} is a patient. {advice}")
    if only_patients and only_slides:
        return "both"
    return "patient" if only_patients else "slide"


def _slide_texts(cells: list[str], column: int | None) -> list[str]:
    return [] if column is None else [t.strip() for t in cells[column].split(SLIDE_SEPARATOR) if t.strip()]


def _patient_texts(sheet: Sheet, column: int | None, listed: Sequence[Sequence[str]]) -> list[str]:
    if column is None:
        return [""] * len(sheet.rows)
    texts = [cell_slide_id(cells[column]) for _, cells in sheet.rows]
    # pandas writes a column of numbers that has a gap as 107.0.
    if all(re.fullmatch(r"\d+\.0|", text) for text in texts):
        return [text.removesuffix(".0") for text in texts]
    # Slides of `unknown` patients are not one patient's. `NA` can be somebody's initials.
    return [
        "" if own and text != "NA" and is_missing(text) else text
        for text, own in zip(texts, listed, strict=True)
    ]


def _absent_name(text: str, roster: Roster | None) -> str:
    """A path that names another file than the set's slide of that name must not pass for it."""
    name = cell_slide_id(text)
    return text if roster and roster.slides_named([name])[name] else name


def _patient_of(slides: Sequence[str], columns: LabelColumns, roster: Roster | None) -> str | None:
    for slide in slides:
        if patient := roster.patient_of(slide) if roster else barcode_patient(slide):
            return patient
        if columns.patient_pattern and (match := re.match(columns.patient_pattern, slide)):
            return match[1]
    return None


def _with_patients_slides(rows: list[Row], roster: Roster, columns: LabelColumns) -> list[Row]:
    """A patient for whom the table lists no slide has all of theirs."""
    with_slides = {row.patient for row in rows if row.named}
    sought = dict.fromkeys(row.patient for row in rows if row.patient and row.patient not in with_slides)
    found = slides_of_patients(sought, roster, columns)
    is_by_patient_alone = not any(row.named for row in rows)
    resolved = []
    for row in rows:
        slides = tuple(found.get(row.patient or "", row.slides))
        if row.patient in found and slides and not _patient_of(slides, columns, roster):
            # The name was a slide's, and so that slide's patient is still unknown.
            resolved.append(Row(None, slides, slides, True) if is_by_patient_alone else row)
        else:
            resolved.append(replace(row, slides=slides))
    return resolved


def _refuse_two_owners(sheet: Sheet, rows: Sequence[Row]) -> None:
    owners: dict[str, tuple[tuple[str, str], int]] = {}
    for (number, _), row in zip(sheet.rows, rows, strict=True):
        if row.owner:
            for slide in row.slides:
                owner, earlier = owners.setdefault(slide, (row.owner, number))
                if owner != row.owner:
                    raise FeatureStoreError(
                        f"{sheet.path}: rows {earlier} and {number} give the slide {slide} to two patients, "
                        f"{owner[1]} and {row.owner[1]}."
                    )
