"""Plots of runs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from featurestore.reports import literal, new_axes

from .metrics import Scored

_MAX_CURVES = 10


def losses(histories: Sequence[dict[str, list[float]]]) -> Figure:
    validated = any(history["validation_loss"] for history in histories)
    figure, axes = new_axes("Training loss" + ", and validation (dashed)" * validated, "Epoch", "Loss")
    for number, history in enumerate(histories):
        epochs, held_out = np.arange(1, len(history["train_loss"]) + 1), history["validation_loss"]
        (line,) = axes.plot(
            epochs, history["train_loss"], marker="." * (len(epochs) < 5), label=f"Fold {number}"
        )
        axes.plot(epochs[: len(held_out)], held_out, "--", color=line.get_color())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def roc_curves(folds: Sequence[Scored], classes: Sequence[str]) -> Figure:
    """For each class against the rest: every fold faintly, and their mean."""
    figure, axes = new_axes(
        "ROC on held-out patients: folds and their mean", "False positive rate", "True positive rate"
    )
    grid = np.linspace(0, 1, 401)
    shown = list(enumerate(classes))[1 if len(classes) == 2 else 0 :][:_MAX_CURVES]
    for colour, (column, name) in enumerate(shown):
        curves = []
        for patients, scores in folds:
            if 0 < sum(truth := [patient.label == name for patient in patients]) < len(truth):
                false_rates, true_rates, _ = roc_curve(truth, scores[:, column])
                axes.plot(false_rates, true_rates, color=f"C{colour}", alpha=0.25, linewidth=1)
                curves.append(np.interp(grid, false_rates, true_rates))
        if curves:
            axes.plot(
                [0, *grid],
                [0, *np.mean(curves, 0)],
                color=f"C{colour}",
                linewidth=2,
                label=f" {literal(name)}",
            )
    axes.plot([0, 1], [0, 1], ":", color="grey", label=" chance")
    axes.legend(frameon=False, loc="lower right")
    return figure


def kaplan_meier(folds: Sequence[Scored]) -> Figure:
    """Each fold is split at its own median, since in format 1 the folds' risks are not on one scale."""
    from lifelines import KaplanMeierFitter

    figure, axes = new_axes("Held-out patients by predicted risk", "Time", "Share without an event")
    halves = {
        patient.id: (patient, risk > np.median(scores))
        for patients, scores in folds
        for patient, risk in zip(patients, scores[:, 0], strict=True)
    }
    for name, is_high, colour in (("Low", False, "C0"), ("High", True, "C3")):
        if half := [patient for patient, high in halves.values() if high == is_high]:
            fitted = KaplanMeierFitter().fit([p.time for p in half], [p.event for p in half])
            fitted.plot_survival_function(
                ax=axes, label=f"{name} risk, {len(half)} patients", color=colour, show_censors=True,
                censor_styles={"marker": "|", "ms": 5},
            )  # fmt: skip
    axes.set(xlabel="Time, in the table's unit", ylim=(0, 1.03))
    axes.legend(frameon=False, loc="lower left")
    return figure
