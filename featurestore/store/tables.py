"""Finding, opening and creating a store's Lance tables."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Final

import lance
import pyarrow as pa
import pyarrow.compute as pc

from ..core.errors import FeatureStoreError, NotFoundError, StoreWriteError, UsageError, brief, nearest_names
from ..core.recipe import Recipe
from ..core.schema import FORMAT_KEY, FORMAT_VERSION, RECIPE_KEY
from ..system.files import scratch_folder, writing_at
from .locations import Location, Root, files_of, list_folder, read_file, storage_options, store_root

SLIDES_TABLE = "slides"
# The records of earlier versions, and what users have said of slides. No set's name starts so.
HISTORY_TABLE, FACTS_TABLE = "_history", "_facts"
RECORD_TABLES = (SLIDES_TABLE, HISTORY_TABLE, FACTS_TABLE)
_MANIFESTS_SEARCHED = 5
# 2.0 keeps vectors flat at every width, which `pages` relies on, and scans them faster than 2.1.
LANCE_FILE_VERSION: Final = "2.0"


def table_uri(root: Root, name: str) -> str:
    return f"{root}/{name}.lance"


def manifests(root: Root, name: str) -> dict[int, str]:
    """Each version's file within the store. Lance's names count down from 2**64."""
    folder = f"{name}.lance/_versions"
    matches = (re.fullmatch(r"(\d+)\.manifest", file) for file in list_folder(root, folder))
    return {min(int(m[1]), 2**64 - 1 - int(m[1])): f"{folder}/{m[0]}" for m in matches if m}


def has_table(root: Root, name: str) -> bool:
    """False too where a table's creation was interrupted before its first commit."""
    return bool(manifests(root, name))


def require_store(root: Root) -> None:
    if not has_table(root, SLIDES_TABLE):
        raise NotFoundError(f"There is no store at {root}. Make one with `fs ingest`, or give --store.")


def default_set_name(encoder: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", encoder.rpartition("/")[2])


def check_set_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name) or name.lower() == SLIDES_TABLE:
        raise UsageError(
            f"A set cannot be named {name!r}. Give --name up to 100 letters, digits, dots, dashes and "
            f"underscores, other than {SLIDES_TABLE!r}."
        )


def list_sets(location: Location) -> list[str]:
    """The names of a store's feature sets. Tables that others keep in the same folder are passed over."""
    require_store(root := store_root(location))
    return find_sets(root)


def find_sets(root: Root) -> list[str]:
    """Also those that no longer open."""
    names = {name.removesuffix(".lance") for name in list_folder(root) if name.endswith(".lance")}
    return [name for name in sorted(names - set(RECORD_TABLES)) if _is_a_set(root, name)]


def _is_a_set(root: Root, name: str) -> bool:
    """Judged by its manifests' bytes, since another tool's table may be broken, or too new for our Lance."""
    newest_first = [path for _, path in sorted(manifests(root, name).items(), reverse=True)]
    for path in newest_first[:_MANIFESTS_SEARCHED]:
        with suppress(FileNotFoundError, PermissionError):
            if RECIPE_KEY in read_file(root, path):
                return True
    with suppress(OSError, ValueError):
        recorded = open_lance(root, SLIDES_TABLE).count_rows(pc.field("feature_set") == name)
        return bool(newest_first and recorded)
    return False


def choose_set(root: Root, name: str | None) -> str:
    if name is not None and name not in RECORD_TABLES and has_table(root, name):
        return name
    names = list_sets(root)
    if name is not None or not names:
        raise NotFoundError(
            f"{root} has no feature set{f' {name!r}' if name else ''}. "
            f"Its sets: {nearest_names(name or '', names, count=20)}."
        )
    if len(names) > 1:
        raise UsageError(f"{root} has several feature sets. Choose one with --set: {', '.join(names)}.")
    return names[0]


def open_lance(root: Root, name: str, version: int | None = None) -> lance.LanceDataset:
    return lance.dataset(table_uri(root, name), version=version, storage_options=storage_options(root))


def open_table(root: Root, name: str, version: int | None = None) -> lance.LanceDataset:
    try:
        table = open_lance(root, name, version)
    except (OSError, ValueError) as error:
        if version is not None and version not in manifests(root, name):
            raise NotFoundError(
                f"{table_uri(root, name)} has no version {version}, or `fs gc` has dropped it."
            ) from None
        raise FeatureStoreError(
            f"Cannot open {table_uri(root, name)} ({brief(error)}). Run `fs verify --repair`."
        ) from error
    if (found := format_of(table)) > FORMAT_VERSION:
        raise FeatureStoreError(
            f"{root} has store format {found}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade wsi-featurestore."
        )
    return table


def open_or_newest(root: Root, name: str, version: int | None) -> lance.LanceDataset:
    """For the tables of records, whose later versions serve as well once `fs gc` has dropped this one."""
    try:
        return open_table(root, name, version)
    except NotFoundError:
        return open_table(root, name)


def format_of(table: lance.LanceDataset) -> int:
    return int(metadata_of(table, FORMAT_KEY) or 0)


def metadata_of(table: lance.LanceDataset, key: bytes) -> str | None:
    value: bytes | None = (table.schema.metadata or {}).get(key)
    return None if value is None else value.decode()


def create_table(root: Root, name: str, schema: pa.Schema) -> None:
    """Create an empty table unless it exists, or another process creates it first."""
    if has_table(root, name):
        return
    from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

    # When two processes create one table, Lance lets the later overwrite it, slides and all. So the first
    # version is made elsewhere, and put in place only if there is none.
    with scratch_folder() as scratch:
        with writing_at(scratch):
            uri = table_uri(scratch, name)
            lance.write_dataset(schema.empty_table(), uri, data_storage_version=LANCE_FILE_VERSION)
        path = manifests(scratch, name)[1]
        try:
            with suppress(AlreadyExistsError, PreconditionError):
                files_of(root).put(path, Path(scratch, path).read_bytes(), mode="create")
        except (BaseError, OSError) as error:
            raise StoreWriteError(f"Cannot create a store in {root}: {brief(error)}.") from error


def recipe_of(table: lance.LanceDataset) -> Recipe:
    if (text := metadata_of(table, RECIPE_KEY)) is None:
        raise FeatureStoreError(f"{table.uri} is a Lance table but not a feature set. Choose another name.")
    return Recipe.from_dict(json.loads(text))
