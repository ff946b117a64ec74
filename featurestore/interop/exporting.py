"""A set's features out: as another tool's files, as Parquet, or as a smaller store."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pyarrow.parquet as pq

from ..core.errors import FeatureStoreError, NotFoundError, UsageError
from ..core.grid import format_levels
from ..core.schema import new_revision
from ..store.locations import Location, list_folder, store_root
from ..store.publishing import IngestResult, Publisher
from ..store.snapshot import Snapshot
from ..store.tables import default_set_name
from ..store.writing import SlideUpdate, create_set, write_fragment
from ..system.files import written_whole
from ..system.progress import progress_bar
from .foreign import StoredLevel
from .formats import FORMATS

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
    """Returns the levels written for each slide. The options are those of `fs export`."""
    if file_format not in (known := [*FORMATS, "parquet", "store"]):
        raise UsageError(f"--format is one of {', '.join(known)}, not {file_format!r}.")
    root = store_root(folder)
    if root == store.location or (not overwrite and list_folder(root)):
        raise FeatureStoreError(f"{root} is not empty. Choose another folder, or give --overwrite.")
    chosen = _choose(
        store, slides, magnifications, file_format not in FORMATS or FORMATS[file_format].has_levels
    )
    with progress_bar("Exporting", len(chosen), verbose, iterable=chosen.items()) as progress:
        if file_format == "store":
            _copy(store, create_set(root, store.name, store.recipe), progress)
            return chosen
        if not isinstance(root, Path):
            raise UsageError("Only --format store can be written to S3.")
        for slide, levels in progress:
            if Path(slide).name != slide:
                raise FeatureStoreError(f"The slide id {slide!r} cannot be a file's name.")
            if file_format == "parquet":
                with written_whole(root / f"{slide}.parquet") as partial:
                    pq.write_table(
                        store.read_table(slide, levels), partial, use_dictionary=["slide"], compression="none"
                    )
            for level in levels if file_format in FORMATS else ():
                FORMATS[file_format].files.write(root, _stored_level(store, slide, level))
    return chosen


def _choose(
    store: Snapshot, slides: Iterable[str] | None, magnifications: Iterable[float] | None, has_levels: bool
) -> dict[str, list[float]]:
    everything = {slide: store.records[slide].magnifications for slide in sorted(store.placements)}
    held = everything if slides is None else {slide: store.magnifications(slide) for slide in slides}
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


def _copy(store: Snapshot, copy: Snapshot, chosen: Iterable[tuple[str, list[float]]]) -> None:
    """The copy keeps thumbnails, masks and fingerprints, but not where the slides lie on this machine."""
    with Publisher(copy, IngestResult(str(copy.location), copy.name)) as publisher:
        for slide, levels in chosen:
            record = store.record(slide)
            kept = [record.magnifications.index(level) for level in levels]
            record = replace(
                record,
                path=None,
                revision=new_revision(),
                magnifications=levels,
                lost_patches=[key for key in record.lost_patches if key[0] in levels],
                patches=[record.patches[number] for number in kept],
                grid_shapes=[record.grid_shapes[number] for number in kept if record.grid_shapes],
            )
            rows = chain.from_iterable(store.scan([slide], level) for level in levels)
            replaces = copy.placements[slide].revision if slide in copy.placements else None
            publisher.add(
                SlideUpdate(record, write_fragment(copy, slide, record.revision, rows), replaces), 0
            )
            publisher.commit_if_due()
