"""Reading one version of one feature set."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeVar
from unicodedata import normalize
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from ..core.bags import Bag, Children, Lookup
from ..core.errors import NotFoundError, UsageError, nearest_names
from ..core.facts import Kind, in_force, values_of
from ..core.grid import Keys, as_keys, child_keys, format_levels, z_order
from ..core.identity import Roster
from ..core.patch_filter import PatchFilter
from ..core.schema import (
    IMAGE_COLUMNS,
    LOST_RECORD,
    MEASURE_COLUMNS,
    SLIDES_SCHEMA,
    SlideRecord,
    new_revision,
    patch_batch,
    patch_schema,
)
from ..system.threads import batched
from . import catalog, tables
from .locations import Location, store_root
from .placement import LevelIndex, Placement, index_levels
from .rows import Rows
from .statements import Statements, read_statements
from .statements import facts_version as newest_facts_version

PIN_PREFIX = "run-on-"
_PICTURES_PER_READ = 128

Result = TypeVar("Result")
Region = tuple[float, float, float, float]
_BagFields = tuple[Any, Any, Any, Any, Any, Any]

_OPEN_STORES: "WeakValueDictionary[str, Snapshot]" = WeakValueDictionary()


class Snapshot:
    """A snapshot: later writes do not change it. Safe in threads; pickles as location and version."""

    def __init__(
        self,
        location: Location,
        feature_set: str | None = None,
        version: int | None = None,
        catalog_version: int | None = None,
        patch_filter: PatchFilter | None = None,
        facts_version: int | None = None,
    ) -> None:
        self.patch_filter = patch_filter or PatchFilter()
        self.location = store_root(location)
        self.name = tables.choose_set(self.location, feature_set)
        self.table = tables.open_table(self.location, self.name, version)
        self.recipe = tables.recipe_of(self.table)
        self.catalog = tables.open_or_newest(self.location, tables.SLIDES_TABLE, catalog_version)
        self.facts_version = newest_facts_version(self.location) if facts_version is None else facts_version
        self.rows = Rows(self.table, self.recipe, isinstance(self.location, Path), self.patch_filter)
        self._identity = new_revision()
        _OPEN_STORES[self._identity] = self

    @property
    def version(self) -> int:
        return self.table.version

    @property
    def is_dropped(self) -> bool:
        """Whether this version has been cleaned up since it was opened."""
        return self.version not in tables.manifests(self.location, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        versions = self.version, self.catalog.version
        return _unpickle, (
            type(self),
            self._identity,
            self.location,
            self.name,
            *versions,
            self.patch_filter,
            self.facts_version,
        )

    def __repr__(self) -> str:
        return f"open_store({str(self.location)!r}, {self.name!r}, version={self.version})"

    def filtered(self, min_tissue: float = 0, max_ink: float = 1, min_sharpness: float = 0) -> Self:
        """This snapshot, in which the patches that fail a bound are absent like background.

        The bounds of an earlier call still hold.
        """
        patch_filter = self.patch_filter.joined(PatchFilter(min_tissue, max_ink, min_sharpness))
        if patch_filter == self.patch_filter:
            return self
        if not (self.recipe.weights_sha256 and "ink" in self.rows.columns):
            raise NotFoundError(
                f"The set {self.name!r} has no ink and sharpness to filter on. Ingest the slides."
            )
        versions = self.version, self.catalog.version
        return type(self)(self.location, self.name, *versions, patch_filter, self.facts_version)

    def at_version(self, version: int | None) -> Self:
        """The same set under the same filter, at another version or the newest."""
        return type(self)(self.location, self.name, version, patch_filter=self.patch_filter)

    @property
    def placements(self) -> dict[str, Placement]:
        return self.rows.placements

    @cached_property
    def records(self) -> dict[str, SlideRecord]:
        """What is known of each slide, without its pictures, in order of id."""
        rows = self._from_catalog(lambda table: catalog.read_rows(table, self.name))
        records = catalog.records_in_force(rows, self.placements)
        earlier = {p.revision: slide for slide, p in self.placements.items() if slide not in records}
        for revision, row in self._recorded(list(earlier), catalog.LISTED_COLUMNS).items():
            records[earlier[revision]] = catalog.record_from(row | {"feature_set": self.name})
        for slide, placement in self.placements.items():
            if slide not in records or sum(records[slide].patches) != placement.row_count:
                records[slide] = self._counted(slide, records.get(slide))
        if rule := self.recipe.tissue_rule:
            former: dict[str, Any] = {"tissue_rule": rule, "min_tissue": self.recipe.min_tissue}
            records |= {s: replace(r, **former) for s, r in records.items() if r.mpp and not r.tissue_rule}
        for slide in records.keys() & self.statements.keys():
            if patient := self._facts_of(records[slide]).get("patient"):
                records[slide] = replace(records[slide], patient=patient)
        return dict(sorted(records.items()))

    @cached_property
    def statements(self) -> Statements:
        """All that users have said of the store's slides."""
        return self._from_catalog(lambda table: read_statements(self.location, table, self.facts_version))

    @cached_property
    def facts(self) -> dict[str, dict[Kind, str]]:
        """What users have said of each of this set's slides."""
        return {slide: self._facts_of(record) for slide, record in self.records.items()}

    @cached_property
    def patients(self) -> dict[str, str]:
        """The patient of each slide that a slide table gave one, for this set or another."""
        return {slide: record.patient for slide, record in self.records.items() if record.patient}

    @cached_property
    def excluded(self) -> dict[str, str]:
        """The slides that are kept out of training, with the reason given for each."""
        return {slide: facts["exclusion"] for slide, facts in self.facts.items() if "exclusion" in facts}

    @cached_property
    def roster(self) -> Roster:
        paths = {slide: path for slide, record in self.records.items() if (path := record.slide_path)}
        return Roster(self.records, self.patients, paths)

    def slides(self) -> pa.Table:
        """One row a slide: `slide`, `status` (done, empty or failed), `reason`, levels, scale and more."""
        rows = pa.Table.from_pylist(list(map(vars, self.records.values())), SLIDES_SCHEMA)
        reasons = pa.array(map(self.excluded.get, self.records), pa.string())
        return rows.select(catalog.LISTED_COLUMNS).append_column("excluded", reasons)

    def patch_counts(self) -> dict[float, int]:
        """The patches stored at each level, over all slides and whatever the filter."""
        counts: Counter[float] = Counter()
        for record in self.records.values():
            counts.update(record.patches_by_level)
        return dict(sorted(counts.items()))

    def record(self, slide: str) -> SlideRecord:
        """A slide's row of `slides`, with its JPEG `thumbnail` and PNG `mask`."""
        return next(self.pictured_records([slide]))

    def pictured_records(self, slides: Iterable[str]) -> Iterator[SlideRecord]:
        """`record` for many slides, read in batches."""
        for batch in batched(map(self._id, slides), _PICTURES_PER_READ):
            if unknown := [slide for slide in batch if slide not in self.records]:
                raise self._no_such_slide(unknown[0])
            records = [self.records[slide] for slide in batch]
            images = self._recorded([record.revision for record in records], list(IMAGE_COLUMNS))
            yield from (replace(record, **images.get(record.revision, {})) for record in records)

    def slide_named(self, name: str) -> str:
        """The id of the slide with this id or file name."""
        if name in self.placements:
            return name
        found = self.roster.slides_named([name])[name]
        return found[0] if len(found) == 1 else name

    def magnifications(self, slide: str) -> list[float]:
        """The levels that a slide has, coarsest first."""
        return list(self._index(slide))

    def footprint_px(self, slide: str, magnification: float | None = None) -> float:
        """The width of one patch in level-0 pixels."""
        self._level(slide, magnification := self._level_meant(slide, magnification))
        record = self.records[self._id(slide)]
        if record.base_footprint_px is None:
            raise NotFoundError(f"The set {self.name!r} does not record how large {slide}'s patches are.")
        base = self.recipe.base_magnification or max(record.magnifications)
        return record.base_footprint_px * base / magnification if magnification else record.base_footprint_px

    def extent_px(self, slide: str, magnification: float | None = None) -> NDArray[np.float64]:
        """The width and height of one patch in level-0 pixels. They differ where the scan's scales do."""
        width_px = self.footprint_px(slide, magnification)
        return np.array([width_px, width_px * self.records[self._id(slide)].aspect])

    def keys(self, slide: str, magnification: float | None = None) -> Keys:
        """The (u, v) of every patch of a level, in Z-order, without reading features."""
        return self._level(slide, magnification).uvxy[:, :2].astype(np.int64)

    def corners_px(self, slide: str, magnification: float, uv: ArrayLike) -> NDArray[np.int64]:
        """The level-0 (x, y) of these stored patches, without reading features."""
        level, keys = self._level(slide, magnification), as_keys(uv)
        places = level.codes.searchsorted(codes := z_order(keys))
        if not (found := level.codes.take(places, mode="clip") == codes).all():
            raise _no_such_patch(slide, magnification, keys[~found][0], level)
        return level.uvxy[places, 2:].astype(np.int64)

    def read(
        self,
        slide: str,
        magnification: float | None = None,
        uv: ArrayLike | None = None,
        region: Region | None = None,
        view: int = 0,
    ) -> Bag:
        """A whole level in Z-order, the keys `uv` in the order asked, or the patches that overlap `region`.

        A region is (x, y, width, height) in level-0 pixels. The level is optional if the slide has one.
        Views from 1 up are augmented.
        """
        magnification = self._level_meant(slide, magnification)
        if uv is not None:
            if region is not None:
                raise UsageError("Give uv or region, not both.")
            return Bag(*_bag_fields(self.lookup([(slide, uv)], magnification, view=view)))
        level = self._level(slide, magnification)
        chosen = slice(None) if region is None else self._overlapping(slide, magnification, region)
        return Bag(*self._gather([(slide, level, chosen)], view))

    def read_table(
        self, slide: str, magnifications: Iterable[float] | None = None, region: Region | None = None
    ) -> pa.Table:
        """Like `read`, for several levels (by default all) and as one Arrow table."""
        batches = []
        for level in sorted(set(magnifications or self.magnifications(slide))):
            bag = self.read(slide, level, region=region)
            levels = np.full(len(bag), level, float)
            measures = np.column_stack([bag.tissue, bag.ink, bag.sharpness])
            batches.append(patch_batch(self.recipe.plain, levels, bag.uv, bag.xy, bag.features, measures))
        rows = pa.Table.from_batches(batches, patch_schema(self.recipe.plain))
        rows = rows.replace_schema_metadata(self.table.schema.metadata)
        return rows.add_column(0, "slide", pa.repeat(self._id(slide), len(rows)))

    def children(self, slide: str, magnification: float, uv: ArrayLike) -> Children:
        """The patches at twice the magnification that lie under `uv`, parent by parent."""
        self._level(slide, magnification)
        found = self.lookup([(slide, child_keys(as_keys(uv)))], 2 * magnification, missing="skip")
        return Children(*_bag_fields(found), found.asked // 4)

    def lookup(
        self,
        requests: Sequence[tuple[str, ArrayLike]],
        magnification: float | None = None,
        missing: Literal["error", "skip"] = "error",
        view: int | Sequence[int] = 0,
    ) -> Lookup:
        """The keys of many slides at once, in the order asked.

        A request is (slide, uv). `view` is one number, or one for each request.
        """
        if not requests or missing not in ("error", "skip"):
            raise UsageError("A look-up takes at least one (slide, uv), and missing='error' or 'skip'.")
        magnification = self._level_meant(requests[0][0], magnification)
        keys = [as_keys(uv) for _, uv in requests]
        codes = z_order(np.concatenate(keys))
        present = np.empty(len(codes), bool)
        parts, start = [], 0
        for (slide, _), uv in zip(requests, keys, strict=True):
            level = self._level(slide, magnification)
            wanted = codes[start : start + len(uv)]
            places = level.codes.searchsorted(wanted)
            found = level.codes.take(places, mode="clip") == wanted
            if missing == "error" and not found.all():
                raise _no_such_patch(slide, magnification, uv[~found][0], level)
            present[start : start + len(uv)] = found
            parts.append((slide, level, places[found]))
            start += len(uv)
        request = np.repeat(np.arange(len(keys)), [len(uv) for uv in keys])
        return Lookup(*self._gather(parts, view), request[present], np.flatnonzero(present))

    def scan(
        self,
        slides: Iterable[str] | None = None,
        magnification: float | None = None,
        columns: list[str] | None = None,
    ) -> pa.RecordBatchReader:
        """Stream rows as Arrow batches, slide by slide, in bounded memory."""
        chosen = sorted(self.placements) if slides is None else list(map(self._id, slides))
        extents = [extent for slide in chosen for extent in self._placement(slide).extents]
        stored = self.table.schema
        names = columns or stored.names
        if unknown := set(names) - set(stored.names):
            raise NotFoundError(f"No column {unknown.pop()!r}. There are {', '.join(stored.names)}.")
        if magnification is not None and chosen:
            levels = {level for slide in chosen for level in self.records[slide].magnifications}
            if magnification not in levels:
                raise _no_such_level("The selection", magnification, sorted(levels))

        measures = () if self.patch_filter == PatchFilter() else MEASURE_COLUMNS

        def batches() -> Iterator[pa.RecordBatch]:
            for extent in extents:
                for batch in extent.read(list({*names, "magnification", *measures})).to_batches():
                    if measures:
                        values = (batch[name].to_numpy(zero_copy_only=False) for name in measures)
                        batch = batch.filter(self.patch_filter.keeps(*values))
                    if magnification is not None:
                        batch = batch.filter(pc.equal(batch["magnification"], float(magnification)))
                    if len(batch):
                        yield batch.select(names)

        schema = pa.schema(map(stored.field, names), stored.metadata)
        return pa.RecordBatchReader.from_batches(schema, batches())

    def patch_at(self, slide: str, magnification: float, x: float, y: float) -> tuple[str, float, int, int]:
        """The key of the patch that holds a point in level-0 pixels."""
        keys = self.keys(slide, magnification)[self._overlapping(slide, magnification, (x, y, 1e-3, 1e-3))]
        if not len(keys):
            raise NotFoundError(
                f"{slide} has no patch at ({x:g}, {y:g}) at {magnification:g}×: background is not stored."
            )
        return slide, magnification, int(keys[0, 0]), int(keys[0, 1])

    def pin(self) -> bool:
        """Keep this version from `fs gc`. False where the store is read-only."""
        tag = f"{PIN_PREFIX}{self.version}"
        with suppress(OSError, ValueError):
            self.table.tags.create(tag, self.version)
        return tag in self.table.tags.list()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep this version from `fs gc` during the block, if the store can be written."""
        from .leases import lease_if_writable

        with lease_if_writable(self.location, self.name, self.version):
            yield

    def _id(self, slide: str) -> str:
        """macOS saves an accent as a character of its own, and keyboards do not."""
        if slide in self.placements or slide in self.records:
            return slide
        return self._by_composed_id.get(normalize("NFC", str(slide)), slide)

    @cached_property
    def _by_composed_id(self) -> dict[str, str]:
        return {normalize("NFC", slide): slide for slide in self.records}

    def _facts_of(self, record: SlideRecord) -> dict[Kind, str]:
        if not (said := self.statements.get(record.slide)):
            return {}
        return values_of(in_force(said, record.fingerprint, record.slide_path, record.size_bytes), record)

    def _counted(self, slide: str, record: SlideRecord | None) -> SlideRecord:
        """For rows that another tool has changed, or whose record is lost: only what the rows show."""
        placement = self.placements[slide]
        with self.rows.reading():
            levels = index_levels(placement, self.rows.columns, PatchFilter())
        record = record or SlideRecord(
            slide=slide, feature_set=self.name, status="done", reason=LOST_RECORD, revision=placement.revision
        )
        written = placement.extents[0].fragment.metadata.metadata.get("checksum")
        return replace(
            record,
            magnifications=list(levels),
            patches=[len(level.rows) for level in levels.values()],
            grid_shapes=record.grid_shapes if record.magnifications == list(levels) else [],
            first_checksum=written if placement.is_as_written else f"{record.revision}-{placement.row_count}",
        )

    def _recorded(self, revisions: list[str], columns: list[str]) -> dict[str, dict[str, Any]]:
        return self._from_catalog(
            lambda table: catalog.rows_by_revision(self.location, table, revisions, columns)
        )

    def _from_catalog(self, read: Callable[[Any], Result]) -> Result:
        with suppress(OSError, pa.ArrowInvalid):
            return read(self.catalog)
        with self.rows.reading():  # `fs gc` may have merged its files.
            return read(tables.open_table(self.location, tables.SLIDES_TABLE))

    def _gather(self, parts: list[tuple[str, LevelIndex, Any]], view: int | Sequence[int]) -> _BagFields:
        views = [int(view)] * len(parts) if isinstance(view, int | np.integer) else list(view)
        if len(views) != len(parts) or not all(0 <= each <= self.recipe.views for each in views):
            raise NotFoundError(
                f"The set {self.name!r} has views 0 to {self.recipe.views}, not {view}. "
                "`fs ingest --views` makes more."
            )
        features = self.rows.features(
            [(self._id(s), level.rows[at], v) for (s, level, at), v in zip(parts, views, strict=True)]
        )
        uvxy = np.concatenate([level.uvxy[at] for _, level, at in parts], dtype=np.int64)
        tissue, ink, sharpness = np.concatenate([level.measures[at] for _, level, at in parts]).T
        return features, uvxy[:, :2], uvxy[:, 2:], tissue, ink, sharpness

    def _overlapping(self, slide: str, magnification: float, region: Region) -> NDArray[np.bool_]:
        if len(region) != 4 or not min(region[2:]) > 0:
            raise UsageError("A region is x, y, width and height in level-0 pixels, and has an area.")
        corners = self._level(slide, magnification).uvxy[:, 2:]
        ends = corners + np.rint(self.extent_px(slide, magnification))
        return np.asarray(((ends > region[:2]) & (corners < np.add(region[:2], region[2:]))).all(axis=1))

    def _level_meant(self, slide: str, magnification: float | None) -> float:
        """A slide that has one level needs no magnification, which imported features may well lack."""
        if magnification is not None:
            return magnification
        if not (levels := self.magnifications(slide)):
            raise NotFoundError(f"No patch of {slide} passes the filter.")
        if len(levels) > 1:
            raise UsageError(f"Choose one of {slide}'s levels: {format_levels(levels)}.")
        return levels[0]

    def _placement(self, slide: str) -> Placement:
        if slide not in self.placements:
            raise self._no_such_slide(slide)
        return self.placements[slide]

    def _index(self, slide: str) -> dict[float, LevelIndex]:
        self._placement(slide := self._id(slide))
        return self.rows.levels(slide)

    def _level(self, slide: str, magnification: float | None) -> LevelIndex:
        levels, magnification = self._index(slide), self._level_meant(slide, magnification)
        if magnification not in levels:
            raise _no_such_level(slide, magnification, levels)
        return levels[magnification]

    def _no_such_slide(self, slide: str) -> NotFoundError:
        if record := self.records.get(slide):
            return NotFoundError(f"{slide} has no patches. It is {record.status}: {record.reason}")
        nearest = nearest_names(str(slide), self.records)
        return NotFoundError(f"The set {self.name!r} has no slide {slide!r}. Nearest: {nearest}.")


def _unpickle(kind: type[Snapshot], identity: str, *arguments: Any) -> Snapshot:
    """A batch that comes back from a DataLoader worker finds the store it left, with its indexes."""
    if (store := _OPEN_STORES.get(identity)) is None:
        store = _OPEN_STORES[identity] = kind(*arguments)
        store._identity = identity
    return store


def _bag_fields(bag: Bag) -> _BagFields:
    return bag.features, bag.uv, bag.xy, bag.tissue, bag.ink, bag.sharpness


def _no_such_level(owner: str, magnification: float, levels: Iterable[float]) -> NotFoundError:
    return NotFoundError(f"{owner} has no level {magnification:g}×. Its levels: {format_levels(levels)}.")


def _no_such_patch(slide: str, magnification: float, key: Keys, level: LevelIndex) -> NotFoundError:
    stored = level.uvxy[:, :2]
    nearest = stored[np.abs(stored - key).sum(axis=1).argmin()]
    return NotFoundError(
        f"{slide} has no patch {tuple(key.tolist())} at {magnification:g}×: background is not stored. "
        f"The nearest is {tuple(nearest.tolist())}."
    )
