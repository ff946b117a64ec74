"""STAMP: `EXTRACTOR-HASH/.../SLIDE.h5`, with coordinates in micrometres."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from ..core.errors import FeatureStoreError, SlideError
from ..core.grid import MPP_AT_1X
from .foreign import (
    ForeignLevel,
    Hints,
    Listing,
    StoredLevel,
    create_h5,
    files_named,
    open_h5,
    placed_freely,
    read_patches_h5,
    usual_step,
)

_DEFAULT_TILE_UM, _DEFAULT_TILE_PX = 256, 224


def find(root: Path, hints: Hints) -> Listing:
    files = defaultdict(list)
    for path in files_named(root, r".*\.h5"):
        files[path.stem].append(path)
    return Listing(dict(files))


def read(path: Path, hints: Hints) -> ForeignLevel:
    with open_h5(path) as file:
        stated = dict(file.attrs)
        if stated.get("feat_type", "tile") != "tile":
            raise SlideError(f"{path} holds one {stated['feat_type']} feature, not those of patches.")
        features, coords = read_patches_h5(file, "feats")
    size_px = int(stated.get("tile_size_px", _DEFAULT_TILE_PX))
    tile_um = stated.get("tile_size_um", stated.get("tile_size") if stated.get("unit") == "um" else None)
    if tile_um is None:
        # The oldest files state nothing. STAMP's own count in pixels of its resized tiles.
        if (usual_step(coords) or 0) % _DEFAULT_TILE_PX or (coords % _DEFAULT_TILE_PX).any():
            return placed_freely(features, coords, hints)
        tile_um, coords = _DEFAULT_TILE_UM, coords * (_DEFAULT_TILE_UM / _DEFAULT_TILE_PX)
    return ForeignLevel(
        features=features,
        magnification=float(stated.get("magnification", MPP_AT_1X * size_px / float(tile_um))),
        coordinates="grid",
        # STAMP rounds its stride up to whole pixels, so positions drift a little.
        uv=np.rint(coords / tile_um).astype(np.int64),
        xy=coords / hints.mpp if hints.mpp else None,
        footprint_px=float(tile_um) / hints.mpp if hints.mpp else None,
        patch_size_px=size_px,
        encoder=str(stated["extractor"]) if "extractor" in stated else None,
    )


def write(root: Path, level: StoredLevel) -> None:
    size_px, mpp, footprint_px = level.recipe.patch_size_px, level.record.mpp, level.footprint_px
    if level.recipe.coordinates == "none" or not (level.magnification and size_px):
        raise FeatureStoreError(
            "STAMP's files need coordinates, a magnification and a patch size, and this set lacks one. "
            "Export as clam, or import it again with --magnification and --patch-size."
        )
    tile_um = footprint_px * mpp if footprint_px and mpp else size_px * MPP_AT_1X / level.magnification
    tiles = level.bag.xy / footprint_px if footprint_px and level.has_pixel_positions else level.bag.uv
    with create_h5(root / f"{level.record.slide}.h5") as file:
        file["feats"], file["coords"] = level.bag.features, (tiles * tile_um).astype(np.float32)
        # No stamp_version: STAMP refuses one that is newer than its own.
        file.attrs.update(tile_size_um=tile_um, tile_size_px=size_px, unit="um", feat_type="tile")
        file.attrs.update(extractor=level.encoder, magnification=level.magnification)
