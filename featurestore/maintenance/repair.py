"""Setting damage aside, so that the store opens and the next ingest redoes only what was lost."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import lance
import pyarrow as pa
from lance.file import LanceFileReader

from ..core.errors import FeatureStoreError
from ..core.schema import RECIPE_KEY, SLIDES_SCHEMA, SlideRecord, new_revision
from ..store import catalog, tables
from ..store.locations import Location, Root, files_of, list_folder, storage_options, store_root
from ..store.placement import slide_runs
from ..store.publishing import IngestResult, Publisher
from ..store.snapshot import Snapshot
from ..store.writing import SlideUpdate, append_records, commit, remove_slides, write_fragment
from .verify import Damage, SlideRows, Verification, reading_damaged, verify

DAMAGED_FOLDER = "_damaged"


def repair(location: Location, feature_set: str | None = None, verbose: bool = True) -> Verification:
    """Verify, and move or copy whatever is damaged to `_damaged/`. Returns all that was found."""
    root = store_root(location)
    found = verify(root, feature_set, verbose)
    manifests = [damage for damage in found.damage if damage.is_manifest]
    if manifests:
        _recover_versions(root, manifests)
        found = verify(root, feature_set, verbose)
    for file in {damage.file for damage in found.damage if damage.file}:
        with suppress(FileNotFoundError):
            files_of(root).copy(file, f"{DAMAGED_FOLDER}/{file}")
    for name in sorted(
        {damage.table for damage in found.damage}, key=lambda name: name != tables.SLIDES_TABLE
    ):
        _drop(root, name, [damage for damage in found.damage if damage.table == name])
    return replace(found, damage=manifests + found.damage)


def recover_emptied_manifests(root: Root, name: str) -> None:
    """A power cut can leave the newest manifest empty. No write under way looks like that."""
    damage = []
    for table in (tables.SLIDES_TABLE, name):
        for _, path in sorted(tables.manifests(root, table).items(), reverse=True):
            if files_of(root).head(path)["size"]:
                break
            damage.append(Damage(table, "it is empty", file=path))
    if damage:
        _recover_versions(root, damage)


def _recover_versions(root: Root, manifests: list[Damage]) -> None:
    """Fall back to the last good version, then take back what the lost ones had added."""
    for damage in manifests:
        assert damage.file
        with suppress(FileNotFoundError):  # Jobs that restart together all try this.
            files_of(root).rename(damage.file, f"{DAMAGED_FOLDER}/{damage.file}.{new_revision()}")
    names = {damage.table for damage in manifests}
    if tables.SLIDES_TABLE in names:
        _recover_records(root)
    for name in names - {tables.SLIDES_TABLE}:
        _recover_rows(root, name)


def _loose_files(root: Root, name: str) -> Iterator[LanceFileReader]:
    """The readable data files that the table's newest version does not use."""
    fragments = tables.open_table(root, name).get_fragments() if tables.has_table(root, name) else []
    used = {file.path for fragment in fragments for file in fragment.metadata.files}
    for file in sorted(set(list_folder(root, f"{name}.lance/data")) - used):
        with suppress(FeatureStoreError):
            with reading_damaged():
                reader = LanceFileReader(f"{tables.table_uri(root, name)}/data/{file}", storage_options(root))
            yield reader


def _recover_records(root: Root) -> None:
    tables.create_table(root, tables.SLIDES_TABLE, SLIDES_SCHEMA)
    table = tables.open_table(root, tables.SLIDES_TABLE)
    sets = [name for name in list_folder(root) if name.endswith(".lance")]
    wanted = set()
    for name in sets:
        with suppress(FeatureStoreError):
            wanted |= {p.revision for p in Snapshot(root, name.removesuffix(".lance")).placements.values()}
    wanted -= set(table.to_table(["revision"])["revision"].to_pylist())
    for reader in _loose_files(root, tables.SLIDES_TABLE):
        with suppress(FeatureStoreError), reading_damaged():
            rows = {
                row["revision"]: row
                for row in reader.read_all().to_table().to_pylist()
                if row["revision"] in wanted
            }
            append_records(root, [catalog.record_from(row) for row in rows.values()])
            wanted -= rows.keys()


def _recover_rows(root: Root, name: str) -> None:
    """A slide comes back if its newest record says that it is done, and loose rows have that checksum."""
    if not tables.has_table(root, name):
        schemas = (reader.metadata().schema for reader in _loose_files(root, name))
        if (schema := next((each for each in schemas if RECIPE_KEY in (each.metadata or {})), None)) is None:
            return
        tables.create_table(root, name, schema)
    store = Snapshot(root, name)
    newest = {row["slide"]: row for row in catalog.read_facts(store.catalog, name).to_pylist()}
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
                    record = catalog.record_from(
                        wanted.pop(slide)
                        | catalog.read_images(store.catalog, [row["revision"]])[row["revision"]]
                    )
                    patches = (batch.drop_columns(["slide", "revision"]) for batch in batches)
                    fragment = write_fragment(store, slide, record.revision, patches)
                    publisher.add(SlideUpdate(record, fragment, current.get(slide)), 0)


def _wanted_runs(
    reader: LanceFileReader, wanted: dict[str, object]
) -> Iterator[tuple[str, list[pa.RecordBatch]]]:
    with suppress(FeatureStoreError):
        with reading_damaged():
            owners = pa.concat_arrays([batch["slide"] for batch in reader.read_all().to_batches()])
        for slide, start, count in slide_runs(owners):
            if slide in wanted:
                with reading_damaged():
                    batches = list(reader.read_range(start, count).to_batches())
                yield slide, batches


def _drop(root: Root, name: str, damage: list[Damage]) -> None:
    table = tables.open_table(root, name)
    if unreadable := sorted({each.fragment for each in damage if each.fragment is not None}):
        operation = lance.LanceOperation.Update(removed_fragment_ids=unreadable)
        table = lance.LanceDataset.commit(
            table, operation, read_version=table.version, storage_options=storage_options(root)
        )
    if name == tables.SLIDES_TABLE:
        # The features stay readable without their record, and the next ingest makes both anew.
        catalog.delete_revisions(table, [each.revision for each in damage if each.revision])
        return
    store = Snapshot(root, name)
    problems = {each.slide: each.problem for each in damage if each.slide}
    remove_slides(store, problems.keys() & store.placements.keys())
    failures = [
        SlideRecord(
            slide=slide, feature_set=name, status="failed", reason=f"Set aside as damaged: {problem}."
        )
        for slide, problem in problems.items()
    ]
    commit(root, name, [SlideUpdate(record) for record in failures])
