"""Getting past a damaged manifest, and taking back what its version had added."""

from collections.abc import Container, Iterator
from contextlib import suppress

import pyarrow as pa
from lance.file import LanceFileReader

from ..core.errors import FeatureStoreError
from ..core.schema import RECIPE_KEY, SLIDES_SCHEMA, new_revision
from ..store import catalog, durable, tables
from ..store.locations import Root, files_of, list_folder, storage_options
from ..store.placement import slide_runs
from ..store.publishing import IngestResult, Publisher
from ..store.recording import append_records
from ..store.snapshot import Snapshot
from ..store.writing import SlideUpdate, write_fragment
from .verify import (
    DAMAGED_FOLDER,
    RECOVERING_SUFFIX,
    Damage,
    DamagedError,
    SlideRows,
    reading_damaged,
    unfinished_recoveries,
)


def recover_emptied_manifests(root: Root) -> None:
    """A power cut can leave the newest manifest empty. No write under way looks like that."""
    damage = unfinished_recoveries(root)
    for table in (*tables.RECORD_TABLES, *tables.find_sets(root)):
        for _, path in sorted(tables.manifests(root, table).items(), reverse=True):
            if files_of(root).head(path)["size"]:
                break
            damage.append(Damage(table, "it is empty", file=path))
    if damage:
        recover_versions(root, damage)


def recover_versions(root: Root, manifests: list[Damage]) -> None:
    """Fall back to the last good version, then take back what the lost ones had added."""
    names = {damage.table for damage in manifests}
    marks = [f"{DAMAGED_FOLDER}/{name}{RECOVERING_SUFFIX}" for name in names]
    for mark in marks:
        durable.put_file(root, mark, b"")
    for file in {damage.file or "" for damage in manifests} - set(marks):
        with suppress(FileNotFoundError):  # Jobs that restart together all try this.
            files_of(root).rename(file, f"{DAMAGED_FOLDER}/{file}.{new_revision()}")
    if tables.SLIDES_TABLE in names:
        _recover_records(root)
    for name in names & {tables.HISTORY_TABLE, tables.FACTS_TABLE}:
        _recover_loose_rows(root, name)
    for name in names - {*tables.RECORD_TABLES}:
        _recover_rows(root, name)
    for mark in marks:
        with suppress(FileNotFoundError):
            files_of(root).delete(mark)


def _loose_files(root: Root, name: str) -> Iterator[LanceFileReader]:
    """The readable data files that the table's newest version does not use."""
    fragments = tables.open_table(root, name).get_fragments() if tables.has_table(root, name) else []
    used = {file.path for fragment in fragments for file in fragment.metadata.files}
    for file in sorted(set(list_folder(root, f"{name}.lance/data")) - used):
        with suppress(DamagedError):
            with reading_damaged():
                reader = LanceFileReader(f"{tables.table_uri(root, name)}/data/{file}", storage_options(root))
            yield reader


def _recover_records(root: Root) -> None:
    tables.create_table(root, tables.SLIDES_TABLE, SLIDES_SCHEMA)
    table = tables.open_table(root, tables.SLIDES_TABLE)
    wanted = set()
    for name in tables.find_sets(root):
        with suppress(FeatureStoreError):
            wanted |= {p.revision for p in Snapshot(root, name).placements.values()}
    wanted -= set(table.to_table(["revision"])["revision"].to_pylist())
    for reader in _loose_files(root, tables.SLIDES_TABLE):
        with suppress(DamagedError), reading_damaged():
            rows = {
                row["revision"]: row
                for row in reader.read_all().to_table().to_pylist()
                if row["revision"] in wanted
            }
            append_records(root, [catalog.record_from(row) for row in rows.values()])
            wanted -= rows.keys()


def _recover_loose_rows(root: Root, name: str) -> None:
    """The history and the facts only grow, and a row that is there twice does no harm."""
    for reader in list(_loose_files(root, name)):
        with suppress(DamagedError), reading_damaged():
            durable.append(root, name, reader.read_all().to_table())


def _recover_rows(root: Root, name: str) -> None:
    """A slide comes back if its newest record says that it is done, and loose rows have that checksum."""
    if not tables.has_table(root, name):
        schemas = (reader.metadata().schema for reader in _loose_files(root, name))
        if (schema := next((each for each in schemas if RECIPE_KEY in (each.metadata or {})), None)) is None:
            return
        tables.create_table(root, name, schema)
    store = Snapshot(root, name)
    newest = {row["slide"]: row for row in catalog.read_rows(store.catalog, name)}
    current = {slide: placement.revision for slide, placement in store.placements.items()}
    wanted = {
        s: row for s, row in newest.items() if row["status"] == "done" and row["revision"] != current.get(s)
    }
    with Publisher(store, IngestResult(str(root), name)) as publisher:
        for reader in _loose_files(root, name):
            for slide, batches in _wanted_runs(reader, wanted):
                row, rows = wanted[slide], SlideRows()
                for batch in batches:
                    rows.add(batch)
                if rows.revisions == {row["revision"]} and rows.problem(row, is_nested=False) is None:
                    revision = wanted.pop(slide)["revision"]
                    whole = catalog.rows_by_revision(root, store.catalog, [revision], SLIDES_SCHEMA.names)
                    record = catalog.record_from(whole[revision])
                    patches = (batch.drop_columns(["slide", "revision"]) for batch in batches)
                    fragment = write_fragment(store, slide, record.revision, patches)
                    publisher.add(SlideUpdate(record, fragment, current.get(slide)), 0)


def _wanted_runs(
    reader: LanceFileReader, wanted: Container[str]
) -> Iterator[tuple[str, list[pa.RecordBatch]]]:
    with suppress(DamagedError):
        with reading_damaged():
            owners = pa.concat_arrays([batch["slide"] for batch in reader.read_all().to_batches()])
        for slide, start, count in slide_runs(owners):
            if slide in wanted:
                with reading_damaged():
                    batches = list(reader.read_range(start, count).to_batches())
                yield slide, batches
