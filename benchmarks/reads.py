"""Reading the store against the files that other tools write. Random features."""

import tempfile
from itertools import cycle
from pathlib import Path

import h5py
import numpy as np
import torch

from featurestore import child_keys, open_store
from featurestore.core.grid import z_order, z_sorted
from made_stores import store_of
from timing import SCRATCH, forget_pages, main, median_seconds, report

SLIDES = [f"s{number}" for number in range(32)]
KEYS = z_sorted(np.argwhere(np.ones((100, 100))))
RNG = np.random.default_rng(0)


def write_everywhere(folder):
    features = RNG.random((len(KEYS), 1024), np.float32)
    store_of(folder, ((slide, {20: (KEYS, features)}) for slide in SLIDES), 1024)
    for slide in SLIDES:
        torch.save(torch.from_numpy(features), folder / f"{slide}.pt")
        with h5py.File(folder / f"{slide}.half.h5", "w") as file:
            file["features"], file["coords"] = features.astype(np.float16), KEYS
        with h5py.File(folder / f"{slide}.trident.h5", "w") as file:
            file.create_dataset("features", data=features, chunks=(1, 1024))
            file.create_dataset("coords", data=KEYS, chunks=(1, 2))


def read_h5(path, rows=slice(None), with_coords=False):
    with h5py.File(path) as file:
        return file["features"][rows], with_coords and file["coords"][:]


def compare(title, ways, inputs):
    """Each way sees the same inputs, none twice in a row."""
    seconds = {}
    for name, way in ways.items():
        upcoming = cycle(inputs)
        for each in inputs:
            way(each)
        seconds[name] = median_seconds(lambda: way(next(upcoming)), len(inputs))  # noqa: B023
    ours = next(iter(seconds.values()))
    report(title, ["", "ms", "against ours"], [[name, 1e3 * s, s / ours] for name, s in seconds.items()])


def bags(folder):
    store = open_store(folder)
    compare(
        "One bag of 10,000 × 1024",
        {
            "store.read": lambda slide: store.read(slide, 20),
            "open_store, then a first read": lambda slide: open_store(folder, "made").read(slide, 20),
            "float32 .pt": lambda slide: torch.load(folder / f"{slide}.pt"),
            "float16 h5": lambda slide: read_h5(folder / f"{slide}.half.h5", with_coords=True),
            "TRIDENT's h5": lambda slide: read_h5(folder / f"{slide}.trident.h5", with_coords=True),
        },
        SLIDES,
    )


def cold_bags(folder):
    ways = {
        "store.read, keys included": lambda slide: store.read(slide, 20),
        "float32 .pt": lambda slide: torch.load(folder / f"{slide}.pt"),
        "float16 h5": lambda slide: read_h5(folder / f"{slide}.half.h5", with_coords=True),
    }
    store, rows = open_store(folder), []
    for name, way in ways.items():
        forget_pages(path for path in folder.rglob("*") if path.is_file())
        upcoming = iter(SLIDES)
        rows.append([name, 1e3 * median_seconds(lambda: way(next(upcoming)), len(SLIDES) - 1)])  # noqa: B023
    report("One bag of 10,000 × 1024 from a cold cache", ["", "ms"], rows)


def lookups(folder, title, draw_keys):
    store = open_store(folder)
    batches = [[(slide, draw_keys()) for slide in SLIDES] for _ in range(15)]
    codes = z_order(KEYS)
    # The h5 readers are told the row numbers, so they pay nothing to find the keys.
    inputs = [(batch, [(s, codes.searchsorted(z_order(uv))) for s, uv in batch]) for batch in batches]
    compare(
        f"80 patches from each of 32 slides, {title}",
        {
            "store.lookup": lambda both: store.lookup(both[0], 20),
            "float16 h5": lambda both: [read_h5(folder / f"{s}.half.h5", rows) for s, rows in both[1]],
            "TRIDENT's h5": lambda both: [read_h5(folder / f"{s}.trident.h5", rows) for s, rows in both[1]],
        },
        inputs,
    )


def reads():
    parents = z_sorted(KEYS // 2)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
        folder = Path(name)
        write_everywhere(folder)
        bags(folder)
        lookups(folder, "scattered", lambda: z_sorted(RNG.choice(KEYS, 80, replace=False)))
        lookups(
            folder, "children of 20 parents", lambda: child_keys(z_sorted(RNG.choice(parents, 20, False)))
        )
        cold_bags(folder)


if __name__ == "__main__":
    main(reads=reads)
