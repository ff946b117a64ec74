"""A task is one class and one entry in `TASKS`."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from scipy.stats import spearmanr

from featurestore_trainers import TASKS, Task
from helpers import read_rows, succeeded


@dataclass(frozen=True)
class Regression(Task):
    name = "regression"
    metric, metric_name = "spearman", "Spearman's rho"
    outputs = 1

    def prepared(self, cases):
        return [replace(case, kind="any") for case in cases]

    def targets(self, cases):
        return torch.tensor([[float(case.label)] for case in cases]).log()

    def loss(self, logits, targets):
        return (logits - targets).square().mean()

    def scores(self, logits):
        return logits.double()

    def measure(self, cases, scores):
        return float(spearmanr([float(case.label) for case in cases], scores[:, 0]).statistic)

    def score_columns(self, scores):
        return {"log_value": float(scores[0])}


def test_a_new_task_trains_compares_predicts_and_reports(planted, fs, here, monkeypatch):
    monkeypatch.setitem(TASKS, "regression", Regression)
    data = ["--store", planted[0].location, "--labels", planted[1], "--target", "months"]
    schedule = ["--folds", 2, "--epochs", 10, "--lr", 0.01]
    succeeded(fs("train", "mean", "abmil", *data, *schedule, "--task", "regression", "--out", "runs"))
    rows = read_rows("runs/abmil/predictions.csv")
    assert spearmanr(*([float(row[name]) for row in rows] for name in ("label", "log_value"))).statistic > 0.5
    assert "Spearman" in succeeded(fs("compare", "runs/mean", "runs/abmil")).stdout
    succeeded(fs("predict", "runs/abmil", *data[:2], "-o", "p.csv"))
    assert "log_value" in read_rows("p.csv")[0]
    succeeded(fs("report", "runs/abmil", "-o", "page"))
    assert "Spearman" in Path("page/index.html").read_text()
