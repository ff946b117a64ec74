"""Ingest against its peers, the reader against OpenSlide, and a worker's memory.

LAZYSLIDE_PYTHON names the interpreter of an environment that has lazyslide and openslide-bin.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import openslide

from compose import Palette
from featurestore.grid import SlideGrid, z_sorted
from featurestore.ingest.encoders import resolve_encoder
from featurestore.ingest.engines import plan_engine
from featurestore.ingest.patches import read_patches
from featurestore.ingest.slide import Slide
from featurestore.threads import Threads
from timing import FS, SCRATCH, main, median_seconds, peak_bytes, report, run_timed


def composed(name, width_px, height_px, magnification=40, codec="jpeg", downsamples=(1, 4, 16), **section):
    path = SCRATCH / f"{name}.svs"
    if not path.exists():
        palette = Palette(magnification, codec)
        palette.write(
            path.with_suffix(".partial"), palette.section(width_px, height_px, **section), downsamples
        )
        path.with_suffix(".partial").rename(path)
    return path


def encoder_alone(name):
    """Patches a second with pixels already in memory."""
    with tempfile.TemporaryDirectory() as scratch:
        engine = plan_engine(resolve_encoder(name), 256, "cpu", Path(scratch)).start(
            len(os.sched_getaffinity(0))
        )
    batches = [list(np.zeros((engine.batch_size, 256, 256, 3), np.uint8))] * 40
    threads = Threads(engine.lanes, "encode")
    return 40 * engine.batch_size / median_seconds(lambda: list(threads.map_ahead(engine, batches)), 3)


def whole():
    slides = [composed(f"cohort/{seed}", 17500, 14000, seed=seed) for seed in range(3)]
    limit = encoder_alone("resnet50")
    with tempfile.TemporaryDirectory() as store:
        seconds, printed = run_timed(
            FS, "ingest", *slides, "--store", store, "--magnifications", 20, "--json"
        )
    rows = [["fs ingest", json.loads(printed)["patches"], seconds]]
    for peer, python in {"plain": sys.executable, "lazyslide": os.environ.get("LAZYSLIDE_PYTHON")}.items():
        if python:
            seconds, printed = run_timed(python, Path(__file__).with_name("peers.py"), peer, *slides)
            rows.append([peer, int(printed.split()[-1]), seconds])
    ours = rows[0][1] / rows[0][2]
    report(
        f"Whole ingest with start-up, resnet50 at 20× from 40× JPEG. Encoder alone: {limit:.1f} patches/s",
        ["", "patches", "seconds", "patches/s", "our speed-up"],
        [[*row, row[1] / row[2], ours / (row[1] / row[2])] for row in rows],
    )


def reading_rates(path, footprint_px, fast=True):
    keys = z_sorted(np.argwhere(np.ones((20, 20))) + 4)

    def ours():
        with Slide(path, fast=fast) as slide:
            grid = SlideGrid(slide.width_px, slide.height_px, 256, 20, footprint_px)
            for _ in read_patches(slide, grid, {20: keys}, Threads(1, "read")):
                pass

    def per_patch():
        with openslide.OpenSlide(path) as slide:
            for corner in (keys * footprint_px).tolist():
                region = np.asarray(slide.read_region(corner, 0, (footprint_px, footprint_px)).convert("RGB"))
                cv2.resize(region, (256, 256), interpolation=cv2.INTER_AREA)

    rates = [len(keys) / median_seconds(work, 3) for work in (ours, per_patch)]
    return [round(rates[0]), round(rates[1]), rates[0] / rates[1]]


def reader():
    jpeg = composed("dense-40x", 15000, 15000, tissue_share=2)
    cases = {
        "40× JPEG": (jpeg, 512),
        "20× JPEG": (composed("dense-20x", 7500, 7500, 20, tissue_share=2), 256),
        "30× JPEG, resampled": (jpeg, 384),
        "40× JPEG 2000": (
            composed("dense-j2k", 15000, 15000, codec="j2k", downsamples=[1], tissue_share=2),
            512,
        ),
        "40×, our OpenSlide path": (jpeg, 512, False),
    }
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rows = [[name, *reading_rates(*case)] for name, case in cases.items()]
    os.sched_setaffinity(0, cores)
    report("Patches a second at 20× on one core", ["scan", "ours", "OpenSlide per patch", "ratio"], rows)


def peak_worker_bytes(path):
    with tempfile.TemporaryDirectory() as store:
        return peak_bytes(FS, "ingest", path, "--store", store, process_name="ray::Worker")


def memory():
    slides = {
        "4,000 × 3,000": composed("small", 4000, 3000),
        "100,000 × 80,000": composed("huge", 100_000, 80_000),
        "100,000 × 80,000, no pyramid": composed("huge-flat", 100_000, 80_000, downsamples=[1]),
    }
    rows = [[name, peak_worker_bytes(path) / 1e9] for name, path in slides.items()]
    report("A worker's peak resident memory, model included: resnet50, six levels", ["40× slide", "GB"], rows)


if __name__ == "__main__":
    main(whole=whole, reader=reader, memory=memory)
