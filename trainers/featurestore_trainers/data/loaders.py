"""Coordinate-aware loaders. A case is a slide id, or a list of slide ids that get one prediction."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from featurestore import PatchSource, child_keys, octaves

from .segments import Segments

Slides = str | Sequence[str]
_TENSORS = ("features", "uv", "slide", "case")


@dataclass(frozen=True)
class Bags:
    """The patches of `count` cases at one level, end to end, with no padding.

    Patch i has `features[i]` (as stored) and the key `uv[i]`. It lies on `slide_ids[slide[i]]`, and belongs
    to case `case[i]`.
    """

    features: Tensor
    uv: Tensor
    slide: Tensor
    case: Tensor
    count: int
    slide_ids: tuple[str, ...]
    magnification: float

    def __len__(self) -> int:
        return len(self.uv)

    def __repr__(self) -> str:
        return f"<Bags: {self.count} cases, {len(self):,} patches × {self.features.shape[1]}>"

    @cached_property
    def segments(self) -> Segments:
        """The patches by case."""
        return Segments(self.case, self.count)

    def to(self, device: torch.device | str) -> "Bags":
        if self.uv.device == torch.device(device):
            return self
        moved: dict[str, Any] = {name: getattr(self, name).to(device, non_blocking=True) for name in _TENSORS}
        return replace(self, **moved)

    def pin_memory(self) -> "Bags":
        return replace(self, features=self.features.pin_memory())

    @staticmethod
    def join(parts: Sequence["Bags"]) -> "Bags":
        if len(parts) == 1:
            return parts[0]
        slides_before = np.cumsum([0, *(len(part.slide_ids) for part in parts)])
        cases_before = np.cumsum([0, *(part.count for part in parts)])
        sizes = [len(part) for part in parts]
        return Bags(
            torch.cat([part.features for part in parts if len(part)] or [parts[0].features]),
            torch.cat([part.uv for part in parts]),
            torch.cat([part.slide for part in parts]) + torch.from_numpy(slides_before[:-1].repeat(sizes)),
            torch.cat([part.case for part in parts]) + torch.from_numpy(cases_before[:-1].repeat(sizes)),
            int(cases_before[-1]),
            tuple(slide for part in parts for slide in part.slide_ids),
            parts[0].magnification,
        )


@dataclass
class Pyramid:
    """A batch of cases read from the top down: `top` is loaded, and `below` fetches only what is chosen."""

    source: PatchSource
    top: Bags
    case_of_slide: tuple[int, ...]
    view_of_slide: tuple[int, ...]
    fetch_seconds: float = 0.0

    @staticmethod
    def load(source: PatchSource, case: Slides, magnification: float, views: Sequence[int] = ()) -> "Pyramid":
        """`views` has one for each of the case's slides. The default is the plain one."""
        slides = (case,) if isinstance(case, str) else tuple(case)
        nothing = torch.empty(0, dtype=torch.int64)
        empty = Bags(torch.empty(0, source.recipe.width), nothing.view(0, 2), nothing, nothing, 1, slides, 0)
        pyramid = Pyramid(source, empty, (0,) * len(slides), tuple(views) or (0,) * len(slides))
        return replace(pyramid, top=pyramid._fetch({}, magnification, whole_cases={0})[0])

    @staticmethod
    def join(parts: Sequence["Pyramid"]) -> "Pyramid":
        if len(parts) == 1:
            return parts[0]
        cases_before = np.cumsum([0, *(part.top.count for part in parts)]).tolist()
        owners = [
            before + case
            for part, before in zip(parts, cases_before, strict=False)
            for case in part.case_of_slide
        ]
        views = tuple(view for part in parts for view in part.view_of_slide)
        return Pyramid(parts[0].source, Bags.join([part.top for part in parts]), tuple(owners), views)

    def to(self, device: torch.device | str) -> "Pyramid":
        return Pyramid(self.source, self.top.to(device), self.case_of_slide, self.view_of_slide)

    def pin_memory(self) -> "Pyramid":
        return replace(self, top=self.top.pin_memory())

    def below(
        self, bags: Bags, chosen: Tensor, magnification: float, restart: bool = False
    ) -> tuple[Bags, Tensor]:
        """The patches of a finer level under rows `chosen` of `bags`, for all cases in one look-up.

        Also returns each patch's ancestor, as a position in `chosen`. With `restart`, a case that would be
        left with nothing gets its whole level instead, with ancestor -1.
        """
        began = time.perf_counter()
        generations = octaves(bags.magnification, magnification)
        slides, parents = bags.slide[chosen].cpu().numpy(), bags.uv[chosen].cpu().numpy()
        keys, ancestors = child_keys(parents, generations), np.arange(len(parents)).repeat(4**generations)
        asked = {}
        for slide in np.unique(slides).tolist():
            rows = slides[ancestors] == slide
            asked[slide] = keys[rows], ancestors[rows]
        found, ancestor = self._fetch(asked, magnification, set())
        if restart and (orphans := set(range(bags.count)) - set(found.case.unique().tolist())):
            found, ancestor = self._fetch(asked, magnification, orphans)
        self.fetch_seconds += time.perf_counter() - began
        return found.to(bags.uv.device), ancestor.to(bags.uv.device)

    def _fetch(
        self, asked: dict[int, tuple[np.ndarray, np.ndarray]], magnification: float, whole_cases: set[int]
    ) -> tuple[Bags, Tensor]:
        """`asked` maps a slide's number to keys and their ancestors. An absent level gives nothing."""
        numbers, requests, ancestors = [], [], []
        for number, (slide, case) in enumerate(zip(self.top.slide_ids, self.case_of_slide, strict=True)):
            if (case in whole_cases or number in asked) and magnification in self.source.magnifications(
                slide
            ):
                keys = self.source.keys(slide, magnification) if case in whole_cases else asked[number][0]
                numbers.append(number)
                requests.append((slide, keys))
                ancestors.append(np.full(len(keys), -1) if case in whole_cases else asked[number][1])
        if not requests:
            nothing: dict[str, Any] = {name: getattr(self.top, name)[:0] for name in _TENSORS}
            return replace(self.top, magnification=magnification, **nothing), nothing["slide"]
        found = self.source.lookup(requests, magnification, "skip", [self.view_of_slide[n] for n in numbers])
        slides = np.array(numbers)[found.request]
        bags = replace(
            self.top,
            features=torch.from_numpy(found.features),
            uv=torch.from_numpy(found.uv).contiguous(),
            slide=torch.from_numpy(slides),
            case=torch.from_numpy(np.array(self.case_of_slide)[slides]),
            magnification=magnification,
        )
        return bags, torch.from_numpy(np.concatenate(ancestors)[found.asked])


