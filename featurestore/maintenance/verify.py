"""Reading every row of a store, and naming what is damaged."""

import errno
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import LanceFragment

from ..core.checksums import RowsChecksum, record_checksum
from ..core.errors import FeatureStoreError, NotFoundError, StoreReadError, brief
from ..core.grid import octaves, z_order
from ..core.schema import LOST_RECORD, UNFINISHED_KEY, feature_matrix
from ..store import tables
from ..store.locations import Location, Root, file_checksum, list_folder, store_root
from ..store.placement import slide_runs
from ..system.progress import progress_bar

# A system's error other than "no such file", a failed request to a server, and a table too new for our Lance.
_NOT_DAMAGE = re.compile(r"os error (?!2\))|Os \{\s*code: (?!2,)|Generic S3|[Pp]lease upgrade")
DAMAGED_FOLDER = "_damaged"
# Of a file in that folder, which is there from setting a table's manifest aside until its rows are back.
RECOVERING_SUFFIX = ".recovering"
_TABLE_IS_GONE = "the store has records of this set, but its table is gone or was renamed"


class DamagedError(FeatureStoreError):
    """A file is absent, or its bytes were read and are wrong."""


@dataclass(frozen=True)
class Damage:
    """`file` lies within the store. A `fragment` is given where the whole of it is unreadable.

    `checksum` picks out a wrong record. `is_parted` marks sound rows and records that have been parted.
    """

    table: str
    problem: str
    slide: str | None = None
    file: str | None = None
    fragment: int | None = None
    checksum: str | None = None
    is_parted: bool = False

    @property
    def is_manifest(self) -> bool:
        return bool(self.file and self.file.endswith((".manifest", RECOVERING_SUFFIX)))


@dataclass
class Verification:
    slides: int = 0
    rows: int = 0
    damage: list[Damage] = field(default_factory=list)


class SlideRows:
    """What has been read of one slide."""

    def __init__(self) -> None:
        self.checksum, self.is_finite = RowsChecksum(), True
        self.revisions: set[str] = set()
        self.codes: dict[float, list[np.ndarray]] = defaultdict(list)

    def add(self, batch: pa.RecordBatch) -> None:
        self.checksum.update(batch)
        self.is_finite &= bool(np.isfinite(feature_matrix(batch)).all())
        self.revisions.update(batch["revision"].unique().to_pylist())
        levels, codes = batch["magnification"].to_numpy(), z_order(np.column_stack([batch["u"], batch["v"]]))
        for level in np.unique(levels).tolist():
            self.codes[level].append(codes[levels == level])

    def problem(self, record: dict[str, Any] | None, is_nested: bool) -> str | None:
        codes = {level: np.concatenate(parts) for level, parts in sorted(self.codes.items())}
        if not self.is_finite:
            return "some features are not finite"
        if len(self.revisions) > 1 or any(len(np.unique(own)) < len(own) for own in codes.values()):
            return "some keys are stored twice"
        if record and dict(zip(record["magnifications"], record["patches"], strict=True)) != {
            m: len(c) for m, c in codes.items()
        }:
            return "it does not have the rows that were written"
        if record and record["checksum"] and record["checksum"] != self.checksum.hexdigest():
            return "its checksum is wrong"
        for level, u, v in (record or {}).get("lost_patches") or ():
            if level in codes:
                codes[level] = np.append(codes[level], z_order(np.array([[u, v]])))
        for coarse, fine in pairwise(codes if is_nested else ()):
            if coarse <= 0 or not np.array_equal(
                np.unique(codes[fine] >> 2 * octaves(coarse, fine)), np.sort(codes[coarse])
            ):
                return f"its patches at {fine:g}× do not nest in those at {coarse:g}×"
        return None


def verify(location: Location, feature_set: str | None = None, verbose: bool = True) -> Verification:
    """Check keys, nesting, finiteness and checksums. Nothing is changed."""
    root, result = store_root(location), Verification()
    tables.require_store(root)
    every_set = tables.find_sets(root)
    chosen = [feature_set] if feature_set in every_set else every_set
    if feature_set and feature_set not in every_set and not unfinished_recoveries(root):
        raise NotFoundError(f"{root} has no feature set {feature_set!r}. Its sets: {', '.join(every_set)}.")
    result.damage = unfinished_recoveries(root)
    for name in (*tables.RECORD_TABLES, *chosen):
        result.damage += _unreadable_manifests(root, name)
    if result.damage:
        return result
    # The sets are opened first, so that the records of an ingest under way are there for their rows.
    sets = {name: tables.open_table(root, name) for name in chosen}
    current = _read_rows(root, tables.SLIDES_TABLE, result)
    replaced = _read_rows(root, tables.HISTORY_TABLE, result)
    _read_rows(root, tables.FACTS_TABLE, result)
    for name, table in sets.items():
        records = {row["revision"]: row for row in replaced + current if row["feature_set"] == name}
        _check_set(root, name, table, records, result, verbose)
    for name in sorted({row["feature_set"] for row in current} - {*tables.find_sets(root)}):
        if not feature_set:
            result.damage.append(Damage(name, _TABLE_IS_GONE, is_parted=True))
    return result


def unfinished_recoveries(root: Root) -> list[Damage]:
    return [
        Damage(
            name.removesuffix(RECOVERING_SUFFIX),
            "its repair was interrupted",
            file=f"{DAMAGED_FOLDER}/{name}",
        )
        for name in list_folder(root, DAMAGED_FOLDER)
        if name.endswith(RECOVERING_SUFFIX)
    ]


