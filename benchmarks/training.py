"""The models' speed and memory, on made-up features of real size."""

import json
import shutil
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from featurestore import open_store
from featurestore.core.grid import z_sorted
from featurestore_trainers import MODELS, Pyramid
from featurestore_trainers.tasks import Survival
from made_stores import store_of
from plain_paths import PlainPaths, dense_grids
from timing import FS, SCRATCH, main, median_seconds, peak_bytes, report

LEVELS = (0.625, 1.25, 2.5, 5.0, 10.0)
SURVIVAL = Survival(bin_edges=(1.0, 2.0, 3.0), censored_weight=0.6)
RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((20000, 1024), np.float32).astype(np.float16)


def section(magnifications=LEVELS):
    """An ellipse of tissue on a 40× scan of 60,000 to 130,000 pixels a side, as in TCGA."""
    cells = (RNG.uniform(60_000, 130_000, 2) * (1, 0.8) / 1024 * max(magnifications) / 10).astype(int)
    u, v = np.ogrid[-1 : 1 : cells[0] * 1j, -1 : 1 : cells[1] * 1j]
    finest = np.argwhere(u**2 + v**2 < 0.6)
    keys = {level: z_sorted(finest // round(max(magnifications) / level)) for level in magnifications}
    rows = {level: RNG.integers(len(FEATURES), size=len(uv)) for level, uv in keys.items()}
    return {level: (uv, FEATURES[rows[level]]) for level, uv in keys.items()}


def cohort(name, count, magnifications=LEVELS):
    folder = SCRATCH / name
    if not (folder / "labels.csv").exists():
        shutil.rmtree(folder, ignore_errors=True)
        store_of(folder, ((f"s{number}", section(magnifications)) for number in range(count)), 1024)
        rows = [f"s{number},{RNG.exponential(30):.1f},{number % 2}" for number in range(count)]
        (folder / "labels.csv").write_text("\n".join(["patient,time,event", *rows]))
    return open_store(folder)


def step_seconds(model, optimizer, logits_of):
    targets = torch.from_numpy(np.column_stack([RNG.integers(4, size=32), RNG.integers(2, size=32)]))

    def step():
        SURVIVAL.loss(logits_of(model), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, 9)


def paths_step():
    store = cohort("paths-64", 64)
    batches = [list(store.records)[:32], list(store.records)[32:]]
    ours, names = MODELS["paths"](1024, SURVIVAL), cycle(batches)
    seconds = step_seconds(
        ours,
        ours.survival_schedule.make_optimizer(ours.parameters()),
        lambda model: model(Pyramid.join([Pyramid.load(store, s, LEVELS[0]) for s in next(names)])).logits,
    )
    plain, grids = (
        PlainPaths(1024, 4),
        cycle([[dense_grids(store, s, LEVELS) for s in each] for each in batches]),
    )
    baseline = step_seconds(
        plain, torch.optim.AdamW(plain.parameters(), 2e-5), lambda model: model(next(grids))
    )
    rows = [
        ["ours, from the store", seconds, 1],
        ["plain and padded, from memory", baseline, baseline / seconds],
    ]
    report("One PATHS step: 32 slides, d = 1024", ["", "seconds", "against ours"], rows)


def ht_mil_inference():
    keys = z_sorted(np.argwhere(np.ones((100, 100))))
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, torch.no_grad():
        bag = Pyramid.load(store_of(Path(folder), {"s": {20: (keys, FEATURES[:10000])}}, 1024), "s", 20)
        models = {size: MODELS["ht-mil"](1024, SURVIVAL, group_size=size).eval() for size in (1, 2, 4, 8)}
        seconds = {size: median_seconds(lambda model=model: model(bag), 3) for size, model in models.items()}
    rows = [[size, taken, seconds[1] / taken] for size, taken in seconds.items()]
    report("HT-MIL inference on 10,000 patches", ["group size", "seconds", "speed-up"], rows)


def train_briefly(model, store, epochs):
    """Two folds through `fs train`."""
    with tempfile.TemporaryDirectory() as run:
        labels = ["--store", store.location, "--labels", store.location / "labels.csv"]
        peak = peak_bytes(FS, "train", model, *labels, "--folds", 2, "--epochs", epochs, "--out", run)
        histories = [json.loads(path.read_text())["history"] for path in Path(run).glob("*/result.json")]
    seconds, waited = (
        sum(sum(history[name]) for history in histories) for name in ("seconds", "waiting_seconds")
    )
    return [
        model,
        len(store.records),
        store.table.count_rows() * 2048 / 1e9,
        seconds,
        waited / seconds,
        peak / 1e9,
    ]


def whole_training():
    rows = [
        train_briefly("paths", cohort("paths-1000", 1000), 3),
        train_briefly("ht-mil", cohort("bags-40", 40, [20.0]), 1),
    ]
    headers = [
        "model",
        "slides",
        "features, GB",
        "seconds in epochs",
        "share waiting for data",
        "peak memory, GB",
    ]
    report("Through fs train", headers, rows)


if __name__ == "__main__":
    main(paths_step=paths_step, ht_mil_inference=ht_mil_inference, whole_training=whole_training)
