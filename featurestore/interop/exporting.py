"""A set's features out: as another tool's files, as Parquet, or as a smaller store."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
from xxhash import xxh3_128

from ..core.errors import FeatureStoreError, NotFoundError, UsageError
from ..core.grid import format_levels
from ..core.patch_filter import PatchFilter
from ..store.locations import Location, list_folder, store_root
from ..store.snapshot import Snapshot
from ..store.tables import default_set_name
from ..system.files import written_whole
from ..system.progress import progress_bar
from .copying import copy_slides
from .foreign import StoredLevel
from .formats import FORMATS
from .staging import Staging, unfinished_request

_USUAL_MAGNIFICATION = 20.0


def export_features(
    store: Snapshot,
    folder: Location,
    file_format: str,
    *,
    slides: Iterable[str] | None = None,
    magnifications: Iterable[float] | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, list[float]]:
    """Write an open store in another format, and return the levels written for each slide.

    `file_format` is trident, clam, stamp, paths, parquet or store. The options are those of `fs export`.
    """
    if file_format not in (known := [*FORMATS, "parquet", "store"]):
        raise UsageError(f"--format is one of {', '.join(known)}, not {file_format!r}.")
    root = store_root(folder)
    if root == store.location:
        raise FeatureStoreError(f"{root} is the store itself. Choose another folder.")
    chosen = _choose(
        store, slides, magnifications, file_format not in FORMATS or FORMATS[file_format].has_levels
    )
    contents = [(slide, levels, store.records[slide].content) for slide, levels in chosen.items()]
    request = xxh3_128(repr((file_format, store.name, store.patch_filter, contents)).encode()).hexdigest()
    if file_format == "store":
        copy_slides(store, root, chosen, request, overwrite, verbose)
        return chosen
    if not isinstance(root, Path):
        raise UsageError("Only --format store can be written to S3.")
    # A marker without a request was cut short as it was being written.
    if not overwrite and list_folder(root) and unfinished_request(root) not in (request, ""):
        raise FeatureStoreError(f"{root} is not empty. Choose another folder, or give --overwrite.")
    if unfit := [slide for slide in chosen if Path(slide).name != slide]:
        raise FeatureStoreError(f"The slide id {unfit[0]!r} cannot be a file's name.")
    staging = Staging(root, request)
    try:
        for slide, levels in progress_bar("Exporting", len(chosen), verbose, iterable=chosen.items()):
            if not staging.has(slide):
                _write(store, slide, levels, file_format, staging.folder)
                staging.add(slide)
    except FeatureStoreError:
        staging.discard_if_empty()
        raise
    staging.finish()
    return chosen


def _write(store: Snapshot, slide: str, levels: list[float], file_format: str, folder: Path) -> None:
    if file_format == "parquet":
        rows = store.read_table(slide, levels)
        with written_whole(folder / f"{slide}.parquet") as partial:
            pq.write_table(rows, partial, use_dictionary=["slide"], compression="none")
        return
    for level in levels:
        FORMATS[file_format].files.write(folder, _stored_level(store, slide, level))


def _choose(
    store: Snapshot, slides: Iterable[str] | None, magnifications: Iterable[float] | None, has_levels: bool
) -> dict[str, list[float]]:
    names = sorted(store.placements) if slides is None else list(map(store.slide_named, slides))
    if slides is None and store.patch_filter == PatchFilter():
        held = {slide: store.records[slide].magnifications for slide in names}
    else:
        held = {slide: store.magnifications(slide) for slide in names}
    present = sorted({level for levels in held.values() for level in levels})
    usual = [_USUAL_MAGNIFICATION] if _USUAL_MAGNIFICATION in present else present[-1:]
    wanted = sorted(set(magnifications or (present if has_levels else usual)))
    if not wanted or set(wanted) - set(present):
        raise NotFoundError(f"The slides' levels are {format_levels(present)}, not {format_levels(wanted)}.")
    if len(wanted) > 1 and not has_levels:
        raise UsageError("This format holds one level. Give --magnifications a single one.")
    chosen = {slide: [level for level in levels if level in wanted] for slide, levels in held.items()}
    return {slide: levels for slide, levels in chosen.items() if levels}


def _stored_level(store: Snapshot, slide: str, magnification: float) -> StoredLevel:
    footprint_px = None
    with suppress(NotFoundError):
        footprint_px = store.footprint_px(slide, magnification)
    encoder = default_set_name(store.recipe.encoder or store.name)
    return StoredLevel(
        store.read(slide, magnification),
        magnification,
        footprint_px,
        store.records[slide],
        store.recipe,
        encoder,
    )
