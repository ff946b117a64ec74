"""CLAM: `h5_files/SLIDE.h5` with coordinates, and `pt_files/SLIDE.pt` without."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from ..core.grid import UNKNOWN_MAGNIFICATION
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
    read_tensor,
    write_tensor,
)


def find(root: Path, hints: Hints) -> Listing:
    """The h5 files if there are any. CLAM appends to those, and writes the .pt once one is complete."""
    tensors = files_named(root, r".*\.pt")
    tables = [path for path in files_named(root, r".*\.h5") if path.parent.name != "patches"]
    finished = {path.stem for path in tensors}
    files: dict[str, list[Path]] = defaultdict(list)
    skipped: dict[str, list[Path]] = defaultdict(list)
    for path in tables or tensors:
        is_unfinished = finished and path.stem not in finished
        (skipped["unfinished: it has no .pt file"] if is_unfinished else files[path.stem]).append(path)
    for path in tensors:
        if path.stem not in files:
            skipped["no h5 file gives its coordinates; import pt_files by itself"].append(path)
    return Listing(dict(files), dict(skipped))


def read(path: Path, hints: Hints) -> ForeignLevel:
    magnification = hints.magnification or UNKNOWN_MAGNIFICATION
    if path.suffix.lower() == ".pt":
        features = read_tensor(path, 2)
        rows = np.arange(len(features))
        return ForeignLevel(
            features=features,
            magnification=magnification,
            coordinates="none",
            uv=np.column_stack([rows, 0 * rows]),
        )
    with open_h5(path) as file:
        return placed_freely(*read_patches_h5(file, "feats" if "feats" in file else "features"), hints)


def write(root: Path, level: StoredLevel) -> None:
    if level.has_pixel_positions:
        with create_h5(root / "h5_files" / f"{level.record.slide}.h5") as file:
            file["features"] = level.bag.features.astype(np.float32, copy=False)
            file["coords"] = level.bag.xy.astype(np.int32)
    write_tensor(root / "pt_files" / f"{level.record.slide}.pt", level.bag.features)
