"""Whole ingests against the peers and the encoder alone, and a worker's memory.

LAZYSLIDE_PYTHON and SLIDE2VEC_PYTHON name the interpreters of environments with those and openslide-bin.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from compose import Palette, composed
from featurestore.encoders.engines import plan_engine
from featurestore.encoders.resolve import resolve_encoder
from featurestore.system.threads import Threads
from timing import FS, SCRATCH, forget_pages, main, median_seconds, peak_bytes, report, run_timed

VIT, SIX_LEVELS = "vit_small_patch16_224.dino", "0.625,1.25,2.5,5,10,20"
PEERS = {"plain": sys.executable} | {
    name: os.environ[key]
    for name in ("lazyslide", "slide2vec")
    if (key := f"{name.upper()}_PYTHON") in os.environ
}
# The one that wins in `peers`.
FASTEST = ["lazyslide" if "lazyslide" in PEERS else "plain"]
HEADERS = [
    "",
    "patches",
    "seconds",
    "once started, /s",
    "encoder alone, /s",
    "share",
    "best peer",
    "its /s",
    "speed-up",
]


def encoder_alone(name):
    """Patches a second with pixels already in memory."""
    with tempfile.TemporaryDirectory() as scratch:
        engine = plan_engine(resolve_encoder(name), 256, "cpu", Path(scratch)).start(
            len(os.sched_getaffinity(0))
        )
    pixels = np.random.default_rng(0).integers(256, size=(engine.batch_size, 256, 256, 3), dtype=np.uint8)
    threads = Threads(engine.lanes, "encode")
    return 20 * len(pixels) / median_seconds(lambda: list(threads.map_ahead(engine, [list(pixels)] * 20)), 3)


def race(title, slides, encoder="resnet50", levels="20", peers=PEERS, cold=False, peer_slides=None):
    """Whole processes, start-up included. The encoder alone is timed just before and just after ours."""
    limits = [encoder_alone(encoder)]
    forget_pages(slides if cold else [])
    with tempfile.TemporaryDirectory(dir=SCRATCH) as store:
        options = ["--store", store, "--encoder", encoder, "--magnifications", levels, "--json"]
        seconds, printed = run_timed(FS, "ingest", *slides, *options)
    limit, result, rates = np.mean([*limits, encoder_alone(encoder)]), json.loads(printed), {}
    for peer in peers:
        forget_pages(slides if cold else [])
        taken, printed = run_timed(
            PEERS[peer], Path(__file__).with_name("peers.py"), peer, encoder, levels, *slides[:peer_slides]
        )
        rates[peer] = int(printed.split()[-1]) / taken
    patches, best = result["patches"], max(rates, key=rates.get, default=None)
    steady = patches / result["embedding_seconds"]
    row = [
        title,
        patches,
        seconds,
        steady,
        limit,
        steady / limit,
        best,
        rates.get(best),
        best and patches / seconds / rates[best],
    ]
    print(row, rates, file=sys.stderr)
    return row


def peers():
    slides = [composed(f"cohort/{seed}", 17500, 14000, seed=seed) for seed in range(3)]
    report("Ingest against every peer", HEADERS, [race("three 40× JPEG slides", slides)])


def kinds():
    jpeg = [composed("kinds/40x", 19000, 15000, seed=11)]
    cases = {
        "biopsy": {"slides": [composed("kinds/biopsy", 24000, 3000, seed=12)]},
        "40× JPEG 2000": {"slides": [composed("kinds/j2k", 19000, 15000, codec="j2k", seed=13)]},
        "20× JPEG": {"slides": [composed("kinds/20x", 9500, 7500, 20, seed=14)]},
        "30× JPEG, resampled": {"slides": [composed("kinds/30x", 14000, 11000, mpp=0.34, seed=15)]},
        "six levels, cold cache": {"slides": jpeg, "levels": SIX_LEVELS, "cold": True},
        "ViT-S/16": {"slides": jpeg, "encoder": VIT},
    }
    report(
        "Ingest of one slide of each kind",
        HEADERS,
        [race(title, peers=FASTEST, **case) for title, case in cases.items()],
    )


def resection():
    report(
        "Ingest of a resection",
        HEADERS,
        [race("50,000 × 40,000", [composed("kinds/resection", 50_000, 40_000, seed=16)], peers=FASTEST)],
    )


def tiny(count=500):
    paths = [SCRATCH / f"tiny/{number}.svs" for number in range(count)]
    if not paths[-1].exists():
        palette = Palette(20)
        for seed, path in enumerate(paths):
            palette.write(path, palette.section(1150, 1000, seed), downsamples=(1, 4))
    report(
        "Ingest of tiny slides; the peer gets 60",
        HEADERS,
        [race(f"{count} slides", paths, peers=FASTEST, peer_slides=60)],
    )


def peak_worker_bytes(path):
    with tempfile.TemporaryDirectory() as store:
        return peak_bytes(FS, "ingest", path, "--store", store, process_name="ray::Worker")


def memory():
    slides = {
        "4,000 × 3,000": composed("small", 4000, 3000),
        "100,000 × 80,000": composed("huge-sparse", 100_000, 80_000, tissue_share=0.15),
        "100,000 × 80,000, no pyramid": composed(
            "huge-flat", 100_000, 80_000, downsamples=[1], tissue_share=0.15
        ),
    }
    rows = [[name, peak_worker_bytes(path) / 1e9] for name, path in slides.items()]
    report("A worker's peak resident memory, model included: resnet50, six levels", ["40× slide", "GB"], rows)


if __name__ == "__main__":
    main(peers=peers, kinds=kinds, resection=resection, tiny=tiny, memory=memory)
