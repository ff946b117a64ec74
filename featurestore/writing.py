"""Writing a feature set: any process writes a slide's fragment, and one commit publishes it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.compute as pc
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata, LanceFragment

from . import catalog, tables
from .errors import FeatureStoreError
from .files import sync
from .recipe import Recipe
from .schema import SLIDES_SCHEMA, SlideRecord, records_table, set_schema
from .store import Store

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


def open_existing(folder: Path, name: str, recipe: Recipe) -> Store | None:
    """The set that features of this recipe would join, if it exists yet."""
    tables.check_set_name(name)
    if not tables.has_table(folder, name):
        return None
    store = Store(folder, name)
    store.recipe.require_same(recipe, f"The set {name!r} in {folder}", "Start another set with --name.")
    return store


def create_set(folder: Path, name: str, recipe: Recipe) -> Store:
    tables.check_set_name(name)
    tables.create_table(folder, tables.SLIDES_TABLE, SLIDES_SCHEMA)
    tables.create_table(folder, name, set_schema(recipe))
    store = open_existing(folder, name, recipe)
    assert store is not None
    return store


def write_fragment(
    store: Store, slide: str, revision: str, batches: Iterable[pa.RecordBatch]
) -> FragmentMetadata:
    """Write a slide's patches, by level and in Z-order, as a file that readers see once it is committed."""
    schema = set_schema(store.recipe)
    rows = (
        pa.record_batch(
            [pa.repeat(slide, len(batch)), *batch.columns, pa.repeat(revision, len(batch))], schema=schema
        )
        for batch in batches
    )
    fragment = LanceFragment.create(
        store.table.uri,
        pa.RecordBatchReader.from_batches(schema, rows),
        data_storage_version=tables.LANCE_FILE_VERSION,
    )
    fragment.metadata = {"slide": slide, "revision": revision}
    # Lance never syncs, and a commit must not name data that a power cut can take back.
    sync(Path(store.table.uri, "data", fragment.files[0].path))
    return fragment


def commit(folder: Path, name: str, updates: list[SlideUpdate]) -> list[SlideUpdate]:
    """Publish slides. Returns those passed over because another writer changed the slide first.

    Records go in first, and a record of rows counts only once rows of its revision are visible. So the one
    commit to the feature table makes a slide done, and a crash at any point leaves it as it was.
    """
    store = Store(folder, name)
    earlier = catalog.read_facts(store.catalog, name).select(["slide", "status", "revision"]).to_pylist()
    known = {row["revision"] for row in earlier}
    # A slide that has rows keeps them, and their record, when a later attempt on it fails.
    updates = [u for u in updates if u.record.status != "failed" or u.record.slide not in store.placements]
    if fresh := [u.record for u in updates if u.record.revision not in known]:
        store.catalog.insert(records_table(fresh))
    if amended := [u.record for u in updates if u.record.revision in known]:
        store.catalog.merge_insert("revision").when_matched_update_all().execute(records_table(amended))

    if any(update.fragment for update in updates):
        sync(Path(store.table.uri, "data"))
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
    catalog.delete_revisions(store.catalog, outdated + [update.record.revision for update in lost])
    return lost


def remove_slides(store: Store, slides: Iterable[str]) -> None:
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
    stale = facts.filter(pc.field("slide").isin(list(records)))["revision"].to_pylist()
    catalog.delete_revisions(tables.open_table(store.location, tables.SLIDES_TABLE), stale)


def _swap_rows(store: Store, updates: list[SlideUpdate]) -> list[SlideUpdate]:
    """Replace each slide's rows in one commit, unless they are no longer the ones it started from."""
    for _ in range(_COMMIT_ATTEMPTS):
        current = {slide: placement.revision for slide, placement in store.placements.items()}
        valid = [update for update in updates if current.get(update.record.slide) == update.replaces]
        try:
            if valid:
                operation = _swap_operation(store, valid)
                lance.LanceDataset.commit(store.table, operation, read_version=store.version)
            return [update for update in updates if current.get(update.record.slide) != update.replaces]
        except CommitConflictError:
            store = Store(store.location, store.name)
    raise FeatureStoreError(f"Other writers keep changing the same slides in {store.table.uri}. Try again.")


def _swap_operation(store: Store, updates: list[SlideUpdate]) -> lance.LanceOperation.Update:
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
