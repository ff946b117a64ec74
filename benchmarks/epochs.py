"""A training epoch against torchmil's same model at the same sizes, with the same updates."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmil import models
from torchmil.data import collate_fn
from torchmil.datasets import ProcessedMILDataset

from featurestore.core.grid import z_sorted
from featurestore_trainers import MODELS, Case
from featurestore_trainers.tasks import Classification
from featurestore_trainers.training.feeding import Feeder
from featurestore_trainers.training.loop import Trainer
from made_stores import store_of
from timing import SCRATCH, main, report

RNG = np.random.default_rng(5)


def embedding(width):
    return nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.25))


class Pooled(nn.Module):
    """torchmil has the pooling layers but not these models."""

    def __init__(self, width, pool):
        super().__init__()
        self.pool, self.head = pool, nn.Linear(width, 1)

    def compute_loss(self, label, bag):
        return None, {
            "loss": nn.functional.binary_cross_entropy_with_logits(
                self.head(self.pool(bag, 1))[:, 0], label.float()
            )
        }


PEERS = {
    "mean": lambda width: Pooled(width, torch.mean),
    "max": lambda width: Pooled(width, torch.amax),
    "abmil": lambda width: models.ABMIL((width,), att_dim=256, gated=True, feat_ext=embedding(width)),
    "clam-sb": lambda width: models.CLAM_SB((width,), 256, k_sample=8, gated=True, feat_ext=embedding(width)),
    "dsmil": lambda width: models.DSMIL((width,), att_dim=128, nonlinear_q=True),
    "transmil": lambda width: models.TransMIL((width,), att_dim=512, n_heads=8, n_landmarks=256, dropout=0.1),
}


def write_both(folder, count, patches, width):
    keys, slides = z_sorted(np.argwhere(np.ones((128, 128)))), {}
    for kind in ("features", "labels"):
        (folder / kind).mkdir()
    for number, size in enumerate(RNG.integers(patches // 2, patches * 3 // 2, count)):
        features = RNG.standard_normal((size, width), np.float32)
        np.save(folder / f"features/{number}.npy", features)
        np.save(folder / f"labels/{number}.npy", np.array(number % 2))
        slides[str(number)] = {20: (keys[:size], features.astype(np.float16))}
    return store_of(folder / "store", slides, width)


def our_seconds(name, store, epochs):
    patients = [Case(slide, (slide,), str(int(slide) % 2)) for slide in store.records]
    model = MODELS[name](store.recipe.width, Classification(("0", "1")))
    schedule = model.classification_schedule.model_copy(
        update={"epochs": epochs, "patience": 0, "balanced": False}
    )
    feeder = Feeder(store, patients, [20.0], torch.device("cpu"))
    return Trainer(model, schedule, feeder, (0,)).fit(patients, [], store.location / "unused").seconds


def peer_seconds(name, folder, width, epochs):
    """Its dataset keeps every bag in memory once it has read it."""
    dataset = ProcessedMILDataset(
        str(folder / "features"), str(folder / "labels"), bag_keys=["X", "Y"], verbose=False
    )
    model, per_update, seconds = PEERS[name](width), MODELS[name].classification_schedule.batch_size, []
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, weight_decay=1e-5)
    for _ in range(epochs):
        began = time.perf_counter()
        for number, batch in enumerate(DataLoader(dataset, shuffle=True, collate_fn=collate_fn), 1):
            sum(model.compute_loss(batch["Y"].view(1), batch["X"])[1].values()).backward()
            if number % per_update == 0:
                optimizer.step()
                optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    return seconds


def epochs():
    for count, patches, width in ((64, 60, 192), (8, 8000, 1024)):
        with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
            store, rows = write_both(Path(name), count, patches, width), []
            for model in PEERS:
                repeats = 2 if model == "transmil" else 4
                our_seconds(model, store, 1)
                peer_seconds(model, Path(name), width, int(model != "transmil"))
                ours, theirs = (
                    our_seconds(model, store, repeats),
                    peer_seconds(model, Path(name), width, repeats),
                )
                later = [np.median(each[1:]) for each in (ours, theirs)]
                rows.append([model, ours[0], theirs[0], theirs[0] / ours[0], *later, later[1] / later[0]])
        headers = ["", "first epoch, ours", "torchmil", "ratio", "later, ours", "torchmil", "ratio"]
        report(f"Seconds for {count} bags of about {patches:,} × {width}", headers, rows)


if __name__ == "__main__":
    main(epochs=epochs)
