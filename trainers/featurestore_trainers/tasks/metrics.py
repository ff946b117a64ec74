"""Any task's main metric over folds, with its interval. None stands for an undefined one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import task_with_metric
from .base import Scored, Task
from .spread import spread

_RESAMPLES = 2000


def summarise(folds: Sequence[Scored], task: Task) -> dict[str, Any]:
    """The contents of metrics.json."""
    cases = [case for own, _ in folds for case in own]
    return {
        "metric": task.metric,
        **spread([task.measure(*fold) for fold in folds]),
        "ci95": percentile_interval(resampled_means(folds, task)),
        "patients": len({(case.patient, None if case.patient else case.id) for case in cases}),
        "cases": len({case.id for case in cases}),
        "resampled_units": len({case.unit_name for case in cases}),
        **task.more_metrics(folds),
    }


def resampled_means(folds: Sequence[Scored], task: Task) -> np.ndarray:
    """The mean of the folds' metrics over bootstrap resamples of the units: patients, or whole groups.

    The resamples depend only on the units' names, so two runs on the same folds are paired.
    """
    units = sorted({case.unit_name for cases, _ in folds for case in cases})
    position = {unit: number for number, unit in enumerate(units)}
    counts = np.random.default_rng(0).multinomial(len(units), np.full(len(units), 1 / len(units)), _RESAMPLES)
    values = [
        task.measure_resamples(cases, scores, counts[:, [position[case.unit_name] for case in cases]])
        for cases, scores in folds
    ]
    return np.asarray(np.ma.masked_invalid(values).mean(0).filled(np.nan))


def percentile_interval(values: np.ndarray) -> list[float] | None:
    defined = values[np.isfinite(values)]
    return np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else None


def describe_metrics(metrics: dict[str, Any]) -> str:
    """The contents of metrics.json in one line."""
    task = task_with_metric(metrics["metric"])
    parts = [f"{task.metric_name} {describe_spread(metrics['mean'], metrics['std'])}"]
    if metrics["ci95"] and metrics["mean"] is not None:
        parts[0] += f" (95% CI {describe_interval(metrics['ci95'])})"
    if metrics["mean"] is not None and (undefined := metrics["folds"].count(None)):
        parts.append(f"undefined in {undefined} of the folds")
    return ", ".join(parts + task.describe_more(metrics))


def describe_spread(mean: float | None, std: float | None) -> str:
    return "undefined" if mean is None else f"{mean:.3f}" + ("" if std is None else f" ± {std:.3f}")


def describe_interval(bounds: list[float] | None, sign: str = "") -> str:
    return f"{bounds[0]:{sign}.3f} to {bounds[1]:{sign}.3f}" if bounds else "undefined"
