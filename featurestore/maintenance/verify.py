"""Reading every row of a store, and naming what is damaged."""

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
from ..core.errors import FeatureStoreError
from ..core.grid import octaves, z_order
from ..core.schema import feature_matrix
from ..store import tables
from ..store.locations import Location, Root, brief, file_checksum, list_folder, store_root
from ..store.placement import slide_runs
from ..system.progress import progress_bar


@dataclass(frozen=True)
class Damage:
    """`file` lies within the store. A `fragment` is given where the whole of it is unreadable."""

    table: str
    problem: str
    slide: str | None = None
    file: str | None = None
    fragment: int | None = None
    revision: str | None = None

    @property
    def is_manifest(self) -> bool:
        return bool(self.file and self.file.endswith(".manifest"))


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
        if record and record["checksum"] != self.checksum.hexdigest():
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
    names = [name.removesuffix(".lance") for name in sorted(list_folder(root)) if name.endswith(".lance")]
    result.damage = [damage for name in names for damage in _unreadable_manifests(root, name)]
    if result.damage:
        return result
    chosen = [tables.choose_set(root, feature_set)] if feature_set else tables.list_sets(root)
    # The sets are opened first, so that the records of an ingest under way are there for their rows.
    sets = {name: tables.open_table(root, name) for name in chosen}
    records = _read_records(root, result)
    for name, table in sets.items():
        _check_set(root, name, table, records, result, verbose)
    return result


@contextmanager
def reading_damaged() -> Iterator[None]:
    """Damaged bytes make Lance raise any kind of error, or panic, which is not even an Exception."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise FeatureStoreError(brief(error)) from error


def _unreadable_manifests(root: Root, name: str) -> Iterator[Damage]:
    """From the newest back to the first that opens."""
    for version, path in sorted(tables.manifests(root, name).items(), reverse=True):
        try:
            with reading_damaged():
                tables.open_lance(root, name, version).get_fragments()
            return
        except FeatureStoreError as error:
            yield Damage(name, f"version {version} is unreadable ({error})", file=path)


def _read_records(root: Root, result: Verification) -> dict[str, dict[str, Any]]:
    records = {}
    for fragment in tables.open_table(root, tables.SLIDES_TABLE).get_fragments():
        try:
            with reading_damaged():
                _check_bytes(root, tables.SLIDES_TABLE, fragment)
                for batch in fragment.to_batches(batch_size=64):
                    batch.validate(full=True)
                    for row in batch.to_pylist():
                        if row["record_checksum"] != record_checksum(row):
                            result.damage.append(_wrong_record(row, fragment))
                        else:
                            records[row["revision"]] = row | {"thumbnail": None, "mask": None}
        except FeatureStoreError as error:
            result.damage.append(_unreadable(tables.SLIDES_TABLE, fragment, error))
    return records


def _check_set(
    root: Root,
    name: str,
    table: lance.LanceDataset,
    records: dict[str, dict[str, Any]],
    result: Verification,
    verbose: bool,
) -> None:
    is_nested, fragments = tables.recipe_of(table).tissue_rule is not None, table.get_fragments()
    judged: set[str] = set()
    pending: dict[str, tuple[SlideRows, str]] = {}

    def judge(slide: str) -> None:
        rows, file = pending.pop(slide)
        problem = rows.problem(records.get(min(rows.revisions)), is_nested)
        if problem := problem or ("some keys are stored twice" if slide in judged else None):
            result.damage.append(Damage(name, problem, slide, file))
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
                            raise FeatureStoreError("its rows name another slide")
                        touched.add(slide)
                        rows, _ = pending.setdefault(slide, (SlideRows(), _file(name, fragment)))
                        rows.add(batch.slice(start, count))
                    result.rows += len(batch)
        except FeatureStoreError as error:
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
        raise FeatureStoreError("its checksum is wrong")


def _wrong_record(row: dict[str, Any], fragment: LanceFragment) -> Damage:
    table, problem = tables.SLIDES_TABLE, "its record's checksum is wrong"
    return Damage(table, problem, row["slide"], _file(table, fragment), revision=row["revision"])


def _unreadable(table: str, fragment: LanceFragment, error: Exception) -> Damage:
    slide = fragment.metadata.metadata.get("slide")
    return Damage(
        table, f"its data file is unreadable ({error})", slide, _file(table, fragment), fragment.fragment_id
    )


def _file(table: str, fragment: LanceFragment) -> str:
    return f"{table}.lance/data/{fragment.metadata.files[0].path}"
