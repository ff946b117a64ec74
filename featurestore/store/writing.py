"""Writing a feature set: any process writes a slide's fragment, and one commit publishes it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import lance
import pyarrow as pa
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata, LanceFragment
from obstore.exceptions import BaseError as ObjectStoreError

from ..core.checksums import RowsChecksum
from ..core.errors import FeatureStoreError, StoreWriteError
from ..core.recipe import Recipe
from ..core.schema import SLIDES_SCHEMA, SlideRecord, records_table, set_schema
from ..system.files import sync
from . import catalog, tables
from .locations import Root, brief, file_checksum, files_of, require_atomic_commits, storage_options
from .snapshot import Snapshot

_COMMIT_ATTEMPTS = 20


@dataclass(frozen=True)
class SlideUpdate:
    """A slide's new state. `replaces` is the revision of the rows that it had when the work began."""

    record: SlideRecord
    fragment: FragmentMetadata | None = None
    replaces: str | None = None

    @property
    def changes_rows(self) -> bool:
        return self.fragment is not None or (self.record.status == "empty" and self.replaces is not None)


def open_existing(root: Root, name: str, recipe: Recipe) -> Snapshot | None:
    """The set that features of this recipe would join, if it exists yet."""
    tables.check_set_name(name)
    if not tables.has_table(root, name):
        return None
    store = Snapshot(root, name)
    store.recipe.require_same(recipe, f"The set {name!r} in {root}", "Start another set with --name.")
    return store


def create_set(root: Root, name: str, recipe: Recipe) -> Snapshot:
    tables.check_set_name(name)
    require_atomic_commits(root)
    tables.create_table(root, tables.SLIDES_TABLE, SLIDES_SCHEMA)
    tables.create_table(root, name, set_schema(recipe))
    store = open_existing(root, name, recipe)
    assert store is not None
    return store


def write_fragment(
    store: Snapshot, slide: str, revision: str, batches: Iterable[pa.RecordBatch]
) -> FragmentMetadata:
    """Write a slide's patches, by level and in Z-order, as a file that readers see once it is committed."""
    own, checksum = set_schema(store.recipe), RowsChecksum()
    schema = pa.schema([column for column in own if column.name in store.rows.columns], own.metadata)

    def rows() -> Iterator[pa.RecordBatch]:
        for batch in (batch.select(schema.names[1:-1]) for batch in batches):
            checksum.update(batch)
            yield pa.record_batch(
                [pa.repeat(slide, len(batch)), *batch.columns, pa.repeat(revision, len(batch))], schema=schema
            )

    with writing_to(store.location):
        fragment = _write_file(store.location, store.name, pa.RecordBatchReader.from_batches(schema, rows()))
    fragment.metadata |= {"slide": slide, "revision": revision, "checksum": checksum.hexdigest()}
    return fragment


@contextmanager
def writing_to(root: Root) -> Iterator[None]:
    try:
        yield
    except (OSError, ObjectStoreError) as error:
        is_full = re.search("No space left|quota exceeded", str(error))
        raise StoreWriteError(
            f"The disk that holds {root} is full. Free some space; `fs gc` may help."
            if is_full
            else f"Cannot write to {root}: {brief(error)}."
        ) from error


def append_records(root: Root, records: list[SlideRecord]) -> None:
    table = tables.open_table(root, tables.SLIDES_TABLE)
    if lacking := [column for column in SLIDES_SCHEMA if column.name not in table.schema.names]:
        table.add_columns(lacking)
    if records:
        fragment = _write_file(root, tables.SLIDES_TABLE, records_table(records))
        _commit(root, tables.SLIDES_TABLE, lance.LanceOperation.Append([fragment]), table)


def commit(root: Root, name: str, updates: list[SlideUpdate]) -> list[SlideUpdate]:
    """Publish slides. Returns those passed over because another writer changed the slide first.

    Records go in first, and a record of rows counts only once rows of its revision are visible. So the one
    commit to the feature table makes a slide done, and a crash at any point leaves it as it was.
    """
    for fragment in (update.fragment for update in updates if update.fragment):
        # Raises if `fs gc` took the file while this process was suspended for longer than its lease.
        files_of(root).head(f"{name}.lance/data/{fragment.files[0].path}")
    updates = [
        replace(u, record=replace(u.record, checksum=u.fragment.metadata["checksum"])) if u.fragment else u
        for u in updates
    ]
    store = Snapshot(root, name)
    earlier = catalog.read_facts(store.catalog, name).select(["slide", "status", "revision"]).to_pylist()
    known = {row["revision"] for row in earlier}
    # A slide that has rows keeps them, and their record, when a later attempt on it fails.
    updates = [u for u in updates if u.record.status != "failed" or u.record.slide not in store.placements]
    append_records(root, [u.record for u in updates if u.record.revision not in known])
    if amended := [u.record for u in updates if u.record.revision in known]:
        tables.open_table(root, tables.SLIDES_TABLE).merge_insert(
            "revision"
        ).when_matched_update_all().execute(records_table(amended))

    lost = _swap_rows(store, [update for update in updates if update.changes_rows])

    lost_slides = {update.record.slide for update in lost}
    won = {u.record.slide: u for u in updates if u.record.slide not in lost_slides}
    # Other records of rows are left alone: they may belong to a commit that is still on its way.
    outdated = [
        row["revision"]
        for row in earlier
        if (update := won.get(row["slide"]))
        and row["revision"] != update.record.revision
        and (row["status"] != "done" or update.changes_rows)
    ]
    catalog.delete_revisions(
        tables.open_table(root, tables.SLIDES_TABLE), outdated + [update.record.revision for update in lost]
    )
    return lost


