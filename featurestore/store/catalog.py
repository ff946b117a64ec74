"""The `slides` table: what is known of each slide, and how it fared in each set."""

from collections.abc import Iterable
from typing import Any

import lance
import pyarrow as pa
import pyarrow.compute as pc

from ..core.schema import IMAGE_COLUMNS, SLIDES_SCHEMA, SlideRecord
from .placement import Placement

FACT_COLUMNS = [name for name in SLIDES_SCHEMA.names if name not in (*IMAGE_COLUMNS, "record_checksum")]


def read_facts(catalog: lance.LanceDataset, feature_set: str) -> pa.Table:
    """Every record of a set, oldest first and without pictures, whether or not it is in force."""
    stored = [name for name in FACT_COLUMNS if name in catalog.schema.names]
    return catalog.to_table(columns=stored, filter=pc.field("feature_set") == feature_set)


def records_in_force(facts: pa.Table, placements: dict[str, Placement]) -> dict[str, SlideRecord]:
    """One record a slide. The feature table decides what is done, so a record never runs ahead of it."""
    records = {}
    for row in facts.to_pylist():
        placement = placements.get(row["slide"])
        if placement.revision == row["revision"] if placement else row["status"] != "done":
            records[row["slide"]] = record_from(row)
    return records


def record_from(row: dict[str, Any]) -> SlideRecord:
    return SlideRecord(
        **{name: value for name, value in row.items() if name != "record_checksum" and value is not None}
    )


def read_images(catalog: lance.LanceDataset, revisions: list[str]) -> dict[str, dict[str, Any]]:
    """The thumbnail and mask of each revision that has a record."""
    found = catalog.to_table(columns=["revision", *IMAGE_COLUMNS], filter=is_one_of("revision", revisions))
    return {row.pop("revision"): row for row in found.to_pylist()}


def delete_revisions(catalog: lance.LanceDataset, revisions: Iterable[str]) -> None:
    if listed := list(revisions):
        catalog.delete(is_one_of("revision", listed))


def is_one_of(column: str, texts: list[str]) -> str:
    """An SQL condition in which the texts stay text."""
    quoted = ", ".join("'" + text.replace("'", "''") + "'" for text in texts)
    return f"{column} IN ({quoted})"
