"""Getting patients' batches to the device before the model needs them."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from featurestore import Store

from .labels import Patient
from .loaders import Pyramid, draw_views

# A cohort this small is read once and kept.
_CACHE_BYTES = 1 << 30
# An update with more patches than this is split, and its gradients are added up.
_PATCHES_PER_PASS = {"cpu": 4096, "cuda": 65536}
_USUAL_PATCHES_PER_ZOOM = 80

_Case = tuple[tuple[str, ...], tuple[int, ...]]
"""A patient's slides, and the view of each."""


class Feeder:
    """`waited_seconds` adds up the time that the model has spent waiting for data."""

    def __init__(
        self,
        store: Store,
        patients: Sequence[Patient],
        levels: Sequence[float],
        device: torch.device,
        draws_views: bool = False,
    ) -> None:
        self._draws_views = draws_views
        self.store, self.magnification, self.device = store, levels[0], device
        self.waited_seconds = 0.0
        tops = {p.id: sum(self._patches_of(slide) for slide in p.slides) for p in patients}
        self._sizes = {
            name: count + _USUAL_PATCHES_PER_ZOOM * (len(levels) - 1) for name, count in tops.items()
        }
        row_bytes = store.recipe.width * getattr(torch, store.recipe.dtype).itemsize
        self._keeps = sum(tops.values()) * row_bytes <= _CACHE_BYTES
        self._kept: dict[_Case, Pyramid] = {}

    def passes(self, patients: Sequence[Patient]) -> list[list[Patient]]:
        """Consecutive patients, as many at a time as fit one forward pass."""
        passes: list[list[Patient]] = []
        room = -1
        for patient in patients:
            if self._sizes[patient.id] > room:
                passes.append([])
                room = _PATCHES_PER_PASS[self.device.type]
            passes[-1].append(patient)
            room -= self._sizes[patient.id]
        return passes

    def stream(self, passes: Sequence[Sequence[Patient]], augment: bool = False) -> Iterator[Pyramid]:
        """Each pass's batch, read while the one before is in use. `augment` draws a view for each slide."""
        count = self.store.recipe.views if augment and self._draws_views else 0
        cases = [[(p.slides, draw_views(count, len(p.slides))) for p in patients] for patients in passes]
        in_memory = all(case in self._kept for each in cases for case in each)
        batches = map(self._load, cases) if in_memory else self._ahead(cases)
        for _ in passes:
            began = time.perf_counter()
            pyramid = next(batches).to(self.device)
            self.waited_seconds += time.perf_counter() - began
            yield pyramid
            self.waited_seconds += pyramid.fetch_seconds

    def _ahead(self, passes: Iterable[Sequence[_Case]]) -> Iterator[Pyramid]:
        with ThreadPoolExecutor(1, "load") as thread:
            loading = None
            for cases in passes:
                loaded, loading = loading, thread.submit(self._load, cases)
                if loaded:
                    yield loaded.result()
            if loading:
                yield loading.result()

    def _load(self, cases: Sequence[_Case]) -> Pyramid:
        parts = [
            self._kept.get(case) or Pyramid.load(self.store, case[0], self.magnification, case[1])
            for case in cases
        ]
        if self._keeps:
            self._kept.update(
                (case, part) for case, part in zip(cases, parts, strict=True) if not any(case[1])
            )
        pyramid = Pyramid.join(parts)
        return pyramid.pin_memory() if self.device.type == "cuda" else pyramid

    def _patches_of(self, slide: str) -> int:
        record = self.store.records[slide]
        return dict(zip(record.magnifications, record.patches, strict=True)).get(self.magnification, 0)
