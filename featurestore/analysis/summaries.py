"""What stands for a whole slide in feature space."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import NotFoundError
from ..core.patch_filter import PatchFilter

if TYPE_CHECKING:
    from ..store.snapshot import Snapshot

# A larger level is sampled in short runs, which are spread over it and are cheap to read.
_RUNS, _ROWS_PER_RUN = 64, 4


def level_span(store: "Snapshot", slide: str, magnification: float) -> range | NDArray[Any]:
    """A level's rows. The record gives them without a read, unless they are filtered or were moved."""
    record = store.records[slide]
    if magnification not in record.magnifications:
        return range(0)
    if store.patch_filter != PatchFilter() or not store.placements[slide].is_as_written:
        level = store.rows.levels(slide).get(magnification)
        return level.rows if level else range(0)
    position = record.magnifications.index(magnification)
    return range(start := sum(record.patches[:position]), start + record.patches[position])


def commonest_level(store: "Snapshot") -> float:
    """The level that the most slides have, and of those the nearest to 20×."""
    levels = Counter(level for slide in store.placements for level in store.records[slide].magnifications)
    if not levels:
        raise NotFoundError(f"The set {store.name!r} has no patches. See `fs status`.")
    return max(levels, key=lambda level: (levels[level], -abs(level - 20)))


def mean_feature(store: "Snapshot", slide: str, magnification: float) -> NDArray[np.float32] | None:
    """Over the level's patches, or 256 of them. None if it has none."""
    rows = np.asarray(level_span(store, slide, magnification))
    if len(rows) > _RUNS * _ROWS_PER_RUN:
        starts = np.linspace(0, len(rows) - _ROWS_PER_RUN, _RUNS).astype(int)
        rows = rows[(starts[:, None] + np.arange(_ROWS_PER_RUN)).ravel()]
    return np.asarray(store.rows.features([(slide, rows, 0)]).mean(0, np.float32)) if len(rows) else None
