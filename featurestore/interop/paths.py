"""PATHS: `SLIDE_0.625.pt` and so on, each a dense rows × columns × d tensor with zeros for background."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from ..core.errors import FeatureStoreError
from ..core.grid import SCALE_TOLERANCE, pixel_scale
from .foreign import ForeignLevel, Hints, Listing, StoredLevel, files_named, read_tensor, write_tensor

_DEFAULT_PATCH_PX = 256


def find(root: Path, hints: Hints) -> Listing:
    files = defaultdict(list)
    for path in files_named(root, r".+_\d+\.\d{3}\.pt"):
        files[path.stem.rpartition("_")[0]].append(path)
    return Listing(dict(files))


def read(path: Path, hints: Hints) -> ForeignLevel:
    dense, magnification = read_tensor(path, 3), float(path.stem.rpartition("_")[2])
    # A real feature can sum to zero, so only a vector of zeros is background.
    present = dense.any(axis=2)
    uv, size_px = np.argwhere(present)[:, ::-1], hints.patch_size_px or _DEFAULT_PATCH_PX
    footprint_px = size_px * pixel_scale(hints.mpp, magnification, SCALE_TOLERANCE) if hints.mpp else None
    return ForeignLevel(
        features=dense[present],
        magnification=magnification,
        coordinates="grid",
        uv=uv,
        xy=uv * footprint_px if footprint_px else None,
        footprint_px=footprint_px,
        patch_size_px=size_px,
        grid_shape=(dense.shape[0], dense.shape[1]),
    )


def write(root: Path, level: StoredLevel) -> None:
    if level.recipe.coordinates != "grid":
        raise FeatureStoreError("PATHS's files need patches on a grid, which this set lacks. Export as clam.")
    record, bag = level.record, level.bag
    shapes = [bag.uv.max(axis=0)[::-1] + 1]
    if record.grid_shapes:
        shapes.append(record.grid_shapes[record.magnifications.index(level.magnification)])
    if level.footprint_px and record.width_px and record.height_px:
        shapes.append([math.ceil(size / level.footprint_px) for size in (record.height_px, record.width_px)])
    dense = np.zeros((*np.max(shapes, axis=0), level.recipe.width), np.float32)
    dense[bag.uv[:, 1], bag.uv[:, 0]] = bag.features
    write_tensor(root / f"{record.slide}_{level.magnification:.3f}.pt", dense)
