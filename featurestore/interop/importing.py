"""Other tools' features into the store: slide by slide, each atomically, and resumably."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..core.errors import FeatureStoreError, NotFoundError, SlideError, StoreWriteError, UsageError
from ..core.freshness import Action, Offer, next_action
from ..core.grid import base_magnification, check_mpp, format_levels, z_order
from ..core.recipe import Recipe
from ..core.schema import RECIPE_KEY, SlideRecord, feature_matrix, patch_batch
from ..core.wording import for_the_shell
from ..store.durable import set_metadata, writing_to
from ..store.locations import Location, Root, store_root
from ..store.publishing import IngestResult, Publisher
from ..store.snapshot import Snapshot
from ..store.tables import check_set_name, default_set_name, has_table
from ..store.writing import SlideUpdate, create_set, write_fragment
from ..system.progress import describe_skipped, progress_bar, say
from ..system.threads import Threads
from .foreign import ForeignLevel, Hints, distinct_keys
from .formats import FORMATS, Files
from .staging import UNFINISHED_FILE

# Enough to overlap reading with writing and syncing. Each holds one slide.
_THREADS = 4
_ROWS_PER_BATCH = 4096


@dataclass(frozen=True)
class _Source:
    slide: str
    paths: list[Path]

    def new_record(self, feature_set: str) -> SlideRecord:
        """A name that is not UTF-8 is written with escapes, and a file that is gone has no size."""
        statuses = [path.stat() for path in self.paths if path.exists()]
        return SlideRecord(
            slide=_printable(self.slide),
            feature_set=feature_set,
            status="done",
            path=_printable(str(self.paths[0])),
            size_bytes=sum(status.st_size for status in statuses),
            modified_ns=max((status.st_mtime_ns for status in statuses), default=0),
        )


def _printable(text: str) -> str:
    return os.fsencode(text).decode(errors="backslashreplace")


def _offer(record: SlideRecord, hints: Hints, is_same_content: bool | None = None) -> Offer:
    return Offer(
        path=record.path,
        size_bytes=record.size_bytes,
        modified_ns=record.modified_ns,
        is_same_content=is_same_content,
        magnifications=[hints.magnification] if hints.magnification else [],
        mpp=hints.mpp,
    )


def _with_earlier(hints: Hints, stored: SlideRecord | None, record: SlideRecord) -> Hints:
    """What was said at an earlier import holds until something else is said."""
    if stored is None:
        return hints
    is_one_file = stored.path == record.path and len(stored.magnifications) == 1
    earlier_level = stored.magnifications[0] if is_one_file else None
    return replace(hints, mpp=hints.mpp or stored.mpp, magnification=hints.magnification or earlier_level)


def import_features(
    folder: Location,
    file_format: str,
    store: Location = "fs-store",
    *,
    name: str | None = None,
    encoder: str | None = None,
    magnification: float | None = None,
    patch_size_px: int | None = None,
    mpp: float | None = None,
    verbose: bool = True,
) -> IngestResult:
    """Import another tool's feature files, as far as the store still lacks them.

    `file_format` is trident, clam, stamp or paths, and `name` is the set's. `encoder`, `magnification`,
    `patch_size_px` and `mpp` say what the files do not, as in `fs import`.
    """
    began, root = time.monotonic(), Path(folder).expanduser().resolve()
    if file_format not in FORMATS:
        raise UsageError(f"--format is one of {', '.join(FORMATS)}, not {file_format!r}.")
    if not root.exists():
        raise NotFoundError(f"{root} does not exist.")
    if (root / UNFINISHED_FILE).exists():
        raise FeatureStoreError(f"{root} holds only part of an export. The same `fs export` finishes it.")
    if magnification is not None:
        base_magnification([magnification])
    check_mpp(mpp)
    (files, has_levels), hints = FORMATS[file_format], Hints(magnification, mpp, patch_size_px, encoder)
    listing = files.find(root, hints)
    sources = [_Source(slide, paths) for slide, paths in sorted(listing.files.items())]
    if clash := next((source.paths for source in sources if len(source.paths) > 1 and not has_levels), None):
        raise FeatureStoreError(f"{clash[0]} and {clash[1]} share one slide id. Import one folder at a time.")
    if not sources:
        raise NotFoundError(
            "\n".join([f"No {file_format} files in {root}.", *describe_skipped(listing.skipped)])
        )

    recipe = _first_recipe(files, sources, hints)
    opened = _open_set(store_root(store), name or default_set_name(recipe.encoder or file_format), recipe)
    result = IngestResult(str(opened.location), opened.name)
    for source in sources:
        stored, record = opened.records.get(source.slide), source.new_record(opened.name)
        if next_action(stored, _offer(record, _with_earlier(hints, stored, record))) is Action.KEEP:
            result.unchanged.append(source.slide)
    unchanged = set(result.unchanged)
    pending = [source for source in sources if source.slide not in unchanged]
    say(
        f"Slides   {len(sources)} found, {len(pending)} to do",
        *describe_skipped(listing.skipped),
        f"Store    {opened.location}, set {opened.name}",
        f"Features {recipe.describe()}",
        verbose=verbose,
    )

    @for_the_shell()
    def convert(source: _Source) -> SlideUpdate:
        record = replace(source.new_record(opened.name), reader=file_format)
        own = _with_earlier(hints, opened.records.get(record.slide), record)
        try:
            if record.slide != source.slide:
                raise SlideError("Its name is not UTF-8. Rename the file.")
            return _convert(opened, record, [_checked(files.read(p, own), p) for p in source.paths], own)
        except StoreWriteError:
            raise
        except (FeatureStoreError, ValueError, TypeError, MemoryError) as error:
            reason = "It does not fit in memory." if isinstance(error, MemoryError) else str(error)
            return SlideUpdate(replace(record, status="failed", reason=_printable(reason)))

    with (
        Publisher(opened, result) as publisher,
        closing(Threads(_THREADS, "import").map_ahead(convert, pending)) as updates,
        progress_bar("Importing", len(pending), verbose and bool(pending)) as bar,
    ):
        for update in updates:
            publisher.add(update, update.fragment.physical_rows if update.fragment else 0)
            publisher.commit_if_due()
            bar.update()
    result.seconds = time.monotonic() - began
    return result


def _open_set(root: Root, name: str, recipe: Recipe) -> Snapshot:
    """A patch size that was unknown at an earlier import becomes known."""
    check_set_name(name)
    if has_table(root, name):
        stored = Snapshot(root, name).recipe
        known = replace(stored, patch_size_px=stored.patch_size_px or recipe.patch_size_px)
        _require_fit(known, recipe, name)
        if known != stored:
            with writing_to(root):
                set_metadata(root, name, {RECIPE_KEY: known.to_json()})
        recipe = known
    return create_set(root, name, recipe)


def _require_fit(stored: Recipe, offered: Recipe, name: str) -> None:
    """The files need not say again what the set knows. Only levels on a grid must be powers of two apart."""
    offered = replace(offered, patch_size_px=offered.patch_size_px or stored.patch_size_px)
    if stored.coordinates != "grid" or not stored.base_magnification:
        offered = replace(offered, base_magnification=stored.base_magnification)
    stored.require_same(offered, f"The set {name!r}", "Import it under another --name.")


def _first_recipe(files: Files, sources: list[_Source], hints: Hints) -> Recipe:
    """The first file that has patches sets the recipe, and the others must match it."""
    problem = None
    for path in chain.from_iterable(source.paths for source in sources):
        try:
            if len((level := _checked(files.read(path, hints), path)).uv):
                return _recipe(level, hints)
        except (SlideError, ValueError, TypeError, MemoryError) as error:
            problem = problem or error
    raise FeatureStoreError(f"None of the files could be imported. {problem or 'They hold no patches.'}")


def _recipe(level: ForeignLevel, hints: Hints) -> Recipe:
    return Recipe(
        width=level.features.shape[1],
        dtype="float16" if level.features.dtype == np.float16 else "float32",
        coordinates=level.coordinates,
        encoder=hints.encoder or level.encoder,
        patch_size_px=level.patch_size_px or hints.patch_size_px,
        base_magnification=base_magnification([level.magnification]) if level.magnification else None,
    )


def _checked(level: ForeignLevel, path: Path) -> ForeignLevel:
    features = level.features
    if features.dtype.kind != "f" or (len(features) and not features.shape[1]):
        raise SlideError(
            f"{path} holds {features.dtype} of shape {features.shape}, not floating-point features."
        )
    with np.errstate(over="ignore"):
        features = features.astype(np.float16 if features.itemsize == 2 else np.float32, copy=False)
    if not np.isfinite(features).all():
        raise SlideError(f"{path} holds features that are NaN or infinite. Extract them again.")
    return replace(level, features=features)


def _convert(store: Snapshot, record: SlideRecord, read: list[ForeignLevel], hints: Hints) -> SlideUpdate:
    """Levels that the slide has from an earlier import, and that these files lack, are kept."""
    levels = {level.magnification: level for level in read if len(level.uv)}
    if len(levels) < sum(bool(len(level.uv)) for level in read):
        raise SlideError("Two of its files are of one magnification. Import one folder at a time.")
    for level in levels.values():
        _require_fit(store.recipe, _recipe(level, hints), store.name)
    stored = store.records[record.slide] if record.slide in store.placements else None
    replaces = stored.revision if stored else None
    if not levels:
        if stored:
            raise SlideError("Its file holds no patches, though the set has some. See `fs remove`.")
        return SlideUpdate(replace(record, status="empty", reason="Its file holds no patches."))

    batches = {magnification: list(_batches(store.recipe, level)) for magnification, level in levels.items()}
    shapes = {m: list(level.grid_shape) for m, level in levels.items() if level.grid_shape}
    if stored:
        offered = {m: feature_matrix(pa.Table.from_batches(own)) for m, own in batches.items()}
        equal = {
            (old, new)
            for old, count in stored.patches_by_level.items()
            for new, features in offered.items()
            if count == len(features) and np.array_equal(store.read(record.slide, old).features, features)
        }
        is_same = all((level, level) in equal for level in offered.keys() & set(stored.magnifications))
        action = next_action(stored, _offer(record, hints, is_same))
        if action is Action.REFUSE:
            raise SlideError(
                f"The set already holds other features for it, from {stored.path}. "
                "Use another --name, or drop the stored slide with `fs remove`."
            )
        if is_same:
            record = replace(record, first_checksum=stored.content)
        # The same features under another magnification are a correction, and not a further level.
        kept = set(stored.magnifications) - batches.keys() - {old for old, _ in equal}
        if kept and stored.mpp and stored.mpp != hints.mpp:
            raise SlideError(
                f"Its levels {format_levels(sorted(kept))} were imported with another --mpp. Import all its "
                "files together, or drop the stored slide with `fs remove` first."
            )
        shapes = dict(zip(stored.magnifications, stored.grid_shapes, strict=False)) | shapes
        for magnification in kept:
            batches[magnification] = (
                store.read_table(record.slide, [magnification]).drop_columns("slide").to_batches()
            )

    finest, ordered = levels[max(levels)], sorted(batches)
    base = store.recipe.base_magnification or ordered[-1]
    record = replace(
        record,
        magnifications=ordered,
        patches=[sum(map(len, batches[magnification])) for magnification in ordered],
        grid_shapes=[shapes[magnification] for magnification in ordered]
        if shapes.keys() >= set(ordered)
        else [],
        width_px=finest.width_px,
        height_px=finest.height_px,
        mpp=hints.mpp,
        mpp_source="user" if hints.mpp else None,
        base_footprint_px=finest.footprint_px
        and finest.footprint_px * (finest.magnification / base if finest.magnification else 1),
    )
    rows = chain.from_iterable(batches[magnification] for magnification in ordered)
    return SlideUpdate(record, write_fragment(store, record.slide, record.revision, rows), replaces)


def _batches(recipe: Recipe, level: ForeignLevel) -> Iterator[pa.RecordBatch]:
    uv = level.uv if level.coordinates == "none" else distinct_keys(level.uv)
    order = np.argsort(z_order(uv))
    xy = np.full_like(uv, -1) if level.xy is None else np.rint(level.xy).astype(np.int64)
    for start in range(0, len(order), _ROWS_PER_BATCH):
        rows = order[start : start + _ROWS_PER_BATCH]
        yield patch_batch(
            recipe, np.full(len(rows), level.magnification), uv[rows], xy[rows], level.features[rows]
        )
