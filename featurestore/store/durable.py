"""Lance's writes and commits, made to outlast a power cut."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import lance
import pyarrow as pa
from lance.fragment import FragmentMetadata, LanceFragment
from obstore.exceptions import BaseError as ObjectStoreError

from ..core.errors import StoreWriteError, brief
from ..system.files import is_disk_full, sync
from . import tables
from .locations import Root, file_checksum, files_of, storage_options


@contextmanager
def writing_to(root: Root) -> Iterator[None]:
    try:
        yield
    except (OSError, ObjectStoreError) as error:
        if is_disk_full(error):
            message = f"The disk that holds {root} is full. Free some space; `fs gc` may help."
            raise StoreWriteError(message) from error
        raise StoreWriteError(f"Cannot write to {root}: {brief(error)}.") from error


def append(root: Root, name: str, rows: pa.Table | pa.RecordBatchReader) -> None:
    """To one of the tables of records, which is made or widened as needed."""
    tables.create_table(root, name, rows.schema)
    table = widened(root, name, rows.schema)
    commit_operation(root, name, lance.LanceOperation.Append([write_file(root, name, rows)]), table)


def put_file(root: Root, path: str, data: bytes | Path) -> None:
    files_of(root).put(path, data)
    if isinstance(root, Path):
        sync(root / path)


def widened(root: Root, name: str, schema: pa.Schema) -> lance.LanceDataset:
    table = tables.open_table(root, name)
    if lacking := [column for column in schema if column.name not in table.schema.names]:
        table.add_columns(lacking)
    return table


def set_metadata(root: Root, name: str, values: Mapping[bytes, str | None]) -> None:
    """A value of None removes its key."""
    table = tables.open_table(root, name)
    table.update_schema_metadata({key.decode(): value for key, value in values.items()})
    _sync_manifest(root, name, table.version)


def write_file(root: Root, name: str, rows: pa.Table | pa.RecordBatchReader) -> FragmentMetadata:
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


def commit_operation(
    root: Root, name: str, operation: lance.LanceOperation.BaseOperation, seen: lance.LanceDataset
) -> None:
    if isinstance(root, Path):
        sync(Path(seen.uri, "data"))
    committed = lance.LanceDataset.commit(
        seen, operation, read_version=seen.version, storage_options=storage_options(root)
    )
    _sync_manifest(root, name, committed.version)


def _sync_manifest(root: Root, name: str, version: int) -> None:
    if isinstance(root, Path):
        # Only `fs gc` can have removed it, once there was a newer one.
        with suppress(KeyError, FileNotFoundError):
            sync(manifest := root / tables.manifests(root, name)[version])
            sync(manifest.parent)
