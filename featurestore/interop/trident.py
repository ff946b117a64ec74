"""TRIDENT: `JOB/20x_256px_0px_overlap/features_ENCODER/SLIDE.h5`."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from ..core.errors import FeatureStoreError, SlideError
from .foreign import (
    ForeignLevel,
    Hints,
    Listing,
    StoredLevel,
    create_h5,
    files_named,
    open_h5,
    read_patches_h5,
)


def find(root: Path, hints: Hints) -> Listing:
    """A job's folder gives every magnification of one encoder."""
    paths = files_named(root, r".*\.h5")
    in_job = [path for path in paths if path.parent.name.startswith("features_")]
    wanted = [path for path in in_job if path.parent.name == f"features_{hints.encoder}"]
    paths = wanted or in_job or [path for path in paths if path.parent.name != "patches"]
    kinds = {
        (p.parent.name, re.sub(r"^[\d.]+x_", "", p.parent.parent.name)): p.parent for p in paths if in_job
    }
    if len(kinds) > 1:
        listed = "\n".join(f"  {folder}" for folder in kinds.values())
        raise FeatureStoreError(
            f"{root} holds several kinds of features. Import one folder, or give --encoder:\n{listed}"
        )
    files: dict[str, list[Path]] = defaultdict(list)
    skipped: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        is_locked = path.with_name(f"{path.name}.lock").exists() or path.with_suffix(".lock").exists()
        (skipped["unfinished: it has a .lock file"] if is_locked else files[path.stem]).append(path)
    return Listing(dict(files), dict(skipped))


def read(path: Path, hints: Hints) -> ForeignLevel:
    with open_h5(path) as file:
        features, coords = read_patches_h5(file, "features")
        stated = {name: value for name, value in file["coords"].attrs.items() if str(value) != "None"}
        encoder = file["features"].attrs.get("encoder")
    try:
        size_px, magnification = int(stated["patch_size"]), float(stated["target_magnification"])
        scale, overlap_px = (
            float(stated["level0_magnification"]) / magnification,
            float(stated.get("overlap", 0)),
        )
    except KeyError as error:
        raise SlideError(
            f"{path} lacks TRIDENT's attribute {error}. Try --format clam, which needs none."
        ) from None
    step_px = round(size_px * scale) - round(overlap_px * scale)
    if step_px <= 0:
        raise SlideError(f"{path} states an overlap that is not below its patch size.")
    return ForeignLevel(
        features=features,
        magnification=magnification,
        coordinates="free" if overlap_px else "grid",
        uv=np.rint(coords / step_px).astype(np.int64),
        xy=coords,
        footprint_px=size_px * scale,
        patch_size_px=size_px,
        encoder=encoder if isinstance(encoder, str) and encoder != "None" else None,
        width_px=int(stated.get("level0_width", 0)) or None,
        height_px=int(stated.get("level0_height", 0)) or None,
    )


def write(root: Path, level: StoredLevel) -> None:
    size_px, record = level.recipe.patch_size_px, level.record
    if not (level.has_pixel_positions and level.magnification and size_px):
        raise FeatureStoreError(
            "TRIDENT's files need level-0 positions, a magnification and a patch size, and this set lacks "
            "one. Export as clam, or import it again with --magnification, --patch-size or --mpp."
        )
    footprint_px = level.footprint_px or size_px
    folder = root / f"{level.magnification:g}x_{size_px}px_0px_overlap"
    features_folder = folder / f"features_{level.encoder}"
    attributes = {
        "patch_size": size_px,
        "patch_size_level0": int(footprint_px),
        "level0_magnification": level.magnification * footprint_px / size_px,
        "target_magnification": level.magnification,
        "overlap": 0,
        "name": record.slide,
        "savetodir": folder.name,
        "level0_width": record.width_px or "None",
        "level0_height": record.height_px or "None",
    }
    with create_h5(folder / "patches" / f"{record.slide}_patches.h5") as file:
        file.create_dataset("coords", data=level.bag.xy).attrs.update(attributes)
    with create_h5(features_folder / f"{record.slide}.h5") as file:
        file.create_dataset("coords", data=level.bag.xy).attrs.update(attributes)
        features = file.create_dataset("features", data=level.bag.features.astype(np.float32, copy=False))
        features.attrs.update(name=record.slide, savetodir=features_folder.name, encoder=level.encoder)
