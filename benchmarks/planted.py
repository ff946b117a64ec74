"""Both papers' models on a cohort composed from real tiles, with small planted foci of tumour tiles.

Training and test slides are made from different source slides, and all are deleted once ingested.
"""

import json
import shutil
import tempfile

import numpy as np

from compose import GLASS, Palette, composed
from featurestore import open_store
from featurestore_trainers import Run, slide_attention
from timing import FS, SCRATCH, main, report, run_timed

FOLDER = SCRATCH / "planted"
PARTS = {"train": (64, [1, 3, 5, 7, 9]), "test": (32, [2, 4, 6, 8, 10])}
SIDE_PX, TILE_PX, FOCUS_TILES = 6144, 144, 4
SCHEDULE = ["--folds", 3, "--epochs", 15, "--lr", 1e-4, "--batch-size", 4]
TASKS = {
    "class": ["--target", "tumour"],
    "survival": ["--time", "months", "--event", "dead"],
    "shuffled": ["--target", "shuffled"],
}


def compose_part(palette, part, count, sources):
    """Every other slide has one to six foci, each 0.3 mm wide and 1.5% of the tissue."""
    rng = np.random.default_rng(count)
    allowed = np.isin(palette.sources, sources)
    normal = np.flatnonzero(allowed & np.isin(palette.classes, ["stroma", "mucosa", "lympho", "debris"]))
    tumour = np.flatnonzero(allowed & (palette.classes == "tumor"))
    rows, truth, shuffled = ["slide,tumour,months,dead,shuffled"], {}, rng.permutation(count) % 2
    for number in range(count):
        layout = palette.section(SIDE_PX, SIDE_PX, rng.integers(1 << 30), 0.6, normal)
        foci = rng.integers(1, 7) * (number % 2)
        for row, column in rng.integers(9, 30, (foci, 2)):
            layout[row : row + FOCUS_TILES, column : column + FOCUS_TILES] = rng.choice(
                tumour, (FOCUS_TILES,) * 2
            )
        slide = f"{part}-{number}"
        palette.write(FOLDER / "slides" / f"{slide}.svs", layout)
        truth[slide] = np.where(layout == GLASS, np.nan, np.isin(layout, tumour))
        months, followed = 60 * np.exp(-0.5 * foci + rng.normal(0, 0.3)), rng.uniform(20, 200)
        rows.append(
            f"{slide},{int(foci > 0)},{min(months, followed):.2f},{int(months < followed)},{shuffled[number]}"
        )
    run_timed(FS, "ingest", FOLDER / "slides", "--store", FOLDER / part)
    shutil.rmtree(FOLDER / "slides")
    np.savez(FOLDER / f"{part}.npz", **truth)
    (FOLDER / f"{part}.csv").write_text("\n".join(rows))


def cohort():
    for part, (count, sources) in PARTS.items():
        if not (FOLDER / f"{part}.csv").exists():
            compose_part(Palette(20), part, count, sources)


def trained(name, model, task, *options):
    run = FOLDER / "runs" / name
    labels = ["--store", FOLDER / "train", "--labels", FOLDER / "train.csv", *TASKS[task]]
    run_timed(FS, "train", model, *labels, *SCHEDULE, *options, "--out", run)
    return run


def tested(run):
    test = ["--store", FOLDER / "test", "--labels", FOLDER / "test.csv"]
    metrics = json.loads(run_timed(FS, "predict", run, *test, "-o", run / "test.csv", "--json")[1])["metrics"]
    return Run(run).metrics["mean"], metrics["mean"], "{:.2f} to {:.2f}".format(*metrics["ci95"])


def accuracy():
    cohort()
    rows = [
        [model, task, *tested(trained(f"{model}-{task}", model, task))]
        for model in ("paths", "ht-mil")
        for task in TASKS
    ]
    for model in ("paths", "ht-mil"):
        rows.append(
            [
                model,
                "class, --no-standardize",
                *tested(trained(f"{model}-raw", model, "class", "--no-standardize")),
            ]
        )
    report("AUC or c-index", ["model", "task", "training folds", "test slides", "95% CI"], rows)


def finest_patches(run):
    """For the finest patches seen on test slides with foci: tumour's share of each, and its weight."""
    store, truth, found = open_store(FOLDER / "test"), np.load(FOLDER / "test.npz"), []
    for slide in (slide for slide in truth if np.nansum(truth[slide])):
        level = slide_attention(Run(run), store, slide).levels[-1]
        pixels = np.kron(np.nan_to_num(truth[slide]), np.ones((TILE_PX // 16,) * 2))
        width, height = np.rint(level.size_px / 16).astype(int)
        shares = [pixels[y : y + height, x : x + width].mean() for x, y in level.xy // 16]
        found.append(np.column_stack([shares, level.weights / level.weights.mean()]))
    return np.concatenate(found).T


def attention():
    cohort()
    rows = []
    for top_k in (20, 5):
        shares = [
            finest_patches(
                trained(name, "paths", "class", "-O", f"top_k={top_k}", "-O", f"selection={selection}")
            )[0].mean()
            for selection in ("learned", "random")
            for name in [
                "paths-class" if (top_k, selection) == (20, "learned") else f"paths-{top_k}-{selection}"
            ]
        ]
        rows.append([f"PATHS, K = {top_k}: tumour's share of the 10× patches, learned and random", *shares])
    shares, weights = finest_patches(trained("ht-mil-class", "ht-mil", "class"))
    rows.append(
        [
            "HT-MIL: relative heat on tumour and elsewhere",
            weights[shares > 0.5].mean(),
            weights[shares == 0].mean(),
        ]
    )
    report("Where the models look", ["", "", "against", "ratio"], [[*row, row[1] / row[2]] for row in rows])


def new_slide():
    cohort()
    slide, run = composed("huge", 100_000, 80_000), trained("paths-class", "paths", "class")
    with tempfile.TemporaryDirectory() as folder:
        seconds, printed = run_timed(FS, "predict", run, slide, "-o", f"{folder}/p.csv", "--json")
        rows = [["fs predict, all folds", json.loads(printed)["embedded_patches"], seconds]]
        seconds, printed = run_timed(FS, "ingest", slide, "--store", folder, "--magnifications", 10, "--json")
        rows.append(["fs ingest at 10×", json.loads(printed)["patches"], seconds])
    report("PATHS on a new 100,000 × 80,000 slide, half of it tissue", ["", "patches", "seconds"], rows)


if __name__ == "__main__":
    main(cohort=cohort, accuracy=accuracy, attention=attention, new_slide=new_slide)
