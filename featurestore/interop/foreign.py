"""What the formats share: features as another tool has them, and reading their containers safely."""

import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ..core.bags import Bag
from ..core.errors import SlideError
from ..core.grid import MAX_INDEX, UNKNOWN_MAGNIFICATION, Keys, z_order
from ..core.recipe import Recipe
from ..core.schema import SlideRecord
from ..system.files import written_whole
from ..system.limits import available_memory_bytes

MAX_ARRAY_BYTES = 32 << 30
# An array is held as read, as checked, and in Z-order.
_COPIES, _UNCHECKED_BYTES = 3, 64 << 20
_USUAL_PATCH_PX = 256


@dataclass(frozen=True)
class Hints:
    """What the user knows and the files do not say."""

    magnification: float | None = None
    mpp: float | None = None
    patch_size_px: int | None = None
    encoder: str | None = None


@dataclass(frozen=True)
class Listing:
    """Each slide's files, and the files passed over, by reason."""

    files: dict[str, list[Path]]
    skipped: dict[str, list[Path]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ForeignLevel:
    """One file's patches, in any order. `xy` and `footprint_px` are in level-0 pixels, if those are known."""

    features: NDArray[Any]
    magnification: float
    coordinates: Any
    uv: Keys
    xy: NDArray[Any] | None = None
    footprint_px: float | None = None
    patch_size_px: int | None = None
    encoder: str | None = None
    width_px: int | None = None
    height_px: int | None = None
    grid_shape: tuple[int, int] | None = None


@dataclass(frozen=True)
class StoredLevel:
    """One level of one slide, on its way out."""

    bag: Bag
    magnification: float
    footprint_px: float | None
    record: SlideRecord
    recipe: Recipe
    encoder: str

    @property
    def has_pixel_positions(self) -> bool:
        return bool(self.bag.xy.min() >= 0)


def files_named(root: Path, pattern: str) -> list[Path]:
    """Visible files at any depth whose names match in any case."""
    paths = [root] if root.is_file() else sorted(root.rglob("*"))
    return [
        path for path in paths if re.fullmatch(pattern, path.name, re.I) and not path.name.startswith(".")
    ]


@contextmanager
def open_h5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, RuntimeError) as error:
        raise SlideError(f"{path} is cut short, or is not an HDF5 file ({error}).") from error


@contextmanager
def create_h5(path: Path) -> Iterator[h5py.File]:
    with written_whole(path) as partial, h5py.File(partial, "w") as file:
        yield file


def read_dataset(file: h5py.File, name: str) -> NDArray[Any]:
    dataset = file.get(name) if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
        raise SlideError(
            f"{file.filename} holds no {name!r}, only {', '.join(file) or 'nothing'}. Check --format."
        )
    if dataset.nbytes > MAX_ARRAY_BYTES:
        raise SlideError(
            f"{file.filename} declares {dataset.shape}, above the limit of {MAX_ARRAY_BYTES >> 30} GB."
        )
    _require_room(dataset.nbytes, file.filename)
    return np.asarray(dataset[()])


def _require_room(size_bytes: int, path: object) -> None:
    """Running out would not raise an error: the system would kill the whole import."""
    if size_bytes > _UNCHECKED_BYTES and _COPIES * size_bytes > (free := available_memory_bytes()):
        raise SlideError(
            f"{path} needs about {_COPIES * size_bytes / 1e9:.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB is free."
        )


def read_patches_h5(file: h5py.File, features_name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Features and their coordinates, checked against each other."""
    features, coords = read_dataset(file, features_name), read_dataset(file, "coords")
    if not features.size and not coords.size:
        return np.empty((0, 0), np.float32), np.empty((0, 2), np.int64)
    if features.ndim != 2 or coords.shape != (len(features), 2):
        raise SlideError(f"{file.filename} has features {features.shape} but coords {coords.shape}.")
    if coords.dtype.kind not in "iuf" or not ((coords >= 0) & (coords <= MAX_INDEX)).all():
        raise SlideError(f"{file.filename} has coordinates that are negative, huge or not numbers.")
    return features, coords


def read_tensor(path: Path, dimensions: int) -> NDArray[Any]:
    """A bare tensor, through torch's loader that runs no code."""
    import torch

    try:
        _require_room(path.stat().st_size, path)
        with warnings.catch_warnings(action="ignore"):
            tensor = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise SlideError(f"{path} is cut short, or holds pickled objects, which are never loaded.") from error
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != dimensions:
        held = (
            f"a tensor of shape {tuple(tensor.shape)}"
            if isinstance(tensor, torch.Tensor)
            else type(tensor).__name__
        )
        raise SlideError(f"{path} holds {held}, not a tensor of {dimensions} dimensions. Check --format.")
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def write_tensor(path: Path, array: NDArray[Any]) -> None:
    import torch

    with written_whole(path) as partial, partial.open("wb") as file:
        torch.save(torch.from_numpy(array.astype(np.float32, copy=False)), file)


def placed_freely(features: NDArray[Any], coords: NDArray[Any], hints: Hints) -> ForeignLevel:
    """Pixel corners on no known lattice, such as CLAM's, which starts one at each contour."""
    step_px = usual_step(coords)
    return ForeignLevel(
        features=features,
        magnification=hints.magnification or UNKNOWN_MAGNIFICATION,
        coordinates="free",
        uv=(coords // (step_px or _USUAL_PATCH_PX)).astype(np.int64),
        xy=coords,
        footprint_px=step_px,
    )


def usual_step(coords: NDArray[Any]) -> float | None:
    """The commonest distance from a patch to the next in its row or column."""
    gaps = []
    for line, along in (coords.T, coords.T[::-1]):
        order = np.lexsort((along, line))
        steps = np.diff(along[order].astype(float))
        gaps.append(steps[(np.diff(line[order]) == 0) & (steps > 0)])
    values, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None


def distinct_keys(uv: Keys) -> Keys:
    """Patches that share a cell are moved to the nearest free ones, so that none is lost."""
    _, first = np.unique(z_order(uv), return_index=True)
    if len(first) == len(uv):
        return uv
    uv, taken = uv.copy(), set(map(tuple, uv.tolist()))
    # One search a cell, so that many patches in one cell do not each start again.
    searches: dict[tuple[int, int], Iterator[tuple[int, int]]] = {}
    for row in np.setdiff1d(np.arange(len(uv)), first):
        u, v = uv[row].tolist()
        cells = searches.setdefault((u, v), _cells_around(u, v))
        uv[row] = cell = next(cell for cell in cells if cell not in taken and min(cell) >= 0)
        taken.add(cell)
    return uv


def _cells_around(u: int, v: int) -> Iterator[tuple[int, int]]:
    for reach in count(1):
        for side in sorted(range(-reach, reach + 1), key=abs):
            yield from (
                (u + reach, v + side),
                (u + side, v + reach),
                (u - reach, v + side),
                (u + side, v - reach),
            )
