"""ResNet-50 features of the real tiles, and a large made-up cohort that has their structure."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np

from compose import data_folder
from featurestore import open_store
from featurestore.core.grid import z_sorted
from featurestore.encoders.engines import plan_engine
from featurestore.encoders.resolve import resolve_encoder
from featurestore.system.threads import Threads, batched
from made_stores import store_of
from timing import SCRATCH


def real_tiles():
    """Each tile's features, class and source slide."""
    paths, kept = sorted((data_folder() / "tiles").glob("*/*")), SCRATCH / "tile-features.npy"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as scratch:
            plan = plan_engine(resolve_encoder("resnet50"), 144, "cpu", Path(scratch))
            engine = plan.start(len(os.sched_getaffinity(0)))
        tiles = (cv2.imread(path, cv2.IMREAD_COLOR_RGB)[:144, :144] for path in paths)
        np.save(
            kept, np.concatenate(list(Threads(engine.lanes, "encode").map_ahead(engine, batched(tiles, 4))))
        )
    sources = [int(re.search(r"HE-(\d+)", path.name)[1]) for path in paths]
    return np.load(kept), np.array([path.parent.name for path in paths]), np.array(sources)


def perturbed_slide(seed, patches, tiles):
    """Blends of three tiles of a class, shifted for the slide, with noise of the tiles' own covariance."""
    (features, classes, _), rng = tiles, np.random.default_rng(seed)
    kinds = np.unique(classes)
    members = [np.flatnonzero(classes == kind) for kind in kinds]
    of_patch = rng.choice(len(kinds), patches, p=rng.dirichlet(np.ones(len(kinds))))
    picks = np.zeros((patches, 3), int)
    for kind, own in enumerate(members):
        picks[of_patch == kind] = rng.choice(own, ((of_patch == kind).sum(), 3))
    blended = np.einsum("pk,pkd->pd", rng.dirichlet((2, 1, 1), patches).astype(np.float32), features[picks])
    centred = features - features.mean(0)
    noise = rng.standard_normal((patches + 1, 64), np.float32) @ centred[rng.choice(len(centred), 64)] / 8
    return (blended + 0.3 * noise[1:] + 0.2 * noise[0]).clip(0)


def large_cohort(slides=1000, patches=1000):
    """Four fifths of the patches are at 20×, and the rest at 10×."""
    folder = SCRATCH / f"perturbed-{slides}"
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        tiles, keys, coarse = real_tiles(), z_sorted(np.argwhere(np.ones((128, 128)))), patches // 5

        def levels(seed):
            features = perturbed_slide(seed, patches, tiles)
            return {10: (keys[:coarse], features[:coarse]), 20: (keys[: patches - coarse], features[coarse:])}

        store_of(folder, ((f"s{number}", levels(number)) for number in range(slides)), 1024)
        (folder / "complete").touch()
    return open_store(folder)
