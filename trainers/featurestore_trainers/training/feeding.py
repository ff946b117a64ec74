"""Getting patients' batches to the device before the model needs them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from featurestore import Store

from ..cohort.cases import Case
from ..data.loaders import Pyramid, draw_views
from ..data.thinning import thinned
from ..models.base import Model

# A cohort this small is read once and kept.
_CACHE_BYTES = 1 << 30
# An update with more patches than this is split, and its gradients are added up.
_PATCHES_PER_PASS = {"cpu": 4096, "cuda": 65536}
_USUAL_PATCHES_PER_ZOOM = 80

_Read = tuple[tuple[str, ...], tuple[int, ...]]
"""A patient's slides, and the view of each."""


class Feeder:
    """`waited_seconds` adds up the time that the model has spent waiting for data."""

    def __init__(
        self,
        store: Store,
        patients: Sequence[Case],
        levels: Sequence[float],
        device: torch.device,
        draws_views: bool = False,
        max_patches: int | None = None,
    ) -> None:
        self._draws_views, self._max_patches = draws_views, max_patches
        self.store, self.magnification, self.device = store, levels[0], device
        self.waited_seconds = 0.0
        tops = {p.id: sum(self.patches_of(slide) for slide in p.slides) for p in patients}
        self._sizes = {
            name: count + _USUAL_PATCHES_PER_ZOOM * (len(levels) - 1) for name, count in tops.items()
        }
        row_bytes = store.recipe.width * getattr(torch, store.recipe.dtype).itemsize
        self._keeps = sum(tops.values()) * row_bytes <= _CACHE_BYTES
        self._kept: dict[_Read, Pyramid] = {}
        self._condensed: dict[_Read, Pyramid] = {}

    def passes(self, patients: Sequence[Case]) -> list[list[Case]]:
        """Consecutive patients, as many at a time as fit one forward pass."""
        passes: list[list[Case]] = []
        room = -1
        for patient in patients:
            if self._sizes[patient.id] > room:
                passes.append([])
                room = _PATCHES_PER_PASS[self.device.type]
            passes[-1].append(patient)
            room -= self._sizes[patient.id]
        return passes

    def stream(
        self, passes: Sequence[Sequence[Case]], trained: Model | None = None, augment: bool = False
    ) -> Iterator[Pyramid]:
        """Each pass's batch, read while the one before is in use.

        Cases come condensed for a model that is being `trained`. `augment` draws a view for each slide.
        """
        count = self.store.recipe.views if augment and self._draws_views else 0
        cases = [[(p.slides, draw_views(count, len(p.slides))) for p in patients] for patients in passes]
        in_memory = all(self._held(case, trained) for each in cases for case in each)
        load = partial(self._load, trained=trained)
        batches = map(load, cases) if in_memory else self._ahead(load, cases)
        for _ in passes:
            began = time.perf_counter()
            pyramid = next(batches).to(self.device)
            self.waited_seconds += time.perf_counter() - began
            yield pyramid
            self.waited_seconds += pyramid.fetch_seconds

    def _ahead(
        self, load: Callable[[list[_Read]], Pyramid], passes: Iterable[list[_Read]]
    ) -> Iterator[Pyramid]:
        with ThreadPoolExecutor(1, "load") as thread:
            loading = None
            for cases in passes:
                loaded, loading = loading, thread.submit(load, cases)
                if loaded:
                    yield loaded.result()
            if loading:
                yield loading.result()

    def _held(self, case: _Read, trained: Model | None) -> Pyramid | None:
        return self._condensed.get(case) if trained and self._condensed else self._kept.get(case)

    def _load(self, cases: Sequence[_Read], trained: Model | None) -> Pyramid:
        pyramid = Pyramid.join([self._held(case, trained) or self._read(case, trained) for case in cases])
        return pyramid.pin_memory() if self.device.type == "cuda" else pyramid

    def _read(self, case: _Read, trained: Model | None) -> Pyramid:
        slides, views = case
        pyramid = Pyramid.load(thinned(self.store, self._max_patches), slides, self.magnification, views)
        if trained and (condensed := trained.condensed(pyramid.top)):
            pyramid = self._condensed[case] = replace(pyramid, top=condensed)
        elif self._keeps and not any(views):
            self._kept[case] = pyramid
        return pyramid

    def patches_of(self, slide: str) -> int:
        """At the first level that is read."""
        count = self.store.records[slide].patches_by_level.get(self.magnification, 0)
        return min(count, self._max_patches or count)
