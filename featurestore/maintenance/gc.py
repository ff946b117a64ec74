"""Reclaiming the space of old versions and orphaned files."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import lance

from ..core.errors import FeatureStoreError
from ..store import catalog, tables
from ..store.durable import writing_to
from ..store.leases import versions_in_use
from ..store.locations import Location, Root, files_of, list_folder, store_root
from ..store.migration import migrate
from ..store.placement import place_slides
from ..store.recording import retire_records
from ..store.snapshot import PIN_PREFIX, Snapshot
from ..store.statements import MASKS_FOLDER, facts_version, stored_statements
from .verify import unfinished_recoveries

# Thumbnails make records large, so merging stops at this many a file.
_RECORDS_PER_FRAGMENT = 1024


@dataclass
class Collection:
    """`pinned` lists each set's versions that runs rest on. `busy` sets are being written."""

    freed_bytes: int = 0
    versions: int = 0
    orphans: int = 0
    pinned: dict[str, list[int]] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)


def collect_garbage(location: Location, forget_runs: bool = False) -> Collection:
    """Free the space of old versions and orphaned files, as `fs gc` does.

    It keeps the newest version, whatever a writer at work may need and, unless `forget_runs`, the versions
    that runs rest on.
    """
    root = store_root(location)
    names = tables.list_sets(root)
    if unfinished_recoveries(root):
        # The files that it is to take back look like orphans.
        raise FeatureStoreError(f"A repair of {root} has not finished. Run `fs verify --repair` first.")
    with writing_to(root):
        return _collect(root, names, forget_runs)


def _collect(root: Root, names: list[str], forget_runs: bool) -> Collection:
    result = Collection()
    if not versions_in_use(root):
        migrate(root)
    books = [name for name in tables.RECORD_TABLES if tables.has_table(root, name)]
    # Files are listed before leases are read, and leases before manifests. So a listed file's writer
    # either still holds its lease, or has committed.
    listed = {name: _list_files(root, name) for name in names + books}
    masks = list_folder(root, MASKS_FOLDER)
    newest = {name: max(tables.manifests(root, name)) for name in listed}
    rows = catalog.read_rows(tables.open_table(root, tables.SLIDES_TABLE), None, ["feature_set", "revision"])
    replaced = _replaced_records(root)
    in_use = versions_in_use(root)
    result.busy = sorted(in_use.keys() & set(names))

    for name in names:
        store = Snapshot(root, name)
        pins = {
            tag: about["version"]
            for tag, about in store.table.tags.list().items()
            if tag.startswith(PIN_PREFIX)
        }
        for tag in pins if forget_runs else ():
            store.table.tags.delete(tag)
        if pins and not forget_runs:
            result.pinned[name] = sorted(pins.values())
        _drop_versions(store.table, min(newest[name], in_use.get(name, newest[name])), result)
        if name not in in_use:
            _drop_orphans(root, name, listed[name], result)
        if not in_use:
            spare = {row["revision"] for row in rows if row["feature_set"] == name}
            spare -= {record.revision for record in store.records.values()}
            retire_records(root, name, spare)
            replaced |= spare
    if not in_use:
        _forget_records(root, names, replaced)
        _forget_facts(root, masks, result)
        for name in (name for name in tables.RECORD_TABLES if tables.has_table(root, name)):
            table = tables.open_table(root, name)
            table.optimize.compact_files(
                target_rows_per_fragment=_RECORDS_PER_FRAGMENT, materialize_deletions_threshold=0
            )
            _drop_versions(table, table.version, result)
            _drop_orphans(root, name, listed.get(name, []), result)
    return result


def _replaced_records(root: Root, column: str = "revision") -> set[str]:
    if not tables.has_table(root, tables.HISTORY_TABLE):
        return set()
    return set(tables.open_table(root, tables.HISTORY_TABLE).to_table([column])[column].to_pylist())


def _forget_records(root: Root, names: list[str], replaced: set[str]) -> None:
    """A record stays for as long as any version holds its rows."""
    for name in names if replaced else ():
        table = tables.open_table(root, name)
        for each in table.version_refs():
            held = place_slides(table.checkout_version(each["version"]))
            replaced = replaced - {placement.revision for placement in held.values()}
    if replaced and tables.has_table(root, tables.HISTORY_TABLE):
        tables.open_table(root, tables.HISTORY_TABLE).delete(catalog.is_one_of("revision", list(replaced)))


def _forget_facts(root: Root, masks: list[str], result: Collection) -> None:
    """Of slides that were stored once, and that no version now holds."""
    if not (statements := stored_statements(root, facts_version(root))):
        return
    rows = catalog.read_rows(tables.open_table(root, tables.SLIDES_TABLE), None, ["slide"])
    gone = {each.slide for each in statements if each.fingerprint or not each.names_a_file}
    gone -= {row["slide"] for row in rows} | _replaced_records(root, "slide")
    # An ingest that began meanwhile may be bringing one of them back.
    if versions_in_use(root):
        return
    if gone:
        newest = max(each.sequence for each in statements)
        condition = f"{catalog.is_one_of('slide', list(gone))} AND sequence <= {newest}"
        tables.open_table(root, tables.FACTS_TABLE).delete(condition)
    for name in set(masks) - {each.value for each in stored_statements(root, facts_version(root))}:
        _delete(root, f"{MASKS_FOLDER}/{name}", result)


def _list_files(root: Root, name: str) -> list[str]:
    """A table's data files, and the files of its indexes, by their paths within it."""
    data = [f"data/{file}" for file in list_folder(root, f"{name}.lance/data")]
    return data + [
        f"_indices/{index}/{file}"
        for index in list_folder(root, f"{name}.lance/_indices")
        for file in list_folder(root, f"{name}.lance/_indices/{index}") or [""]
    ]


def _drop_versions(table: lance.LanceDataset, first_kept: int, result: Collection) -> None:
    if old := [each["version"] for each in table.version_refs() if each["version"] < first_kept]:
        removed = table.cleanup_old_versions(versions=old, error_if_tagged_old_versions=False)
        result.versions += removed.old_versions
        result.freed_bytes += removed.bytes_removed


def _drop_orphans(root: Root, name: str, listed: list[str], result: Collection) -> None:
    """Lance itself would wait a week before it touched a file that no version names."""
    table = tables.open_table(root, name)
    if table.branches.list():
        return
    tracked = {path for batch in table.tracked_files() for path in batch["path"].unique().to_pylist()}
    for path in set(listed) - tracked:
        if not path.endswith("/"):
            _delete(root, f"{name}.lance/{path}", result)
        if isinstance(root, Path) and path.startswith("_indices/"):
            with suppress(OSError):  # Until its last file has gone.
                (root / f"{name}.lance" / path.rpartition("/")[0]).rmdir()


def _delete(root: Root, path: str, result: Collection) -> None:
    with suppress(FileNotFoundError):
        if isinstance(root, Path):  # obstore does not see its own unfinished files.
            size = (root / path).stat().st_size
            (root / path).unlink()
        else:
            size = files_of(root).head(path)["size"]
            files_of(root).delete(path)
        result.orphans += 1
        result.freed_bytes += size
