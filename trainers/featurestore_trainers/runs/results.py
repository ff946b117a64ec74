"""What a finished run shows: predictions, metrics and plots."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from featurestore import write_csv, write_json
from featurestore.reports import new_axes, save_figure

from ..tasks.metrics import summarise
from .folder import Run
from .sharing import write_shared_model


def run_plots(run: Run) -> dict[str, Figure]:
    figures = run.task.plots(run.out_of_fold())
    histories = [run.fold_result(number).history for number in range(run.fold_count)]
    if histories[0]["train_loss"]:
        figures["loss"] = _plot_losses(histories)
    return figures


def _plot_losses(histories: Sequence[dict[str, list[float]]]) -> Figure:
    validated = any(history["validation_loss"] for history in histories)
    figure, axes = new_axes(
        "Training loss, and validation (dashed)" if validated else "Training loss", "Epoch", "Loss"
    )
    for number, history in enumerate(histories):
        epochs, held_out = np.arange(1, len(history["train_loss"]) + 1), history["validation_loss"]
        (line,) = axes.plot(
            epochs, history["train_loss"], marker="." if len(epochs) < 5 else "", label=f"Fold {number}"
        )
        axes.plot(epochs[: len(held_out)], held_out, "--", color=line.get_color())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def write_results(run: Run) -> None:
    """metrics.json comes last, as it marks the run finished."""
    task, folds, by_slide = run.task, run.out_of_fold(), run.settings.by_slide
    rows = [
        {**case.names(by_slide), "fold": number, **task.truth_columns(case), **task.score_columns(own)}
        for number, (cases, scores) in enumerate(folds)
        for case, own in zip(cases, scores, strict=True)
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
        run.folder / "metrics.json", {"model": run.settings.model, **summarise(folds, task), **decided}
    )
