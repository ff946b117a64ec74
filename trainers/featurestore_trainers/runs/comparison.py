"""Several runs in one table, with paired confidence intervals."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from featurestore import FeatureStoreError, UsageError, write_csv

from ..tasks import task_with_metric
from ..tasks.base import Scored
from ..tasks.metrics import (
    describe_interval,
    describe_spread,
    percentile_interval,
    resampled_means,
)
from .folder import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Runs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""One run or several, each as a `Run` or as its folder."""


@dataclass(frozen=True)
class Standing:
    """One run in a comparison. `difference` is its mean less the best's, with a paired interval."""

    run: str
    model: str
    metric: str
    mean: float | None
    std: float | None
    ci95: list[float] | None
    difference: float | None
    difference_ci95: list[float] | None


def compare(folders: Runs, paired: bool | None = True) -> list[Standing]:
    """Rank the runs in these folders, best first, and give each one's difference from the best.

    A folder that holds several runs stands for all of them. Runs on different folds are refused unless
    `paired=False`. With `paired=None`, they are paired if they can be.
    """
    folders = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    if not folders:
        raise UsageError("Name at least one run.")
    found = [
        sorted(p.parent for p in Path(folder).glob("*/run.json")) or [Path(folder)] for folder in folders
    ]
    runs = [Run(folder) for folder in dict.fromkeys(folder for group in found for folder in group)]
    runs.sort(key=lambda run: -(run.metrics["mean"] or 0))
    best = runs[0]
    if paired is None:
        paired = all(_tested(run) == _tested(best) for run in runs)
    for run in runs[1:]:
        if paired and _tested(run) != _tested(best):
            raise FeatureStoreError(
                f"{run.folder} and {best.folder} were tested on different folds or labels, so they cannot be "
                "paired. Train them in one command or on the same --splits, or give --unpaired."
            )
    draws = [resampled_means(_on_units_of(best, run), run.task) for run in runs] if paired else []
    standings = []
    for number, run in enumerate(runs):
        metrics = run.metrics
        is_paired = paired and run is not best and metrics["mean"] is not None
        standings.append(
            Standing(
                str(run.folder),
                run.settings.model,
                metrics["metric"],
                metrics["mean"],
                metrics["std"],
                metrics["ci95"],
                metrics["mean"] - best.metrics["mean"] if is_paired else None,
                percentile_interval(draws[number] - draws[0]) if is_paired else None,
            )
        )
    return standings


def standings_table(standings: list[Standing]) -> tuple[list[str], list[list[str]]]:
    """Headers and rows, as text."""
    metric = " or ".join(sorted({task_with_metric(standing.metric).metric_name for standing in standings}))
    rows = [
        [
            each.run,
            each.model,
            describe_spread(each.mean, each.std),
            describe_interval(each.ci95),
            ""
            if each.difference is None
            else f"{each.difference:+.3f} ({describe_interval(each.difference_ci95, '+')})",
        ]
        for each in standings
    ]
    return ["run", "model", f"{metric} ± SD of folds", "95% CI", "against the best (95% CI)"], rows


def write_comparison(standings: list[Standing], path: Path) -> None:
    header = "run model metric mean std ci_low ci_high difference difference_low difference_high"
    undefined = None, None
    rows = [
        [
            s.run,
            s.model,
            s.metric,
            s.mean,
            s.std,
            *(s.ci95 or undefined),
            s.difference,
            *(s.difference_ci95 or undefined),
        ]
        for s in standings
    ]
    write_csv(path, header.split(), rows)


def plot_comparison(standings: list[Standing]) -> "Figure":
    from featurestore.reports import literal, new_axes

    metrics = " or ".join(sorted({task_with_metric(each.metric).metric_name for each in standings}))
    figure, axes = new_axes(
        "", f"Mean {metrics} over folds, with 95% interval", "", (6.5, 1.2 + 0.36 * len(standings))
    )
    for row, standing in enumerate(standings):
        if standing.mean is not None and standing.ci95:
            axes.plot(standing.ci95, [row, row], color="C0")
            axes.plot(standing.mean, row, "o", color="C0")
            axes.annotate(
                f"{standing.mean:.3f}", (1.02, row), xycoords=("axes fraction", "data"), va="center"
            )
    names = [standing.model for standing in standings]
    names = names if len(set(names)) == len(names) else [literal(standing.run) for standing in standings]
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    return figure


def _on_units_of(best: Run, run: Run) -> list[Scored]:
    """Two sets can know of different copies, and paired runs must share their resamples."""
    return [([best.patients[case.id] for case in cases], scores) for cases, scores in run.out_of_fold()]


def _tested(run: Run) -> list[set[tuple[object, ...]]]:
    patients = run.patients
    return [
        {(p, patients[p].label, patients[p].time, patients[p].event) for p in fold.test}
        for fold in run.settings.folds
    ]
