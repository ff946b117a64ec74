"""Reading at most so many patches of each slide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featurestore import Lookup, PatchSource, Recipe


@dataclass(frozen=True)
class Thinned:
    """A PatchSource whose large levels list only some of their keys, spread evenly over the tissue."""

    source: PatchSource
    max_patches: int

    @property
    def recipe(self) -> Recipe:
        return self.source.recipe

    def magnifications(self, slide: str) -> list[float]:
        return self.source.magnifications(slide)

    def keys(self, slide: str, magnification: float) -> NDArray[np.int64]:
        keys = self.source.keys(slide, magnification)
        if len(keys) <= self.max_patches:
            return keys
        return keys[np.arange(self.max_patches) * len(keys) // self.max_patches]

    def lookup(
        self,
        requests: Sequence[tuple[str, ArrayLike]],
        magnification: float,
        missing: Literal["error", "skip"] = "error",
        view: int | Sequence[int] = 0,
    ) -> Lookup:
        return self.source.lookup(requests, magnification, missing, view)


def thinned(source: PatchSource, max_patches: int | None) -> PatchSource:
    return Thinned(source, max_patches) if max_patches else source
