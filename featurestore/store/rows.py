"""One version of a feature set by position: where each slide's rows are, their keys and their vectors."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import lance
import pyarrow as pa
from cachetools import LRUCache
from numpy.typing import NDArray

from ..core.errors import StoreReadError, brief
from ..core.patch_filter import PatchFilter
from ..core.recipe import Recipe
from .placement import LevelIndex, Placement, index_levels, place_slides
from .vectors import FeatureReader

INDEX_CACHE_BYTES = 768 << 20


class Rows:
    """A row's number counts from its slide's first. Safe in threads."""

    def __init__(
        self, table: lance.LanceDataset, recipe: Recipe, is_local: bool, patch_filter: PatchFilter
    ) -> None:
        self.columns: list[str] = table.schema.names
        self._table, self._filter = table, patch_filter
        self._features = FeatureReader(table, recipe, is_local)
        self._indexes: LRUCache[str, dict[float, LevelIndex]] = LRUCache(
            INDEX_CACHE_BYTES, lambda levels: sum(level.size_bytes for level in levels.values())
        )
        self._index_lock = threading.Lock()

    @cached_property
    def placements(self) -> dict[str, Placement]:
        with self.reading():
            return place_slides(self._table)

    @cached_property
    def slides_in_fragments(self) -> dict[int, list[str]]:
        slides: dict[int, list[str]] = {}
        for slide, placement in self.placements.items():
            for number in {extent.fragment.fragment_id for extent in placement.extents}:
                slides.setdefault(number, []).append(slide)
        return slides

    def levels(self, slide: str) -> dict[float, LevelIndex]:
        with self._index_lock:
            levels = self._indexes.get(slide)
        if levels is None:
            with self.reading():
                levels = index_levels(self.placements[slide], self.columns, self._filter)
            with self._index_lock:
                self._indexes[slide] = levels
        return levels

    def features(self, requests: Sequence[tuple[str, NDArray[Any], int]]) -> NDArray[Any]:
        """Each request is a slide, some of its rows, and a view."""
        with self.reading():
            return self._features.read(
                [(self.placements[slide], rows, view) for slide, rows, view in requests]
            )

    def reading(self) -> AbstractContextManager[None]:
        return reading(self._table)


@contextmanager
def reading(table: lance.LanceDataset) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise StoreReadError(
            f"Cannot read version {table.version} of {table.uri}. Its files are damaged, "
            f"or were cleaned up after it was opened ({brief(error)}). See `fs verify`."
        ) from error
