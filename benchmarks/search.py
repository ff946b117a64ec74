"""Search and reports on large made-up cohorts, and what search finds among the real tiles."""

import json
import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from browser import browser_page
from compose import composed
from featurestore import IngestResult, Recipe, ScaleOption, open_store
from featurestore.core.grid import z_sorted
from featurestore.store.publishing import Publisher
from featurestore.store.writing import create_set
from featurestore.system.threads import Threads
from featurestore.tissue.mapping import map_slide
from made_stores import stage, store_of
from spoiled_cohort import write_spoiled_cohort
from tile_features import large_cohort, perturbed_slide, real_tiles
from timing import FS, SCRATCH, main, peak_bytes, report, run_timed

QUERIES = 100


def million():
    """The truth is a plain product over every vector. No query is asked twice, or is the warm-up."""
    store, rng = large_cohort(), np.random.default_rng(1)
    if store.table.has_index:
        store.table.drop_index("feature_idx")
    began = time.perf_counter()
    peak = peak_bytes(FS, "index", "--store", store.location)
    build_seconds, store = time.perf_counter() - began, open_store(store.location)
    slides = list(store.placements)
    keys = [
        (s, 20, *rng.choice(store.keys(s, 20)).tolist()) for s in rng.choice(slides, QUERIES + 1).tolist()
    ]
    queries = torch.nn.functional.normalize(
        torch.tensor(np.concatenate([store.read(*k[:2], [k[2:]]).features for k in keys])).float()
    )
    features = torch.cat(
        [torch.nn.functional.normalize(torch.from_numpy(store.read(s, 20).features).float()) for s in slides]
    )
    scores, rows = (queries @ features.T).view(len(keys), len(slides), -1), []
    began = time.perf_counter()
    (features @ queries[0]).topk(10)
    plain_ms = 1e3 * (time.perf_counter() - began)
    for title, options in {
        "indexed": {},
        "other slides, one hit each": {"exclude": "slide", "per_slide": 1},
        "exact": {"exact": True},
    }.items():
        store, times, recalls = open_store(store.location), [], []
        for key, own in list(zip(keys, scores, strict=True))[: 11 if title == "exact" else None]:
            began = time.perf_counter()
            found = store.search(key, 10, **options)["score"].to_numpy()
            times.append(1e3 * (time.perf_counter() - began))
            truth = own.amax(1).topk(11).values[1:] if "exclude" in options else own.flatten().topk(10).values
            recalls.append(np.sum(found >= float(truth[-1]) - 1e-6) / 10)
        # Early queries load the index's partitions as they first touch them.
        tails = [np.quantile(half, 0.95) for half in np.array_split(times[1:], 2)]
        rows.append([title, np.mean(recalls[1:]), np.median(times[1:]), *tails, times[0]])
    command_s = run_timed(FS, "search", "s7", "--at", "20,1,1", "--store", store.location)[0]
    report(
        f"Search of 1,000,000 × 1024. fs index: {build_seconds:.0f} s, {peak / 1e9:.1f} GB at its peak. "
        f"fs search: {command_s:.1f} s. A product over float32 in memory: {plain_ms:.0f} ms",
        ["", "recall@10", "median ms", "95th percentile, first half", "second half", "first query"],
        rows,
    )


def classes():
    features, kinds, sources = real_tiles()
    keys = z_sorted(np.argwhere(np.ones((64, 64))))
    members = {f"HE-{source}": np.flatnonzero(sources == source) for source in np.unique(sources)}
    tile_at = {
        (slide, *key): tile
        for slide, own in members.items()
        for key, tile in zip(keys.tolist(), own, strict=False)
    }
    with tempfile.TemporaryDirectory() as folder:
        store = store_of(
            Path(folder), {s: {20: (keys[: len(own)], features[own])} for s, own in members.items()}, 1024
        )
        shares, chances = [], []
        for (slide, u, v), tile in tile_at.items():
            hits = store.search((slide, 20, u, v), 10, exclude="slide").to_pylist()
            shares.append([kinds[tile_at[hit["slide"], hit["u"], hit["v"]]] == kinds[tile] for hit in hits])
            chances.append(np.mean(kinds[sources != sources[tile]] == kinds[tile]))
    rows = [[len(shares), np.mean(shares, axis=0)[0], np.mean(shares), np.mean(chances)]]
    report(
        "Hits from other source slides that share the tile's class",
        ["tiles", "first", "first ten", "chance"],
        rows,
    )


def spoiled():
    with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
        kinds, store = write_spoiled_cohort(Path(name), 100, seed=7), ["--store", f"{name}/store"]
        run_timed(FS, "ingest", name, "--magnifications", 20, *store)
        flagged = json.loads(run_timed(FS, "report", "-o", f"{name}/report", "--json", *store)[1])["flagged"]
    rows = [
        [slide, kinds.get(slide, "not spoiled"), "; ".join(reasons)] for slide, reasons in flagged.items()
    ]
    report("Every flagged slide of 100, in the report's order", ["slide", "truth", "reasons"], rows)


def pictured_cohort(count):
    """Made-up features, with the pictures and the 5× to 20× grids of a 70,000 × 56,000 scan."""
    folder = SCRATCH / f"pictured-{count}"
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        recipe = Recipe(width=1024, patch_size_px=256, base_magnification=20.0, scale_tolerance=0.1)
        store, pool = (
            create_set(folder, "made", recipe),
            perturbed_slide(0, 20_000, real_tiles()).astype(np.float16),
        )
        path = composed("resection", 70_000, 56_000, tissue_share=0.25)
        with (
            map_slide(path, recipe, ScaleOption(), Threads(2, "read")) as mapped,
            Publisher(store, IngestResult("", "")) as publisher,
        ):
            keys = {level: mapped.mask.keys(level) for level in (5.0, 10.0, 20.0)}
            for number in range(count):
                update = stage(
                    store,
                    f"s{number}",
                    {m: (uv, pool[13 * number % 9973 :][: len(uv)]) for m, uv in keys.items()},
                )
                publisher.add(replace(update, record=mapped.described(update.record)), 1)
                publisher.commit_if_due()
        (folder / "complete").touch()
    return open_store(folder)


def reports():
    rows = []
    for store in map(pictured_cohort, (100, 1000)):
        with tempfile.TemporaryDirectory(dir=SCRATCH) as name, browser_page() as page:
            began = time.perf_counter()
            peak = peak_bytes(FS, "report", "--store", store.location, "-o", name)
            built = time.perf_counter()
            page.goto(Path(name, "index.html").as_uri())
            page.wait_for_function("() => document.querySelector('article img').naturalWidth > 0")
            size = sum(map(os.path.getsize, Path(name).rglob("*")))
            rows.append(
                [
                    len(store.records),
                    store.table.count_rows(),
                    built - began,
                    peak / 1e9,
                    size / 1e6,
                    time.perf_counter() - built,
                ]
            )
    report("fs report", ["slides", "patches", "seconds", "peak GB", "MB", "seconds to open"], rows)


if __name__ == "__main__":
    main(million=million, classes=classes, spoiled=spoiled, reports=reports)
