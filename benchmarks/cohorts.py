"""Real TCGA cohorts, as HIPT's region features without coordinates: scores, and the speed of getting them."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from compose import data_folder
from featurestore import open_store
from featurestore.interop import import_features
from featurestore.system.files import sync
from featurestore_trainers import MODELS, Run
from timing import FS, SCRATCH, main, report, run_timed

FOLDER = SCRATCH / "cohorts"
SURVIVAL_FOLDS = {"kirc": "tcga-kidney", "kirp": "tcga-kidney", "luad": "tcga-lung"}


def train(cohort, model, out, *options):
    files = data_folder() / "cohorts" / cohort
    run_timed(FS, "import", files, "--format", "clam", "--store", FOLDER, "--name", cohort)
    labels = ["--store", FOLDER, "--set", cohort, "--labels", files / "labels.csv.zip"]
    seconds, printed = run_timed(FS, "train", model, *labels, *options, "--out", out, "--json")
    return json.loads(printed), seconds


def subtype():
    rows = []
    for model in ("linear", "abmil"):
        runs = [
            train(c, model, FOLDER / c / model, "--target", "oncotree_code")[0]
            for c in ("tcga-lung", "tcga-kidney")
        ]
        rows.append([model, *(f"{run['mean']:.3f} ± {run['std']:.3f}" for run in runs)])
    report("Subtype AUC, five folds by patient", ["model", "lung", "kidney"], rows)


def survival():
    rows = []
    for model in (name for name, kind in MODELS.items() if not kind.needs_coordinates):
        runs = []
        for name, cohort in SURVIVAL_FOLDS.items():
            splits = ["--splits", data_folder() / "cohorts" / cohort / f"splits-survival-{name}"]
            columns = ["--time", "survival_months", "--censored", "censorship"]
            runs.append(train(cohort, model, FOLDER / name / model, *columns, *splits)[0])
        mean = np.mean([run["mean"] for run in runs])
        rows.append([model, *(f"{run['mean']:.3f} ± {run['std']:.3f}" for run in runs), f"{mean:.3f}"])
    report("Survival c-index on the published folds", ["model", *SURVIVAL_FOLDS, "mean"], rows)


class PlainAbmil(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(192, 512), nn.ReLU(), nn.Dropout(0.25))
        self.content = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.score = nn.Linear(256, 1)
        self.head = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(0.25), nn.Linear(256, 2))

    def forward(self, bag):
        patches = self.embed(bag)
        return self.head(self.score(self.content(patches) * self.gate(patches)).softmax(0).T @ patches)


def plain_folds(run):
    """The same folds and updates, one bag at a time from memory."""
    store, patients = open_store(FOLDER, "tcga-lung"), run.patients
    bags = {
        k: torch.tensor(np.concatenate([store.read(s).features for s in p.slides]))
        for k, p in patients.items()
    }
    labels = {k: torch.tensor([run.settings.classes.index(p.label)]) for k, p in patients.items()}
    began, scores = time.perf_counter(), []
    for fold in run.settings.folds:
        model = PlainAbmil()
        optimizer = torch.optim.Adam(model.parameters(), 2e-4, weight_decay=1e-5)
        for _ in range(20):
            for update in torch.randperm(len(fold.train)).split(8):
                for patient in (fold.train[number] for number in update):
                    (
                        nn.functional.cross_entropy(model(bags[patient]), labels[patient]) / len(update)
                    ).backward()
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            chances = [model.eval()(bags[patient]).softmax(1)[0, 1] for patient in fold.test]
        scores.append(roc_auc_score([labels[patient].item() for patient in fold.test], chances))
    return time.perf_counter() - began, np.mean(scores)


def abmil_speed():
    with tempfile.TemporaryDirectory() as folder:
        metrics, seconds = train("tcga-lung", "abmil", folder, "--target", "oncotree_code")
        plain_seconds, plain_auc = plain_folds(Run(folder))
    rows = [
        ["fs train, whole command", seconds, metrics["mean"], 1],
        ["plain loop alone", plain_seconds, plain_auc, plain_seconds / seconds],
    ]
    report("Five folds of abmil on the lung cohort", ["", "seconds", "AUC", "against ours"], rows)


def write_trident_files(folder, count, patches):
    features, coords = (
        np.random.default_rng(0).random((patches, 1024), np.float32),
        np.argwhere(np.ones((patches // 50, 50))),
    )
    for number in range(count):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("features", data=features, chunks=(1, 1024))
            stated = {"patch_size": 256, "level0_magnification": 40, "target_magnification": 20}
            file.create_dataset("coords", data=512 * coords, chunks=(1, 2)).attrs.update(stated)
    os.sync()


def read_h5(path):
    with h5py.File(path) as file:
        return file["features"][:], file["coords"][:]


def importing():
    rows = []
    with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
        write_trident_files(folder := Path(name), 1000, 1000)
        for title, files, file_format, read in (
            ("1,000 TRIDENT files of 4 MB", folder, "trident", read_h5),
            ("958 lung .pt files of 40 kB", data_folder() / "cohorts/tcga-lung/pt_files", "clam", torch.load),
        ):
            began = time.perf_counter()
            for path in [*files.glob("*.h5"), *files.glob("*.pt")]:
                read(path)
            reading = time.perf_counter() - began
            seconds = import_features(files, file_format, folder / "store", verbose=False).seconds
            began = time.perf_counter()
            for path in [*files.glob("*.h5"), *files.glob("*.pt")]:
                sync(shutil.copyfile(path, folder / f"{path.name}.copy"))
            rows.append([title, seconds, reading, time.perf_counter() - began])
    report(
        "Importing from a warm cache, in seconds",
        ["", "import", "only reading", "only copying and syncing"],
        rows,
    )


if __name__ == "__main__":
    main(subtype=subtype, survival=survival, abmil_speed=abmil_speed, importing=importing)
