"""Reading one version of one feature set."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from ..core.bags import Bag, Children, Lookup, PatchFilter
from ..core.errors import NotFoundError, UsageError, nearest_names
from ..core.grid import Keys, as_keys, child_keys, format_levels, z_order
from ..core.identity import slide_id
from ..core.schema import MEASURE_COLUMNS, SLIDES_SCHEMA, SlideRecord, new_revision, patch_batch, patch_schema
from ..system.threads import batched
from . import catalog, tables
from .locations import Location, store_root
from .placement import LevelIndex, Placement
from .rows import Rows

PIN_PREFIX = "run-on-"
_PICTURES_PER_READ = 128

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
    ) -> None:
        self.patch_filter = patch_filter or PatchFilter()
        self.location = store_root(location)
        self.name = tables.choose_set(self.location, feature_set)
        self.table = tables.open_table(self.location, self.name, version)
        self.recipe = tables.recipe_of(self.table)
        try:
            self.catalog = tables.open_table(self.location, tables.SLIDES_TABLE, catalog_version)
        except NotFoundError:  # Records name their revision, so a later `slides` serves as well.
            self.catalog = tables.open_table(self.location, tables.SLIDES_TABLE)
        self.rows = Rows(self.table, self.recipe, isinstance(self.location, Path), self.patch_filter)
        self._identity = new_revision()
        _OPEN_STORES[self._identity] = self

    @property
    def version(self) -> int:
        return self.table.version

    def __reduce__(self) -> tuple[Any, ...]:
        versions = self.version, self.catalog.version
        return _unpickle, (type(self), self._identity, self.location, self.name, *versions, self.patch_filter)

    def __repr__(self) -> str:
        return f"open_store({str(self.location)!r}, {self.name!r}, version={self.version})"

    def filtered(self, min_tissue: float = 0, max_ink: float = 1, min_sharpness: float = 0) -> Self:
        """This snapshot, in which the patches that fail a bound are absent like background."""
        patch_filter = PatchFilter(min_tissue, max_ink, min_sharpness)
        if patch_filter == self.patch_filter:
            return self
        if patch_filter != PatchFilter() and not (self.recipe.tissue_rule and "ink" in self.rows.columns):
            raise NotFoundError(
                f"The set {self.name!r} has no ink and sharpness to filter on. Ingest the slides."
            )
        return type(self)(self.location, self.name, self.version, self.catalog.version, patch_filter)

    @property
    def placements(self) -> dict[str, Placement]:
        return self.rows.placements

    @cached_property
    def records(self) -> dict[str, SlideRecord]:
        """What is known of each slide, without its pictures, in order of id."""
        records = catalog.records_in_force(self._from_catalog(catalog.read_facts, self.name), self.placements)
        # An earlier version can hold rows whose record has since been replaced.
        for slide in self.placements.keys() - records.keys():
            levels = self._index(slide)
            records[slide] = SlideRecord(
                slide=slide,
                feature_set=self.name,
                status="done",
                magnifications=list(levels),
                patches=[len(level.rows) for level in levels.values()],
                revision=self.placements[slide].revision,
            )
        return dict(sorted(records.items()))

    @cached_property
    def patients(self) -> dict[str, str]:
        """The patient of each slide that a slide table gave one."""
        return {slide: record.patient for slide, record in self.records.items() if record.patient}

    def slides(self) -> pa.Table:
        """One row a slide: `slide`, `status` (done, empty or failed), `reason`, levels, scale and more."""
        rows = pa.Table.from_pylist(list(map(vars, self.records.values())), SLIDES_SCHEMA)
        return rows.select(catalog.FACT_COLUMNS)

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
        for batch in batched(slides, _PICTURES_PER_READ):
            if unknown := [slide for slide in batch if slide not in self.records]:
                raise self._no_such_slide(unknown[0])
            records = [self.records[slide] for slide in batch]
            images = self._from_catalog(catalog.read_images, [record.revision for record in records])
            yield from (replace(record, **images.get(record.revision, {})) for record in records)

    def slide_named(self, name: str) -> str:
        """The id of the slide with this id or file name."""
        return name if name in self.records else slide_id(Path(name).name)

    def magnifications(self, slide: str) -> list[float]:
        return list(self._index(slide))

    def footprint_px(self, slide: str, magnification: float) -> float:
        """The width of one patch in level-0 pixels."""
        self._level(slide, magnification)
        base_px, base = self.records[slide].base_footprint_px, self.recipe.base_magnification
        if base_px is None:
            raise NotFoundError(f"The set {self.name!r} does not record how large {slide}'s patches are.")
        return base_px * base / magnification if base else base_px

    def extent_px(self, slide: str, magnification: float) -> NDArray[np.float64]:
        """The width and height of one patch in level-0 pixels. They differ where the scan's scales do."""
        width_px = self.footprint_px(slide, magnification)
        return np.array([width_px, width_px * self.records[slide].aspect])

    def keys(self, slide: str, magnification: float) -> Keys:
        """The (u, v) of every patch of a level, in Z-order, without reading features."""
        return self._level(slide, magnification).uvxy[:, :2].astype(np.int64)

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
        if magnification is None:
            if not self.magnifications(slide):
                raise NotFoundError(f"No patch of {slide} passes the filter.")
            magnification, *others = self.magnifications(slide)
            if others:
                raise UsageError(
                    f"Choose one of {slide}'s levels: {format_levels([magnification, *others])}."
                )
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
        return rows.add_column(0, "slide", pa.repeat(slide, len(rows)))

    def children(self, slide: str, magnification: float, uv: ArrayLike) -> Children:
        """The patches at twice the magnification that lie under `uv`, parent by parent."""
        self._level(slide, magnification)
        found = self.lookup([(slide, child_keys(as_keys(uv)))], 2 * magnification, missing="skip")
        return Children(*_bag_fields(found), found.asked // 4)

    def lookup(
        self,
        requests: Sequence[tuple[str, ArrayLike]],
        magnification: float,
        missing: Literal["error", "skip"] = "error",
        view: int | Sequence[int] = 0,
    ) -> Lookup:
        """The keys of many slides at once, in the order asked.

        A request is (slide, uv). `view` is one number, or one for each request.
        """
        if not requests or missing not in ("error", "skip"):
            raise UsageError("A look-up takes at least one (slide, uv), and missing='error' or 'skip'.")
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
        chosen = sorted(self.placements) if slides is None else list(slides)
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

    def _from_catalog(self, read: Callable[[Any, Any], Any], key: object) -> Any:
        with suppress(OSError, pa.ArrowInvalid):
            return read(self.catalog, key)
        with self.rows.reading():  # `fs gc` may have merged its files.
            return read(tables.open_table(self.location, tables.SLIDES_TABLE), key)

    def _gather(self, parts: list[tuple[str, LevelIndex, Any]], view: int | Sequence[int]) -> _BagFields:
        views = [int(view)] * len(parts) if isinstance(view, int | np.integer) else list(view)
        if len(views) != len(parts) or not all(0 <= each <= self.recipe.views for each in views):
            raise NotFoundError(
                f"The set {self.name!r} has views 0 to {self.recipe.views}, not {view}. "
                "`fs ingest --views` makes more."
            )
        features = self.rows.features(
            [(s, level.rows[at], v) for (s, level, at), v in zip(parts, views, strict=True)]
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

    def _placement(self, slide: str) -> Placement:
        if slide not in self.placements:
            raise self._no_such_slide(slide)
        return self.placements[slide]

    def _index(self, slide: str) -> dict[float, LevelIndex]:
        self._placement(slide)
        return self.rows.levels(slide)

    def _level(self, slide: str, magnification: float) -> LevelIndex:
        levels = self._index(slide)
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
