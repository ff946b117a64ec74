"""A user's own module, under the same folds, metrics, heatmaps and comparison."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from featurestore import FeatureStoreError
from featurestore_trainers import PyramidDataset, Run, compare, predict, train
from helpers import read_rows, refused, succeeded

QUICK = {"folds": 2, "epochs": 12, "lr": 0.02, "verbose": False}
SOURCE = """
from pathlib import Path
from torch import nn

Path("imported").touch()

class Net(nn.Module):
    def __init__(self, width, outputs, hidden=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

    def forward(self, features):
        return self.layers(features).mean(0)
"""


class Mean(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.head = nn.Linear(width, outputs)

    def forward(self, features):
        return self.head(features.mean(0))


class Placed(Mean):
    """Its attention is the patch's column."""

    def forward(self, features, uv):
        return self.head(features.mean(0)), uv[:, 0].float()


@pytest.mark.parametrize("columns", [{"target": "kind"}, {"time": "months", "event": "dead"}], ids=str)
def test_a_plain_module_learns_beside_a_built_in_model_on_the_same_folds(planted, tmp_path, columns):
    own, built_in = train([Mean, "linear"], *planted, tmp_path, **columns, **QUICK)
    assert own.settings.folds == built_in.settings.folds
    standings = {each.model: each.mean for each in compare([own.folder, built_in.folder])}
    assert standings.keys() == {"Mean", "linear"} and standings["Mean"] > 0.7


def test_a_model_in_a_file_runs_only_when_it_is_named(planted, fs, here):
    Path("mine.py").write_text(SOURCE)
    store, labels = planted[0].location, planted[1]
    options = ["--store", store, "--labels", labels, "--target", "kind", "--folds", 2, "--epochs", 2]
    succeeded(fs("train", "mine.py:Net", *options, "-O", "hidden=3", "--out", "run"))
    assert json.loads(Path("run/run.json").read_text())["options"] == {"hidden": 3}
    Path("imported").unlink()
    assert "Net" in succeeded(fs("compare", "run")).stdout
    refused(fs("predict", "run", "--store", store, "-o", "p.csv"), "--model")
    assert not Path("imported").exists()
    succeeded(fs("predict", "run", "--store", store, "--model", "mine.py:Net", "-o", "p.csv"))
    assert len(read_rows("p.csv")) >= 48


def test_a_module_gets_its_keys_and_its_attention_is_kept(planted, tmp_path):
    store = planted[0]
    (run,) = train(Placed, *planted, tmp_path, target="kind", **QUICK | {"epochs": 1})
    model = Run(run.folder, Placed).load_model(0)
    pyramid, _ = PyramidDataset(store, ["s9.0"], 20)[0]
    (attention,) = model(pyramid).attention
    assert attention.weights.tolist() == store.keys("s9.0", 20)[:, 0].tolist()


def test_without_attention_the_planted_patches_weigh_most(planted, tmp_path):
    store = planted[0]
    (run,) = train(Mean, *planted, tmp_path, target="kind", **QUICK)
    model, cases = Run(run.folder, Mean).load_model(0), run.settings.patients
    tumours = [case.slides for case in cases if case.label == "tumour"]
    pyramid, _ = next(iter(PyramidDataset(store, tumours, 20).loader(len(tumours))))
    with torch.no_grad():
        weights = model.explained([model], pyramid)[0].attention[0].weights.numpy()
    is_planted = pyramid.top.features[:, :6].float().mean(1).numpy() > 1.4
    assert np.median(weights[is_planted]) > np.median(weights[~is_planted])


class OneTooMany(Mean):
    def __init__(self, width, outputs):
        super().__init__(width, outputs + 1)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (OneTooMany, "must return 2 logits"),
        (Mean(16, 2), "rather than an instance"),
        (nn.Identity, r"Identity\(width, outputs\)"),
        ("absent.py:Net", "absent.py"),
    ],
    ids=["outputs", "instance", "constructor", "file"],
)
def test_a_module_that_breaks_the_contract_is_told_how(planted, tmp_path, model, words):
    with pytest.raises(FeatureStoreError, match=words):
        train(model, *planted, tmp_path, target="kind", **QUICK)


def test_another_class_is_refused_for_a_run(planted, tmp_path):
    (run,) = train(Mean, *planted, tmp_path, target="kind", **QUICK | {"epochs": 1})
    with pytest.raises(FeatureStoreError, match="Mean"):
        predict(run.folder, planted[0], model=Placed, verbose=False)


CELL = """
SCALE = 2
def pooled(rows):
    return rows.mean(0) * SCALE

class Net(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.head = nn.Linear(width, outputs)

    def forward(self, features):
        return self.head(pooled(features.relu()))
"""


@pytest.mark.parametrize("edit", [("relu", "tanh"), ("mean", "amax"), ("SCALE = 2", "SCALE = 3")], ids=str)
def test_an_edited_class_does_not_get_the_earlier_run(planted, tmp_path, edit):
    def train_cell(cell):
        exec(cell, names := {"nn": nn, "__name__": "__main__"})
        return train(names["Net"], *planted, tmp_path, target="kind", **QUICK | {"epochs": 1})[0]

    assert train_cell(CELL).metrics == train_cell(f"# Run again.\n{CELL}").metrics
    with pytest.raises(FeatureStoreError, match="differs in: model_code"):
        train_cell(CELL.replace(*edit))