def draw_views(augmented: int, slides: int) -> tuple[int, ...]:
    """For each slide, the plain view or one of the augmented, by torch's random numbers."""
    return tuple(torch.randint(augmented + 1, (slides,)).tolist()) if augmented else (0,) * slides


class PyramidDataset(Dataset[tuple[Pyramid, int]]):
    """Items are (pyramid, case number), with the patches at `magnification` as the top: by default the
    coarsest.

    With `augment`, each slide comes in one of the set's views, drawn afresh each time.
    """

    def __init__(
        self,
        source: PatchSource,
        cases: Sequence[Slides],
        magnification: float | None = None,
        augment: bool = False,
    ) -> None:
        self.source = source
        self.cases = [(case,) if isinstance(case, str) else tuple(case) for case in cases]
        if magnification is None:
            magnification = self._usual_level(source.magnifications(self.cases[0][0]))
        self.magnification = magnification
        self._augmented_views = source.recipe.views if augment else 0

    @staticmethod
    def _usual_level(levels: Sequence[float]) -> float:
        return min(levels)

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, number: int) -> tuple[Pyramid, int]:
        views = draw_views(self._augmented_views, len(self.cases[number]))
        return Pyramid.load(self.source, self.cases[number], self.magnification, views), number

    @staticmethod
    def collate(items: Sequence[tuple[Any, int]]) -> tuple[Any, Tensor]:
        parts, numbers = zip(*items, strict=True)
        return parts[0].join(parts), torch.tensor(numbers)

    def loader(self, batch_size: int = 1, **options: Any) -> DataLoader[Any]:
        """A DataLoader of (batch, case numbers). Its workers are spawned, since Lance is not fork-safe."""
        if options.get("num_workers"):
            options = {"multiprocessing_context": "spawn", "persistent_workers": True, **options}
        return DataLoader(self, batch_size, collate_fn=self.collate, **options)


class BagDataset(PyramidDataset):
    """Items are (bags, case number): every patch of one level, with its coordinates.

    By default it is 20×, or the finest.
    """

    @staticmethod
    def _usual_level(levels: Sequence[float]) -> float:
        return 20.0 if 20 in levels else max(levels)

    def __getitem__(self, number: int) -> tuple[Bags, int]:  # type: ignore[override]
        # A level that is absent is an error, not an empty bag.
        for slide in self.cases[number]:
            self.source.keys(slide, self.magnification)
        return super().__getitem__(number)[0].top, number
