"""Setting damage aside, so that the store opens and the next ingest redoes only what was lost."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import lance

from ..core.errors import StoreReadError
from ..core.schema import SlideRecord
from ..store import catalog, durable, tables
from ..store.leases import lease
from ..store.locations import Location, Root, files_of, store_root
from ..store.migration import migrate, store_implied_statements
from ..store.placement import place_slides
from ..store.recording import append_records, retire_records
from ..store.snapshot import Snapshot
from ..store.writing import remove_rows
from ..system.threads import batched
from .recovery import recover_versions
from .verify import DAMAGED_FOLDER, Damage, Verification, verify

_RECORDS_PER_COMMIT = 1024


def repair(location: Location, feature_set: str | None = None, verbose: bool = True) -> Verification:
    """Verify, and move or copy whatever is damaged to `_damaged/`. Returns all that was found."""
    root = store_root(location)
    found = _proven(root, feature_set, verbose)
    if not found.damage:
        return found
    with durable.writing_to(root), lease(root, feature_set or tables.SLIDES_TABLE, 0):
        manifests = [damage for damage in found.damage if damage.is_manifest]
        if manifests:
            recover_versions(root, manifests)
            found = _proven(root, feature_set, verbose)
        for file in {damage.file for damage in found.damage if damage.file}:
            with suppress(FileNotFoundError):
                files_of(root).copy(file, f"{DAMAGED_FOLDER}/{file}")
        by_table: dict[str, list[Damage]] = {}
        for damage in found.damage:
            by_table.setdefault(damage.table, []).append(damage)
        for name in by_table.keys() & {*tables.RECORD_TABLES}:
            _drop_records(root, name, by_table[name])
        migrate(root)
        if tables.FACTS_TABLE in by_table:
            store_implied_statements(root)
        sets = tables.find_sets(root)
        for name in [feature_set] if feature_set else sets:
            _set_slides_aside(root, name, [each for each in by_table.get(name, []) if not each.is_parted])
            _give_rows_their_records(Snapshot(root, name))
        for name in by_table.keys() - {*sets, *tables.RECORD_TABLES}:
            rows = catalog.read_rows(tables.open_table(root, tables.SLIDES_TABLE), name, ["revision"])
            retire_records(root, name, [row["revision"] for row in rows])
    return replace(found, damage=manifests + found.damage)


def _proven(root: Root, feature_set: str | None, verbose: bool) -> Verification:
    """Damage is acted on only if a second reading finds it again."""

    def places(found: Verification) -> set[tuple[str, str | None, str | None]]:
        return {(damage.table, damage.slide, damage.file) for damage in found.damage}

    first = verify(root, feature_set, verbose)
    if first.damage and places(verify(root, feature_set, verbose)) != places(first):
        raise StoreReadError(
            f"Two readings of {root} disagree, so no slide was set aside. Either its storage is unreliable, "
            "or something is writing to it. Try again."
        )
    return first


def _drop_records(root: Root, name: str, damage: Sequence[Damage]) -> None:
    _drop_fragments(root, name, damage)
    if checksums := [each.checksum for each in damage if each.checksum]:
        tables.open_table(root, name).delete(catalog.is_one_of("record_checksum", checksums))


def _drop_fragments(root: Root, name: str, damage: Sequence[Damage]) -> None:
    if unreadable := sorted({each.fragment for each in damage if each.fragment is not None}):
        operation = lance.LanceOperation.Update(removed_fragment_ids=unreadable)
        durable.commit_operation(root, name, operation, tables.open_table(root, name))


def _set_slides_aside(root: Root, name: str, damage: Sequence[Damage]) -> None:
    """Each is recorded as failed first. That counts once its rows are gone, so a kill loses no slide."""
    if not damage:
        return
    problems = {each.slide: each.problem for each in damage if each.slide}
    rows = catalog.read_rows(tables.open_table(root, tables.SLIDES_TABLE), name)
    if nameless := [each for each in damage if not each.slide]:
        # A compacted file does not say whose rows it held: they are those that no other file has.
        skipped = {each.fragment for each in damage}
        readable = place_slides(tables.open_table(root, name), skipped)
        gone = {row["slide"] for row in rows if row["status"] == "done"} - readable.keys()
        problems = dict.fromkeys(gone, nameless[0].problem) | problems
    before = {row["slide"]: catalog.record_from(row) for row in rows}
    failures = []
    for slide, problem in problems.items():
        failure = SlideRecord(
            slide=slide, feature_set=name, status="failed", reason=f"Set aside as damaged: {problem}."
        )
        if old := before.get(slide):
            failure = replace(failure, path=old.path, fingerprint=old.fingerprint, reader=old.reader)
        failures.append(failure)
    append_records(root, failures)
    _drop_fragments(root, name, damage)
    store = Snapshot(root, name)
    remove_rows(store, problems.keys() & store.placements.keys())
    retire_records(root, name, [row["revision"] for row in rows if row["slide"] in problems])


def _give_rows_their_records(store: Snapshot) -> None:
    """From under another set's name if the table was renamed. Otherwise one that says that it is lost."""
    filed = {row["revision"] for row in catalog.read_rows(store.catalog, store.name, ["revision"])}
    parted = [slide for slide, placement in store.placements.items() if placement.revision not in filed]
    for records in batched(store.pictured_records(parted), _RECORDS_PER_COMMIT):
        append_records(store.location, records)
