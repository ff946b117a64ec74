"""From a table's rows to one label a patient."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from featurestore import (
    FeatureStoreError,
    Sheet,
    barcode_patient,
    barcode_site,
    loose_id,
    plain_name,
    read_sheet,
    slide_id,
)

from .cases import SLIDE_SEPARATOR, LabelColumns, Labels, Patient
from .conditions import parse_condition, rows_meeting
from .sources import GDC_PATIENT_COLUMNS, read_outcomes, secondary_diagnoses
from .values import read_classes

_PATIENT_COLUMNS = (*GDC_PATIENT_COLUMNS, "bcr_patient_barcode", "patient_id", "patient", "case_id", "case")
_SLIDE_COLUMNS = ("slide_id", "slide", "slides", "slide_name", "filename", "file", "wsi", "image_id", "image")
_EITHER_COLUMNS = ("id", "sample_id", "sample", "barcode")

Value = TypeVar("Value")


def read_labels(
    path: str | os.PathLike[str],
    columns: LabelColumns | None = None,
    patients: Mapping[str, str] | None = None,
) -> Labels:
    """Read CSV, TSV, zipped or gzipped text, Parquet or a workbook, keyed by slide or by patient.

    `patients` gives slides their patients where the table does not, as `store.patients` does.
    """
    known = {loose_id(slide): patient for slide, patient in (patients or {}).items()}
    columns = columns or LabelColumns()
    sheet = open_table(Path(path), columns)
    keyed_by, ids, slides = identify_rows(sheet, columns, known)
    blank: list[None] = [None] * len(ids)
    outcomes = None if columns.target else read_outcomes(sheet, columns, ids)
    classes = read_classes(sheet, sheet.column(columns.target)) if columns.target else blank
    groups = _read_groups(sheet, columns.group_by, ids) if columns.group_by else blank
    conditions = {condition: rows_meeting(sheet, condition) for condition in columns.where}
    secondary = secondary_diagnoses(sheet, ids)

    rows_of: dict[str, list[int]] = defaultdict(list)
    left_out: dict[str, list[str]] = defaultdict(list)
    for row, patient_id in enumerate(ids):
        if not patient_id:
            left_out["no id"].append(f"row {sheet.rows[row][0]}")
        elif row not in secondary:
            rows_of[patient_id].append(row)

    kept = []
    for patient_id, rows in sorted(rows_of.items()):
        reason = None
        for condition, met in conditions.items():
            rows = [row for row in rows if met[row]]
            reason = reason or (None if rows else f"not {condition}")
        patient = Patient(
            patient_id,
            tuple(dict.fromkeys(slide for row in rows for slide in slides[row])),
            _agreed(sheet, patient_id, rows, classes),
            _agreed(sheet, patient_id, rows, outcomes.times if outcomes else blank),
            _agreed(sheet, patient_id, rows, outcomes.events if outcomes else blank),
            _agreed(sheet, patient_id, rows, groups),
        )
        excluded = outcomes and next(
            (outcomes.excluded[row] for row in rows if row in outcomes.excluded), None
        )
        if reason := reason or excluded or _what_is_lacking(patient, columns):
            left_out[reason].append(patient_id)
        else:
            kept.append(patient)
    understood = (
        outcomes.understood
        if outcomes
        else f"classes from {sheet.header[sheet.column(columns.target or '')]}"
    )
    events = sum(any(outcomes.events[row] for row in rows) for rows in rows_of.values()) if outcomes else 0
    return Labels(f"{understood}; {keyed_by}", bool(outcomes), kept, dict(left_out), len(rows_of), events)


def open_table(path: Path, columns: LabelColumns) -> Sheet:
    given_ids = [name for name in (columns.patient, columns.slide) if name]
    id_names = set(map(plain_name, given_ids or _PATIENT_COLUMNS + _SLIDE_COLUMNS + _EITHER_COLUMNS))
    asked = [columns.target, columns.time, columns.event, columns.censored, columns.group_by]
    wanted = {plain_name(name) for name in asked + [parse_condition(c)[0] for c in columns.where] if name}

    def header_score(names: set[str]) -> int:
        return 1 + len(names & wanted) if len(names) > 1 and names & id_names else 0

    advice = (
        f"a column {' or '.join(given_ids)}."
        if given_ids
        else "an id column, such as patient, case_id or slide_id. "
        "Name yours with --patient-column or --slide-column."
    )
    sheet = read_sheet(path, header_score, advice)
    if not sheet.rows:
        raise FeatureStoreError(f"{path} has a header but no rows.")
    return sheet


def identify_rows(
    sheet: Sheet, columns: LabelColumns, known: Mapping[str, str]
) -> tuple[str, list[str], list[list[str]]]:
    """A description, each row's patient, and each row's slides."""
    patient = sheet.column(columns.patient) if columns.patient else sheet.find(*_PATIENT_COLUMNS)
    slide = sheet.column(columns.slide) if columns.slide else sheet.find(*_SLIDE_COLUMNS)
    if patient is None and slide is None:
        slide = sheet.find(*_EITHER_COLUMNS)
    spellings: dict[str, str] = {}
    owners: dict[str, tuple[str, int]] = {}
    ids, slides = [], []
    for row, cells in sheet.rows:
        listed = [] if slide is None else cells[slide].split(SLIDE_SEPARATOR)
        names = [table_slide_id(name) for name in listed if name.strip()]
        name = cells[patient] if patient is not None else ""
        name = name or next((known[each] for each in map(loose_id, names) if each in known), "")
        # Under a patient column, a blank may be a merged cell, and guessing could split a patient.
        if names and not name and (patient is None or barcode_patient(names[0])):
            name = names[0]
        name = barcode_patient(name) or table_slide_id(name)
        ids.append(spellings.setdefault(name.casefold(), name))
        slides.append([each for each in names if each.upper() != barcode_patient(each)])
        for each in slides[-1] if name else ():
            if (owner := owners.setdefault(each.casefold(), (ids[-1], row)))[0] != ids[-1]:
                raise FeatureStoreError(
                    f"{sheet.path}: rows {owner[1]} and {row} give the slide {each} to two patients, "
                    f"{owner[0]} and {ids[-1]}."
                )
    keys = {"patients": patient, "slides": slide}
    return (
        ", ".join(f"{what} from {sheet.header[c]}" for what, c in keys.items() if c is not None),
        ids,
        slides,
    )


def table_slide_id(text: str) -> str:
    """A slide's id from a cell, which may hold a path, or the name of a feature file."""
    name = text.strip()
    bare = slide_id(name.removesuffix(".h5").removesuffix(".pt"))
    return name if bare == name else bare.replace("\\", "/").rpartition("/")[2]


def _read_groups(sheet: Sheet, name: str, ids: list[str]) -> Sequence[str | None]:
    if name.casefold() == "site" and sheet.find(name) is None:
        sites = list(map(barcode_site, ids))
        if any(sites):
            return sites
    return read_classes(sheet, sheet.column(name))


def _agreed(sheet: Sheet, patient: str, rows: list[int], values: Sequence[Value | None]) -> Value | None:
    stated = {values[row]: sheet.rows[row][0] for row in reversed(rows) if values[row] is not None}
    if len(stated) > 1:
        listed = " and ".join(
            f"{value} in row {row}" for value, row in sorted(stated.items(), key=lambda s: s[1])
        )
        raise FeatureStoreError(
            f"{sheet.path}: the rows of {patient} disagree: {listed}. Correct them, or use --where."
        )
    return next(iter(stated), None)


def _what_is_lacking(patient: Patient, columns: LabelColumns) -> str | None:
    if columns.target:
        if patient.label is None:
            return "no label"
    elif patient.event is None:
        return "no status"
    elif patient.time is None:
        return "no time"
    elif patient.time < 0:
        return "negative time"
    return f"no {columns.group_by}" if columns.group_by and patient.group is None else None
