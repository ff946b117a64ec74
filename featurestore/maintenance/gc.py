"""Reclaiming the space of old versions and orphaned files."""

from contextlib import suppress
from dataclasses import dataclass, field

import lance

from ..store import catalog, tables
from ..store.leases import versions_in_use
from ..store.locations import Location, Root, files_of, list_folder, store_root
from ..store.snapshot import PIN_PREFIX, Snapshot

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
    """Keeps the newest version, those that runs rest on, and whatever a writer at work may need."""
    root, result = store_root(location), Collection()
    names = tables.list_sets(root)
    # Files are listed before leases are read, and leases before manifests. So a listed file's writer
    # either still holds its lease, or has committed.
    listed = {name: list_folder(root, f"{name}.lance/data") for name in [*names, tables.SLIDES_TABLE]}
    newest = {name: max(tables.manifests(root, name)) for name in listed}
    facts = {name: catalog.read_facts(Snapshot(root, name).catalog, name).to_pylist() for name in names}
    in_use = versions_in_use(root)
    result.busy = sorted(in_use)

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
            in_force = {record.revision for record in store.records.values()}
            catalog.delete_revisions(store.catalog, {row["revision"] for row in facts[name]} - in_force)
    if not in_use:
        table = tables.open_table(root, tables.SLIDES_TABLE)
        table.optimize.compact_files(
            target_rows_per_fragment=_RECORDS_PER_FRAGMENT, materialize_deletions_threshold=0
        )
        _drop_versions(table, table.version, result)
        _drop_orphans(root, tables.SLIDES_TABLE, listed[tables.SLIDES_TABLE], result)
    return result


def _drop_versions(table: lance.LanceDataset, first_kept: int, result: Collection) -> None:
    if old := [each["version"] for each in table.version_refs() if each["version"] < first_kept]:
        removed = table.cleanup_old_versions(versions=old, error_if_tagged_old_versions=False)
        result.versions += removed.old_versions
        result.freed_bytes += removed.bytes_removed


def _drop_orphans(root: Root, name: str, listed: list[str], result: Collection) -> None:
    """Lance itself would wait a week before it touched a file that no version names."""
    table, files = tables.open_table(root, name), files_of(root)
    if table.branches.list():
        return
    tracked = {
        path.rpartition("/")[2]
        for batch in table.tracked_files()
        for path in batch["path"].unique().to_pylist()
    }
    for file in set(listed) - tracked:
        with suppress(FileNotFoundError):
            path = f"{name}.lance/data/{file}"
            size = files.head(path)["size"]
            files.delete(path)
            result.orphans += 1
            result.freed_bytes += size
