"""The `slides` table: how each slide fared in each set. Records that are replaced move to `_history`."""

from typing import Any

import lance
import pyarrow.compute as pc

from ..core.schema import IMAGE_COLUMNS, SLIDES_SCHEMA, SlideRecord
from . import tables
from .locations import Root
from .placement import Placement

LISTED_COLUMNS = [name for name in SLIDES_SCHEMA.names if name not in (*IMAGE_COLUMNS, "record_checksum")]
_FIELDS = {*LISTED_COLUMNS, *IMAGE_COLUMNS}


def read_rows(
    catalog: lance.LanceDataset, feature_set: str | None = None, columns: list[str] = LISTED_COLUMNS
) -> list[dict[str, Any]]:
    """Every record, oldest first and without pictures, whether or not it is in force."""
    stored = [name for name in columns if name in catalog.schema.names]
    of_set = None if feature_set is None else pc.field("feature_set") == feature_set
    return list(catalog.to_table(columns=stored, filter=of_set).to_pylist())


def rows_by_revision(
    root: Root, catalog: lance.LanceDataset, revisions: list[str], columns: list[str]
) -> dict[str, dict[str, Any]]:
    """These columns of each revision that has a record, under any set's name or in the history."""

    def search(table: lance.LanceDataset, wanted: list[str]) -> dict[str, dict[str, Any]]:
        stored = [name for name in {*columns, "revision"} if name in table.schema.names]
        rows = table.to_table(columns=stored, filter=is_one_of("revision", wanted)).to_pylist()
        return {row["revision"]: row for row in rows}

    found = search(catalog, revisions) if revisions else {}
    lacking = [revision for revision in revisions if revision not in found]
    if lacking and tables.has_table(root, tables.HISTORY_TABLE):
        found |= search(tables.open_table(root, tables.HISTORY_TABLE), lacking)
    return found


def records_in_force(rows: list[dict[str, Any]], placements: dict[str, Placement]) -> dict[str, SlideRecord]:
    """One record a slide. The feature table decides what is done, so a record never runs ahead of it."""
    records = {}
    for row in rows:
        placement = placements.get(row["slide"])
        if placement.revision == row["revision"] if placement else row["status"] != "done":
            records[row["slide"]] = record_from(row)
    return records


def record_from(row: dict[str, Any]) -> SlideRecord:
    return SlideRecord(
        **{name: value for name, value in row.items() if name in _FIELDS and value is not None}
    )


def is_one_of(column: str, texts: list[str]) -> str:
    """An SQL condition in which the texts stay text."""
    quoted = ", ".join("'" + text.replace("'", "''") + "'" for text in texts)
    return f"{column} IN ({quoted})"
