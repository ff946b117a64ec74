"""What reads return, and what a model needs of whatever supplies its patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .grid import Keys
from .recipe import Recipe


@dataclass(frozen=True)
class Bag:
    """Patches of one level: `features` (n, d), keys `uv` (n, 2), corners `xy` (n, 2), `tissue` (n)."""

    features: NDArray[Any]
    uv: Keys
    xy: NDArray[np.int64]
    tissue: NDArray[np.float32]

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
    ) -> Lookup: ...
