"""Scores against labels. `classes` is empty for survival, and None stands for an undefined metric."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..cohort.cases import Case

METRIC_NAMES = {"auc": "AUC", "c_index": "c-index"}
_RESAMPLES = 2000
_RISK_TIE = 1e-8

Scored = tuple[Sequence[Case], np.ndarray]
"""Patients, and their (n, classes) probabilities or (n, 1) risks."""


def c_index(times: Sequence[float], events: Sequence[bool], risks: np.ndarray) -> float | None:
    """Harrell's concordance."""
    from lifelines.utils import concordance_index

    try:
        return float(concordance_index(times, -risks, events))
    except ZeroDivisionError:
        return None


def main_metric(patients: Sequence[Case], scores: np.ndarray, classes: Sequence[str]) -> float | None:
    """The c-index, or the AUC: for several classes, the mean of each that is present against the rest."""
    if not classes:
        return c_index([p.time or 0.0 for p in patients], [bool(p.event) for p in patients], scores[:, 0])
    from sklearn.metrics import roc_auc_score

    truth = _one_hot(patients, classes)
    if (present := truth.any(0)).sum() < 2:
        return None
    return float(roc_auc_score(truth[:, present], scores[:, present], average="macro"))


def summarise(folds: Sequence[Scored], classes: Sequence[str]) -> dict[str, Any]:
    """The contents of metrics.json."""
    cases = [case for own, _ in folds for case in own]
    interval = percentile_interval(resampled_means(folds, classes))
    summary = {
        "metric": "auc" if classes else "c_index",
        **_spread([main_metric(*fold, classes) for fold in folds]),
        "ci95": interval,
        "patients": len({(case.patient, None if case.patient else case.id) for case in cases}),
        "cases": len({case.id for case in cases}),
        "resampled_units": len({case.unit_name for case in cases}),
    }
    if classes:
        from sklearn.metrics import accuracy_score, f1_score

        calls = [
            ([p.stratum for p in patients], np.array(classes)[scores.argmax(1)]) for patients, scores in folds
        ]
        summary["accuracy"] = _spread([float(accuracy_score(*call)) for call in calls])
        summary["f1"] = _spread(
            [float(f1_score(*c, labels=sorted(set(c[0])), average="macro", zero_division=0)) for c in calls]
        )
        summary["absent_classes"] = [[name for name in classes if name not in truth] for truth, _ in calls]
    return summary


def resampled_means(folds: Sequence[Scored], classes: Sequence[str]) -> np.ndarray:
    """The mean of the folds' metrics over bootstrap resamples of the units: patients, or whole groups.

    The resamples depend only on the units' names, so two runs on the same folds are paired.
    """
    ids = sorted({case.unit_name for cases, _ in folds for case in cases})
    position = {patient_id: number for number, patient_id in enumerate(ids)}
    counts = np.random.default_rng(0).multinomial(len(ids), np.full(len(ids), 1 / len(ids)), _RESAMPLES)
    values = np.ma.masked_invalid(
        [
            weighted_metric(p, scores, classes, counts[:, [position[each.unit_name] for each in p]])
            for p, scores in folds
        ]
    )
    return np.asarray(values.mean(0).filled(np.nan))


def weighted_metric(
    patients: Sequence[Case], scores: np.ndarray, classes: Sequence[str], weights: np.ndarray
) -> np.ndarray:
    """`main_metric` under each row of patient weights. Both metrics are shares of rightly ordered pairs."""
    weights = np.ascontiguousarray(weights.T, np.float32)
    if not classes:
        events = np.array([patient.event for patient in patients], bool)
        # At equal times, an event comes before a censoring.
        times = np.unique([patient.time or 0.0 for patient in patients], return_inverse=True)[1]
        return _concordance(2 * times + ~events, events, scores[:, 0], weights, _RISK_TIE)
    truth = _one_hot(patients, classes)
    shares = [
        _concordance(~member, member, score, weights, 0)
        for member, score in zip(truth.T, scores.T, strict=True)
    ]
    return np.asarray(np.ma.masked_invalid(shares).mean(0).filled(np.nan))


def percentile_interval(values: np.ndarray) -> list[float] | None:
    defined = values[np.isfinite(values)]
    return np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else None


def _concordance(
    order: np.ndarray, leads: np.ndarray, scores: np.ndarray, weights: np.ndarray, tie: float
) -> np.ndarray:
    """Of pairs where one that `leads` is earlier in `order`, the share in which it scores higher.

    `weights` is (patients, resamples).
    """
    right, total = np.zeros((2, weights.shape[1]))
    # Every pair across a cut in `order` is comparable, so running sums over the scores count them.
    # Each side is then cut in turn, and stays sorted by score.
    groups = [scores.argsort()]
    for group in groups:
        steps = np.unique(order[group])
        if len(steps) < 2 or not leads[group].any():
            continue
        is_early = order[group] < steps[len(steps) // 2]
        early, late = group[is_early], group[~is_early]
        groups += [early, late]
        first = early[leads[early]]
        weight_below = np.zeros((len(late) + 1, weights.shape[1]), weights.dtype)
        np.cumsum(weights[late], axis=0, out=weight_below[1:])
        beaten = scores[late].searchsorted(scores[first] - tie)
        beaten_or_tied = scores[late].searchsorted(scores[first] + tie, "right")
        right += (weights[first] * (weight_below[beaten] + weight_below[beaten_or_tied])).sum(0, float) / 2
        total += weights[first].sum(0, float) * weight_below[-1]
    with np.errstate(invalid="ignore"):
        return np.asarray(right / total)


def _one_hot(patients: Sequence[Case], classes: Sequence[str]) -> np.ndarray:
    return np.array([[patient.label == name for name in classes] for patient in patients])


def _spread(values: list[float | None]) -> dict[str, Any]:
    defined = [value for value in values if value is not None]
    return {
        "mean": float(np.mean(defined)) if defined else None,
        "std": float(np.std(defined, ddof=1)) if len(defined) > 1 else None,
        "folds": values,
    }


def describe_metrics(metrics: dict[str, Any]) -> str:
    parts = [f"{METRIC_NAMES[metrics['metric']]} {describe_spread(metrics['mean'], metrics['std'])}"]
    if metrics["ci95"] and metrics["mean"] is not None:
        parts[0] += f" (95% CI {describe_interval(metrics['ci95'])})"
    if metrics["mean"] is not None and (undefined := metrics["folds"].count(None)):
        parts[0] += f", undefined in {undefined} of the folds"
    absent = [names for names in metrics.get("absent_classes", []) if names]
    if metrics["mean"] is not None and absent:
        where = f" from {len(absent)} of the folds" if len(metrics["folds"]) > 1 else ""
        parts[0] += f", over the classes present ({', '.join(sorted({*chain(*absent)}))} absent{where})"
    others = {"accuracy": "accuracy", "f1": "F1"}
    return ", ".join(
        parts + [f"{name} {metrics[key]['mean']:.3f}" for key, name in others.items() if key in metrics]
    )


def describe_spread(mean: float | None, std: float | None) -> str:
    return "undefined" if mean is None else f"{mean:.3f}" + ("" if std is None else f" ± {std:.3f}")


def describe_interval(bounds: list[float] | None, sign: str = "") -> str:
    return f"{bounds[0]:{sign}.3f} to {bounds[1]:{sign}.3f}" if bounds else "undefined"
