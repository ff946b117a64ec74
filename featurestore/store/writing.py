"""Writing a feature set: any process writes a slide's fragment, and one commit publishes it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import lance
import pyarrow as pa
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata

from ..core.checksums import RowsChecksum
from ..core.errors import FeatureStoreError
from ..core.facts import Statement
from ..core.recipe import Recipe
from ..core.schema import SLIDES_SCHEMA, SlideRecord, set_schema
from . import catalog, tables
from .durable import commit_operation, write_file, writing_to
from .leases import lease
from .locations import Root, files_of, require_atomic_commits
from .migration import migrate
from .recording import amend_records, append_records, delete_records, retire_records
from .snapshot import Snapshot
from .stating import append_statements

_COMMIT_ATTEMPTS = 20


@dataclass(frozen=True)
class SlideUpdate:
    """A slide's new state. `replaces` is the revision of the rows that it had when the work began."""

    record: SlideRecord
    fragment: FragmentMetadata | None = None
    replaces: str | None = None
    statements: tuple[Statement, ...] = ()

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


def create_set(
    root: Root, name: str, recipe: Recipe, metadata: Mapping[bytes, str] | None = None
) -> Snapshot:
    """Make the set unless it exists. Only a new one gets `metadata`."""
    tables.check_set_name(name)
    require_atomic_commits(root)
    tables.create_table(root, tables.SLIDES_TABLE, SLIDES_SCHEMA)
    schema = set_schema(recipe)
    tables.create_table(root, name, schema.with_metadata(schema.metadata | dict(metadata or {})))
    with writing_to(root), lease(root, name, 0):
        migrate(root)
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
        fragment = write_file(store.location, store.name, pa.RecordBatchReader.from_batches(schema, rows()))
    fragment.metadata |= {"slide": slide, "revision": revision, "checksum": checksum.hexdigest()}
    return fragment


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
    append_statements(root, [statement for update in updates for statement in update.statements])
    store = Snapshot(root, name)
    earlier = catalog.read_rows(store.catalog, name, ["slide", "status", "revision"])
    known = {row["revision"] for row in earlier}
    # A slide that has rows keeps them, and their record, when a later attempt on it fails.
    updates = [u for u in updates if u.record.status != "failed" or u.record.slide not in store.placements]
    append_records(root, [u.record for u in updates if u.record.revision not in known])
    amend_records(root, [u.record for u in updates if u.record.revision in known])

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
    retire_records(root, name, outdated)
    delete_records(root, name, [update.record.revision for update in lost])
    return lost


def remove_slides(store: Snapshot, slides: Iterable[str]) -> None:
    """Take slides out of a set. Earlier versions of the set still hold them, with their records."""
    root, names = store.location, [slides] if isinstance(slides, str) else slides
    leaving = {record.slide for record in store.pictured_records(map(store.slide_named, names))}
    with writing_to(root), lease(root, store.name, store.version):
        migrate(root)
        remove_rows(store, leaving & store.placements.keys())
        rows = catalog.read_rows(store.catalog, store.name, ["slide", "revision"])
        retire_records(root, store.name, [row["revision"] for row in rows if row["slide"] in leaving])


def remove_rows(store: Snapshot, slides: Iterable[str]) -> None:
    removals = [
        SlideUpdate(
            SlideRecord(slide=slide, feature_set=store.name, status="empty"),
            replaces=store.placements[slide].revision,
        )
        for slide in slides
    ]
    if lost := _swap_rows(store, removals):
        raise FeatureStoreError(f"{lost[0].record.slide} was changed by another run meanwhile. Try again.")


def _swap_rows(store: Snapshot, updates: list[SlideUpdate]) -> list[SlideUpdate]:
    """Replace each slide's rows in one commit, unless they are no longer the ones it started from."""
    for _ in range(_COMMIT_ATTEMPTS):
        current = {slide: placement.revision for slide, placement in store.placements.items()}
        valid = [update for update in updates if current.get(update.record.slide) == update.replaces]
        try:
            if valid:
                commit_operation(store.location, store.name, _swap_operation(store, valid), store.table)
            # Rows of the update's own revision are from an attempt that was interrupted after its commit.
            return [u for u in updates if current.get(u.record.slide) not in (u.replaces, u.record.revision)]
        except CommitConflictError:
            store = Snapshot(store.location, store.name)
    raise FeatureStoreError(f"Other writers keep changing the same slides in {store.table.uri}. Try again.")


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
