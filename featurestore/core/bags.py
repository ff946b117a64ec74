"""What reads return, and what a model needs of whatever supplies its patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .grid import Keys
from .recipe import Recipe


@dataclass(frozen=True, repr=False)
class Bag:
    """Patches of one level, as NumPy arrays with a row for each patch.

    `features` is (n, d). `uv` has the column and row, and `xy` the top-left corner in level-0 pixels, both as
    (n, 2). `tissue`, `ink` and `sharpness` run from 0 to 1. Indexing a bag gives a smaller bag.
    """

    features: NDArray[Any]
    uv: Keys
    xy: NDArray[np.int64]
    tissue: NDArray[np.float32]
    ink: NDArray[np.float32]
    sharpness: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.uv)

    def __getitem__(self, which: Any) -> Self:
        """Some of the patches, by a position, a slice, positions or a mask, as in `bag[bag.ink < 0.1]`."""
        rows = [which] if isinstance(which, int | np.integer) else which
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} patches × {self.features.shape[1]} {self.features.dtype}>"
        )


@dataclass(frozen=True, repr=False)
class Children(Bag):
    """`parent[i]` is the position, among the keys given, of the patch above patch i."""

    parent: NDArray[np.int64]


@dataclass(frozen=True, repr=False)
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