@contextmanager
def reading_damaged() -> Iterator[None]:
    """Damaged bytes make Lance raise any kind of error, or panic, which is not even an Exception."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, StoreReadError):
        raise
    except BaseException as error:
        if _says_nothing_of_the_bytes(error):
            raise StoreReadError(
                f"The store cannot be read just now ({brief(error) or 'out of memory'}). That proves no "
                "damage, so no slide was set aside. Try again."
            ) from error
        raise DamagedError(brief(error)) from error


def _says_nothing_of_the_bytes(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
        return True
    is_passing = isinstance(error, MemoryError | PermissionError | TimeoutError | ConnectionError)
    return is_passing or bool(_NOT_DAMAGE.search(str(error)))


def _unreadable_manifests(root: Root, name: str) -> Iterator[Damage]:
    """From the newest back to the first that opens."""
    for version, path in sorted(tables.manifests(root, name).items(), reverse=True):
        try:
            with reading_damaged():
                tables.open_lance(root, name, version).get_fragments()
            return
        except DamagedError as error:
            yield Damage(name, f"version {version} is unreadable ({error})", file=path)


def _read_rows(root: Root, name: str, result: Verification) -> list[dict[str, Any]]:
    """The sound rows of one of the tables of records, without their pictures."""
    rows = []
    for fragment in tables.open_table(root, name).get_fragments() if tables.has_table(root, name) else ():
        try:
            with reading_damaged():
                _check_bytes(root, name, fragment)
                for batch in fragment.to_batches(batch_size=64):
                    batch.validate(full=True)
                    for row in batch.to_pylist():
                        if row["record_checksum"] != record_checksum(row):
                            result.damage.append(_wrong_record(name, row, fragment))
                        else:
                            rows.append(row | {"thumbnail": None, "mask": None})
        except DamagedError as error:
            result.damage.append(_unreadable(name, fragment, error))
    return rows


def _check_set(
    root: Root,
    name: str,
    table: lance.LanceDataset,
    records: dict[str, dict[str, Any]],
    result: Verification,
    verbose: bool,
) -> None:
    if tables.metadata_of(table, UNFINISHED_KEY):
        raise FeatureStoreError(
            f"{root} holds only part of an export. The same `fs export` command finishes it."
        )
    former_rule, fragments = tables.recipe_of(table).tissue_rule, table.get_fragments()
    are_records_sound = not any(each.table == tables.SLIDES_TABLE for each in result.damage)
    judged: set[str] = set()
    pending: dict[str, tuple[SlideRows, str]] = {}

    def judge(slide: str) -> None:
        rows, file = pending.pop(slide)
        record = records.get(min(rows.revisions))
        stated = record or {}
        is_nested = (stated.get("tissue_rule") or former_rule) and record and not stated.get("patch_filter")
        problem = rows.problem(record, bool(is_nested) and stated["reason"] != LOST_RECORD)
        if problem := problem or ("some keys are stored twice" if slide in judged else None):
            result.damage.append(Damage(name, problem, slide, file))
        elif record is None and are_records_sound:
            result.damage.append(Damage(name, "this set has no record of it", slide, is_parted=True))
        judged.add(slide)

    for fragment in progress_bar(f"Verifying {name}", len(fragments), verbose, iterable=fragments):
        stated, touched = fragment.metadata.metadata, set()
        try:
            with reading_damaged():
                _check_bytes(root, name, fragment)
                for batch in fragment.to_batches(batch_size=4096, batch_readahead=2):
                    batch.validate(full=True)
                    for slide, start, count in slide_runs(batch["slide"]):
                        revisions = batch["revision"].unique().to_pylist()
                        if stated and (slide, revisions) != (stated["slide"], [stated["revision"]]):
                            raise DamagedError("its rows name another slide")
                        touched.add(slide)
                        rows, _ = pending.setdefault(slide, (SlideRows(), _file(name, fragment)))
                        rows.add(batch.slice(start, count))
                    result.rows += len(batch)
        except DamagedError as error:
            result.damage.append(_unreadable(name, fragment, error))
            pending = {slide: rows for slide, rows in pending.items() if slide not in touched}
        # Only a compacted table can continue a slide in the next fragment.
        for slide in [slide for slide in pending if stated or slide not in touched]:
            judge(slide)
    for slide in list(pending):
        judge(slide)
    result.slides += len(judged)


def _check_bytes(root: Root, table: str, fragment: LanceFragment) -> None:
    """Files that Lance wrote itself, in compacting, have no such checksum."""
    stated = fragment.metadata.metadata.get("file_checksum")
    if stated and stated != file_checksum(root, _file(table, fragment)):
        raise DamagedError("its checksum is wrong")


def _wrong_record(table: str, row: dict[str, Any], fragment: LanceFragment) -> Damage:
    problem, file = "its record's checksum is wrong", _file(table, fragment)
    return Damage(table, problem, row["slide"], file, checksum=row["record_checksum"])


def _unreadable(table: str, fragment: LanceFragment, error: Exception) -> Damage:
    slide = fragment.metadata.metadata.get("slide")
    return Damage(
        table, f"its data file is unreadable ({error})", slide, _file(table, fragment), fragment.fragment_id
    )


def _file(table: str, fragment: LanceFragment) -> str:
    return f"{table}.lance/data/{fragment.metadata.files[0].path}"
