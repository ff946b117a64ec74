"""The store as users open it: a snapshot of one feature set that can also be searched."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .analysis import search
from .core.errors import FeatureStoreError
from .core.schema import UNFINISHED_KEY
from .store.locations import Location
from .store.snapshot import Snapshot
from .store.tables import metadata_of


class Store(Snapshot):
    """One feature set at one version. Later writes do not change it, and it is safe in threads."""

    def __len__(self) -> int:
        """The number of slides that have features."""
        return len(self.placements)

    def __iter__(self) -> Iterator[str]:
        """The ids of those slides, in order."""
        return iter(sorted(self.placements))

    def __contains__(self, slide: object) -> bool:
        return isinstance(slide, str) and self._id(slide) in self.placements

    def images(self, keys: Any) -> list[NDArray[np.uint8]]:
        """The RGB pixels of each (slide, magnification, u, v), or of each hit of a search, from the slides'
        files.
        """
        from .embed.images import images_of

        if isinstance(keys, pa.Table):
            keys = zip(
                *(keys[name].to_pylist() for name in ("slide", "magnification", "u", "v")), strict=True
            )
        wanted = [(self._id(slide), float(level), int(u), int(v)) for slide, level, u, v in keys]
        for slide, level, u, v in wanted:
            self.corners_px(slide, level, [(u, v)])  # Raises for a patch that is not stored.
        return images_of(wanted, self.records, self.recipe)

    # Each takes the store first, and so serves as a method.
    similar_slides = search.similar_slides
    search = search.search


def open_store(location: Location, feature_set: str | None = None, version: int | None = None) -> Store:
    """Open a feature set as it is now, or at an earlier `version`. The name is optional if there is one."""
    store = Store(location, feature_set, version)
    if metadata_of(store.table, UNFINISHED_KEY):
        raise FeatureStoreError(
            f"{store.location} holds only part of an export. The same `fs export` command finishes it."
        )
    return store