def remove_slides(store: Snapshot, slides: Iterable[str]) -> None:
    """Take slides out of a set. Earlier versions of the set still hold them."""
    records = {slide: store.record(slide) for slide in slides}
    removals = [
        SlideUpdate(record, replaces=record.revision)
        for record in records.values()
        if record.status == "done"
    ]
    if lost := _swap_rows(store, removals):
        raise FeatureStoreError(f"{lost[0].record.slide} was changed by another run meanwhile. Try again.")
    facts = catalog.read_facts(store.catalog, store.name)
    stale = [
        row["revision"] for row in facts.select(["slide", "revision"]).to_pylist() if row["slide"] in records
    ]
    catalog.delete_revisions(tables.open_table(store.location, tables.SLIDES_TABLE), stale)


def _swap_rows(store: Snapshot, updates: list[SlideUpdate]) -> list[SlideUpdate]:
    """Replace each slide's rows in one commit, unless they are no longer the ones it started from."""
    for _ in range(_COMMIT_ATTEMPTS):
        current = {slide: placement.revision for slide, placement in store.placements.items()}
        valid = [update for update in updates if current.get(update.record.slide) == update.replaces]
        try:
            if valid:
                _commit(store.location, store.name, _swap_operation(store, valid), store.table)
            return [update for update in updates if current.get(update.record.slide) != update.replaces]
        except CommitConflictError:
            store = Snapshot(store.location, store.name)
    raise FeatureStoreError(f"Other writers keep changing the same slides in {store.table.uri}. Try again.")


def _write_file(root: Root, name: str, rows: pa.Table | pa.RecordBatchReader) -> FragmentMetadata:
    uri = tables.table_uri(root, name)
    # Creating names the schema itself, where appending would read the whole manifest for it.
    fragment = LanceFragment.create(
        uri,
        rows,
        mode="create",
        data_storage_version=tables.LANCE_FILE_VERSION,
        storage_options=storage_options(root),
    )
    if isinstance(root, Path):
        # Lance never syncs, and a commit must not name data that a power cut can take back.
        sync(Path(uri, "data", fragment.files[0].path))
    fragment.metadata = {"file_checksum": file_checksum(root, f"{name}.lance/data/{fragment.files[0].path}")}
    return fragment


def _commit(
    root: Root, name: str, operation: lance.LanceOperation.BaseOperation, seen: lance.LanceDataset
) -> None:
    if isinstance(root, Path):
        sync(Path(seen.uri, "data"))
    committed = lance.LanceDataset.commit(
        seen, operation, read_version=seen.version, storage_options=storage_options(root)
    )
    if isinstance(root, Path):
        # Only `fs gc` can have removed it, once there was a newer one.
        with suppress(KeyError, FileNotFoundError):
            sync(manifest := root / tables.manifests(root, name)[committed.version])
            sync(manifest.parent)


def _swap_operation(store: Snapshot, updates: list[SlideUpdate]) -> lance.LanceOperation.Update:
    slides = [update.record.slide for update in updates]
    leaving = [slide for slide in slides if slide in store.placements]
    holders = {
        extent.fragment.fragment_id: extent.fragment
        for slide in leaving
        for extent in store.placements[slide].extents
    }
    remainders = {
        number: None
        if "slide" in fragment.metadata.metadata
        else fragment.delete(catalog.is_one_of("slide", leaving))
        for number, fragment in holders.items()
    }
    return lance.LanceOperation.Update(
        removed_fragment_ids=[number for number, rest in remainders.items() if rest is None],
        updated_fragments=[rest for rest in remainders.values() if rest is not None],
        new_fragments=[update.fragment for update in updates if update.fragment is not None],
        inserted_rows_filter=_claim(slides),
    )


def _claim(slides: list[str]) -> lance.InsertedRowsFilter:
    """A token that makes Lance refuse the later of two concurrent commits of one slide.

    Lance has no unique keys, but it compares these filters. Only a merge on a primary key can make one.
    """
    key = pa.field("slide", pa.string(), False, {"lance-schema:unenforced-primary-key": "true"})
    keys = pa.table([slides], schema=pa.schema([key]))
    scratch = lance.write_dataset(keys.slice(0, 0), "memory://claim")
    transaction, _ = scratch.merge_insert("slide").when_not_matched_insert_all().execute_uncommitted(keys)
    assert isinstance(transaction.operation, lance.LanceOperation.Update)
    assert transaction.operation.inserted_rows_filter is not None
    return transaction.operation.inserted_rows_filter
