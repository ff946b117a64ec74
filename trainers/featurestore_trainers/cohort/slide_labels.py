"""What a table says of each slide, for choosing slides and colouring them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from featurestore import FeatureStoreError, Store

from .conditions import rows_meeting
from .options import LabelColumns
from .rows import identify_rows, open_table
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
    _, rows = identify_rows(sheet, columns, store.roster)
    ids = [row.name for row in rows]
    secondary = secondary_diagnoses(sheet, ids)
    pairs = [(slide, n) for n, row in enumerate(rows) if n not in secondary for slide in row.slides]
    if not pairs:
        raise FeatureStoreError(f"No row of {path} names a slide of the set, or its patient.")
    conditions = [rows_meeting(sheet, condition, ids) for condition in columns.where]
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
    return SlideLabels(chosen, {slide: name for slide, row in pairs if (name := rows[row].patient)}, values)
