"""What a finished run shows: predictions, metrics and plots."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from featurestore import write_csv, write_json
from featurestore.reports import save_figure

from ..cohort.cases import Case
from ..tasks import plots
from ..tasks.metrics import summarise
from .folder import Run
from .sharing import write_shared_model


def score_columns(
    patients: Sequence[Case], scores: np.ndarray, classes: Sequence[str], with_labels: bool = True
) -> list[dict[str, object]]:
    """Each patient's label and scores, as they appear in a CSV file."""
    rows: list[dict[str, object]] = []
    for patient, values in zip(patients, scores.tolist(), strict=True):
        truth = {"label": patient.label} if classes else {"time": patient.time, "event": patient.event}
        called = {"risk": values[0]}
        if classes:
            chances = {f"p_{name}": value for name, value in zip(classes, values, strict=True)}
            called = {"prediction": classes[int(np.argmax(values))], **chances}
        rows.append({**(truth if with_labels else {}), **called})
    return rows


def run_plots(run: Run) -> dict[str, Figure]:
    classes, folds = run.settings.classes, run.out_of_fold()
    figures = (
        {"roc": plots.roc_curves(folds, classes)} if classes else {"kaplan-meier": plots.kaplan_meier(folds)}
    )
    histories = [run.fold_result(number).history for number in range(len(folds))]
    return figures | ({"loss": plots.losses(histories)} if histories[0]["train_loss"] else {})


def write_results(run: Run) -> None:
    """metrics.json comes last, as it marks the run finished."""
    classes, folds = run.settings.classes, run.out_of_fold()
    by_slide = run.settings.by_slide
    rows = [
        {**patient.names(by_slide), "fold": number, **columns}
        for number, (patients, scores) in enumerate(folds)
        for patient, columns in zip(patients, score_columns(patients, scores, classes), strict=True)
    ]
    write_csv(run.folder / "predictions.csv", list(rows[0]), (list(row.values()) for row in rows))
    roles = [
        {"fold": number, **run.patients[patient].names(by_slide), "role": role}
        for number, fold in enumerate(run.settings.folds)
        for role in ("train", "validation", "test")
        for patient in getattr(fold, role)
    ]
    write_csv(run.folder / "folds.csv", list(roles[0]), (list(row.values()) for row in roles))
    for name, figure in run_plots(run).items():
        save_figure(figure, run.folder / f"{name}.png")
    write_shared_model(run)
    chosen = [run.fold_result(number).chosen for number in range(run.fold_count)]
    decided = {name: [own.get(name) for own in chosen] for name in chosen[-1]}
    write_json(
        run.folder / "metrics.json", {"model": run.settings.model, **summarise(folds, classes), **decided}
    )
