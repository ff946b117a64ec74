"""What a table says of each slide, for choosing slides and colouring them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from featurestore import FeatureStoreError, Store, loose_id

from .cases import LabelColumns, Patient
from .conditions import rows_meeting
from .labels import identify_rows, open_table
from .matching import SlideRule, match_cohort
from .sources import secondary_diagnoses
from .values import read_classes


@dataclass(frozen=True)
class SlideLabels:
    """`chosen` meet the conditions. `patients` and each column of `values` go by slide."""

    chosen: list[str]
    patients: dict[str, str]
    values: dict[str, dict[str, str]]


def label_slides(
    store: Store, path: str | os.PathLike[str], columns: LabelColumns | None = None, names: Iterable[str] = ()
) -> SlideLabels:
    """Join a table keyed by slide or by patient to a set, and read the columns `names`."""
    columns, names = columns or LabelColumns(), list(names)
    sheet = open_table(Path(path), replace(columns, target=next(iter(names), None)))
    _, ids, listed = identify_rows(sheet, columns, {loose_id(s): p for s, p in store.patients.items()})
    # Each row stands as a patient of its own, with its number as the label.
    secondary = secondary_diagnoses(sheet, ids)
    rows = [
        Patient(name, tuple(listed[n]), str(n)) for n, name in enumerate(ids) if name and n not in secondary
    ]
    matched = match_cohort(rows, store.records, SlideRule(True, True), owners=store.patients).patients
    pairs = [(slide, int(row.label or 0)) for row in matched for slide in row.slides]
    conditions = [rows_meeting(sheet, condition) for condition in columns.where]
    values: dict[str, dict[str, str]] = {}
    for column in map(sheet.column, names):
        classes, own = read_classes(sheet, column), values.setdefault(sheet.header[column], {})
        for slide, row in pairs:
            if (value := classes[row]) and own.setdefault(slide, value) != value:
                raise sheet.error(
                    sheet.rows[row][0], column, f"{slide} is {value} here and {own[slide]} above."
                )
    chosen = sorted({slide for slide, row in pairs if all(met[row] for met in conditions)})
    if not chosen:
        raise FeatureStoreError(f"No slide of the set has {' and '.join(columns.where)} in {path}.")
    return SlideLabels(chosen, {slide: ids[row] for slide, row in pairs if ids[row] != slide}, values)
