"""Adding, amending and retiring the records in `slides`."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from ..core.schema import SLIDES_SCHEMA, SlideRecord, checksummed_table
from . import durable, tables
from .catalog import is_one_of
from .locations import Root

# Records hold thumbnails.
_RECORDS_PER_BATCH = 128


def append_records(root: Root, records: Sequence[SlideRecord]) -> None:
    if records:
        durable.append(root, tables.SLIDES_TABLE, checksummed_table(records, SLIDES_SCHEMA))


def amend_records(root: Root, records: Sequence[SlideRecord]) -> None:
    if records:
        merge = tables.open_table(root, tables.SLIDES_TABLE).merge_insert(["revision", "feature_set"])
        merge.when_matched_update_all().execute(checksummed_table(records, SLIDES_SCHEMA))


def retire_records(root: Root, feature_set: str, revisions: Collection[str]) -> None:
    """Earlier versions of the set still hold these rows, so their records are kept in the history."""
    if not revisions:
        return
    table = tables.open_table(root, tables.SLIDES_TABLE)
    done = f"{_condition(feature_set, revisions)} AND status = 'done'"
    if table.count_rows(done):
        batches = table.to_batches(SLIDES_SCHEMA.names, done, batch_size=_RECORDS_PER_BATCH)
        durable.append(root, tables.HISTORY_TABLE, pa.RecordBatchReader.from_batches(SLIDES_SCHEMA, batches))
    delete_records(root, feature_set, revisions)


def delete_records(root: Root, feature_set: str, revisions: Collection[str]) -> None:
    if revisions:
        tables.open_table(root, tables.SLIDES_TABLE).delete(_condition(feature_set, revisions))


def _condition(feature_set: str, revisions: Collection[str]) -> str:
    return f"{is_one_of('feature_set', [feature_set])} AND {is_one_of('revision', list(revisions))}"
