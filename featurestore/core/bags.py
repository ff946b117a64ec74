"""What reads return, and what a model needs of whatever supplies its patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import UsageError
from .grid import Keys
from .recipe import Recipe


@dataclass(frozen=True)
class PatchFilter:
    """Which patches to read. Each measure runs from 0 to 1, and one that is unknown passes."""

    min_tissue: float = 0.0
    max_ink: float = 1.0
    min_sharpness: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= bound <= 1 for bound in vars(self).values()):
            raise UsageError("--min-tissue, --max-ink and --min-sharpness run from 0 to 1.")

    def joined(self, other: "PatchFilter") -> "PatchFilter":
        """The filter that keeps only what both keep."""
        return PatchFilter(
            max(self.min_tissue, other.min_tissue),
            min(self.max_ink, other.max_ink),
            max(self.min_sharpness, other.min_sharpness),
        )

    def keeps(self, tissue: NDArray[Any], ink: NDArray[Any], sharpness: NDArray[Any]) -> NDArray[np.bool_]:
        return ~((tissue < self.min_tissue) | (ink > self.max_ink) | (sharpness < self.min_sharpness))


@dataclass(frozen=True)
class Bag:
    """Patches of a level: `features` (n, d), keys `uv` and corners `xy` (n, 2), and three measures."""

    features: NDArray[Any]
    uv: Keys
    xy: NDArray[np.int64]
    tissue: NDArray[np.float32]
    ink: NDArray[np.float32]
    sharpness: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.uv)


@dataclass(frozen=True)
class Children(Bag):
    """`parent[i]` is the position, among the keys given, of the patch above patch i."""

    parent: NDArray[np.int64]


@dataclass(frozen=True)
class Lookup(Bag):
    """Patch i answers request `request[i]`, and is key `asked[i]` of all the requests' keys end to end."""

    request: NDArray[np.int64]
    asked: NDArray[np.int64]


class PatchSource(Protocol):
    """A store, or slide files embedded on demand."""

    @property
    def recipe(self) -> Recipe: ...

    def magnifications(self, slide: str) -> list[float]: ...

    def keys(self, slide: str, magnification: float) -> Keys: ...

    def lookup(
        self,
        requests: Sequence[tuple[str, ArrayLike]],
        magnification: float,
        missing: Literal["error", "skip"] = "error",
        view: int | Sequence[int] = 0,
    ) -> Lookup: ...
