"""Finding, opening and creating a store's Lance tables."""

import json
import os
import re
from pathlib import Path
from typing import Final

import pyarrow as pa

from .errors import FeatureStoreError, NotFoundError, UsageError, nearest_names
from .recipe import FORMAT_VERSION, Recipe
from .schema import FORMAT_KEY, RECIPE_KEY

# Lance otherwise logs a warning for ordinary events, such as creating a table.
os.environ.setdefault("LANCE_LOG", "error")

import lance

SLIDES_TABLE = "slides"
# 2.0 keeps vectors flat at every width, which `pages` relies on, and scans them faster than 2.1.
LANCE_FILE_VERSION: Final = "2.0"

Location = str | os.PathLike[str]


def store_folder(location: Location) -> Path:
    if re.match(r"\w[\w+]+:/", os.fspath(location)):
        raise UsageError(f"{location} is a URL. A store must be a folder on a local or mounted disk.")
    return Path(location).expanduser().resolve()


def table_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.lance"


def has_table(folder: Path, name: str) -> bool:
    """False too where a table's creation was interrupted before its first commit."""
    return next((table_path(folder, name) / "_versions").glob("*.manifest"), None) is not None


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
    folder = store_folder(location)
    if not has_table(folder, SLIDES_TABLE):
        raise NotFoundError(f"There is no store at {folder}. Make one with `fs ingest`, or give --store.")
    names = sorted(path.stem for path in folder.glob("*.lance") if path.stem != SLIDES_TABLE)
    return [name for name in names if has_table(folder, name) and _has(open_table(folder, name), RECIPE_KEY)]


def choose_set(folder: Path, name: str | None) -> str:
    if name not in (None, SLIDES_TABLE) and has_table(folder, name):
        return name
    names = list_sets(folder)
    if name is not None or not names:
        raise NotFoundError(
            f"{folder} has no feature set{f' {name!r}' if name else ''}. "
            f"Its sets: {nearest_names(name or '', names, count=20)}."
        )
    if len(names) > 1:
        raise UsageError(f"{folder} has several feature sets. Choose one with --set: {', '.join(names)}.")
    return names[0]


def open_table(folder: Path, name: str, version: int | None = None) -> lance.LanceDataset:
    try:
        table = lance.dataset(table_path(folder, name), version=version)
    except (OSError, ValueError) as error:
        which = "" if version is None else f"version {version} of "
        raise FeatureStoreError(f"Cannot open {which}{table_path(folder, name)}: {error}") from error
    if _has(table, FORMAT_KEY) and (found := int(table.schema.metadata[FORMAT_KEY])) > FORMAT_VERSION:
        raise FeatureStoreError(
            f"{folder} has store format {found}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade wsi-featurestore."
        )
    return table


def create_table(folder: Path, name: str, schema: pa.Schema) -> None:
    """Create an empty table unless it exists, or another process creates it first."""
    if has_table(folder, name):
        return
    try:
        lance.write_dataset(
            schema.empty_table(), table_path(folder, name), data_storage_version=LANCE_FILE_VERSION
        )
    except OSError as error:
        if not has_table(folder, name):
            raise FeatureStoreError(
                f"Cannot create a store in {folder}, which must be a writable folder on a file system "
                f"with hard links: {error}"
            ) from error


def recipe_of(table: lance.LanceDataset) -> Recipe:
    if not _has(table, RECIPE_KEY):
        raise FeatureStoreError(f"{table.uri} is a Lance table but not a feature set. Choose another name.")
    return Recipe.from_dict(json.loads(table.schema.metadata[RECIPE_KEY]))


def _has(table: lance.LanceDataset, key: bytes) -> bool:
    return key in (table.schema.metadata or {})
