"""Finding, opening and creating a store's Lance tables."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Final

import lance
import pyarrow as pa

from ..core.errors import FeatureStoreError, NotFoundError, StoreWriteError, UsageError, nearest_names
from ..core.recipe import FORMAT_VERSION, Recipe
from ..core.schema import FORMAT_KEY, RECIPE_KEY
from .locations import Location, Root, brief, files_of, list_folder, storage_options, store_root

SLIDES_TABLE = "slides"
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
    names = sorted({name[:-6] for name in list_folder(root) if name.endswith(".lance")} - {SLIDES_TABLE})
    return [name for name in names if has_table(root, name) and _has(open_table(root, name), RECIPE_KEY)]


def choose_set(root: Root, name: str | None) -> str:
    if name not in (None, SLIDES_TABLE) and has_table(root, name):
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
    if _has(table, FORMAT_KEY) and (found := int(table.schema.metadata[FORMAT_KEY])) > FORMAT_VERSION:
        raise FeatureStoreError(
            f"{root} has store format {found}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade wsi-featurestore."
        )
    return table


def create_table(root: Root, name: str, schema: pa.Schema) -> None:
    """Create an empty table unless it exists, or another process creates it first."""
    if has_table(root, name):
        return
    from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

    # When two processes create one table, Lance lets the later overwrite it, slides and all. So the first
    # version is made elsewhere, and put in place only if there is none.
    with tempfile.TemporaryDirectory() as scratch:
        lance.write_dataset(
            schema.empty_table(), table_uri(scratch, name), data_storage_version=LANCE_FILE_VERSION
        )
        path = manifests(Path(scratch), name)[1]
        try:
            with suppress(AlreadyExistsError, PreconditionError):
                files_of(root).put(path, Path(scratch, path).read_bytes(), mode="create")
        except (BaseError, OSError) as error:
            raise StoreWriteError(f"Cannot create a store in {root}: {brief(error)}.") from error


def recipe_of(table: lance.LanceDataset) -> Recipe:
    if not _has(table, RECIPE_KEY):
        raise FeatureStoreError(f"{table.uri} is a Lance table but not a feature set. Choose another name.")
    return Recipe.from_dict(json.loads(table.schema.metadata[RECIPE_KEY]))


def _has(table: lance.LanceDataset, key: bytes) -> bool:
    return key in (table.schema.metadata or {})
